"""Expands settings with several values into trials, by grid search and random search."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import Any

from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.utils.validation import require_integer, require_real

MAX_TRIALS = 10_000
DISTRIBUTIONS = ("uniform", "log_uniform")


def generate_trials(
    settings: Mapping[str, Any], defaults: Mapping[str, object], sample_count: int
) -> list[dict[str, Any]]:
    """Returns the settings of each trial.

    Args:
      settings: by name, a value, a list of values, or a distribution such as {"uniform": [0, 1]}.
      defaults: the agent's flattened default settings, which determine the types.
      sample_count: the number of draws from the distributions. Each is combined with every point
        of the grid.
    """
    for name in settings:  # An unknown distribution has been parsed as a table of settings.
        setting, _, kind = name.rpartition(".")
        if isinstance(defaults.get(setting), int | float):
            raise make_unknown_name_error(f"distribution of {setting}:", kind, DISTRIBUTIONS)
    sampled = {name: value for name, value in settings.items() if isinstance(value, Mapping)}
    grid = {n: _list_values(v, defaults.get(n)) for n, v in settings.items() if n not in sampled}
    if empty := [name for name, values in grid.items() if not values]:
        raise UsageError(f"{empty[0]} is an empty list.")
    draws = range(sample_count if sampled else 1)
    if (count := math.prod(map(len, grid.values())) * len(draws)) > MAX_TRIALS:
        raise UsageError(f"the search has {count:,} trials, and the limit is {MAX_TRIALS:,}.")
    return [
        dict(zip(grid, values, strict=True))
        | {name: _sample_value(name, x, i, defaults.get(name)) for name, x in sampled.items()}
        for i in draws
        for values in itertools.product(*grid.values())
    ]


def _list_values(value: object, default: object) -> list[object]:
    """Returns the grid of one setting. For a tuple setting, only a nested list is a grid."""
    if not isinstance(value, list):
        return [value]
    if not isinstance(default, tuple):
        return value
    is_nested = value and all(isinstance(item, list | tuple) for item in value)
    return [tuple(item) for item in value] if is_nested else [tuple(value)]


def _sample_value(name: str, distribution: Mapping[str, Any], index: int, default: object) -> float:
    """Returns a draw that depends only on `name` and `index`, so more samples only add trials."""
    ((kind, bounds),) = distribution.items()
    if not isinstance(bounds, list) or len(bounds) != 2:
        raise UsageError(f"{name} must have the form {{ {kind} = [low, high] }}, got {bounds!r}.")
    is_integer = type(default) is int
    require_number = require_integer if is_integer else require_real
    low = require_number(f"the lower bound of {name}", bounds[0])
    high = require_number(f"the upper bound of {name}", bounds[1], low)
    if kind == "log_uniform" and low <= 0:
        raise UsageError(f"the lower bound of {name} must be above 0 for log_uniform, got {low}.")
    quantile = int.from_bytes(hashlib.sha256(f"{name} {index}".encode()).digest()[:6]) / 2**48
    if is_integer:  # The integer n represents the interval [n, n + 1).
        high += 1
    value = low + quantile * (high - low) if kind == "uniform" else low * (high / low) ** quantile
    if is_integer:
        return math.floor(value)
    # For short labels, round to three digits of the value, or of the range if that is smaller.
    scale = min(abs(value), high - low)
    return min(max(round(value, 2 - math.floor(math.log10(scale))), low), high) if scale else value
