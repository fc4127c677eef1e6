"""Packs a pytree losslessly into one uint32 array."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.utils.pytrees import check_same_shapes, is_key

_WORD_BYTES = 4
_SCALAR_TYPES = {"f": float, "i": int, "u": int}  # By `dtype.kind`.


class Packing:
    """The layout of trees with the shapes and types of `shape_tree`. Each leaf starts a word.

    Attributes:
      byte_count: the size of a packed tree.
    """

    def __init__(self, shape_tree: Any) -> None:
        self._shape_tree, leaves = shape_tree, jax.tree.leaves(shape_tree)
        self._structure: Any = jax.tree.structure(shape_tree)
        self._is_key = [is_key(leaf) for leaf in leaves]
        self._arrays = jax.eval_shape(lambda leaves: list(map(_to_array, leaves)), leaves)
        sizes = (math.ceil(x.size * x.dtype.itemsize / _WORD_BYTES) for x in self._arrays)
        self._offsets = list(itertools.accumulate(sizes, initial=0))
        self.byte_count = _WORD_BYTES * self._offsets[-1]
        self._record_dtype = np.dtype(
            {
                "names": [str(index) for index in range(len(leaves))],
                "formats": [(x.dtype, x.shape) for x in self._arrays],
                "offsets": [_WORD_BYTES * offset for offset in self._offsets[:-1]],
                "itemsize": self.byte_count,
            }
        )

    def pack_tree(self, tree: Any) -> jax.Array:
        check_same_shapes(self._shape_tree, tree)  # Or `unpack_words` would misread the bits.
        words = [_to_words(_to_array(leaf)) for leaf in jax.tree.leaves(tree)]
        return jnp.concatenate([jnp.zeros(0, jnp.uint32), *words])

    def unpack_words(self, words: jax.Array) -> Any:
        """Inverts `pack_tree` in JAX."""
        leaves = []
        for index, x in enumerate(self._arrays):
            start, stop = self._offsets[index : index + 2]
            leaf = words[start:stop].view(x.dtype)[: x.size].reshape(x.shape)
            leaves.append(jax.random.wrap_key_data(leaf) if self._is_key[index] else leaf)
        return self._structure.unflatten(leaves)

    def unpack_bytes(self, data: bytes) -> Any:
        """Inverts `pack_tree` on the host, into Python scalars and new, writable NumPy arrays."""
        return self._structure.unflatten(np.ndarray((), self._record_dtype, bytearray(data)).item())

    def unpack_rows(self, words: np.ndarray) -> Any:
        """Inverts `pack_tree` for each row of `words` [batch_size, words], into new NumPy arrays.

        A leaf that is a scalar in each row gets the dtype of a Python scalar, such as float64.
        """
        rows = np.ascontiguousarray(words).view(self._record_dtype)[:, 0]
        leaves = (rows[str(index)] for index in range(len(self._arrays)))
        return self._structure.unflatten(
            x.astype(_SCALAR_TYPES.get(x.dtype.kind, x.dtype) if x.ndim == 1 else x.dtype)
            for x in leaves
        )


def _to_array(leaf: Any) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _to_words(array: jax.Array) -> jax.Array:
    padding = -array.size % max(_WORD_BYTES // array.dtype.itemsize, 1)
    return jnp.pad(array.ravel(), (0, padding)).view(jnp.uint32)
