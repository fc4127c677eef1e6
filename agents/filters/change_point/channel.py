"""A channel: one world model and the posterior over its context. docs/context.md derives both."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.linalg import compute_gram_matrix, multiply_cholesky
from nsbench.agents.common.optimizers import RMSProp, RMSPropState, apply_annealed_step
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.common.world_model import WorldModel, compute_residual
from nsbench.agents.filters.hypotheses import Hypotheses
from nsbench.settings import Settings, setting
from nsbench.utils.pytrees import declare_format_1_fields

_CORRELATION_RATE, _MAX_CORRELATION, _MIN_INFORMATION = 1e-3, 0.95, 1e-3


@dataclasses.dataclass(frozen=True)
class ChannelSettings(Settings):
    size: int = setting(4, low=1, high=32)  # The length of z.
    width: int = setting(64, low=1, high=8192)
    temper: float = setting(0.6, low=0, high=1)  # τ, the exponent of each step's likelihood.
    whiten: bool = True  # Whether to remove the lag-1 autocorrelation of the residuals.
    outlier: float = setting(6.0, low=1)  # Each output's residual is limited to this many σ.
    sparsity: float = setting(0.1, low=0)  # The penalty on each active entry of z.
    lr: float = setting(2e-3, low=0)  # The initial learning rate.
    anneal: float = setting(3e3, low=1)  # The learning rate is lr / √(1 + steps / anneal).


@declare_format_1_fields(optimizer="optimiser", autocovariance="products", information="sharpness")
class ChannelParams(NamedTuple):
    """The part of a channel's state that is constant in a frozen agent."""

    params: optax.Params
    optimizer: RMSPropState
    autocovariance: jax.Array  # [2, output_size] Of the residuals, at lags 0 and 1.
    information: Moments  # [size, size] Of ΦᵀΦ/σ², one step's Fisher information about z.


class Channel(NamedTuple):
    learned: ChannelParams
    hypotheses: Hypotheses
    last: jax.Array  # [1 + size, output_size] The last sample of `WorldModel.compute_loss`.

    @classmethod
    def init(cls, key: jax.Array, model: WorldModel, inputs: tuple, hypothesis_count: int) -> Self:
        params = model.init(key, *inputs)
        autocovariance = jnp.zeros((2, model.output_size), jnp.float32).at[0].set(1.0)
        information = Moments.init((model.z_size, model.z_size))
        learned = ChannelParams(params, RMSProp().init(params), autocovariance, information)
        last = jnp.zeros((1 + model.z_size, model.output_size), jnp.float32)
        return cls(learned, Hypotheses.init(hypothesis_count, model.z_size), last)

    def update(
        self,
        model: WorldModel,
        settings: ChannelSettings,
        inputs: tuple[jax.Array, jax.Array],
        y: jax.Array,
        hazard: jax.Array,
        forgetting: jax.Array,
    ) -> tuple["Channel", jax.Array]:
        """Trains the model on one transition, and conditions the posterior on it.

        The model is trained with the z from before the transition. With the z from after it, z
        would learn to encode each step's noise.

        Args:
          model: the channel's world model.
          settings: the channel's settings.
          inputs: the model's inputs.
          y: [output_size] the model's target.
          hazard: the prior probability of a change at this step.
          forgetting: the fraction of the accumulated evidence to discard.

        Returns:
          The new channel, and the model's loss on the transition.
        """
        (params, optimizer, autocovariance, information), z = self.learned, self.hypotheses.z
        (loss, sample), gradient = jax.value_and_grad(model.compute_loss, has_aux=True)(
            params, inputs, y, z, settings.sparsity
        )
        params, optimizer = apply_annealed_step(
            params, gradient, optimizer, settings.lr, settings.anneal
        )

        whitened = sample
        if settings.whiten:
            autocovariance, whitened = self._whiten_sample(sample, z)
        excess = jnp.maximum(jnp.abs(compute_residual(whitened, z)) / settings.outlier, 1)
        evidence = jnp.sqrt(settings.temper) * whitened / excess
        prior = self.hypotheses.add_change_point(hazard).discount_evidence(forgetting)
        information = information.add(compute_gram_matrix(whitened[1:]))
        learned = ChannelParams(params, optimizer, autocovariance, information)
        return Channel(learned, prior.observe(evidence[0], evidence[1:]), sample), loss

    def compute_effect(self, z: jax.Array) -> jax.Array:
        """Returns Lᵀz [size], where LLᵀ is the Cholesky factorization of the mean information.

        Its norm is the root-mean-square effect of `z` on y, in units of σ.
        """
        identity = jnp.eye(len(z), dtype=jnp.float32)
        information = self.learned.information.mean + _MIN_INFORMATION * identity
        return multiply_cholesky(information, z, _MIN_INFORMATION)

    def _whiten_sample(self, sample: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the new autocovariance, and `sample` without its AR(1) component.

        Much of a model's error persists for several steps, and would be mistaken for a context.
        """
        errors = jnp.stack([compute_residual(sample, z), compute_residual(self.last, z)])
        errors, autocovariance = jnp.clip(errors, -3, 3), self.learned.autocovariance
        autocovariance += _CORRELATION_RATE * (errors[0] * errors - autocovariance)
        rho = jnp.clip(autocovariance[1] / (autocovariance[0] + 1e-6), 0, _MAX_CORRELATION)
        return autocovariance, (sample - rho * self.last) * jax.lax.rsqrt(1 - rho**2)
