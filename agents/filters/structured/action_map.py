"""Infers the orthogonal matrix M in s' - s = m(s) + B M a + noise. See docs/context-ac.md.

The learner chooses the effective action u = M a, whose effect does not depend on M. One policy
then serves all regimes that differ only by reversed, exchanged or rotated actuators.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nsbench.agents.common.distributions import compute_student_deviance
from nsbench.agents.common.linalg import compute_gram_matrix, invert_precision
from nsbench.agents.common.optimizers import RMSProp, RMSPropState, apply_annealed_step
from nsbench.agents.common.transition_scaling import ScaledTransition
from nsbench.agents.common.world_model import WorldModel, compute_robust_squares
from nsbench.settings import Settings, setting

_EFFECT_GAIN = 3.0  # B is learned this many times as fast as m.
_MIN_POWER_RATE = 1e-4
_MIN_PRECISION = 1e-3  # Of a measurement of u, in units of the actions' root mean square.
_COUPLINGS = 1e-3, 0.5  # The variances outside M's diagonal, in the diagonal and the dense prior.
_ADVANTAGE_RATE = 2e-4


@dataclasses.dataclass(frozen=True)
class ActionMapSettings(Settings):
    """The settings of the action map.

    Attributes:
      enabled: if false, M is the identity.
      width: the width of the network that predicts m.
      lr: its initial learning rate.
      drift: the fraction of the prior variance of M that each step adds to the posterior.
      inertia: the weight of the previous M, relative to the posterior mean. It keeps the row of
        an actuator that has no effect.
      margin: the advantage in log likelihood, per step and action, above which the dense prior is
        used instead of the diagonal one.
    """

    enabled: bool = True
    width: int = setting(32, low=1, high=8192)
    lr: float = setting(1e-3, low=0)
    drift: float = setting(0.03, low=0, high=1)
    inertia: float = setting(0.2, low=1e-3)
    margin: float = setting(0.08)


class ActionModel(NamedTuple):
    """The part of the state that is constant in a frozen agent."""

    params: tuple[optax.Params, jax.Array]  # Those of m and σ, and Bᵀ [action_size, obs_size].
    optimizer: RMSPropState
    power: jax.Array  # [] The moving average of a², by which actions are scaled.
    advantage: jax.Array  # [] The moving average of the dense prior's gain in log likelihood.


class RowPosterior(NamedTuple):
    """A Kalman filter for each row of M, under the diagonal prior and under the dense one."""

    mean: jax.Array  # [2, action_size, action_size]
    covariance: jax.Array  # [2, action_size, action_size, action_size]

    @classmethod
    def init(cls, size: int) -> Self:
        identity = jnp.eye(size, dtype=jnp.float32)
        covariance = jnp.broadcast_to(_COUPLINGS[0] * identity, (2, size, size, size))
        return cls(jnp.stack([identity, identity]), covariance)

    def observe(
        self, action: jax.Array, measured: jax.Array, variances: jax.Array, drift: float
    ) -> tuple["RowPosterior", jax.Array]:
        """Conditions on `measured` = M `action` + noise of `variances`, each [action_size].

        Returns:
          The new posterior, and the Student's t log likelihoods [2, action_size] of `measured`.
        """
        identity = np.eye(len(action), dtype=np.float32)
        couplings = np.array(_COUPLINGS, np.float32)[:, None, None]
        prior = np.where(identity, 1, couplings)[..., None] * identity
        mean = jnp.sqrt(1 - drift) * self.mean
        covariance = self.covariance + drift * (prior - self.covariance)
        cross = jnp.sum(covariance * action, axis=-1)
        total = jnp.maximum(variances, 1e-6) + jnp.maximum(jnp.sum(cross * action, axis=-1), 0)
        error, gain = measured - jnp.sum(mean * action, axis=-1), cross / total[..., None]
        deviance = compute_student_deviance(error**2 / total, 1)
        posterior = RowPosterior(
            mean + gain * error[..., None], covariance - gain[..., None] * cross[..., None, :]
        )
        return posterior, -0.5 * (deviance + jnp.log(total))


class ActionMap(NamedTuple):
    """The posterior over M, and the model that measures M a."""

    learned: ActionModel
    posterior: RowPosterior
    matrix: jax.Array  # [action_size, action_size] M, which is the posterior mean made orthogonal.

    @classmethod
    def init(cls, key: jax.Array, model: WorldModel, step: ScaledTransition) -> Self:
        identity = jnp.eye(len(step.action), dtype=jnp.float32)
        effects = jnp.zeros((len(step.action), len(step.obs)), jnp.float32)
        params = model.init(key, step.obs[:0], step.obs), effects
        learned = ActionModel(params, RMSProp().init(params), jnp.float32(0), jnp.float32(0))
        return cls(learned, RowPosterior.init(len(identity)), identity)

    def update(
        self,
        model: WorldModel,
        settings: ActionMapSettings,
        step: ScaledTransition,
        action: jax.Array,
    ) -> "ActionMap":
        """Learns from `step`, which the unscaled `action` [action_size] has caused."""
        params, optimizer, power, advantage = self.learned
        rate = jnp.maximum(1 / (optimizer.steps + 1.0), _MIN_POWER_RATE)
        power += rate * (jnp.mean(action**2) - power)
        action *= jax.lax.rsqrt(power + 1e-8)
        expected = jnp.sum(self.matrix * action, axis=1)

        def compute_loss(params: tuple) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            offset, _, log_variance = model.apply(params[0], step.obs[:0], step.obs)
            scale = jnp.exp(-0.5 * log_variance)
            basis = _EFFECT_GAIN * params[1] * scale
            residual = (step.obs_delta - offset) * scale - jnp.sum(expected[:, None] * basis, 0)
            return 0.5 * jnp.sum(compute_robust_squares(residual) + log_variance), (basis, residual)

        gradient, (basis, residual) = jax.grad(compute_loss, has_aux=True)(params)
        params, optimizer = apply_annealed_step(params, gradient, optimizer, settings.lr)

        correction, variances = _solve_least_squares(basis, residual)
        posterior, log_likelihood = self.posterior.observe(
            action, expected + correction, variances, settings.drift
        )
        advantage += _ADVANTAGE_RATE * (jnp.mean(log_likelihood[1] - log_likelihood[0]) - advantage)
        mean = jnp.where(advantage > settings.margin, posterior.mean[1], posterior.mean[0])
        matrix = _orthogonalize_matrix(mean + settings.inertia * self.matrix)
        return ActionMap(ActionModel(params, optimizer, power, advantage), posterior, matrix)


def _solve_least_squares(basis: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the change of the effective action that explains `residual` best, and its variances.

    Both `basis` [action_size, obs_size] and `residual` [obs_size] are in units of σ.
    """
    identity = jnp.eye(len(basis), dtype=jnp.float32)
    inverse, _ = invert_precision(identity + compute_gram_matrix(basis) / _MIN_PRECISION)
    inverse /= _MIN_PRECISION
    correction = jnp.sum(inverse * jnp.sum(basis * residual, axis=1), axis=1)
    return correction, jnp.sum(inverse * identity, axis=1)


def _orthogonalize_matrix(matrix: jax.Array) -> jax.Array:
    """Takes one Newton-Schulz step toward an orthogonal matrix, and returns rows of length 1."""

    def normalize_rows(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.sum(x**2, axis=1, keepdims=True) + 1e-12)

    matrix = normalize_rows(matrix)
    return normalize_rows(1.5 * matrix - 0.5 * (compute_gram_matrix(matrix) @ matrix))
