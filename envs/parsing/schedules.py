"""Parses the keys of a scenario that define its schedules.

A group is the top level of a scenario, or one of its `[[schedules]]` tables.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nsbench.envs.factors.binding import Knob
from nsbench.envs.schedules.base import SCHEDULES
from nsbench.envs.schedules.distributions import DISTRIBUTIONS, ValueDistribution
from nsbench.envs.schedules.durations import DurationDistribution, parse_duration
from nsbench.envs.schedules.piecewise import INFINITE_DURATION, ORDERS, Piecewise
from nsbench.envs.schedules.timeline import CLOCKS, ClockedSchedule, Timeline
from nsbench.envs.task import Task
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.validation import require_real

Table = Mapping[str, Any]

_GROUP_KEYS = ("duration", "clock", "context", "regimes", "order", "recurrence")
SCHEDULE_KEYS = (*_GROUP_KEYS, "schedules", "hint", "jitter")


def parse_timeline(task: Task, definition: Table, horizon: int | None) -> Timeline:
    """Returns the timeline of a scenario definition. `horizon` is None without episodes."""
    schedules = _parse_group(task, definition, horizon)
    for group in get_tables(definition, "schedules", example="[[schedules]]"):
        for key in group:
            if key not in _GROUP_KEYS:
                raise make_unknown_name_error("key under [[schedules]]:", key, _GROUP_KEYS)
        schedules += _parse_group(task, group, horizon)
        if not group.get("context") and not any(group.get("regimes") or []):
            raise UsageError("a [[schedules]] table has no entry. Use [schedules.context].")
    for _, clock in schedules:
        if clock not in CLOCKS:
            raise make_unknown_name_error("clock", clock, CLOCKS)
        if clock != "steps" and horizon is None:
            raise UsageError(f'clock = "{clock}" conflicts with episodes = false.')
    timeline = Timeline(task, schedules)
    _check_overrides(timeline)
    jitter_names = [x.name for x in timeline.bindings if not x.factor.permutation]
    jitter = _parse_noise(definition, "jitter", jitter_names)
    hint = _parse_noise(definition, "hint", [x.name for x in timeline.bindings])
    return Timeline(task, schedules, jitter, hint) if jitter or hint else timeline


def flatten_table(label: str, table: object) -> dict[str, Any]:
    """Returns the entries of a table of factors by their dotted names.

    TOML parses an unquoted `gear.thigh = 0` as a nested table. `label` is for error messages.
    """
    if not isinstance(table, Mapping):
        raise UsageError(f"{label} must be a table of factors, got {table!r}.")
    flat_table: dict[str, Any] = {}
    for name, value in table.items():
        entries = {name: value}
        if isinstance(value, Mapping) and value and value.keys().isdisjoint(_list_kinds()):
            entries = {f"{name}.{part}": part_value for part, part_value in value.items()}
        if duplicates := entries.keys() & flat_table.keys():
            raise UsageError(f"{min(duplicates)} is given twice.")
        flat_table |= entries
    return flat_table


def _parse_group(task: Task, group: Table, horizon: int | None) -> list[ClockedSchedule]:
    """Returns the group's shared schedule, followed by the separate schedules of its entries."""
    group_clock, distributions, schedules = group.get("clock", "steps"), {}, []
    for name, entry in flatten_table("context", group.get("context", {})).items():
        binding = _bind_factor(task, name, entry)
        options: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"choice": [entry]}
        kinds = options.keys() & _list_kinds()
        if len(kinds) != 1:
            raise UsageError(f"{name} requires exactly one of {', '.join(_list_kinds())}.")
        kind, has_own_clock = kinds.pop(), "clock" in options
        argument, clock = options.pop(kind), options.pop("clock", group_clock)
        if kind in SCHEDULES:
            schedule = SCHEDULES.build_entry(kind, binding, argument, options=options)
            schedules.append(ClockedSchedule(schedule, clock))
        elif "duration" in options:
            duration = parse_duration(options.pop("duration"))
            sampled = {name: DISTRIBUTIONS.build_entry(kind, binding, argument, options=options)}
            schedules.append(ClockedSchedule(Piecewise([duration], sampled, {}), clock))
        elif has_own_clock:
            raise UsageError(f"{name} has its own clock, so it requires its own duration.")
        else:
            distributions[name] = DISTRIBUTIONS.build_entry(
                kind, binding, argument, options=options
            )
    shared_schedule = _parse_piecewise(task, group, distributions, horizon)
    return [ClockedSchedule(shared_schedule, group_clock), *schedules]


