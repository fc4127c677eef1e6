"""The schedule interface. All sampling happens on the device."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nsbench.context_encoding import Context, ContextEncoding
from nsbench.registry import Registry


class Schedule(abc.ABC):
    """Generates contexts with pure functions over a state of fixed shape.

    A schedule counts ticks, and the scenario's clock defines a tick. The scenario line
    `gravity = { NAME = argument, option = ... }` builds the schedule that is registered as NAME by
    calling `Schedule(binding, argument, option=...)`. The `binding` is a `Knob`, which has the
    entry's name and validates its values.

    Attributes:
      codes: the encodings of its contexts as features. With None, the features are the raw values.
      timescale: for a drift, the ticks over which its evaluation contexts are spread.
    """

    codes: Sequence[ContextEncoding] | None = None
    timescale = 10_000

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Any:
        """Returns the state at the first tick."""

    @abc.abstractmethod
    def step(self, state: Any) -> Any:
        """Returns the state one tick later."""

    @abc.abstractmethod
    def context(self, state: Any) -> Context:
        """Returns the values at this tick, keyed by `factor` or `factor.part`."""

    def segment(self, state: Any) -> jax.Array:
        """Returns a number that changes when a segment starts. The default is constant."""
        return jnp.int32(0)

    @property
    def has_segments(self) -> bool:
        """Whether the class defines `segment`."""
        return type(self).segment is not Schedule.segment

    def skip_ticks(self, state: Any, ticks: jax.Array) -> Any:
        """Returns the state `ticks` later, which is at most the start of the next segment.

        Evaluation uses it to look ahead. An override only makes that faster.
        """
        return jax.lax.fori_loop(0, ticks, lambda _, state: self.step(state), state)

    def get_remaining_ticks(self, state: Any, max_ticks: int) -> jax.Array:
        """Returns the ticks until the next segment starts. A search may stop at `max_ticks`."""
        segment = self.segment(state)
        _, ticks = jax.lax.while_loop(
            lambda carry: (self.segment(carry[0]) == segment) & (carry[1] < max_ticks),
            lambda carry: (self.step(carry[0]), carry[1] + 1),
            (state, jnp.int32(0)),
        )
        return ticks


SCHEDULES: Registry[type[Schedule]] = Registry("schedule")
