"""Probability distributions. The last axis of an action indexes its entries."""

import math

import jax
import jax.numpy as jnp

_STUDENT_DOF = 5.0


def compute_gaussian_entropy(log_std: jax.Array) -> jax.Array:
    """Returns the entropy [...] for log standard deviations [..., action_size]."""
    return jnp.sum(log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)


def compute_gaussian_log_density(x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
    """Returns log N(x; mean, std²) without its constant term, summed over the last axis."""
    return jnp.sum(-0.5 * ((x - mean) / std) ** 2 - jnp.log(std), axis=-1)


def sample_squashed_gaussian(
    mean: jax.Array, log_variance: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Draws a reparameterized sample of a tanh-squashed Gaussian.

    Args:
      mean: [action_size] the mean before squashing.
      log_variance: [action_size] the log variance before squashing.
      noise: [action_size] a standard normal sample.

    Returns:
      The action tanh(mean + std · noise), and its scalar log density.
    """
    sample = mean + jnp.exp(0.5 * log_variance) * noise
    log_density = -0.5 * (noise**2 + log_variance + math.log(2 * math.pi))
    # This form of log(1 - tanh²) remains finite where tanh rounds to ±1.
    log_jacobian = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
    return jnp.tanh(sample), jnp.sum(log_density - log_jacobian)


def compute_student_deviance(distance: jax.Array, size: int) -> jax.Array:
    """Returns -2 log p of a Student's t distribution in `size` dimensions, without its constant.

    `distance` is the squared Mahalanobis distance of the sample.
    """
    return (_STUDENT_DOF + size) * jnp.log1p(distance / _STUDENT_DOF)
