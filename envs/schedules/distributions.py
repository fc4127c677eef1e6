"""The distributions p_c from which a segment samples the value of a factor."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.context_encoding import (
    ContextEncoding,
    make_angle_encoding,
    make_one_hot_encoding,
    make_scaled_encoding,
    make_uniform_encoding,
)
from nsbench.envs.factors.binding import Knob
from nsbench.errors import UsageError
from nsbench.registry import Registry
from nsbench.utils.validation import require_real


class ValueDistribution(NamedTuple):
    """A function from a key to a value of a context entry, and that entry's feature encoding."""

    sample: Callable[[jax.Array], jax.Array]
    encoding: ContextEncoding


DISTRIBUTIONS: Registry[Callable[..., ValueDistribution]] = Registry("distribution")


@DISTRIBUTIONS.register("choice")
def make_choice(binding: Knob, raw_values: object, each: bool = False) -> ValueDistribution:
    """Samples one of a list of values. With `each`, samples one for each entry of a vector."""
    values = binding.parse_all(raw_values).astype(np.float32)
    shape = _get_vector_shape(binding, values) if each else ()

    def sample_value(key: jax.Array) -> jax.Array:
        return jnp.asarray(values)[jax.random.randint(key, shape, 0, len(values), jnp.int32)]

    if not each:
        return ValueDistribution(sample_value, make_one_hot_encoding([binding.name], values))
    encoding = make_scaled_encoding([binding.name], np.full(shape, values.mean()), values.std())
    return ValueDistribution(sample_value, encoding)


@DISTRIBUTIONS.register("uniform")
def make_uniform(binding: Knob, raw_bounds: object, each: bool = False) -> ValueDistribution:
    """Samples uniformly from [low, high]. The entries of a vector are independent."""
    low, high = parse_interval(binding, "uniform", raw_bounds, each)
    if (low == high).all():
        return make_choice(binding, [low.tolist()])

    def sample_value(key: jax.Array) -> jax.Array:
        if binding.factor.whole:
            value = jax.random.randint(key, low.shape, np.int32(low), np.int32(high + 1), jnp.int32)
            return value.astype(jnp.float32)
        fraction = jax.random.uniform(key, low.shape, jnp.float32)
        return np.float32(low) + fraction * np.float32(high - low)

    return ValueDistribution(sample_value, make_interval_encoding(binding, low, high))


@DISTRIBUTIONS.register("log_uniform")
def make_log_uniform(binding: Knob, raw_bounds: object, each: bool = False) -> ValueDistribution:
    """Samples from [low, high] with a uniform logarithm. Entries of a vector are independent."""
    low, high = parse_interval(binding, "log_uniform", raw_bounds, each)
    if binding.factor.whole or np.any(low <= 0):
        raise UsageError(
            f"{binding.name}: log_uniform requires a real-valued factor and positive bounds, "
            f"got {raw_bounds!r}."
        )
    if (low == high).all():
        return make_choice(binding, [low.tolist()])
    log_ratio = np.where(high > low, np.log(high / low), 1)
    mean = np.where(high > low, (high - low) / log_ratio, low)
    std = np.sqrt(np.maximum(mean * (low + high) / 2 - mean**2, 0))
    encoding = make_scaled_encoding([binding.name], mean, std)
    return ValueDistribution(lambda key: sample_log_uniform(key, low, high), encoding)


def sample_log_uniform(key: jax.Array, low: np.ndarray, high: np.ndarray) -> jax.Array:
    """Returns a float32 sample with the shape of the positive bounds `low` and `high`."""
    fraction = jax.random.uniform(key, low.shape, jnp.float32)
    value = np.float32(low) * jnp.exp(fraction * np.float32(np.log(high / low)))
    return jnp.minimum(value, np.float32(high))


@DISTRIBUTIONS.register("shuffle")
def make_shuffle(binding: Knob, raw_vector: object) -> ValueDistribution:
    """Samples a permutation of a vector's entries. `true` means the vector 0, 1, 2, ..."""
    vector = binding.neutral if raw_vector is True else binding.parse(raw_vector)
    if not vector.ndim or not np.ptp(np.nan_to_num(vector)):
        raise UsageError(f"{binding.name}: shuffle requires a vector with different entries.")
    binding.check_axes(range(binding.size))
    mean = np.full(binding.size, vector.mean())
    encoding = make_scaled_encoding([binding.name], mean, vector.std())
    return ValueDistribution(lambda key: jax.random.permutation(key, jnp.float32(vector)), encoding)


