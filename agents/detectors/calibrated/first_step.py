"""A linear-Gaussian model of the first transition of each episode.

The initial states do not depend on the policy, and a robot has usually not touched the ground yet.
Some combinations of the outputs, such as the change of momentum, are then almost exactly linear in
the inputs, and a full covariance of the errors exposes them.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_RIDGE = 1e-4
_MIN_ERROR = 1e-6  # It keeps the logarithm finite for an exactly linear task.
_MAX_LEVERAGE = 10.0  # It exceeds this until there are more samples than independent entries.


class FirstStepModel(NamedTuple):
    """The least-squares regression of the last entries of a sample x on its first ones.

    Attributes:
      whitening: [size, size] L⁻¹, where LLᵀ is the Cholesky factorization of Σ xxᵀ + ridge · I.
        The sum itself is too ill-conditioned for float32.
      sample_count: [] the number of samples in the sum.
    """

    whitening: jax.Array
    sample_count: jax.Array

    @classmethod
    def init(cls, size: int) -> Self:
        return cls(jnp.eye(size, dtype=jnp.float32) / _RIDGE**0.5, jnp.int32(0))

    def compute_log_error(self, sample: jax.Array, input_size: int) -> jax.Array:
        """Returns log(D / (1 + h)), for the error's Mahalanobis distance D and the leverage h."""
        squares = (self.whitening @ sample) ** 2
        distance = jnp.maximum(self.sample_count, 1) * jnp.sum(squares[input_size:])
        return jnp.log(distance / (1 + jnp.sum(squares[:input_size])) + _MIN_ERROR)

    def is_underdetermined(self, sample: jax.Array) -> jax.Array:
        """Returns whether `sample` has a direction that the earlier samples hardly span."""
        return jnp.sum((self.whitening @ sample) ** 2) > _MAX_LEVERAGE

    def add_sample(self, sample: jax.Array, weight: jax.Array) -> "FirstStepModel":
        """Adds `weight` · xxᵀ to the sum, by the closed form of a rank-one Cholesky update."""
        whitened = jnp.sqrt(weight) * (self.whitening @ sample)
        before = 1 + _sum_preceding_rows(whitened**2)
        overlap = _sum_preceding_rows(whitened[:, None] * self.whitening)
        rows = self.whitening - (whitened / before)[:, None] * overlap
        scale = jax.lax.rsqrt(1 + whitened**2 / before)
        return FirstStepModel(scale[:, None] * rows, self.sample_count + 1)


def _sum_preceding_rows(x: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.zeros_like(x[:1]), jnp.cumsum(x[:-1], axis=0)])
