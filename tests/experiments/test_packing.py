import jax
import jax.numpy as jnp
import numpy as np

from nsbench.experiments.gymnasium_adapter.packing import Packing
from nsbench.utils import pytrees

TREE = {
    "bool_scalar": np.array(True),
    "bool_vector": np.array([True, False, True, True, False]),
    "empty": np.zeros((2, 0), np.float32),
    "float16": np.array([1.5, -2, 3], np.float16),
    "float32": np.array([[np.nan, -0.0], [1e-42, -np.inf]], np.float32),
    "image": np.arange(249, 255, dtype=np.uint8).reshape(2, 3),
    "int32": np.array(-7, np.int32),
    "length_one": np.array([4], np.int32),
}


def describe_leaves(arrays):
    return {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in arrays.items()}


def test_packing_round_trip_preserves_every_bit():
    tree = TREE | {"key": jax.random.split(jax.random.key(5))}
    packing = Packing(tree)
    unpacked = jax.jit(packing.unpack_words)(jax.jit(packing.pack_tree)(tree))
    assert pytrees.is_key(unpacked["key"]) and unpacked["empty"].shape == (2, 0)
    assert describe_leaves(pytrees.to_arrays(unpacked)) == describe_leaves(pytrees.to_arrays(tree))


def test_packing_unpack_bytes_returns_python_scalars_and_exact_arrays():
    packing = Packing(TREE | {"bfloat16": jnp.bfloat16(0.5)})
    words = jax.jit(packing.pack_tree)(TREE | {"bfloat16": jnp.bfloat16(0.5)})
    unpacked = packing.unpack_bytes(np.asarray(words).tobytes())
    scalars = [unpacked.pop(name) for name in ("bool_scalar", "int32", "bfloat16")]
    assert [(type(x), x) for x in scalars] == [(bool, True), (int, -7), (float, 0.5)]
    assert describe_leaves(unpacked) == describe_leaves({n: x for n, x in TREE.items() if x.ndim})
