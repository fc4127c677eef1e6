"""Computes returns from learning curves, for a run that is shorter than the reference.

The reference keeps only a curve for each seed, and no episodes. The other agents of the scenario
are scored from curves with the same bins, so that all rows have one window and one estimator.
"""

import dataclasses
import math

import numpy as np

from nsbench.analysis.scores import SCORES, get_final_start
from nsbench.experiments.baselines.estimation import SeedBaseline
from nsbench.experiments.reports.seed_summary import SeedSummary


def get_final_window(points: np.ndarray) -> tuple[int, int]:
    """Returns the steps (start, stop] of the fewest bins that cover the last fifth of `points`."""
    stop = int(points[-1])
    return int(points[points <= get_final_start(stop)].max(initial=0)), stop


def compute_curve_scores(curve: np.ndarray, points: np.ndarray) -> dict[str, float]:
    """Returns the `SCORES` as means over the equal bins of `curve`, which end at `points`."""
    start, _ = get_final_window(points)
    return {"final": float(curve[points > start].mean()), "lifetime": float(curve.mean())}


def rescore_summary(summary: SeedSummary, points: np.ndarray) -> SeedSummary:
    """Returns `summary` with the `SCORES` of its curve, whose bins end at `points`."""
    numbers = summary.numbers | compute_curve_scores(summary.curve, points)
    return dataclasses.replace(summary, numbers=numbers)


def truncate_summary(summary: SeedSummary, points: np.ndarray, steps: int) -> SeedSummary:
    """Returns the first `steps` steps of a reference summary, whose curve starts with `points`.

    The metrics of the whole run become NaN.
    """
    truncated = dataclasses.replace(
        summary,
        steps=min(summary.steps, steps),
        failed=summary.failed and summary.steps < steps,
        numbers=dict.fromkeys(summary.numbers, math.nan),
        curve=summary.curve[: len(points)],
        by_age=np.full_like(summary.by_age, np.nan),
    )
    return rescore_summary(truncated, points)


def rescore_baseline(baseline: SeedBaseline, points: np.ndarray) -> SeedBaseline:
    """Returns `baseline` on the bins that end at `points`, interpolated if its own bins differ."""
    curve = np.full(len(points), np.nan)
    if baseline.curve:
        edges, new_edges = [0, *baseline.points], [0, *points]
        totals = np.cumsum([0, *(np.diff(edges) * baseline.curve)])
        curve = np.diff(np.interp(new_edges, edges, totals)) / np.diff(new_edges)
    # The sampling errors of the original windows do not apply.
    errors = dict.fromkeys(SCORES, math.nan) if baseline.errors else {}
    scores = baseline.scores | compute_curve_scores(curve, points)
    return SeedBaseline(scores, errors, {}, points.tolist(), curve.tolist())
