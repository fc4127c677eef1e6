"""The action distributions of the actor-critics with eligibility traces.

A policy is a function of the actor's `outputs`, and draws an action from `noise` [action_size]. A
noise of 0 gives the mean or greedy action.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from nsbench.agents.common import distributions


class GaussianPolicy:
    """A diagonal Gaussian with a softplus standard deviation, whose samples are clipped to ±1."""

    draw_noise = staticmethod(jax.random.normal)

    def get_action(self, outputs: jax.Array, noise: jax.Array) -> jax.Array:
        mean, std = get_mean_and_std(outputs)
        return jnp.clip(mean + std * noise, -1, 1)

    def evaluate_action(self, outputs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the log density of the unclipped sample, and the entropy."""
        mean, std = get_mean_and_std(outputs)
        sample = jax.lax.stop_gradient(mean + std * noise)
        log_prob = distributions.compute_gaussian_log_density(sample, mean, std)
        return log_prob, distributions.compute_gaussian_entropy(jnp.log(std))


class CategoricalPolicy:
    """A softmax of the logits in `outputs`, which is sampled by the Gumbel-max trick."""

    draw_noise = staticmethod(jax.random.gumbel)

    def get_action(self, outputs: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.argmax(outputs + noise).astype(jnp.int32)

    def evaluate_action(self, outputs: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the log probability of the action, and the entropy."""
        log_probs = nn.log_softmax(outputs)
        is_taken = jnp.arange(len(outputs)) == self.get_action(outputs, noise)
        return jnp.sum(is_taken * log_probs), -jnp.sum(jnp.exp(log_probs) * log_probs)


def get_mean_and_std(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits the actor's `outputs` [2 · action_size] into a Gaussian's parameters."""
    mean, raw_std = jnp.split(outputs, 2)
    return mean, nn.softplus(raw_std) + 1e-6
