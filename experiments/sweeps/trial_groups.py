"""Divides an agent's trials into groups that can share one compiled program."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import NoReturn

import jax

from nsbench.agent import Agent
from nsbench.environment import Environment
from nsbench.errors import describe_error
from nsbench.experiments.baselines.jobs import calls_user_python
from nsbench.runtime.job import Job
from nsbench.runtime.program import Program
from nsbench.runtime.stream import get_state_bytes
from nsbench.settings import Settings


@dataclasses.dataclass(frozen=True)
class TrialGroup:
    """Trials whose differences all reach the program through the settings that `init` receives.

    Attributes:
      trials: the agents by label. The program is traced from the first.
      state_bytes: the size of one seed's state.
      error: why the trials cannot be traced. The sweep records it as the failure of their job.
    """

    trials: Mapping[str, Agent]
    state_bytes: int = 0
    error: str | None = None


def group_trials(env: Environment, trials: Mapping[str, Agent]) -> list[TrialGroup]:
    """Returns groups of `trials` that differ only in floats that are inputs of their program."""
    by_structure: dict[Hashable, dict[str, Agent]] = collections.defaultdict(dict)
    for label, agent in trials.items():
        by_structure[jax.tree.structure(agent.settings)][label] = agent
    return [group for subset in by_structure.values() for group in _split_by_program(env, subset)]


def _split_by_program(env: Environment, trials: Mapping[str, Agent]) -> list[TrialGroup]:
    groups: dict[Hashable, tuple[dict[str, Agent], int, str | None]] = {}
    for index, (label, agent) in enumerate(trials.items()):
        try:
            key = _compute_program_key(env, agent, agent.settings) if len(trials) > 1 else None
            if key not in groups:
                groups[key] = {}, get_state_bytes(env, agent), None
        except Exception as error:  # One agent's error must not stop the jobs of the others.
            key = f"{type(error).__name__}: {error}"
            groups.setdefault(key, ({}, 0, describe_error(error)))
        members, state_bytes, message = groups[key]
        if index == 0 and len(trials) > 2 and not message and _ignores_floats(env, trials, key):
            return [TrialGroup(trials, state_bytes)]
        members[label] = agent
    return [TrialGroup(*group) for group in groups.values()]


def _compute_program_key(env: Environment, agent: Agent, settings: Settings) -> Hashable:
    """Returns equal keys only for agents that compute the same from the same traced `settings`."""
    program = Program(Job(env, agent, {"": settings}, [0], 1), 1, "cpu")
    if calls_user_python(program):  # A callback can read `agent.settings` while it runs.
        return object()
    return program.fingerprint, program.pretraining_steps, *(x.stop for x in program.stages)


def _ignores_floats(env: Environment, trials: Mapping[str, Agent], key: Hashable) -> bool:
    """Returns True if the agent traces to `key` and never uses a searched float of `self.settings`.

    This trace then replaces those of the other trials. False only means that each must be traced.
    """
    first, probe = next(iter(trials.values())), _FloatProbe()
    settings = jax.tree.map(
        lambda *values: probe if len(set(values)) > 1 else values[0],
        *(agent.settings for agent in trials.values()),
    )
    try:
        probed_key = _compute_program_key(env, type(first)(first.spec, settings), first.settings)
    except Exception:  # The same agent traced with real floats, so the probe caused this.
        return False
    return probed_key == key and not probe.was_used


class _FloatProbe:
    """Replaces a float, and raises TypeError on any use of its value."""

    was_used = False

    def _reject_use(self, *_: object, **__: object) -> NoReturn:
        self.was_used = True
        raise TypeError("a searched float of self.settings was used.")

    # Arithmetic and ordering raise TypeError by default, but these have defaults that succeed.
    __eq__ = __ne__ = __hash__ = __bool__ = __repr__ = __format__ = __reduce_ex__ = _reject_use
    __getattr__ = __float__ = _reject_use
