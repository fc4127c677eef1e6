"""Smooths a context estimate, whose jitter would otherwise dominate the TD error."""

import jax
import jax.numpy as jnp

_MIN_UPDATE_RATE = 0.003


def update_belief(belief: jax.Array, estimate: jax.Array, steady: float) -> jax.Array:
    """Moves `belief` toward `estimate`, and all the way if their distance is at least `steady`."""
    delta = estimate - belief
    return belief + delta * jnp.clip(jnp.sum(delta**2) / steady**2, _MIN_UPDATE_RATE, 1)
