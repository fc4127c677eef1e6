"""Finds the keys of a valid scenario definition that have no effect on its environment."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nsbench.envs.factors.base import FACTORS
from nsbench.envs.parsing.scenario import parse_episode_keys
from nsbench.envs.parsing.schedules import Table, flatten_table
from nsbench.envs.schedules.base import SCHEDULES
from nsbench.envs.task import Task
from nsbench.errors import UsageError


class _UnusedKey(NamedTuple):
    path: str  # Such as "regimes[1].duration".
    value: object
    reason: str


def check_unused_keys(
    definition: Table, task: Task, changed_keys: Iterable[str], original: Table | None = None
) -> None:
    """Raises UsageError for a key that has no effect and that the user can remove.

    A change cannot delete a key, so a key that only the changes make unused is accepted: the
    duration of `cheetah-dir` with `context.direction=1`, for example.

    Args:
      definition: a valid scenario definition, with the changes applied.
      task: the task of `definition`.
      changed_keys: the names of the changes, such as "context.mass".
      original: the definition before the changes. If it is None, only the changes are checked.
    """
    for path, value, reason in _find_unused_keys(definition, task):
        is_changed = any(re.match(rf"{re.escape(key)}($|[.[])", path) for key in changed_keys)
        if is_changed or (original is not None and _is_unused_in(original, task, path)):
            raise UsageError(f"{path} = {value!r} has no effect: {reason}.")


def _is_unused_in(definition: Table, task: Task, path: str) -> bool:
    try:
        return any(unused.path == path for unused in _find_unused_keys(definition, task))
    except (AttributeError, LookupError, TypeError, ValueError):
        return True  # `definition` is malformed without the changes, so it does not use the key.


def _find_unused_keys(definition: Table, task: Task) -> Iterator[_UnusedKey]:
    """Yields the keys that have no effect.

    It omits a key that states its default, and the duration of the last regime of the order
    "once", which a script may give like those of its other regimes.
    """
    yield from _find_in_group(definition, "")
    for index, group in enumerate(definition.get("schedules") or []):
        yield from _find_in_group(group, f"schedules[{index}].")
    horizon, terminates = parse_episode_keys(definition, task)
    if horizon and not terminates and not task.can_terminate:
        yield _UnusedKey("terminate", False, f"{definition['task']} never terminates an episode")
    has_pixels = definition.get("pixels", False) is not False
    options = definition.get("options", {})
    has_repeat = definition.get("repeat", 1) > 1
    has_target = "target_velocity" in _list_entry_names(definition)
    for name, value, is_ignored, reason in (
        ("observe_position", True, has_pixels, "pixels replace the observation"),
        ("observe_contact_forces", False, has_pixels, "pixels replace the observation"),
        ("project_velocity", True, not has_target, "the context has no target_velocity"),
        ("regret", True, has_pixels or has_repeat, "pixels and repeat disable it"),
    ):
        if is_ignored and str(options.get(name)).lower() == str(value).lower():
            yield _UnusedKey(f"options.{name}", value, reason)


def _list_entry_names(definition: Table) -> Iterator[str]:
    """Yields the keys of the `context` and of the `regimes` of every schedule."""
    for group in (definition, *(definition.get("schedules") or [])):
        for table in (group.get("context", {}), *(group.get("regimes") or [])):
            yield from table


def _find_in_group(group: Table, prefix: str) -> Iterator[_UnusedKey]:
    """Yields the unused keys of the top level of a definition, or of one of its `schedules`."""
    has_samples = is_clock_inherited = False
    for name, entry in flatten_table("context", group.get("context", {})).items():
        if not isinstance(entry, Mapping):
            continue
        if _is_constant(entry):
            for key in sorted(entry.keys() & {"duration", "clock", "over", "period", "sd"}):
                yield _UnusedKey(f"{prefix}context.{name}.{key}", entry[key], "it has one value")
        elif entry.keys() & {"duration", *SCHEDULES}:  # The entry has its own schedule.
            is_clock_inherited |= "clock" not in entry
        else:
            has_samples = True
        yield from _find_in_duration(entry, f"{prefix}context.{name}.")

    regimes, order = group.get("regimes") or [], group.get("order", "cycle")
    has_segments = len(regimes) > 1 or (has_samples and order != "once")
    no_segments = "no context entry is sampled per segment, and there are fewer than two regimes"
    is_sampled_once = has_samples and order == "once"  # Per seed run, or per episode.
    if len(regimes) == 1 and order != "cycle" and not is_sampled_once:
        yield _UnusedKey(f"{prefix}order", order, "there is only one regime")
    elif isinstance(order, Mapping):
        for index in _find_unreachable_regimes(np.array(order["markov"])):
            yield _UnusedKey(f"{prefix}regimes[{index}]", regimes[index], "markov never reaches it")
    clock = group.get("clock", "steps")
    is_clock_used = has_segments or is_clock_inherited or (has_samples and clock == "episode_steps")
    if clock != "steps" and not is_clock_used:
        yield _UnusedKey(f"{prefix}clock", clock, "nothing changes on this clock")

    finite_regimes = regimes[:-1] if order == "once" else regimes
    if "duration" in group and not has_segments:
        yield _UnusedKey(f"{prefix}duration", group["duration"], no_segments)
    elif "duration" in group and regimes and all("duration" in x for x in finite_regimes):
        yield _UnusedKey(f"{prefix}duration", group["duration"], "each regime has its own duration")
    yield from _find_in_duration(group, prefix)
    if group.get("recurrence") and not has_samples:
        reason = "no context entry is sampled per segment"
        yield _UnusedKey(f"{prefix}recurrence", group["recurrence"], reason)

    for index, regime in enumerate(regimes):
        path = f"{prefix}regimes[{index}]."
        if "duration" in regime and not has_segments:
            yield _UnusedKey(f"{path}duration", regime["duration"], no_segments)
        yield from _find_in_duration(regime, path)
        for name in sorted(regime.keys() & FACTORS.keys()):
            for overridden in sorted(regime.keys() & FACTORS[name].overrides):
                if np.isfinite(regime[name]).all():
                    yield _UnusedKey(path + overridden, regime[overridden], f"{name} overrides it")


def _find_in_duration(table: Table, prefix: str) -> Iterator[_UnusedKey]:
    duration: Any = table.get("duration")
    bounds = isinstance(duration, Mapping) and duration.get("uniform", duration.get("log_uniform"))
    if bounds and 1 < duration.get("min", 1) <= bounds[0]:
        yield _UnusedKey(f"{prefix}duration.min", duration["min"], "no sample is shorter")


def _is_constant(entry: Table) -> bool:
    """Returns whether a built-in distribution or drift has only one value."""
    kinds = entry.keys() & {"choice", "uniform", "log_uniform", "linear", "sine", "walk"}
    return any(all(value == entry[kind][0] for value in entry[kind]) for kind in kinds)


def _find_unreachable_regimes(transition_matrix: np.ndarray) -> list[int]:
    is_reached = np.arange(len(transition_matrix)) == 0
    for _ in transition_matrix:
        is_reached |= transition_matrix[is_reached].any(axis=0)
    return np.flatnonzero(~is_reached).tolist()
