"""Reduces the regimes and the evaluations of one seed run to what the figures need."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nsbench.analysis.continual import EvaluationMatrix, TrainingHistory, find_first_matches
from nsbench.analysis.scores import Returns, compute_binned_mean
from nsbench.analysis.seed_reader import SeedRun
from nsbench.experiments.scoring.seed_metrics import list_regime_factors
from nsbench.storage.schema import EVALUATION_COLUMNS

_MAX_PERIODS = 1024  # Bounds the size of a summary.
_MIN_PERIOD_FRACTION = 1 / 128  # A figure cannot resolve a dwell period with fewer of the steps.
_MAX_FINE_POINTS = 400


class RegimeSchedule(NamedTuple):
    """The dwell periods of one seed run, and a learning curve that resolves them.

    Attributes:
      edges: [periods + 1] the first step of each period, and the end of the last.
      regimes: [periods] the column `regime` of `evaluations`. Regimes that are not evaluated
        follow in the order of their first occurrence.
      curve: [points] the returns in the bins that end at `points`.
    """

    edges: np.ndarray
    regimes: np.ndarray
    points: np.ndarray
    curve: np.ndarray


class Evaluations(NamedTuple):
    """The evaluations of one seed run.

    Attributes:
      networks: by name, [steps] a network diagnostic's mean over the regimes of training.
    """

    matrix: EvaluationMatrix
    networks: dict[str, np.ndarray]


def summarize_evaluations(seed_run: SeedRun) -> Evaluations | None:
    """Returns None if `seed_run` has no evaluations."""
    if not len(rows := seed_run.rows["evaluations"]):
        return None
    matrix, networks = EvaluationMatrix.from_rows(rows, list_regime_factors(seed_run)), {}
    for name in rows.dtype.names or ():
        if name not in (*EVALUATION_COLUMNS, *seed_run.factors):
            weight = ~rows["held_out"] & np.isfinite(rows[name])
            values = np.where(weight, rows[name], 0)
            networks[name] = compute_binned_mean(rows["step"], values, weight, matrix.steps)
    return Evaluations(matrix, networks)


def summarize_schedule(
    seed_run: SeedRun, returns: Returns, evaluations: Evaluations | None
) -> RegimeSchedule | None:
    """Returns None if `seed_run` has no dwell periods, or most steps are in too short ones."""
    segments, run = seed_run.rows["segments"], seed_run.run
    if not len(segments) or np.count_nonzero(segments["changed"]) >= _MAX_PERIODS:
        return None
    history = TrainingHistory.from_rows(segments, list_regime_factors(seed_run), returns)
    lengths = history.stop - history.start
    if 2 * lengths[lengths < _MIN_PERIOD_FRACTION * lengths.sum()].sum() > lengths.sum():
        return None
    contexts, regime_by_row = history.contexts, {}
    if evaluations:
        contexts = np.vstack([evaluations.matrix.contexts, contexts])
        regime_by_row = dict(enumerate(evaluations.matrix.regimes.tolist()))
    first_rows = find_first_matches(contexts)[len(regime_by_row) :].tolist()
    for row in first_rows:
        regime_by_row.setdefault(row, max(regime_by_row.values(), default=-1) + 1)
    unit = run.horizon or run.bin_steps
    size = unit * math.ceil(seed_run.budget / _MAX_FINE_POINTS / unit)
    points = np.append(np.arange(size, seed_run.budget + 1, size)[:-1], seed_run.budget)
    return RegimeSchedule(
        edges=np.append(history.start, history.stop[-1]),
        regimes=np.array([regime_by_row[row] for row in first_rows]),
        points=points,
        curve=np.where(points <= seed_run.steps, returns.compute_curve(points), np.nan),
    )


def find_shared_periods(
    schedules: Sequence[RegimeSchedule | None],
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Returns the edges and the regimes that all `schedules` share, as far as each has advanced.

    The regimes are None if only the edges are shared. The result is None if the edges differ.
    """
    known = [schedule for schedule in schedules if schedule]
    if not known or len(known) < len(schedules):
        return None
    edges, regimes, *_ = max(known, key=lambda schedule: schedule.edges[-1])
    starts = edges[:-1]
    if not all(np.array_equal(x.edges[:-1], starts[starts < x.edges[-1]]) for x in known):
        return None
    has_same_regimes = all(np.array_equal(x.regimes, regimes[: len(x.regimes)]) for x in known)
    return edges, regimes if has_same_regimes else None
