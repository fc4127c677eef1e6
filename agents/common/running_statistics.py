"""Running means and variances in float32."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.utils.pytrees import declare_format_1_fields


@declare_format_1_fields(compensation="lost")
class Moments(NamedTuple):
    """The mean and variance of all samples, by Welford's algorithm with Kahan summation.

    After 2^24 samples an increment is below the resolution of float32, and an uncompensated mean
    stops changing. The compensation carries the rounding error of each addition into the next.
    """

    samples: jax.Array  # [] int32. The sample count.
    values: jax.Array  # [2, ...] The mean and the population variance.
    compensation: jax.Array  # [2, ...] The accumulated rounding error of `values`.

    @classmethod
    def init(cls, shape: tuple[int, ...] = ()) -> Self:
        """Returns a mean of 0 and a variance of 1, for samples of `shape`."""
        values = jnp.stack([jnp.zeros(shape), jnp.ones(shape)], dtype=jnp.float32)
        return cls(jnp.int32(0), values, jnp.zeros_like(values))

    @property
    def mean(self) -> jax.Array:
        return self.values[0]

    @property
    def variance(self) -> jax.Array:
        return jnp.maximum(self.values[1], 0.0)

    def add(self, x: jax.Array, *, prior: float = 0.0) -> "Moments":
        """Adds the sample `x`. The initial mean and variance have the weight of `prior` samples."""
        weight = 1 / (self.samples + (1 + prior))
        old_weight = (self.samples + prior) * weight
        error = x - self.mean
        return self._add_delta(weight * jnp.stack([error, old_weight * error**2 - self.values[1]]))

    def add_batch(self, x: jax.Array, min_weight: float = 0.0) -> "Moments":
        """Adds a batch, which counts as one sample.

        Args:
          x: [..., *shape] the batch. All batches must have the same size.
          min_weight: the minimum weight of the batch. If positive, old batches decay exponentially.

        Returns:
          The updated moments.
        """
        x = x.reshape(math.prod(x.shape[: x.ndim - self.mean.ndim]), *self.mean.shape)
        weight = jnp.maximum(1 / (self.samples + 1), min_weight)
        error = x.mean(axis=0) - self.mean
        variance = x.var(axis=0) + (1 - weight) * error**2
        return self._add_delta(weight * jnp.stack([error, variance - self.values[1]]))

    def normalize(self, x: jax.Array) -> jax.Array:
        """Returns the z-scores of `x`."""
        return (x - self.mean) * jax.lax.rsqrt(self.variance + 1e-8)

    def _add_delta(self, delta: jax.Array) -> "Moments":
        delta += self.compensation
        values = self.values + delta
        return Moments(self.samples + 1, values, delta - (values - self.values))