@DISTRIBUTIONS.register("ring")
def make_ring(binding: Knob, raw_radii: object) -> ValueDistribution:
    """Samples a point in the plane, with a uniform angle and a uniform radius in [low, high]."""
    name, size = binding.name, binding.size
    if not binding.factor.vector or binding.factor.whole or size < 2 or binding.low >= 0:
        raise UsageError(f"{name}: ring requires a factor whose value is a point in the plane.")
    binding.check_axes((0, 1))
    max_radius = min(-binding.low, binding.high)
    radii = parse_pair(f"{name}: ring", "[low, high]", raw_radii)
    low, high = (require_real(f"{name}'s radius", radius, 0, max_radius) for radius in radii)
    check_order(f"{name}: ring", low, high)

    def sample_value(key: jax.Array) -> jax.Array:
        fraction, turns = jax.random.uniform(key, (2,), jnp.float32)
        direction = jnp.stack([jnp.cos(math.tau * turns), jnp.sin(math.tau * turns)])
        return jnp.pad((low + fraction * (high - low)) * direction, (0, size - 2))

    std = math.sqrt((low**2 + low * high + high**2) / 6)
    return ValueDistribution(sample_value, make_scaled_encoding([name], np.zeros(size), std))


def parse_endpoints(binding: Knob, kind: str, raw_pair: object, each: bool = False) -> np.ndarray:
    """Validates the two finite values between which a factor varies.

    Args:
      binding: the context entry.
      kind: the name of the distribution or schedule, for error messages.
      raw_pair: the scenario's list of two values.
      each: whether to repeat two scalars for each entry of the factor's vector.

    Returns:
      The endpoints, with shape [2] or [2, binding.size].
    """
    if binding.factor.permutation:
        raise UsageError(f"{binding.name} is a permutation: use choice or shuffle, not {kind}.")
    values = binding.parse_all(parse_pair(f"{binding.name}: {kind}", "two endpoints", raw_pair))
    if np.isinf(values).any():
        raise UsageError(f"{binding.name}: {kind} requires finite endpoints, got {raw_pair!r}.")
    return np.tile(values, (*_get_vector_shape(binding, values), 1)).T if each else values


def parse_interval(binding: Knob, kind: str, raw_pair: object, each: bool = False) -> np.ndarray:
    """Returns the result of `parse_endpoints`, and requires the lower endpoint to be first."""
    low, high = endpoints = parse_endpoints(binding, kind, raw_pair, each)
    check_order(f"{binding.name}: {kind}", low, high)
    return endpoints


def make_interval_encoding(binding: Knob, low: np.ndarray, high: np.ndarray) -> ContextEncoding:
    """Returns the encoding that standardizes a value that is uniform between two endpoints."""
    if binding.factor.angle and not low.ndim:
        return make_angle_encoding(binding.name)
    return make_uniform_encoding([binding.name], low, high)


def parse_pair(label: str, expected: str, raw_pair: object) -> list[Any]:
    """Returns `raw_pair` if it is a list of length 2. `label` and `expected` are for the error."""
    if not isinstance(raw_pair, list) or len(raw_pair) != 2:
        raise UsageError(f"{label} requires {expected}, got {raw_pair!r}.")
    return raw_pair


def check_order(label: str, low: float | np.ndarray, high: float | np.ndarray) -> None:
    """Raises UsageError if any entry of `low` exceeds that of `high`."""
    if np.any(low > high):
        raise UsageError(f"{label} requires low <= high, got low = {low} and high = {high}.")


def _get_vector_shape(binding: Knob, scalars: np.ndarray) -> tuple[int]:
    """Returns the shape of the factor's vector, if each entry can take any of `scalars`."""
    if not binding.size or scalars.ndim > 1 or np.isinf(scalars).any():
        raise UsageError(f"{binding.name}: each = true needs a vector factor and finite scalars.")
    binding.check_axes(range(binding.size))
    return (binding.size,)
