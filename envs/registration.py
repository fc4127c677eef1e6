"""Builds an environment from the name of a scenario, a task or a scenario file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nsbench.environment import Environment, unwrap_env
from nsbench.envs.parsing import scenario
from nsbench.envs.parsing.changes import apply_changes, format_changes, to_toml_types
from nsbench.envs.parsing.unused_keys import check_unused_keys
from nsbench.envs.task import TASKS
from nsbench.envs.tasks import BRAX
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.parsing import read_toml
from nsbench.utils.validation import require_integer

SCENARIOS = {path.stem: path for path in sorted(Path(__file__).parent.glob("scenarios/*.toml"))}


def make_env(
    name: str | os.PathLike[str], engine: str = "auto", *, seeds: int | None = None, **changes: Any
) -> Environment:
    """Builds an environment.

    Args:
      name: a scenario's name, a task's name for the stationary task, or a scenario file's path.
      engine: "mujoco" (the C engine), "mjx", or "auto" for the faster one on this hardware.
      seeds: the number of seeds that will run. "auto" uses it if there is a GPU.
      **changes: values that replace keys of the scenario, such as `episodes=False`. A dotted name,
        such as "context.mass", replaces one entry of a table.

    Returns:
      The environment. Its name includes `changes`.

    Raises:
      UsageError: if the scenario is invalid, or has a key without effect.
    """
    if engine not in scenario.ENGINES:
        raise make_unknown_name_error("engine", engine, scenario.ENGINES)
    if seeds is not None:
        seeds = require_integer("seeds", seeds, 1)
    changes = to_toml_types(changes)

    def build_checked(definition: dict[str, Any], label: str, sources: dict) -> Environment:
        merged = apply_changes(definition, changes)
        env = scenario.build_env(merged, label + format_changes(changes), engine, sources, seeds)
        check_unused_keys(merged, unwrap_env(env).task, changes, original=definition)
        return env

    path = Path(name).expanduser()
    is_file = bool(path.suffix) or path.is_file()
    if isinstance(name, str) and (name in TASKS or (name.startswith(BRAX) and not is_file)):
        return build_checked({"task": name}, name, {})
    if isinstance(name, str) and name in SCENARIOS:
        path, label = SCENARIOS[name], name
    elif is_file:
        # The results of a user's cheetah-dir.toml must not have the built-in scenario's name.
        label = f"./{path.name}" if path.stem in SCENARIOS or path.stem in TASKS else path.stem
    else:
        raise make_unknown_name_error("environment", str(name), [*SCENARIOS, *TASKS])
    try:
        definition, source = read_toml(path)
        return build_checked(definition, label, {path.name: source})
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def rebuild_env(stored: Mapping[str, Any], changes: Mapping[str, Any], name: str) -> Environment:
    """Builds a stored run's scenario definition with `changes`, for one seed.

    The user cannot edit `stored`, so only `changes` are checked for keys without effect.
    """
    merged = apply_changes(stored, changes)
    env = scenario.build_env(merged, name, "auto", {}, seeds=1)
    check_unused_keys(merged, unwrap_env(env).task, changes)
    return env


def make_env_for_run(name: str, engine: str, seeds: int, changes: Mapping[str, Any]) -> Environment:
    """Calls `make_env`, except that "auto" selects a GPU for pixels with any number of seeds."""
    env = make_env(name, engine, seeds=seeds, **changes)
    return make_env(name, **changes) if env.spec.pixels and engine == "auto" else env


def list_tasks() -> list[str]:
    """Returns the sorted names of all registered tasks, with the Brax tasks last."""
    return sorted(TASKS, key=lambda name: (name.startswith(BRAX), name))


def describe_scenario(name: str) -> str:
    """Returns the one-line description of a built-in scenario."""
    return str(read_toml(SCENARIOS[name])[0]["description"])
