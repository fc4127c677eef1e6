"""Linear algebra on small matrices, written so that XLA fuses it into the surrounding step."""

import jax
import jax.numpy as jnp

_MIN_LIBRARY_REDUCTION = 4096  # XLA delegates a sum of this many terms to a library kernel.


def compute_gram_matrix(rows: jax.Array) -> jax.Array:
    """Returns `rows @ rows.T`.

    A small one is a sum, which XLA fuses with its neighbors. The library kernel of jax 0.10.2
    computes that sum incorrectly, so a large one is a matrix product.
    """
    if len(rows) * rows.size >= _MIN_LIBRARY_REDUCTION:
        return rows @ rows.T
    return jnp.sum(rows[:, None] * rows, axis=-1)


def invert_precision(precision: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns Λ⁻¹ and log det Λ for a matrix Λ ⪰ I.

    Uses unrolled Gauss-Jordan elimination, which is faster than LAPACK on a small matrix.
    """
    size = len(precision)
    system = jnp.concatenate([precision, jnp.eye(size, dtype=jnp.float32)], axis=1)
    log_det = jnp.float32(0)
    for k in range(size):
        pivot = jnp.maximum(system[k, k], 1.0)  # Λ ⪰ I, so only rounding can make it smaller.
        row = system[k] / pivot
        system = jnp.where(jnp.arange(size)[:, None] == k, row, system - system[:, k, None] * row)
        log_det += jnp.log(pivot)
    return system[:, size:], log_det


def multiply_cholesky(matrix: jax.Array, x: jax.Array, min_pivot: float) -> jax.Array:
    """Returns Lᵀx, where LLᵀ is the Cholesky factorization of `matrix` ⪰ `min_pivot` · I."""
    entries = []
    for k in range(len(x)):
        column = matrix[k] * jax.lax.rsqrt(jnp.maximum(matrix[k, k], min_pivot))
        entries.append(jnp.sum(column * x))
        matrix -= column[:, None] * column
    return jnp.stack(entries)
