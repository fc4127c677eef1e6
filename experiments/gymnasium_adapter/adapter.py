"""A Gymnasium interface to an environment, for agents that are not written in JAX."""

import functools
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from nsbench.environment import Environment
from nsbench.envs.registration import make_env
from nsbench.errors import UsageError
from nsbench.experiments.gymnasium_adapter.compiled_env import CompiledEnv
from nsbench.experiments.gymnasium_adapter.external_run import ExternalRun
from nsbench.experiments.gymnasium_adapter.single_adapter import SingleAdapter
from nsbench.experiments.gymnasium_adapter.vector_adapter import VectorAdapter
from nsbench.runtime.job import BIN_STEPS, MAX_SEEDS
from nsbench.utils.files import make_slug
from nsbench.utils.validation import require_integer


def to_gymnasium(
    env: Environment | str | os.PathLike[str],
    render_mode: str | None = None,
    *,
    num_envs: int | None = None,
    autoreset_mode: AutoresetMode | str | None = None,
    out: str | os.PathLike[str] | None = None,
    agent: str | None = None,
    steps: int | None = None,
    privileges: Iterable[str] = (),
    pretraining_steps: int = 0,
    independent: bool = False,
    bin_steps: int = BIN_STEPS,
    trace: tuple[int, int] | None = None,
) -> Any:
    """Returns `env` as a Gymnasium environment, which can record its steps as a run.

    `reset(seed=3)` starts with the regimes of a run's seed 3, and `reset()` starts the next
    episode of that schedule. Images are uint8, and a finite state is one integer. `info` has the
    ground truth, or with `out` only the part that `privileges` grants.

    Args:
      env: an environment, or a name or path for `make_env`.
      render_mode: "rgb_array" makes `render()` return an image.
      num_envs: the number of sub-environments of a batched environment.
      autoreset_mode: with `num_envs`, Gymnasium's "NextStep" (default), "SameStep" or "Disabled".
      out: the output directory, in which each seed gets a run directory. The following arguments
        require it. A seed is never resumed or overwritten.
      agent: the agent's name in the results.
      steps: the step budget of each seed. Later steps are not recorded. By default, a seed's run
        ends at `close()`.
      privileges: what the agent receives, among "context", "regime", "hint", "parallel
        environments" and names that end in " in pretraining".
      pretraining_steps: the environment steps that the agent has learned from before the run.
      independent: whether seeds that are stepped in lockstep each have their own agent. Otherwise
        they get the privilege "parallel environments".
      bin_steps: the number of steps in one row of `curves`.
      trace: the steps [start, stop) to record individually. The default is the last 5,000.

    Returns:
      A `gymnasium.Env`, or with `num_envs` a `gymnasium.vector.VectorEnv`.

    Raises:
      UsageError: if an argument is invalid.
    """
    run_options: dict[str, Any] = {
        "agent": agent,
        "steps": steps,
        "privileges": privileges,
        "pretraining_steps": pretraining_steps,
        "independent": independent,
        "bin_steps": bin_steps,
        "trace": trace,
    }
    for name, value in run_options.items() if out is None else ():
        if value != _PARAMETERS[name].default:
            raise UsageError(f"{name} requires out, the directory in which the run is recorded.")
    if num_envs is None and autoreset_mode is not None:
        raise UsageError("autoreset_mode requires num_envs.")
    batch_size = _get_batch_size(num_envs)
    env = env if isinstance(env, Environment) else make_env(env, seeds=batch_size)
    compiled, run = CompiledEnv(env, batch_size, is_recorded=out is not None), None
    if out is not None:
        run = ExternalRun(compiled, Path(out).expanduser().absolute(), **run_options)
    if num_envs is not None:
        mode = autoreset_mode or AutoresetMode.NEXT_STEP
        return VectorAdapter(compiled, render_mode, run, batch_size, mode)
    adapter = SingleAdapter(compiled, render_mode, run)
    env_id = f"nsbench/{make_slug(env.name)}"
    entry_point = functools.partial(SingleAdapter, compiled, run=run)
    adapter.spec = EnvSpec(env_id, entry_point, kwargs={"render_mode": render_mode})
    return adapter


_PARAMETERS = inspect.signature(to_gymnasium).parameters


def make_registered_env(scenario: str, engine: str = "auto", **keywords: Any) -> Any:
    """The entry point for Gymnasium. `keywords` are those of `to_gymnasium` and of `make_env`."""
    options = {name: keywords.pop(name) for name in keywords.keys() & _PARAMETERS}
    env = make_env(scenario, engine, seeds=_get_batch_size(options.get("num_envs")), **keywords)
    return to_gymnasium(env, **options)


# With this, `gymnasium.make` adds its wrappers for the modes "human" and "rgb_array_list".
make_registered_env.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]


def _get_batch_size(num_envs: int | None) -> int:
    return 1 if num_envs is None else require_integer("num_envs", num_envs, 1, MAX_SEEDS)
