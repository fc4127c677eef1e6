"""The combinations of environment, agent, seeds and workers that `nsbench speed` times."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import nsbench
from nsbench.agent import AGENTS, Agent
from nsbench.environment import Environment
from nsbench.envs import registration
from nsbench.envs.tasks import get_task_class
from nsbench.errors import UsageError
from nsbench.settings import flatten_settings

ALL = "all"

_DEFAULT_SCENARIOS = ("cheetah-dir", "lock-medium", "linear-medium")
_PIXEL_AGENTS = ("random", "sac", "pad")


class Case(NamedTuple):
    env: Environment
    agent: Agent
    seed_count: int
    worker_count: int


class Grid(NamedTuple):
    """The options with which each pair of an environment and an agent is timed."""

    seed_counts: Sequence[int]  # If it is empty, there is one seed per worker.
    worker_counts: Sequence[int]
    settings: Mapping[str, Any]
    changes: Mapping[str, Any]

    def filter_settings(self, agent: str) -> "Grid":
        """Drops the settings that only other agents have. Unknown ones remain, and raise later."""
        known = {name for entry in AGENTS.values() for name in flatten_settings(entry.defaults)}
        others = known - flatten_settings(AGENTS[agent].defaults).keys()
        return self._replace(settings={k: x for k, x in self.settings.items() if k not in others})

    def build_cases(self, env_name: str, engine: str, agent: str) -> Iterator[Case]:
        """Yields a case for each pair of counts. An agent without settings ignores `settings`."""
        settings = self.settings if flatten_settings(AGENTS[agent].defaults) else {}
        for workers in self.worker_counts:
            for seeds in self.seed_counts or [workers]:
                env = registration.make_env_for_run(env_name, engine, seeds, self.changes)
                yield Case(env, nsbench.make_agent(agent, env, **settings), seeds, workers)


def list_cases(
    envs: Sequence[str], engines: Sequence[str], agents: Sequence[str], grid: Grid
) -> Iterator[Case]:
    """Yields every combination. `ALL` expands to every compatible task, engine or agent."""
    for env, engine, agent in itertools.product(envs, engines, agents):
        env_names = registration.list_tasks() if env == ALL else [env]
        agent_names = sorted(AGENTS) if agent == ALL else [agent]
        for env_name, agent_name in itertools.product(env_names, agent_names):
            agent_grid = grid.filter_settings(agent_name) if agent == ALL else grid
            for engine_name in _list_engines(env_name, engine, skip_unsupported=env == ALL):
                if ALL not in (env, agent) or _is_compatible(agent_name, env_name, grid.changes):
                    yield from agent_grid.build_cases(env_name, engine_name, agent_name)


def list_all_cases(grid: Grid) -> Iterator[Case]:
    """Yields every agent on one scenario, every task on each of its engines, and pixel cases."""
    for name in sorted(AGENTS):
        yield from grid.filter_settings(name).build_cases(get_default_scenario(name), "auto", name)
    yield from list_cases([ALL], [ALL], ["random"], grid)
    pixel_grid = grid._replace(changes={"pixels": True, **grid.changes})
    for name in _PIXEL_AGENTS:
        yield from pixel_grid.filter_settings(name).build_cases("half_cheetah", "auto", name)


def get_default_scenario(agent: str) -> str:
    """Returns the name of a scenario that `agent` supports."""
    for name in _DEFAULT_SCENARIOS:
        if _is_compatible(agent, name, {}):
            return name
    raise UsageError(f"{agent} supports none of {_DEFAULT_SCENARIOS}. Pass --env and --agent.")


def _list_engines(env: str, engine: str, skip_unsupported: bool) -> list[str]:
    if engine != ALL and not (skip_unsupported and engine in ("mujoco", "mjx")):
        return [engine]
    task = env if env in registration.list_tasks() else nsbench.make_env(env).definition["task"]
    supported = get_task_class(task).engines
    return ["auto" if x == "jax" else x for x in supported if engine in (ALL, x) or x == "jax"]


def _is_compatible(agent: str, env: str, changes: Mapping[str, Any]) -> bool:
    agent_class, spec = AGENTS[agent], nsbench.make_env(env, **changes).spec
    try:
        agent_class(spec, agent_class.defaults)
    except UsageError:
        return False
    return True