def _parse_piecewise(
    task: Task, group: Table, distributions: Mapping[str, ValueDistribution], horizon: int | None
) -> Piecewise:
    """Returns the schedule of the group's regimes, whose segments also sample `distributions`."""
    regimes = get_tables(group, "regimes", example="[{}, { mass = 1.5 }]")
    if "order" in group and not regimes:
        raise UsageError("order requires a list of regimes.")
    order = _parse_order(group.get("order", "cycle"), len(regimes))
    is_varying = len(regimes) > 1 or any(x.encoding.size for x in distributions.values())
    durations = _parse_durations(group, regimes or [{}], is_varying)
    is_sequential = group.get("order", "cycle") in ("cycle", "once")
    if horizon and group.get("clock") == "episode_steps" and is_sequential:
        earliest_start = sum(1 if callable(duration) else duration for duration in durations[:-1])
        if earliest_start >= horizon:
            raise UsageError(f"an episode of {horizon:,} steps never reaches the last regime.")

    rows = [flatten_table("a regime", {k: x[k] for k in x if k != "duration"}) for x in regimes]
    columns = {}
    for name in set().union(*rows):
        binding = Knob(task, name)
        if name in distributions:
            raise UsageError(f"{name} is given twice.")
        values = [binding.parse(row[name]) if name in row else binding.neutral for row in rows]
        columns[name] = binding.stack(values)
    recurrence = require_real("recurrence", group.get("recurrence", 0), 0, 1)
    if recurrence and regimes:
        raise UsageError("recurrence repeats sampled contexts, so it conflicts with regimes.")
    return Piecewise(durations, distributions, columns, order, recurrence)


def _parse_durations(
    group: Table, regimes: Sequence[Table], is_varying: bool
) -> list[DurationDistribution]:
    """Returns the duration of each regime. If `is_varying`, a regime that ends must have one."""
    default = parse_duration(group["duration"]) if "duration" in group else None
    # Regimes with equal durations share a sampler, so that it is traced once.
    cache = {repr(x["duration"]): parse_duration(x["duration"]) for x in regimes if "duration" in x}
    durations = [cache[repr(x["duration"])] if "duration" in x else default for x in regimes]
    if group.get("order") == "once":
        durations[-1] = INFINITE_DURATION
    if is_varying and None in durations:
        raise UsageError("duration is required, because the context varies between segments.")
    return [duration or INFINITE_DURATION for duration in durations]


def _parse_order(order: object, count: int) -> str | np.ndarray:
    """Returns one of `ORDERS`, or the [count, count] transition matrix of `count` regimes."""
    if isinstance(order, str) and order in ORDERS:
        return order
    if not isinstance(order, Mapping) or list(order) != ["markov"]:
        raise make_unknown_name_error("order", order, [*ORDERS, "{ markov = [[...], ...] }"])
    rows = order["markov"]
    lists = [rows, *rows] if isinstance(rows, list) else [rows]
    if not all(isinstance(x, list) and len(x) == count for x in lists):
        raise UsageError(f"markov must have {count} rows of {count} probabilities, got {rows!r}.")
    matrix = np.array([[require_real("an entry of markov", x, 0, 1) for x in row] for row in rows])
    for index, total in enumerate(matrix.sum(axis=1)):
        if not math.isclose(total, 1, abs_tol=0.011):  # The tolerance accepts 0.33 for 1/3.
            raise UsageError(f"row {index + 1} of markov must sum to 1, got {total:g}.")
    return matrix


def _check_overrides(timeline: Timeline) -> None:
    """Raises UsageError for an entry that another entry overrides in every segment."""
    can_be_neutral = set()
    for encoding in timeline.codes:
        for name, values in timeline.split_table(encoding).items():
            if np.isinf(values).any() or (encoding.kind == "scaled" and len(encoding.names) > 1):
                can_be_neutral.add(name)
    for binding in timeline.bindings:
        for name in binding.factor.overrides:
            if name in timeline.sizes and binding.name not in can_be_neutral:
                raise UsageError(f"{name} has no effect: {binding.name} always overrides it.")


def _parse_noise(definition: Table, key: str, names: Sequence[str]) -> dict[str, float]:
    """Returns the standard deviations under `key`. A single number applies to all `names`."""
    if (noise := definition.get(key)) is None:
        return {}
    if not names:
        raise UsageError(f"{key} adds noise to the context, but no entry of it accepts noise.")
    stds = flatten_table(key, noise) if isinstance(noise, Mapping) else dict.fromkeys(names, noise)
    for name in stds:
        if name not in names:
            raise make_unknown_name_error(f"entry of the context in {key}:", name, names)
    return {name: require_real(f"the {key} of {name}", std, 0) for name, std in stds.items()}


def _bind_factor(task: Task, name: str, entry: object) -> Knob:
    """Returns the binding. A misspelled `mass = { unifrom = [1, 2] }` is parsed as a part name."""
    try:
        return Knob(task, name)
    except UsageError as error:
        if "." not in name or not isinstance(entry, list):
            raise
        alternative = make_unknown_name_error("distribution", name.split(".")[-1], _list_kinds())
        raise UsageError(f"{error} Or: {alternative}") from None


def get_tables(parent: Table, key: str, example: str) -> list[Table]:
    """Returns the non-empty list of tables under `key`, or [] if `key` is absent."""
    if (tables := parent.get(key)) is None:
        return []
    if not (isinstance(tables, list) and tables and all(isinstance(x, Mapping) for x in tables)):
        raise UsageError(f"{key} must be a list of tables, such as {example}.")
    return tables


def _list_kinds() -> list[str]:
    return [*DISTRIBUTIONS, *SCHEDULES]
