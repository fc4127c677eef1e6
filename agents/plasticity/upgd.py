"""Utility-based perturbed gradient descent (UPGD; Elsayed and Mahmood 2024)."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.common.layers import compute_outer_kernel
from nsbench.agents.parts.layers import Layer, Layers
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep, Transform
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting

_MIN_MAX_UTILITY = 1e-30  # Applies while no weight has a positive utility.
_MIN_BLOCKED_SIZE, _BLOCK_COUNT = 4096, 16


@dataclasses.dataclass(frozen=True)
class UPGDSettings(Settings):
    """The settings of UPGD.

    The reference code multiplies its weight decay and its noise, both 1e-3, by the step size. The
    update rules have no comparable step size, so these two settings are the products themselves.

    Attributes:
      utility_decay: β, the decay of the utility's moving average.
      weight_decay: the fraction of each weight that a step removes.
      noise: the standard deviation of the perturbation of each step.
    """

    utility_decay: float = setting(0.999, low=0, high=1)
    weight_decay: float = setting(1e-6, low=0, high=1)
    noise: float = setting(1e-6, low=0)


@TRANSFORMS.register("upgd")
class UPGD(Transform):
    """Scales each weight's update and noise down by its utility, the moving average of -g·w.

    As in the authors' adaptive variant, the scale multiplies the update rule's step rather than the
    gradient. The state is the utility, in the shape of the layers.
    """

    defaults = UPGDSettings()

    def init(self, key: jax.Array, layers: Layers) -> Layers:
        return optax.tree.zeros_like(layers)

    def apply(self, state: Layers, step: NetworkStep) -> tuple[Layers, NetworkStep]:
        if step.cleared_units is not None:
            raise UsageError(
                "upgd must precede redo and continual_backprop in transforms, because it would "
                "scale their resets as part of the update."
            )
        settings = self.settings
        samples = jax.tree.map(lambda g, w: -g * w, step.gradient, step.old_layers)
        utilities = optax.tree.update_moment(samples, state, settings.utility_decay, 1)
        maxima = map(_compute_maximum, jax.tree.leaves(utilities))
        scale = 0.5 / functools.reduce(jnp.maximum, maxima, jnp.float32(_MIN_MAX_UTILITY))

        def update_weights(
            old: jax.Array, proposed: jax.Array, utility: jax.Array, noise: jax.Array
        ) -> jax.Array:
            gate = 1 - jnp.tanh(scale * utility)  # It equals 2 (1 - sigmoid(u / max u)).
            return old + (gate * (proposed - old + noise) - settings.weight_decay * old)

        noise = _sample_factored_noise(step.key, step.layers, settings.noise)
        layers = jax.tree.map(update_weights, step.old_layers, step.layers, utilities, noise)
        return utilities, step._replace(layers=layers)


def _compute_maximum(x: jax.Array) -> jax.Array:
    """Returns `x.max()`. XLA vectorizes an elementwise maximum on a CPU, but not a reduction."""
    if x.size < _MIN_BLOCKED_SIZE:
        return x.max()
    rows = math.ceil(len(x) / _BLOCK_COUNT)
    blocks = [x[start : start + rows] for start in range(0, len(x) - rows, rows)]
    return functools.reduce(jnp.maximum, blocks, x[-rows:]).max()


def _sample_factored_noise(key: jax.Array, layers: Layers, std: jax.Array | float) -> Layers:
    """Returns noise in the shape of `layers`, whose entries are uncorrelated and each ±`std`.

    A layer's noise is the outer product of two vectors of random signs, with the bias as one more
    row. Its sum over steps tends to that of the paper's independent normal samples, which would
    cost many times as much as the update.
    """
    sizes = [size for layer in layers for size in (layer.fan_in + 1, layer.bias.size)]
    *split_indices, total = itertools.accumulate(sizes)
    words = jax.random.bits(key, (math.ceil(total / 32),), jnp.uint32)
    bits = jnp.unpackbits(words.view(jnp.uint8), count=total)
    signs = jnp.split(2 * bits.astype(jnp.float32) - 1, split_indices)
    noise = []
    for rows, columns in zip(signs[::2], signs[1::2], strict=True):
        columns = std * columns
        kernel = compute_outer_kernel(rows[:-1], columns)  # Its longer axis is last.
        kernel = kernel if kernel.shape[1] == len(columns) else kernel.T
        noise.append(Layer(kernel, rows[-1] * columns))
    return tuple(noise)
