"""Every definition of "the same run", from the weakest to the strictest.

| Question | Function | Compares |
|---|---|---|
| May two agents share a table? | `get_scenario_identity` | The scenario and its models |
| | `environment_identity` | Also the behavior of the environment |
| May two seeds be pooled? | `get_trial_identity` | Also the settings, engine, libraries and code |
| May `load` join the runs? | `check_joinable` | Also the number of steps and `bin_steps` |
| May a run resume? | `find_resume_conflict` | Also the seeds, files, recording and program |

`hash_source_run` identifies the run that a deployment starts from. Its value is stored.
"""

import hashlib
import itertools
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nsbench.errors import UsageError
from nsbench.storage.environment_identity import (
    StoredEnvironment,
    describe_version_differences,
    find_group_difference,
    get_physics_versions,
    group_environments,
)
from nsbench.storage.manifest import Manifest

_KEYS_WITHOUT_EFFECT_ON_TRAINING = ("description", "held_out", "eval_contexts")


def hash_json(*parts: Any) -> str:
    """Returns the SHA-256 digest of JSON values, independent of the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def get_scenario_identity(run: Manifest) -> dict[str, Any]:
    """Returns the definition of the environment.

    The scenario file and the imported files are omitted: the definition and the hash of the code
    already reflect every edit of them that matters.
    """
    ignored = _KEYS_WITHOUT_EFFECT_ON_TRAINING
    return {
        "scenario": {key: x for key, x in run.scenario.items() if key not in ignored},
        "models": {n: h for n, h in run.sources.items() if not n.endswith((".py", ".toml"))},
    }


def get_trial_identity(run: Manifest, trial: str) -> dict[str, Any]:
    """Returns the values that two seeds must share, apart from names and steps, to be pooled."""
    return {
        "settings": run.settings[trial],
        **get_scenario_identity(run),
        "engine": run.engine,
        "versions": get_physics_versions(run),
        "platform": run.platform,
        "origin": run.origin,
        "draw_index": run.draw_index,
        "code": run.code,
    }


def find_trial_difference(stored: Manifest, requested: Manifest) -> str | None:
    """Returns the first key of `get_trial_identity` that differs for a trial of both runs.

    The code is not compared until `requested` has been traced.
    """
    for trial in stored.settings.keys() & requested.settings.keys():
        expected = get_trial_identity(stored, trial)
        for key, value in get_trial_identity(requested, trial).items():
            if value != expected[key] and (key != "code" or requested.code):
                versions = describe_version_differences([stored, requested])
                return f"library version ({versions})" if key == "versions" and versions else key
        if _has_different_physics(stored, requested):
            return "physics model"
        if _has_different_eval_action(stored, requested):
            return "eval_action"
    return None


def check_joinable(runs: Mapping[Path, Manifest]) -> None:
    """Raises UsageError if the key columns would not distinguish the rows of two runs."""
    first_directories: dict[tuple[str, str, str], Path] = {}
    seed_directories: dict[tuple[str, str, str, int], Path] = {}
    for directory, run in runs.items():
        for trial in run.settings:
            key = run.env, run.agent, trial
            # Equality is transitive, so the first run of a trial represents all the others.
            others = {first_directories.setdefault(key, directory)}
            others |= {seed_directories.setdefault((*key, seed), directory) for seed in run.seeds}
            for other in sorted(others - {directory}):
                if reason := _find_join_conflict(runs[other], run, trial):
                    raise UsageError(
                        f"{other} and {directory} both contain {run.agent} on {run.env}, with "
                        f"{reason}. Load them separately."
                    )
    _check_environments(runs)


def find_resume_conflict(stored: Manifest, requested: Manifest, min_steps: int) -> str | None:
    """Returns why `requested` cannot resume or extend `stored`, or None if it can.

    Args:
      stored: the manifest in the run's directory.
      requested: the manifest of the job. Its program is not compared until it has been traced.
      min_steps: `StoredRun.min_steps`.
    """
    if stored.external:
        return "it was recorded through to_gymnasium, and has no agent state"
    old, new = _get_arguments(stored), _get_arguments(requested)
    for key in old | new:
        if old.get(key) != new.get(key):
            return f"{key} must be {old.get(key, 'unset')}, got {new.get(key, 'unset')}"
    for name in stored.sources | requested.sources:
        if name not in stored.sources or name not in requested.sources:
            return f"only one of the two runs uses the file {name}"
        if stored.sources[name] != requested.sources[name]:
            return f"{name} has been edited, and the original is in the run's sources/"
    if requested.steps < min_steps and requested.steps != stored.finished_steps:
        finished = f"{stored.finished_steps:,} or " if stored.finished_steps else ""
        return (
            f"steps must be {finished}at least {min_steps:,}, got {requested.steps:,}: the stored "
            "run has advanced too far to end earlier"
        )
    changed = dict(sorted(stored.versions.items() - requested.versions.items()))
    if (
        requested.program not in (None, stored.program)
        or changed.keys() & get_physics_versions(stored).keys()
        or _has_different_physics(stored, requested)
    ):
        versions = "".join(f"; the run started with {name} {x}" for name, x in changed.items())
        return f"the code of the agent or the environment has changed{versions}"
    if requested.eval_code not in (None, stored.eval_code):
        return "the evaluation contexts, or the agent's code that evaluations run, have changed"
    return None


def hash_source_run(run: Manifest) -> str:
    """Returns a hash of all that determines a run's agents, apart from its seeds and steps."""
    keys = ("program", "settings", "sources", "scenario", "engine", "shard_width", "origin")
    return hash_json(*(getattr(run, key) for key in keys))[:16]


