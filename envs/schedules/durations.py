"""The distributions p_G of a segment's duration, in ticks."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import MAX_STEPS
from nsbench.envs.schedules.distributions import check_order, parse_pair, sample_log_uniform
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.validation import require_integer, require_real

DurationDistribution = int | Callable[[jax.Array], jax.Array]
"""A fixed duration, or a function from a key to an int32 duration of at least 1."""

_KINDS = ("uniform", "log_uniform", "geometric", "normal")


def parse_duration(raw_value: object) -> DurationDistribution:
    """Parses a scenario's `duration`.

    Args:
      raw_value: an integer, or a table with `uniform = [low, high]`, `log_uniform = [low, high]`,
        `geometric = mean` or `normal = [mean, sd]`. Its optional `min` clips samples from below.
    """
    if isinstance(raw_value, list):
        raise UsageError(f"duration must not be a list. Write {{ uniform = {raw_value} }}.")
    if not isinstance(raw_value, Mapping):
        return _parse_ticks(raw_value)
    table = dict(raw_value)
    minimum = require_integer("duration's min", table.pop("min", 1), 1, MAX_STEPS)
    for kind in table:
        if kind not in _KINDS:
            raise make_unknown_name_error("distribution for duration:", kind, _KINDS)
    if len(table) != 1:
        raise UsageError(f"duration requires exactly one of {', '.join(_KINDS)}.")
    sample = _make_sampler(*table.popitem())
    return lambda key: jnp.clip(jnp.round(sample(key)), minimum, MAX_STEPS).astype(jnp.int32)


def _make_sampler(kind: str, argument: object) -> Callable[[jax.Array], jax.Array]:
    if kind in ("uniform", "log_uniform"):
        low, high = map(_parse_ticks, parse_pair(f"duration: {kind}", "[low, high]", argument))
        check_order(f"duration: {kind}", low, high)
        if kind == "log_uniform":
            return lambda key: sample_log_uniform(key, np.array(low), np.array(high))
        return lambda key: jax.random.randint(key, (), low, high + 1, jnp.int32)
    if kind == "geometric":
        mean = require_real("duration's mean", argument, 1, MAX_STEPS)
        rate = -math.log1p(-1 / mean) if mean > 1 else math.inf
        return lambda key: jnp.ceil(jax.random.exponential(key, dtype=jnp.float32) / rate)
    mean, std = parse_pair("duration: normal", "[mean, sd]", argument)
    mean = require_real("duration's mean", mean, 1, MAX_STEPS)
    std = require_real("duration's sd", std, 0, MAX_STEPS)
    return lambda key: mean + std * jax.random.normal(key, dtype=jnp.float32)


def _parse_ticks(raw_value: object) -> int:
    return require_integer("duration", raw_value, 1, MAX_STEPS)
