"""The returns of a seed run, and their fixed scale. docs/metrics.md has the definitions."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nsbench.analysis.seed_reader import SeedRun
from nsbench.storage.manifest import Manifest
from nsbench.storage.schema import RETURN_STEPS

SCORES = ("final", "lifetime")
RETURN_TABLES = ("episodes", "curves")  # The tables that `Returns.from_seed_run` reads.
MIN_LEARNED_SCORE = 0.1

_MAX_CURVE_POINTS = 50

Rows = np.ndarray | Mapping[str, Any]
"""The rows of one seed, with columns by name: a structured array, a dict or a DataFrame."""


class Returns(NamedTuple):
    """The returns of the episodes, or of the bins of a continuing task. All fields are [rows].

    Attributes:
      end: the step at which the episode or bin ends.
      value: its return.
      weight: 1 for an episode, and the number of steps for a bin.
    """

    end: np.ndarray
    value: np.ndarray
    weight: np.ndarray

    @classmethod
    def from_seed_run(cls, seed_run: SeedRun) -> Self:
        rows = seed_run.rows
        return cls.from_rows(rows["episodes"], rows["curves"], seed_run.run.horizon)

    @classmethod
    def from_rows(cls, episodes: Rows, curves: Rows, horizon: int | None) -> Self:
        """Uses `episodes`, or `curves` if `horizon` is None."""
        if horizon is None:
            end = np.asarray(curves["step"])
            return cls(end, RETURN_STEPS * np.asarray(curves["reward"]), np.diff(end, prepend=0))
        value = np.asarray(episodes["episode_return"])
        return cls(np.asarray(episodes["step"]), value, np.ones(len(value)))

    def compute_mean(self, start: int) -> float:
        """Returns the mean return after step `start`, or NaN if no row ends after it."""
        weight = np.clip(self.end - start, 0, self.weight)  # A bin may straddle `start`.
        return float(np.sum(weight * self.value) / weight.sum()) if weight.any() else math.nan

    def compute_scores(self, budget: int) -> dict[str, float]:
        """Returns the `SCORES` of a run of `budget` steps."""
        return {
            "final": self.compute_mean(get_final_start(budget)),
            "lifetime": self.compute_mean(0),
        }

    def compute_curve(self, points: np.ndarray) -> np.ndarray:
        """Returns [points]: the mean return of the window that ends at each of `points`."""
        return compute_binned_mean(self.end, self.value, self.weight, points)


@dataclasses.dataclass(frozen=True)
class ScoreScale:
    """The two fixed returns that define a scenario's score. The field names are stored.

    Attributes:
      baseline: the return with the score 0.
      expert: the return with the score 1. It exceeds `baseline`.
      method: how both were obtained.
      suite: the name and version of the suite that defines them.
    """

    baseline: float
    expert: float
    method: str = ""
    suite: str = ""

    def normalize(self, returns: ArrayLike) -> np.ndarray:
        """Returns the unclipped scores of `returns`."""
        return (np.asarray(returns, float) - self.baseline) / (self.expert - self.baseline)


def has_learned(returns: ArrayLike, baselines: ArrayLike, scale: ScoreScale | None) -> bool:
    """Returns whether an agent has learned enough for its adaptation metrics to be meaningful.

    Its mean score must be `MIN_LEARNED_SCORE` above 0, and as much above every baseline's, since
    some seeds draw easy regimes. Without a scale, its mean advantage over every baseline must
    exceed two standard errors. Either of `SCORES` suffices, so that an agent that learns and later
    collapses qualifies.

    Args:
      returns: [seeds, SCORES] the returns of the seeds that have finished.
      baselines: [baselines, seeds, SCORES] those of `random` and `zero`, as far as they are known.
      scale: the scenario's fixed returns, if it has any.
    """
    returns, baselines = np.asarray(returns, float), np.asarray(baselines, float)
    if not returns.size:
        return False
    if scale:
        baseline_scores = scale.normalize(baselines.reshape(-1, *returns.shape).mean(axis=1))
        threshold = np.fmax.reduce(baseline_scores, axis=0, initial=0) + MIN_LEARNED_SCORE
        return bool((scale.normalize(returns.mean(axis=0)) >= threshold).any())
    if not baselines.size:
        return False
    advantages, seed_count = returns - baselines, len(returns)
    errors = advantages.std(axis=1) / math.sqrt(max(seed_count - 1, 1))
    return bool((advantages.mean(axis=1) > 2 * errors).all(axis=0).any())


def get_final_start(budget: int) -> int:
    """Returns the step after which the window of the final return starts."""
    return 4 * budget // 5


def impute_failures(values: ArrayLike, failed: ArrayLike, others: ArrayLike = ()) -> np.ndarray:
    """Replaces each failed seed's value with the lowest value of any seed that has not failed.

    Args:
      values: [seeds], or [seeds, points] for curves, which are imputed point by point.
      failed: a mask of the same shape.
      others: [seeds, ...] the values of the other seeds with which these are compared.

    Returns:
      The values. A failed seed gets NaN if there is no value to take.
    """
    valid = np.where(failed, np.nan, np.asarray(values, float))
    rows = np.concatenate([valid, np.reshape(others, (-1, *valid.shape[1:]))])
    return np.where(failed, np.fmin.reduce(rows, axis=0, initial=np.nan), valid)


def compute_binned_mean(
    end: np.ndarray, value: np.ndarray, weight: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Returns [points]: the weighted mean of the rows with points[i - 1] < end <= points[i].

    `end`, `value` and `weight` are [rows]. The mean of an empty bin is NaN.
    """
    bins, size = np.searchsorted(points, end), len(points)
    total, count = (np.bincount(bins, x, size)[:size] for x in (weight * value, weight))
    return np.divide(total, count, out=np.full(size, np.nan), where=count > 0)


def get_curve_points(run: Manifest, budget: int) -> np.ndarray:
    """Returns the steps of a learning curve, far enough apart that an episode ends in each bin."""
    unit = run.horizon if run.horizon and run.horizon <= budget else run.bin_steps
    size = unit * math.ceil(budget / _MAX_CURVE_POINTS / unit)
    return np.append(np.arange(size, budget + 1, size)[:-1], budget)  # The last bin is longer.


def get_return_unit(run: Manifest) -> str:
    """Returns the axis label of the returns of `run`."""
    return "episode return" if run.horizon else f"reward per {RETURN_STEPS:,} steps"


def sum_over_steps(curves: Rows, column: str = "reward") -> float:
    """Returns the sum of `column` over all steps, from its mean in each bin of `curves`."""
    return float(np.sum(np.asarray(curves[column]) * np.diff(curves["step"], prepend=0)))
