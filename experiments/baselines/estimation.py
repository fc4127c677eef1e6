"""A baseline's scores on one seed, from a full-length run or from a stratified sample."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from nsbench.analysis import scores
from nsbench.analysis.seed_reader import SeedRun
from nsbench.experiments.baselines.design import SampleDesign


class SeedBaseline(NamedTuple):
    """The result of `random` or `zero` on one seed. The field names are stored.

    Attributes:
      scores: "final", "lifetime" and "total_reward".
      errors: by score, the half-width of the 95% interval of its sampling error. It is empty for a
        full-length run.
      biases: by score, an estimate of the systematic error of the sample's weights.
      curve: the returns at the steps `points`.
    """

    scores: dict[str, float]
    errors: dict[str, float]
    biases: dict[str, float]
    points: list[int]
    curve: list[float]

    def get_curve(self, points: np.ndarray) -> np.ndarray:
        """Returns the curve at `points`, which differ from its own if `bin_steps` does."""
        if not self.points:
            return np.full(len(points), np.nan)
        return np.array(self.curve)[np.searchsorted(self.points[:-1], points)]


def combine_errors(baselines: Sequence[SeedBaseline], score: str) -> float:
    """Returns the 95% bound on the error of the mean over seeds, whose samples are independent."""
    sampling_error = math.hypot(*(x.errors.get(score, 0) for x in baselines))
    return (sampling_error + abs(sum(x.biases.get(score, 0) for x in baselines))) / len(baselines)


def summarize_full_run(seed_run: SeedRun, points: np.ndarray) -> SeedBaseline:
    """Returns the exact scores of a full-length run, and its curve at the steps `points`."""
    returns = scores.Returns.from_seed_run(seed_run)
    values = returns.compute_scores(seed_run.budget)
    values["total_reward"] = scores.sum_over_steps(seed_run.rows["curves"])
    return SeedBaseline(values, {}, {}, points.tolist(), returns.compute_curve(points).tolist())


def summarize_sample(seed_run: SeedRun, design: SampleDesign, points: np.ndarray) -> SeedBaseline:
    """Estimates a full-length run from the episodes of a run in a `SampledEnv`."""
    episodes = seed_run.rows["episodes"]
    lengths = np.diff(episodes["step"], prepend=0)
    window, offset = np.divmod(episodes["step"] - lengths, design.window_steps)
    # Selecting episodes by their start does not depend on their length.
    is_counted = (offset <= design.window_steps - design.horizon) | (not design.can_terminate)
    rewards, counts, durations = (
        np.bincount(window, is_counted * x, design.window_count)
        for x in (episodes["episode_return"], 1, lengths)
    )
    edges = design.edges.astype(np.int64) * design.horizon
    sizes, final = np.diff(edges), np.s_[design.first_final_window :]
    weights = sizes / durations
    ratios = {
        "final": (rewards, counts, final),
        "lifetime": (rewards, counts, np.s_[:]),
        "total_reward": (rewards, durations / design.steps, np.s_[:]),
    }
    values, errors, biases = {}, {}, {}
    for score, (x, y, strata) in ratios.items():
        values[score], errors[score] = _estimate_ratio((weights * x)[strata], (weights * y)[strata])
        # Dividing by the durations is exact where episodes have one length in each regime, and
        # omitting it is exact where the regimes do not change their distribution.
        biases[score] = values[score] - _estimate_ratio((sizes * x)[strata], (sizes * y)[strata])[0]

    bin_rewards, bin_counts = (
        np.diff(np.interp([0, *points], edges, np.cumsum([0, *(weights * x)])))
        for x in (rewards, counts)
    )
    curve = bin_rewards / bin_counts
    return SeedBaseline(values, errors, biases, points.tolist(), curve.tolist())


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, float]:
    """Returns the ratio of the sums over strata, and the half-width of its 95% interval.

    With one window per stratum, (co)variances come from the differences between adjacent strata,
    which overestimates them where the regime changes.
    """
    count, total = len(numerators), denominators.sum()
    ratio = numerators.sum() / total
    residuals = np.diff(numerators - ratio * denominators) / total
    scale = count / (2 * (count - 1))
    first_order_bias = -scale * residuals @ np.diff(denominators) / total
    quantile = scipy.special.stdtrit(2 * (count - 1) / 3, 0.975)  # Adjacent differences correlate.
    error = quantile * math.sqrt(scale * residuals @ residuals)
    return float(ratio - first_order_bias), float(error)
