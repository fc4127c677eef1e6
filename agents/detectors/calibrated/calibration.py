"""Standardizes a test statistic by its own earlier values."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_SETTLING_COUNT = 20  # The first values come from untrained models, and only move the center.
_MIN_CENTER_RATE, _MAX_CENTER_STEP = 0.04, 1.5
_INITIAL_VARIANCE, _MIN_VARIANCE, _MIN_VARIANCE_RATE = 0.6, 0.04, 0.01
_MAX_RELATIVE_SQUARE = 16.0  # It limits the effect of one outlier on the variance.


class Calibration(NamedTuple):
    """The center of a statistic, and the variance of its upper tail."""

    center: jax.Array
    variance: jax.Array
    sample_count: jax.Array

    @classmethod
    def init(cls) -> Self:
        return cls(jnp.float32(0), jnp.float32(_INITIAL_VARIANCE), jnp.int32(0))

    def get_excess(self, value: jax.Array) -> jax.Array:
        """Returns `value` minus the center, or 0 while the center is settling."""
        return jnp.where(self.sample_count < _SETTLING_COUNT, 0, value - self.center)

    def extend_settling(self, condition: jax.Array) -> "Calibration":
        """If `condition` is true, a center that is settling does so for at least 4 more values."""
        count = self.sample_count
        is_extended = condition & (count < _SETTLING_COUNT)
        return self._replace(
            sample_count=jnp.where(is_extended, count.clip(max=_SETTLING_COUNT - 5), count)
        )

    def update(self, value: jax.Array) -> tuple["Calibration", jax.Array]:
        """Returns the state with the scalar `value` added, and its z-score before that."""
        count, excess = self.sample_count, self.get_excess(value)
        is_settling = count < _SETTLING_COUNT
        step = jnp.where(is_settling, value - self.center, excess.clip(max=_MAX_CENTER_STEP))
        center = self.center + jnp.maximum(4 / (count + 4), _MIN_CENTER_RATE) * step
        square = jnp.minimum(2 * jnp.maximum(excess, 0) ** 2, _MAX_RELATIVE_SQUARE * self.variance)
        rate = jnp.where(is_settling, 0, jnp.maximum(1 / (count + 1), _MIN_VARIANCE_RATE))
        variance = jnp.maximum(self.variance + rate * (square - self.variance), _MIN_VARIANCE)
        return Calibration(center, variance, count + 1), excess * jax.lax.rsqrt(self.variance)
