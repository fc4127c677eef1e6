"""A world model that is linear in the context z: y = m(x) + Φ(x) z + noise of variance σ²(x)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.layers import Linear
from nsbench.agents.common.transition_scaling import ScaledTransition

_MIN_LOG_VARIANCE = -6.0
# Most one-hot outputs are predicted exactly. With a small σ², they would dominate the gradient.
_MIN_FINITE_LOG_VARIANCE = -1.0
_BASIS_GAIN = 0.3  # Φ changes more slowly than m, which keeps z near the scale of its prior.
_ROBUST_LOSS_THRESHOLD = 30.0  # In units of σ². The loss of a larger error is logarithmic.


class WorldModel(nn.Module):
    """Predicts m, Φ and σ² with two hidden layers of `width` units.

    `has_finite_states` selects a higher minimum of σ², for targets that take few values.
    """

    width: int
    output_size: int
    z_size: int
    has_finite_states: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, skip: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns m [output_size], Φ [z_size, output_size] and log σ² [output_size].

        The inputs in `skip` also reach the output layer, so linear effects are learned quickly.
        """
        x = nn.silu(Linear(self.width, name="first")(jnp.concatenate([x, skip])))
        x = jnp.concatenate([nn.silu(Linear(self.width, name="second")(x)), skip])
        small_init = nn.initializers.variance_scaling(0.1**2, "fan_in", "truncated_normal")
        x = Linear(self.output_size * (self.z_size + 2), kernel_init=small_init, name="last")(x)
        x = x.reshape(self.z_size + 2, self.output_size)
        minimum = _MIN_FINITE_LOG_VARIANCE if self.has_finite_states else _MIN_LOG_VARIANCE
        log_variance = minimum + nn.softplus(x[1] - minimum)
        return x[0], _BASIS_GAIN * x[2:], log_variance

    @nn.nowrap
    def compute_loss(
        self, params: optax.Params, inputs: tuple, y: jax.Array, z: jax.Array, sparsity: float = 0.0
    ) -> tuple[jax.Array, jax.Array]:
        """Computes a robust form of -log N(y; m + Φz, σ²), without its constant term.

        Args:
          params: the model's parameters.
          inputs: the arguments of `__call__`.
          y: [output_size] the target.
          z: [z_size] the context.
          sparsity: the weight of a penalty on each row of Φ, which deactivates spare entries of z.

        Returns:
          The loss, and the regression sample [1 + z_size, output_size]. Its rows are y - m and Φ,
          both divided by σ.
        """
        offset, basis, log_variance = self.apply(params, *inputs)
        scale = jnp.exp(-0.5 * log_variance)
        sample = jnp.concatenate([(y - offset)[None], basis]) * scale
        squares = compute_robust_squares(compute_residual(sample, z))
        penalty = jnp.log1p(25 * jnp.sum((basis * jax.lax.stop_gradient(scale)) ** 2, axis=-1))
        return 0.5 * (jnp.sum(squares + log_variance) + sparsity * jnp.sum(penalty)), sample


class WorldModels:
    """A dynamics model, and a reward model of half its width. `params` is the pair of theirs."""

    def __init__(
        self, obs_size: int, width: int, z_size: int, has_finite_states: bool = False
    ) -> None:
        self.dynamics = WorldModel(width, obs_size, z_size, has_finite_states)
        self.reward = WorldModel(max(width // 2, 1), 1, z_size, has_finite_states)

    def init(self, keys: jax.Array, step: ScaledTransition) -> tuple[optax.Params, optax.Params]:
        dynamics = self.dynamics.init(keys[0], *step.dynamics_inputs)
        return dynamics, self.reward.init(keys[1], *step.reward_inputs)

    def compute_losses(self, params: tuple, step: ScaledTransition, z: jax.Array) -> tuple:
        """Returns the scalar losses of the dynamics model and of the reward model."""
        dynamics, _ = self.dynamics.compute_loss(params[0], step.dynamics_inputs, step.obs_delta, z)
        reward, _ = self.reward.compute_loss(params[1], step.reward_inputs, step.reward, z)
        return dynamics, reward

    def compute_errors(self, params: tuple, step: ScaledTransition) -> tuple[jax.Array, jax.Array]:
        """Returns y - m and σ², each [obs_size + 1] with the reward's entry last."""
        obs_delta, _, obs_log_variance = self.dynamics.apply(params[0], *step.dynamics_inputs)
        reward, _, reward_log_variance = self.reward.apply(params[1], *step.reward_inputs)
        errors = jnp.append(step.obs_delta - obs_delta, step.reward - reward)
        return errors, jnp.exp(jnp.append(obs_log_variance, reward_log_variance))


def compute_robust_squares(residual: jax.Array) -> jax.Array:
    """Returns the squares of `residual`, which grow only logarithmically beyond 5.5."""
    squares, limit = residual**2, _ROBUST_LOSS_THRESHOLD
    return jnp.minimum(squares, limit) + limit * jnp.log(jnp.maximum(squares / limit, 1))


def compute_residual(sample: jax.Array, z: jax.Array) -> jax.Array:
    """Returns (y - m - Φz) / σ [output_size], for a sample from `WorldModel.compute_loss`."""
    return sample[0] - jnp.sum(z[:, None] * sample[1:], axis=0)
