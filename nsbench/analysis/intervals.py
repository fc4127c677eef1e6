"""Estimates over seeds with 95% confidence intervals.

docs/validation.md has their measured coverage.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000
_INFINITY_THRESHOLD = 1e10
_MAX_BATCH_DRAWS = 2**20  # Bounds the memory of the bootstrap.


class Estimate(NamedTuple):
    """An estimate and its interval, as scalars or arrays. Undefined bounds are NaN."""

    value: Any = math.nan
    low: Any = math.nan
    high: Any = math.nan


def estimate_mean(values: ArrayLike, skip_missing: bool = False) -> Estimate:
    """Returns the mean over seeds, with Student's t interval.

    Args:
      values: [seeds, ...].
      skip_missing: whether to ignore NaN values, which otherwise make the estimate NaN.
    """
    x = np.asarray(values, float)
    is_present = ~np.isnan(x) if skip_missing else np.ones(x.shape, bool)
    count = is_present.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        center = np.sum(x, axis=0, where=is_present) / count
        variance = np.sum((x - center) ** 2, axis=0, where=is_present) / (count - 1)
        half_width = _get_t_quantile(count - 1) * np.sqrt(variance / count)
        return Estimate(center, center - half_width, center + half_width)


def estimate_median(values: ArrayLike) -> Estimate:
    """Returns the median of the non-NaN `values` [seeds]. The bounds are order statistics."""
    x = np.sort(np.asarray(values, float))
    x = x[~np.isnan(x)]
    if not len(x):
        return Estimate()
    # The interval between the order statistics k and n - 1 - k misses with these probabilities.
    miss_probabilities = 2 * scipy.special.bdtr(np.arange(len(x)), len(x), 0.5)
    k = np.abs(miss_probabilities - 0.05).argmin()
    estimate = Estimate(np.median(x), x[k], x[-1 - k])
    return estimate if miss_probabilities[k] < 0.08 else Estimate(estimate.value)


Strata = Sequence[np.ndarray]
"""For each scenario, a [seeds, 2] array of paired values, such as the scores of two agents."""
_Statistic = Callable[[Strata], np.ndarray]


def estimate_ratio(strata: Strata) -> Estimate:
    """Returns the ratio of the means of the two columns, each summed over the scenarios.

    The interval is Fieller's, and is unbounded if the denominator does not differ significantly
    from 0. The estimate is NaN unless the denominator is positive.
    """
    if not all(map(len, strata)):
        return Estimate()
    numerator, denominator = np.sum([x.mean(axis=0) for x in strata], axis=0)
    if not denominator > 0 or np.isnan(numerator):
        return Estimate()
    value = float(numerator / denominator)
    if min(map(len, strata)) < 2:
        return Estimate(value)
    # The ratios r for which a t test does not reject that x - r·y has the mean 0.
    errors = [x[:, 0] - value * x[:, 1] for x in strata]
    covariance = sum(np.cov(e, x[:, 1]) / len(x) for e, x in zip(errors, strata, strict=True))
    (xx, xy), (_, yy) = covariance * _get_t_quantile(_estimate_degrees_of_freedom(errors)) ** 2
    if (leading := denominator**2 - yy) <= 0:
        return Estimate(value, -math.inf, math.inf)
    root = math.sqrt(xy**2 + leading * xx)
    return Estimate(value, value + (-xy - root) / leading, value + (-xy + root) / leading)


def estimate_interquartile_mean(strata: Strata) -> Estimate:
    """Returns the interquartile mean of the first column, normalized by the second's mean.

    All scenarios have equal weight. The bootstrap also resamples the normalizing means.
    """
    seed_count = sum(map(len, strata))
    trimmed = seed_count // 4 / seed_count

    def compute_statistic(samples: Strata) -> np.ndarray:
        scores = np.concatenate([_normalize_scores(x) for x in samples], axis=-1)
        weights = np.concatenate([np.full(x.shape[-2], 1 / x.shape[-2]) for x in samples])
        order = np.argsort(scores, axis=-1)
        cumulative = np.cumsum(weights[order] / len(samples), axis=-1)
        kept = np.diff(np.clip(cumulative, trimmed, 1 - trimmed), prepend=trimmed, axis=-1)
        return np.sum(kept * np.take_along_axis(scores, order, -1), axis=-1) / (1 - 2 * trimmed)

    value = float(compute_statistic(strata))
    if min(map(len, strata)) < 3:
        return Estimate(value)
    scores = [_normalize_scores(x) for x in strata]
    quartiles = np.quantile(np.concatenate(scores), [trimmed, 1 - trimmed])
    degrees = _estimate_degrees_of_freedom([np.clip(x, *quartiles) for x in scores])
    # Widens the percentiles to the normal tail probability of the t quantile.
    tail = float(scipy.special.ndtr(-_get_t_quantile(degrees)))
    low, high = np.quantile(_bootstrap_statistic(compute_statistic, strata), [tail, 1 - tail])
    # A bound is infinite if too many resamples have a normalizing mean that is not positive.
    low = min(low, value) if low > -_INFINITY_THRESHOLD else -math.inf
    high = max(high, value) if high < _INFINITY_THRESHOLD else math.inf
    return Estimate(value, low, high)


def estimate_score_iqm(scores: Sequence[ArrayLike]) -> Estimate:
    """Returns the interquartile mean of fixed-scale `scores`, one [seeds] array per scenario."""
    strata = [np.column_stack([x, np.ones(np.size(x))]) for x in scores]
    if not strata or any(not len(x) or np.isnan(x).any() for x in strata):
        return Estimate()
    return estimate_interquartile_mean(strata)


def estimate_profile(strata: Strata, thresholds: np.ndarray) -> Estimate:
    """Returns the fraction of the normalized scores above each of `thresholds`."""

    def compute_statistic(samples: Strata) -> np.ndarray:
        scores = [_normalize_scores(x) for x in samples]
        fractions = [np.mean([(x > t).mean(axis=-1) for x in scores], axis=0) for t in thresholds]
        return np.stack(fractions, axis=-1)

    return _estimate_proportion(compute_statistic, strata)


def estimate_improvement_probability(strata: Strata) -> Estimate:
    """Returns the probability that a seed of the first agent outscores a seed of the second.

    The scenario is drawn uniformly, and a tie counts as half a win.
    """
    return _estimate_proportion(lambda x: np.mean(list(map(_compute_win_rate, x)), axis=0), strata)


def _normalize_scores(pairs: np.ndarray) -> np.ndarray:
    means = pairs[..., 1].mean(axis=-1, keepdims=True)
    return pairs[..., 0] / np.maximum(means, _INFINITY_THRESHOLD**-3)


def _compute_win_rate(pairs: np.ndarray) -> np.ndarray:
    """Returns the Mann-Whitney U of `pairs` [..., n, 2], divided by n². Ties get mid-ranks."""
    a, b, n = pairs[..., 0], pairs[..., 1], pairs.shape[-2]
    first = np.argsort(np.concatenate([a, b], axis=-1), axis=-1, kind="stable") < n
    last = np.argsort(np.concatenate([b, a], axis=-1), axis=-1, kind="stable") >= n
    rank_sum = (np.arange(2 * n) * (first / 2 + last / 2)).sum(axis=-1)
    return (rank_sum - n * (n - 1) / 2) / n**2


def _estimate_proportion(compute_statistic: _Statistic, strata: Strata) -> Estimate:
    """Returns Wilson's interval, for the effective sample size that the bootstrap variance gives.

    A percentile interval would have zero width if the proportion is 0 or 1 in each scenario.
    """
    value, seeds = compute_statistic(strata), sum(map(len, strata))
    if min(map(len, strata)) < 3:
        return Estimate(value, value * np.nan, value * np.nan)
    variance = _bootstrap_statistic(compute_statistic, strata).var(axis=0)
    # If the variance is 0, the effective sample size is the number of seeds.
    sample_size = (value * (1 - value) + 0.1 / seeds) / (variance + 0.1 / seeds**2)
    weight = scipy.special.ndtri(0.975) ** 2 / sample_size
    center = (value + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    low, high = np.clip(center - half_width, 0, value), np.clip(center + half_width, value, 1)
    return Estimate(value, low, high)


def _bootstrap_statistic(compute_statistic: _Statistic, strata: Strata) -> np.ndarray:
    """Resamples n - 1 of each scenario's n seeds, which makes the variance of a mean unbiased."""
    rng = np.random.default_rng(0)  # The same results give the same report.
    batch_count = math.ceil(RESAMPLE_COUNT * sum(map(len, strata)) / _MAX_BATCH_DRAWS)
    size = math.ceil(RESAMPLE_COUNT / batch_count)
    statistics = []
    for _ in range(batch_count):
        samples = [x[rng.integers(len(x), size=(size, len(x) - 1))] for x in strata]
        statistics.append(compute_statistic(samples))
    return np.concatenate(statistics)


def _estimate_degrees_of_freedom(strata: Strata) -> float:
    """Returns the Welch-Satterthwaite degrees of freedom of the sum of the strata's means."""
    sizes = np.array([len(x) for x in strata])
    variances = np.array([x.var(ddof=1) for x in strata]) / sizes
    if not variances.any():
        return float(sizes.min() - 1)
    return float(variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1)))


def _get_t_quantile(degrees_of_freedom: ArrayLike) -> np.ndarray:
    return scipy.special.stdtrit(degrees_of_freedom, 0.975)
