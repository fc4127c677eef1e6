"""The posterior over z and the last change point, for y = Φz + noise and z ~ N(0, I) at a change.

As in Bayesian online change-point detection, it is a mixture with one Gaussian over z for each
candidate change point. The number of these hypotheses is fixed.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nsbench.agents.common.distributions import compute_student_deviance
from nsbench.agents.common.linalg import compute_gram_matrix, invert_precision

_UNUSED_LOG_WEIGHT = -1e30


class Hypotheses(NamedTuple):
    """H hypotheses over a context of K entries."""

    log_weight: jax.Array  # [H] Normalized.
    precision: jax.Array  # [H, K, K] Λ.
    covariance: jax.Array  # [H, K, K] Λ⁻¹.
    mean: jax.Array  # [H, K] μ.
    log_det: jax.Array  # [H] log det Λ.

    @classmethod
    def init(cls, count: int, size: int) -> Self:
        """Returns `count` copies of the prior, with all the weight on the first."""
        log_weight = jnp.full(count, _UNUSED_LOG_WEIGHT, jnp.float32).at[0].set(0.0)
        identity = jnp.tile(jnp.eye(size, dtype=jnp.float32), (count, 1, 1))
        mean, log_det = jnp.zeros((count, size), jnp.float32), jnp.zeros(count, jnp.float32)
        return cls(log_weight, identity, identity, mean, log_det)

    @property
    def z(self) -> jax.Array:
        """The posterior mean [K]."""
        return jnp.sum(jnp.exp(self.log_weight)[:, None] * self.mean, axis=0)

    def add_change_point(self, hazard: jax.Array) -> "Hypotheses":
        """Replaces the least probable hypothesis by the prior, with the weight `hazard`."""
        count, size = self.mean.shape
        if count == 1:
            return self
        is_replaced = jnp.arange(count) == jnp.argmin(self.log_weight)
        prior = Hypotheses.init(1, size)._replace(log_weight=jnp.log(hazard)[None])
        unchanged = self._replace(log_weight=self.log_weight + jnp.log1p(-hazard))
        return jax.tree.map(lambda a, b: jnp.where(is_replaced, a.T, b.T).T, prior, unchanged)

    def discount_evidence(self, rate: jax.Array) -> "Hypotheses":
        """Discards the fraction `rate` of all evidence. It is exact to first order in `rate`."""
        identity = jnp.eye(self.mean.shape[1], dtype=jnp.float32)
        return self._replace(
            precision=self.precision + rate * (identity - self.precision),
            mean=self.mean - rate * jnp.sum(self.covariance * self.mean[:, None], axis=-1),
            log_det=self.log_det + rate * jnp.sum(identity * (self.covariance - 1), axis=(1, 2)),
        )

    def observe(self, y: jax.Array, basis: jax.Array) -> "Hypotheses":
        """Conditions on y [D] = z · basis [K, D] + noise of variance 1.

        The weights use a Student's t likelihood, so that an outlier that no context explains, such
        as a hard landing, is not evidence of a change.
        """
        residual = y - jnp.sum(self.mean[..., None] * basis, axis=1)  # [H, D]
        score = jnp.sum(residual[:, None] * basis, axis=-1)  # [H, K]
        precision = self.precision + compute_gram_matrix(basis)
        covariance, log_det = jax.vmap(invert_precision)(precision)
        delta = jnp.sum(covariance * score[:, None], axis=-1)
        distance = jnp.maximum(jnp.sum(residual**2, axis=-1) - jnp.sum(score * delta, axis=-1), 0)
        deviance = compute_student_deviance(distance, len(y))
        log_weight = jax.nn.log_softmax(self.log_weight - 0.5 * (deviance + log_det - self.log_det))
        return Hypotheses(log_weight, precision, covariance, self.mean + delta, log_det)
