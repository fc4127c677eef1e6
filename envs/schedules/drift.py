"""Schedules that change a value gradually on every tick, without segments or change points."""

import abc
import fractions
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import Context
from nsbench.environment import MAX_STEPS
from nsbench.envs.factors.binding import Knob
from nsbench.envs.schedules import distributions
from nsbench.envs.schedules.base import SCHEDULES, Schedule
from nsbench.errors import UsageError
from nsbench.utils.validation import require_integer, require_real

_MAX_WALK_TIMESCALE = 500_000


class _Drift(Schedule):
    """Interpolates between two endpoints."""

    def __init__(self, binding: Knob, endpoints: np.ndarray) -> None:
        self._binding, self._endpoints = binding, endpoints.astype(np.float32)
        self.codes = [distributions.make_interval_encoding(binding, *endpoints)]

    def context(self, state: Any) -> Context:
        weight, (first, second) = self.get_weight(state), self._endpoints
        value = (1 - weight) * first + weight * second
        value = jnp.clip(value, np.minimum(first, second), np.maximum(first, second))
        return {self._binding.name: jnp.round(value) if self._binding.factor.whole else value}

    @abc.abstractmethod
    def get_weight(self, state: Any) -> jax.Array:
        """Returns the interpolation weight: 0 at the first endpoint, and 1 at the second."""


class _DeterministicDrift(_Drift):
    """Its state is the tick count."""

    def init(self, key: jax.Array) -> jax.Array:
        return jnp.int32(0)

    def step(self, state: jax.Array) -> jax.Array:
        return state + 1

    def skip_ticks(self, state: jax.Array, ticks: jax.Array) -> jax.Array:
        return state + ticks


@SCHEDULES.register("linear")
class LinearDrift(_DeterministicDrift):
    """Moves from the first endpoint to the second in `over` ticks, and then remains constant."""

    def __init__(self, binding: Knob, raw_pair: object, over: int) -> None:
        super().__init__(binding, distributions.parse_endpoints(binding, "linear", raw_pair))
        self._duration = require_integer(f"{binding.name}'s over", over, 1, MAX_STEPS)
        self.timescale = self._duration

    def get_weight(self, state: jax.Array) -> jax.Array:
        return jnp.where(state < self._duration, state.astype(jnp.float32) / self._duration, 1)


@SCHEDULES.register("sine")
class SineDrift(_DeterministicDrift):
    """Oscillates between two endpoints with a `period` in ticks and a `phase` in radians."""

    def __init__(self, binding: Knob, raw_pair: object, period: float, phase: float = 0.0) -> None:
        super().__init__(binding, distributions.parse_endpoints(binding, "sine", raw_pair))
        period = require_real(f"{binding.name}'s period", period, 2, MAX_STEPS)
        self._phase = phase % math.tau
        self.timescale = math.ceil(0.75 * period)  # From phase 0, this reaches both endpoints.
        # Turns per tick in 64-bit fixed point, which keeps the phase accurate after 1e9 ticks.
        self._high_word, self._low_word = divmod(round(2**64 / fractions.Fraction(period)), 2**32)

    def get_weight(self, state: jax.Array) -> jax.Array:
        ticks = state.astype(jnp.uint32)
        carry = (ticks.astype(jnp.float32) * (self._low_word / 2**32)).astype(jnp.uint32)
        turns = (ticks * np.uint32(self._high_word) + carry).astype(jnp.float32) / 2.0**32
        return 0.5 + 0.5 * jnp.sin(math.tau * turns + self._phase)


@SCHEDULES.register("walk")
class RandomWalkDrift(_Drift):
    """Takes Gaussian steps of standard deviation `sd` from the midpoint, reflected at the bounds.

    The state is (key, tick, interpolation weight).
    """

    def __init__(self, binding: Knob, raw_bounds: object, sd: float, each: bool = False) -> None:
        low, high = bounds = distributions.parse_interval(binding, "walk", raw_bounds, each)
        super().__init__(binding, bounds)
        width = np.where(high > low, high - low, np.inf)
        self._weight_std = np.float32(require_real(f"{binding.name}'s sd", sd, 0) / width)
        if np.any((high > low) & (self._weight_std < 1e-6)):  # float32 rounds such steps to 0.
            raise UsageError(f"{binding.name}'s sd must be at least 1e-6 of its range, got {sd}.")
        # After this many ticks, the standard deviation of an unbounded walk equals the range.
        max_variance = float(np.max(self._weight_std)) ** 2
        self.timescale = math.ceil(1 / max(max_variance, 1 / _MAX_WALK_TIMESCALE))

    def init(self, key: jax.Array) -> tuple[jax.Array, ...]:
        return key, jnp.int32(0), jnp.full(self._weight_std.shape, 0.5, jnp.float32)

    def step(self, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, tick, weight = state
        noise = jax.random.normal(jax.random.fold_in(key, tick), weight.shape, jnp.float32)
        weight = weight + self._weight_std * noise
        return key, tick + 1, jnp.abs(weight - 2 * jnp.round(weight / 2))

    def get_weight(self, state: tuple[jax.Array, ...]) -> jax.Array:
        return state[2]
