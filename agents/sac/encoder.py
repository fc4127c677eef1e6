"""The encoder: a trunk, which PAD's self-supervised task shares, and one branch per consumer."""

import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

_KERNEL_INIT = nn.initializers.orthogonal(2**0.5)


class Layers(nn.Module):
    """ReLU layers: convolutions on [batch, height, width, channels], or dense on [batch, size].

    Attributes:
      windows: the kernel size and the stride of each layer.
      size: the number of output channels of each layer.
    """

    windows: Sequence[tuple[int, int]]
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for kernel, stride in self.windows:
            x = _extract_patches(x, kernel, stride) if x.ndim > 2 else x
            y = nn.Dense(self.size, kernel_init=_KERNEL_INIT)(x.reshape(-1, x.shape[-1]))
            x = nn.relu(y).reshape(*x.shape[:-1], self.size)
        return x


class Branch(nn.Module):
    """Maps the trunk's output to [batch, features]."""

    layers: Layers
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.layers(x).reshape(len(x), -1)
        return jnp.tanh(nn.LayerNorm()(nn.Dense(self.features)(x)))


def _extract_patches(x: jax.Array, kernel: int, stride: int) -> jax.Array:
    """Returns [batch, rows, columns, kernel² × channels] patches (im2col).

    On a CPU under `vmap`, a matrix product with them is five times faster than XLA's convolution.
    """
    rows, columns = ((n - kernel) // stride + 1 for n in x.shape[1:3])
    if kernel == stride:
        x = x[:, : rows * kernel, : columns * kernel].reshape(len(x), rows, kernel, columns, -1)
        return x.swapaxes(2, 3).reshape(len(x), rows, columns, -1)
    offsets = itertools.product(range(kernel), repeat=2)
    slices = [x[:, i::stride, j::stride][:, :rows, :columns] for i, j in offsets]
    return jnp.concatenate(slices, axis=-1)


def crop_images(images: jax.Array, margin: int, key: jax.Array | None = None) -> jax.Array:
    """Removes `margin` pixels from the height and the width of [batch, height, width, channels].

    Each crop has a random offset, or is centered if `key` is None.
    """
    count, height, width, channels = images.shape
    offsets = jnp.full((count, 2), margin // 2)
    if key is not None:
        offsets = jax.random.randint(key, (count, 2), 0, margin + 1)
    shape = height - margin, width - margin, channels
    crop = jax.vmap(lambda image, offset: jax.lax.dynamic_slice(image, (*offset, 0), shape))
    return crop(images, offsets)
