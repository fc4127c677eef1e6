"""The architecture of a learner's actor and critic. The learner adds the output layers."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from nsbench.agents.common.layers import init_sparse_uniform, keep_random_inputs
from nsbench.agents.parts.part import Part
from nsbench.registry import Registry
from nsbench.settings import Settings, setting

LayerFunction = Callable[[int, jax.Array], jax.Array]


class Network(Part):
    """Hidden layers with ReLU activations. A subclass overrides what differs.

    `activate` and `compute_features` run inside a compact Flax module, so they may create modules
    with parameters. The update rule trains those, and transformations do not see them.

    Attributes:
      width: the learner's setting `width`.
      hidden_sizes: the number of units in each hidden layer. The default is two of `width`.
    """

    def __init__(self, width: int, settings: Settings | None = None) -> None:
        super().__init__(settings)
        self.width = width

    @property
    def hidden_sizes(self) -> Sequence[int]:
        return self.width, self.width

    def init_kernel(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """Returns the initial kernel [fan_in, size] of a hidden or output layer. Biases are 0."""
        return nn.initializers.lecun_normal()(key, shape, jnp.float32)

    def adjust_kernels(self, key: jax.Array, kernels: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Changes the initial kernels [fan_in, size] of the actor and the critic jointly."""
        return kernels

    def activate(self, x: jax.Array) -> jax.Array:
        """Maps a hidden layer's preactivations [size] to its activations [size]."""
        return nn.relu(x)

    def compute_features(self, x: jax.Array, apply_layer: LayerFunction) -> jax.Array:
        """Returns the input of the output layer.

        Args:
          x: [input_size] the network's input.
          apply_layer: `apply_layer(index, x)` applies the affine map of hidden layer `index`,
            then `activate`, and then the conditioning. It must be called once for each layer.
        """
        for index in range(len(self.hidden_sizes)):
            x = apply_layer(index, x)
        return x


NETWORKS: Registry[type[Network]] = Registry("network")


@dataclasses.dataclass(frozen=True)
class DepthSettings(Settings):
    depth: int = setting(2, low=1, high=64)  # The number of hidden layers.


class _UniformNetwork(Network):
    """A network with `depth` hidden layers of equal width."""

    defaults = DepthSettings()

    @property
    def hidden_sizes(self) -> Sequence[int]:
        return (self.width,) * self.settings.depth


@NETWORKS.register("penultimate_norm")
class PenultimateNormNetwork(_UniformNetwork):
    """AVG's: orthogonal kernels, leaky ReLU, and a last hidden layer scaled to unit length."""

    def init_kernel(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return nn.initializers.orthogonal()(key, shape, jnp.float32)

    def activate(self, x: jax.Array) -> jax.Array:
        return nn.leaky_relu(x)

    def compute_features(self, x: jax.Array, apply_layer: LayerFunction) -> jax.Array:
        x = super().compute_features(x, apply_layer)
        return x * jax.lax.rsqrt(jnp.sum(x**2) + 1e-20)


@NETWORKS.register("layer_norm")
class LayerNormNetwork(_UniformNetwork):
    """Stream AC's: 90% of each unit's weights start at 0; parameter-free LayerNorm; leaky ReLU."""

    def init_kernel(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return init_sparse_uniform(key, shape, jnp.float32)

    def activate(self, x: jax.Array) -> jax.Array:
        return nn.leaky_relu(jax.nn.standardize(x, epsilon=1e-5))


@dataclasses.dataclass(frozen=True)
class ERKSettings(DepthSettings):
    sparsity_percent: int = setting(95, low=0, high=99)  # Of the actor and the critic together.


@NETWORKS.register("layer_norm_erk")
class ERKNetwork(LayerNormNetwork):
    """The 2026 Stream AC's: `layer_norm`, with a sparsity that is higher in larger layers."""

    defaults = ERKSettings()

    def init_kernel(self, key: jax.Array, shape: tuple[int, int]) -> jax.Array:
        return jax.random.uniform(key, shape, jnp.float32, -1, 1) / shape[0] ** 0.5

    def adjust_kernels(self, key: jax.Array, kernels: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Unlike in the reference code, each unit keeps at least one weight."""
        shapes = [kernel.shape for kernel in kernels]
        densities = compute_erk_densities(shapes, 1 - self.settings.sparsity_percent / 100)
        keys = jax.random.split(key, len(kernels))
        return [
            keep_random_inputs(key, kernel, max(int(density * len(kernel)), 1))
            for key, kernel, density in zip(keys, kernels, densities, strict=True)
        ]


def compute_erk_densities(shapes: Sequence[tuple[int, ...]], density: float) -> list[float]:
    """Returns min(1, c · (fan_in + size) / (fan_in · size)) for each of the kernels' `shapes`.

    This is the Erdős-Rényi allocation, with the c at which `density` of all weights are nonzero.
    """
    weight_count = density * sum(map(math.prod, shapes))
    fan_sum = sum(map(sum, shapes))
    # The kernels become dense in this order, and each dense one leaves more weights to the others.
    for shape in sorted(shapes, key=lambda shape: math.prod(shape) / sum(shape)):
        scale = weight_count / fan_sum
        if scale * sum(shape) < math.prod(shape):
            return [min(scale * sum(shape) / math.prod(shape), 1.0) for shape in shapes]
        weight_count, fan_sum = weight_count - math.prod(shape), fan_sum - sum(shape)
    return [1.0] * len(shapes)
