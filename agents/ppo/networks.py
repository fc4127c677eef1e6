"""PPO's actor, for continuous and for discrete actions. Leading axes are batch axes."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from nsbench.agents.common.distributions import compute_gaussian_entropy
from nsbench.agents.common.networks import MLP
from nsbench.environment import Spec


class Gaussian(NamedTuple):
    """A diagonal Gaussian over the last axis."""

    mode: jax.Array
    log_std: jax.Array

    @property
    def entropy(self) -> jax.Array:
        return compute_gaussian_entropy(self.log_std)

    def sample_action(self, key: jax.Array) -> jax.Array:
        return self.mode + jnp.exp(self.log_std) * jax.random.normal(key, self.mode.shape)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(action, self.mode, jnp.exp(self.log_std)).sum(axis=-1)


class Categorical(NamedTuple):
    """A categorical distribution over the last axis."""

    log_probs: jax.Array

    @property
    def mode(self) -> jax.Array:
        return jnp.argmax(self.log_probs, axis=-1)

    @property
    def entropy(self) -> jax.Array:
        return -jnp.sum(jnp.exp(self.log_probs) * self.log_probs, axis=-1)

    def sample_action(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.sum(self.log_probs * nn.one_hot(action, self.log_probs.shape[-1]), axis=-1)


class Actor(nn.Module):
    spec: Spec
    width: int

    @nn.compact
    def __call__(self, inputs: jax.Array, initial_std: float = 1.0) -> Gaussian | Categorical:
        """Returns the action distribution. Only `init` reads `initial_std`."""
        size = self.spec.action_size
        outputs = MLP((self.width, self.width), size, nn.tanh, gain=0.01)(inputs)
        if self.spec.discrete:
            return Categorical(nn.log_softmax(outputs))
        log_std = self.param("log_deviation", lambda _: jnp.full(size, jnp.log(initial_std)))
        return Gaussian(outputs, jnp.broadcast_to(log_std, outputs.shape))
