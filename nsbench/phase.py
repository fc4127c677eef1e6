"""The phases of a run: the agent's pretraining phases, if any, followed by the online stream."""

import abc
from typing import Any

import jax


class Phase(abc.ABC):
    """An `init` and a `step` for one seed, over a state that has a field `agent`."""

    name: str
    stride = 1

    @abc.abstractmethod
    def init(self, key: jax.Array, agent_state: Any) -> Any:
        """Returns the phase's initial state, given the agent's state after the previous phase."""

    @abc.abstractmethod
    def step(self, state: Any, t: jax.Array) -> tuple[Any, Any]:
        """Takes step `t`, counted from 0, and returns the next state and the step's record.

        All seeds share `t`, so a `lax.cond` on it executes only one branch.
        """

    def get_checked_state(self, state: Any) -> Any:
        """Returns the part of `state` in which a non-finite value fails the seed."""
        return {"agent": state.agent}

    def mark_trace_only(self, record: Any) -> Any:
        """Maps each field [batch_size, ...] of `record` to whether only the trace reads it."""
        return jax.tree.map(lambda _: False, record)


class Pretraining(Phase):
    """A phase before the online phase. Its `step` records a dict of scalar diagnostics.

    Attributes:
      steps: the number of calls of `step`.
      env_steps: the total number of environment steps that it uses, which the results show.
      stride: the steps that one call counts for, in the progress and in the table `pretraining`.
    """

    steps: int
    env_steps: int
