"""Infers the reward function, and encodes it as a unit vector. See docs/context-ac.md.

The model is r = (1 + g z₀) m(x) + Σₖ zₖ Φₖ(x) + noise, and z ~ N(0, I) is redrawn at each change.
Through z₀, it explains a reversed reward before it has been trained on one.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.linalg import multiply_cholesky
from nsbench.agents.common.optimizers import RMSProp, RMSPropState, apply_annealed_step
from nsbench.agents.common.world_model import WorldModel, compute_residual, compute_robust_squares
from nsbench.agents.filters.hypotheses import Hypotheses
from nsbench.settings import Settings, setting

_MIN_MOMENT_RATE = 1e-4
# Added to the variances of m and of each Φₖ. An unpredictable reward then has the code (1, 0, ...).
_OFFSET_RIDGE, _BASIS_RIDGE = 1e-2, 1e-5


@dataclasses.dataclass(frozen=True)
class RewardCodeSettings(Settings):
    size: int = setting(4, low=1, high=32)  # The length of z, and of the code.
    width: int = setting(32, low=1, high=8192)
    lr: float = setting(1e-3, low=0)  # The initial learning rate.
    scale_std: float = setting(0.3, low=0)  # g, the prior standard deviation of m's coefficient.
    forgetting: float = setting(3e-3, low=0, high=0.5)  # The fraction of the evidence, per step.


class RewardModel(NamedTuple):
    """The part of the state that is constant in a frozen agent."""

    params: optax.Params
    optimizer: RMSPropState
    mean: jax.Array  # [size] The moving average of (m, Φ).
    covariance: jax.Array  # [size, size] Its moving covariance.


class RewardCode(NamedTuple):
    learned: RewardModel
    hypotheses: Hypotheses

    @classmethod
    def init(cls, key: jax.Array, model: WorldModel, inputs: tuple, hypothesis_count: int) -> Self:
        params, size = model.init(key, *inputs), model.z_size + 1
        mean, covariance = jnp.zeros(size, jnp.float32), jnp.zeros((size, size), jnp.float32)
        learned = RewardModel(params, RMSProp().init(params), mean, covariance)
        return cls(learned, Hypotheses.init(hypothesis_count, size))

    def update(
        self,
        model: WorldModel,
        settings: RewardCodeSettings,
        inputs: tuple[jax.Array, jax.Array],
        reward: jax.Array,
        mean_reward: jax.Array,
        hazard: float,
    ) -> tuple["RewardCode", jax.Array]:
        """Trains the model with the z from before a transition, and conditions z on it.

        Args:
          model: predicts m - `mean_reward`, Φ and σ².
          settings: the reward code's settings.
          inputs: the model's inputs.
          reward: the scalar reward, which is scaled but not centered.
          mean_reward: its mean over all steps.
          hazard: the prior probability of a change at this step.

        Returns:
          The new state, and the code [size].
        """
        params, optimizer, mean, covariance = self.learned
        is_offset = jnp.arange(len(mean)) == 0
        prior_std = jnp.where(is_offset, settings.scale_std, 1)

        def compute_loss(params: optax.Params) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            offset, basis, log_variance = model.apply(params, *inputs)
            functions = jnp.append(offset + mean_reward, basis)
            sample = jnp.append(reward - functions[0], prior_std * functions)[:, None]
            sample *= jnp.exp(-0.5 * log_variance)
            squares = compute_robust_squares(compute_residual(sample, self.hypotheses.z))
            return 0.5 * jnp.sum(squares + log_variance), (functions, sample)

        gradient, (functions, sample) = jax.grad(compute_loss, has_aux=True)(params)
        params, optimizer = apply_annealed_step(params, gradient, optimizer, settings.lr)

        # If forgetting moved z toward 0, the model would follow, and a regime's code would drift.
        prior = self.hypotheses.add_change_point(jnp.float32(hazard))
        prior = prior.discount_evidence(jnp.float32(settings.forgetting))._replace(mean=prior.mean)
        hypotheses = prior.observe(sample[0], sample[1:])

        rate, error = jnp.maximum(1 / optimizer.steps, _MIN_MOMENT_RATE), functions - mean
        mean += rate * error
        covariance += rate * ((1 - rate) * error[:, None] * error - covariance)
        ridge = jnp.diag(jnp.where(is_offset, _OFFSET_RIDGE, _BASIS_RIDGE))
        coefficients = is_offset + prior_std * hypotheses.z
        effect = multiply_cholesky(covariance + ridge, coefficients, _BASIS_RIDGE)
        code = effect * jax.lax.rsqrt(jnp.sum(effect**2) + 1e-12)
        return RewardCode(RewardModel(params, optimizer, mean, covariance), hypotheses), code
