"""Scenario files: TOML that names a task and defines how its context changes."""

import functools
import inspect
from collections.abc import Mapping

from nsbench.environment import MAX_STEPS, WRAPPERS, Environment
from nsbench.envs.engine_choice import choose_engine
from nsbench.envs.lsmdp import LSMDP
from nsbench.envs.parsing.evaluation import EVALUATION_KEYS, parse_evaluation_options
from nsbench.envs.parsing.schedules import SCHEDULE_KEYS, Table, flatten_table, parse_timeline
from nsbench.envs.parsing.wrappers import collect_factors, parse_wrappers
from nsbench.envs.regret import RegretLSMDP
from nsbench.envs.rendering.pixel_wrapper import PixelOptions, PixelWrapper
from nsbench.envs.task import TASKS, Task
from nsbench.envs.tasks import get_task_class
from nsbench.envs.tasks.action_repeat import ActionRepeat
from nsbench.envs.tasks.finite_mdp.base import FiniteTask
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.settings import override_settings
from nsbench.utils.validation import require_bool, require_integer

_TASK_KEYS = ("task", "options", "horizon", "terminate", "episodes", "repeat", "pixels", "wrappers")
KEYS = (*_TASK_KEYS, *SCHEDULE_KEYS, *EVALUATION_KEYS, "description", "version")
ENGINES = ("auto", "mujoco", "mjx")
_MAX_REPEAT = 1000


def build_env(
    definition: Table,
    name: str,
    engine: str,
    sources: Mapping[str, bytes],
    seeds: int | None = None,
) -> Environment:
    """Validates a scenario definition, and builds its environment.

    Args:
      definition: the contents of a scenario file.
      name: the environment's name.
      engine: one of `ENGINES`.
      sources: the scenario's files by name, which a run stores.
      seeds: the number of seeds that will run, or None if it is unknown.

    Returns:
      An `LSMDP` inside the scenario's wrappers.
    """
    for key in definition:
        if key not in KEYS:
            raise make_unknown_name_error("key", key, KEYS)
    for entry in flatten_table("context", definition.get("context", {})):
        if (key := entry.partition(".")[0]) in KEYS:
            raise UsageError(f"{key} is a top-level key. Move it above the line [context].")
    if not isinstance(definition.get("description", ""), str):
        raise UsageError(f"description must be a string, got {definition['description']!r}.")
    require_integer("version", definition.get("version", 1), 1)

    task, engine_reason = _build_task(definition, engine), ""
    if engine == "auto" and len(task.engines) > 1:
        task, engine_reason = _select_engine(definition, task, seeds)
    task, wrappers = _wrap_task(definition, task), parse_wrappers(definition)
    task.wrapper_factors = collect_factors(wrappers)
    horizon, terminates = parse_episode_keys(definition, task)
    timeline = parse_timeline(task, definition, horizon)
    env_class = RegretLSMDP if isinstance(task, FiniteTask) and task.options.regret else LSMDP
    lsmdp = env_class(name, task, timeline, horizon, terminates, definition, sources)
    lsmdp.engine_reason = engine_reason
    lsmdp.evaluation_options = parse_evaluation_options(definition, timeline)
    if (index := definition.get("fixed_regime")) is not None:
        max_index = lsmdp.count_evaluation_contexts() - 1
        lsmdp = lsmdp.fix_regime(require_integer("fixed_regime", index, 0, max_index))
    env: Environment = lsmdp
    for wrapper in wrappers:
        env = WRAPPERS.build_entry(wrapper.name, env, options=wrapper.options)
        env.name = name
    return env


def _build_task(definition: Table, engine: str) -> Task:
    """Builds the task on `engine`. "auto" means the task's first engine."""
    name, options = definition.get("task"), definition.get("options", {})
    if not isinstance(name, str):
        raise UsageError(f'a line such as task = "hopper" must name one of: {", ".join(TASKS)}.')
    if not isinstance(options, Mapping):
        raise UsageError(f"options must be a table, got {options!r}.")
    task_class = get_task_class(name)
    engines = task_class.engines
    if engine == "auto":
        engine = engines[0]
    elif engine not in engines and "jax" not in engines:
        raise UsageError(f"{name} runs on {' or '.join(engines)}, and not on {engine}.")
    if inspect.isabstract(task_class):
        missing_methods = " and ".join(sorted(task_class.__abstractmethods__))
        raise UsageError(f"the task {name} must define {missing_methods}.")
    overrides = {f"options.{key}": value for key, value in options.items()}
    task = task_class(engine, override_settings(task_class.defaults, overrides, "options."))
    if not hasattr(task, "spec"):
        raise UsageError(f"the task {name} must have a spec = nsbench.Spec(...).")
    return task


def _select_engine(definition: Table, task: Task, seeds: int | None) -> tuple[Task, str]:
    """Returns `task` on the faster engine, and the reason for that choice."""
    build_on_mjx = functools.cache(lambda: _build_task(definition, "mjx"))
    # A seed count takes precedence over pixels, so that `seeds=1` always selects the C engine.
    pixels = seeds is None and definition.get("pixels", False) is not False
    engine, reason = choose_engine([task], seeds, pixels, build_on_mjx)
    return build_on_mjx() if engine == "mjx" else task, reason


def _wrap_task(definition: Table, task: Task) -> Task:
    """Adds action repeat and pixel observations, if `definition` enables them."""
    if (repeat := require_integer("repeat", definition.get("repeat", 1), 1, _MAX_REPEAT)) > 1:
        task = ActionRepeat(task, repeat, parse_episode_keys(definition, task)[1])
    pixels = definition.get("pixels", False)
    if isinstance(pixels, bool):
        return PixelWrapper(task, PixelOptions()) if pixels else task
    if not isinstance(pixels, Mapping):
        raise UsageError(f"pixels must be true or a table such as {{ size = 64 }}, got {pixels!r}.")
    overrides = {f"pixels.{key}": value for key, value in pixels.items()}
    return PixelWrapper(task, override_settings(PixelOptions(), overrides, "pixels."))


def parse_episode_keys(definition: Table, task: Task) -> tuple[int | None, bool]:
    """Returns the horizon, and whether the task's terminations end an episode."""
    terminates = require_bool("terminate", definition.get("terminate", True))
    if not require_bool("episodes", definition.get("episodes", True)):
        if "horizon" in definition or ("terminate" in definition and terminates):
            raise UsageError("episodes = false conflicts with horizon and with terminate = true.")
        return None, False
    if "horizon" in definition:
        return require_integer("horizon", definition["horizon"], 1, MAX_STEPS), terminates
    return task.spec.horizon or MAX_STEPS, terminates  # A task without a horizon can terminate.
