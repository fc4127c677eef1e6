"""Compares two probes with tolerances. It imports no JAX."""

from typing import NamedTuple

import numpy as np

from nsbench.storage.probe import INTERVAL_COLUMNS, ROLLOUT_COLUMNS, Probe


class _Tolerances(NamedTuple):
    median_error: float  # Bounds small errors that affect most steps.
    rollout_error: float  # Above it, a rollout is an outlier.


_EXACT = _Tolerances(2e-5, 1e-3)
# For images, in which rounding can flip the pixels on an edge, and for two different engines.
_APPROXIMATE = _Tolerances(2e-4, 1e-2)
_MAX_OUTLIERS = 1  # Rounding can move one rollout across a discontinuity. Each regime has three.
_MAX_INTERVAL_ERROR = 1e-3


def find_probe_difference(first: Probe, second: Probe) -> str | None:
    """Returns the name of a quantity in which the environments differ, or None if none does.

    If one probe covers more steps, the steps that both cover are compared.
    """
    if first.rollouts.keys() != second.rollouts.keys():
        return "schedules"
    is_exact = first.engine == second.engine and not first.has_images
    tolerances = _EXACT if is_exact else _APPROXIMATE
    for name in first.rollouts:
        if name in first.intervals:
            errors = compute_errors(*_truncate_pair(first.intervals[name], second.intervals[name]))
            if (exceeds := errors > _MAX_INTERVAL_ERROR).any():
                return INTERVAL_COLUMNS[np.argwhere(exceeds)[0, 1]]
        rollouts = _truncate_pair(first.rollouts[name], second.rollouts[name])
        if quantity := _find_rollout_difference(*rollouts, tolerances):
            return quantity
    return None


def compute_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the differences, relative to the values plus the typical size of their column."""
    with np.errstate(invalid="ignore"):
        sizes = (np.abs(first, dtype=float) + np.abs(second)) / 2
        rows = np.nan_to_num(sizes, posinf=0).reshape(-1, sizes.shape[-1])
        typical_sizes = [np.median(x[x > 0]) if x.any() else 1 for x in rows.T]
        return np.asarray(np.abs(first - second) / (sizes + typical_sizes))


def _find_rollout_difference(
    first: np.ndarray, second: np.ndarray, tolerances: _Tolerances
) -> str | None:
    if first.shape != second.shape:
        return "observations"
    errors = compute_errors(first, second)
    comparable = errors[~np.isnan(errors).any(axis=-1)]
    if 2 * len(comparable) < max((~np.isnan(x[..., 0])).sum() for x in (first, second)):
        return "sensitivities to the action"
    # An error spreads to later steps and later columns, so the first one names its cause.
    is_outlier = (errors > tolerances.rollout_error).reshape(len(errors), -1)
    if (outliers := is_outlier.any(axis=1)).sum() > _MAX_OUTLIERS:
        columns = is_outlier[outliers].argmax(axis=1) % len(ROLLOUT_COLUMNS)
        return ROLLOUT_COLUMNS[np.bincount(columns).argmax()]
    if len(comparable) and (exceeds := np.median(comparable, 0) > tolerances.median_error).any():
        return ROLLOUT_COLUMNS[exceeds.argmax()]
    return None


def _truncate_pair(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return first[: len(second)], second[: len(first)]
