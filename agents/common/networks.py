"""Networks and input encodings of the agents that learn from batches. Leading axes are a batch."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.running_statistics import Moments
from nsbench.environment import Spec

_MAX_Z_SCORE = 10.0


class MLP(nn.Module):
    """A multilayer perceptron with orthogonal initialization.

    Attributes:
      hidden: the width of each hidden layer.
      size: the length of the output.
      activation: the nonlinearity after each hidden layer.
      gain: the scale of the output layer's initial weights.
    """

    hidden: Sequence[int]
    size: int
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hidden:
            x = self.activation(nn.Dense(width, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            self.sow("intermediates", "activations", x)
        return nn.Dense(self.size, kernel_init=nn.initializers.orthogonal(self.gain))(x)


def compute_activations(network: nn.Module, params: optax.Params, x: jax.Array) -> list[jax.Array]:
    """Returns [..., width] for each hidden layer of every `MLP` in `network`, at the input `x`."""
    return jax.tree.leaves(network.apply(params, x, mutable="intermediates")[1])


def get_obs_size(spec: Spec) -> int:
    """Returns the length of the vectors that `encode_obs` returns."""
    return sum(spec.states) or spec.obs_shape[0]


def encode_obs(spec: Spec, obs: jax.Array) -> jax.Array:
    """Returns `obs` as [..., obs_size], with each entry of a finite state one-hot encoded."""
    encodings = [nn.one_hot(jnp.int32(obs[..., i]), n) for i, n in enumerate(spec.states)]
    return jnp.concatenate(encodings, axis=-1) if encodings else obs


def encode_action(spec: Spec, action: jax.Array) -> jax.Array:
    """Returns `action` as [..., action_size], one-hot encoded if it is discrete."""
    return nn.one_hot(action, spec.action_size) if spec.discrete else action


def standardize_inputs(moments: Moments, x: jax.Array) -> jax.Array:
    """Returns the z-scores of `x` under `moments`, clipped to ±10."""
    return jnp.clip(moments.normalize(x), -_MAX_Z_SCORE, _MAX_Z_SCORE)


def make_clipped_adam(
    learning_rate: jax.Array | float = 0.0, max_norm: jax.Array | float = 1.0
) -> optax.GradientTransformation:
    """Returns Adam with gradient norm clipping. Its initial state is the same for any arguments."""
    return optax.chain(optax.clip_by_global_norm(max_norm), optax.adam(learning_rate, eps=1e-5))