def _find_join_conflict(first: Manifest, second: Manifest, trial: str) -> str | None:
    # An external seed run without a budget ends whenever its environment is closed.
    has_different_steps = first.steps != second.steps and not (first.external and second.external)
    if has_different_steps or first.bin_steps != second.bin_steps:
        return "different steps or bin_steps"
    if versions := describe_version_differences([first, second]):
        return f"different libraries ({versions})"
    if get_trial_identity(first, trial) != get_trial_identity(second, trial):
        return "different code, settings or engines"
    if _has_different_eval_action(first, second):
        return "different values of eval_action"
    return None if set(first.seeds).isdisjoint(second.seeds) else "the same seeds"


def _has_different_physics(stored: Manifest, requested: Manifest) -> bool:
    return stored.physics_code not in (None, requested.physics_code)


def _has_different_eval_action(first: Manifest, second: Manifest) -> bool:
    return len({first.eval_action, second.eval_action} - {None}) > 1


def _check_environments(runs: Mapping[Path, Manifest]) -> None:
    """Raises UsageError if two probes of one scenario differ. Warns if a probe is missing."""
    for name in dict.fromkeys(run.env for run in runs.values()):
        named = {directory: run for directory, run in runs.items() if run.env == name}
        if len(named) < 2:
            continue
        directories = {StoredEnvironment.read(x, run): x for x, run in named.items()}
        groups = group_environments(list(directories))
        for first, second in itertools.combinations(groups, 2):
            message = (
                f"{directories[first[0]]} and {directories[second[0]]} both contain {name}, but "
                f"{find_group_difference(first, second)}."
            )
            if first[0].probe and second[0].probe:
                raise UsageError(f"{message} Load them separately.")
            warnings.warn(message, stacklevel=5)
        if len(groups) == 1 and (versions := describe_version_differences(named.values())):
            warnings.warn(f"the runs on {name} were made with {versions}.", stacklevel=5)


def _get_arguments(run: Manifest) -> dict[str, Any]:
    """Returns the arguments that a resumed run must repeat, by their names in error messages."""
    keys = ("env", "agent", "bin_steps", "trace", "engine", "platform")
    arguments = {key: getattr(run, key) or "the default" for key in keys}
    arguments["eval_every"] = run.eval_every or 0
    arguments |= {"eval_action": run.eval_action, "eval_steps": run.eval_steps}
    arguments["the source run"] = run.origin or "none"
    arguments["draw_index, which depends on whether seed_shift is set,"] = run.draw_index
    for trial, settings in run.settings.items():
        suffix = f" in the trial {trial}" if len(run.settings) > 1 else ""
        arguments |= {f"agent.{name}{suffix}": value for name, value in settings.items()}
    seeds = run.seeds
    consecutive = len(seeds) > 1 and seeds == list(range(seeds[0], seeds[0] + len(seeds)))
    return arguments | {"seeds": f"{seeds[0]} to {seeds[-1]}" if consecutive else seeds}
