"""Linear algebra on small arrays, written so that XLA fuses it into few GPU kernels.

A library call or a `dot_general` is a kernel launch that cannot fuse with its neighbors, and for
these sizes the launch takes longer than the arithmetic.
"""

import jax
import jax.numpy as jnp
import numpy as np

MAX_UNROLLED_SIZE = 32


def multiply_matrices(a: jax.Array | np.ndarray, b: jax.Array | np.ndarray) -> jax.Array:
    """Returns `a @ b` for `a` [..., m, k] and `b` [..., k, n]."""
    return jnp.sum(a[..., :, :, None] * b[..., None, :, :], axis=-2)


def apply_transpose(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a.T @ b` for a matrix `a` of many rows. On a CPU a reduction is much slower."""

    def reduce_rows(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(jnp.expand_dims(a, range(2, b.ndim + 1)) * b[:, None], axis=0)

    return jax.lax.platform_dependent(a, b, cpu=lambda a, b: a.T @ b, default=reduce_rows)


def compute_dot(a: jax.Array, b: jax.Array | np.ndarray) -> jax.Array:
    """Returns the dot products over a last axis of length 3, without a reduction."""
    products = a * b
    return products[..., 0] + products[..., 1] + products[..., 2]


def compute_cross(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the cross products over the last axis, without a concatenation."""
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def solve_augmented(system: jax.Array) -> jax.Array:
    """Returns x with A x = b, for `system` = [A | b] and a positive definite A.

    Up to `MAX_UNROLLED_SIZE` unknowns, it uses Gauss-Jordan elimination, which needs no pivoting
    for such a matrix.
    """
    size = len(system)
    if size > MAX_UNROLLED_SIZE:
        return jax.scipy.linalg.solve(system[:, :size], system[:, size], assume_a="pos")
    for i in range(size):
        pivot_row = system[i, 1:] / system[i, 0]
        eliminated = system[:, 1:] - system[:, :1] * pivot_row
        system = jnp.where(np.arange(size)[:, None] == i, pivot_row, eliminated)
    return system[:, 0]
