"""Random keys that are cheap to compile, for tests that do not depend on JAX's random streams.

On a CPU each threefry call compiles to a loop of several kernels. Those take half of the time that
compiling an environment's step takes. These keys use an integer hash, which XLA fuses.
"""

import math

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np


def _hash_integers(values):
    for multiplier in np.uint32([0x85EBCA6B, 0xC2B2AE35]):
        values = (values ^ (values >> 16)) * multiplier
    return values ^ (values >> 16)


def _fold_in(key, data):
    return _hash_integers(key + np.uint32(0x9E3779B9) * (jnp.uint32(data) + 1))


def _make_counters(shape):
    return np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


_HASH_PRNG = jax.extend.random.define_prng_impl(
    key_shape=(2,),  # Brax passes the key's data to threefry.
    seed=lambda seed: _fold_in(np.uint32([1, 2]), seed),
    split=lambda key, shape: _fold_in(key, _make_counters(shape)[..., None]),
    random_bits=lambda key, bit_width, shape: _fold_in(key[0], _make_counters(shape)),
    fold_in=_fold_in,
)


def make_fast_key(seed=0):
    return jax.random.key(seed, impl=_HASH_PRNG)
