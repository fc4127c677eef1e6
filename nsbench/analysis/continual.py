"""Forgetting, transfer and plasticity of one seed run. docs/metrics.md has the definitions."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nsbench.analysis.scores import Returns, Rows, ScoreScale

# Scores are unclipped, so the denominator of a published ratio can be near 0 or negative.
MIN_DENOMINATOR = 0.1

# Relative to a factor's largest magnitude. Two compiled programs can round one draw differently.
_CONTEXT_TOLERANCE = 1e-6


class ContinualMetrics(NamedTuple):
    """The continual-learning metrics of one seed run. An undefined metric is NaN.

    Attributes:
      forgetting: a regime's score at the end of a visit, minus its score just before the next
        visit or at the end of the run (Continual World).
      backward_transfer: the positive part of each regime's negated forgetting.
      forward_transfer: (AUC − AUC₀) / (1 − AUC₀) of a regime's first visit, where AUC₀ is from a
        run that learns only that regime (Continual World).
      isolated_forgetting: the score that a visited regime loses during another's visit (CORA).
      zero_shot_transfer: the score that an unvisited regime gains during another's visit (CORA).
      plasticity_loss: max(0, 1 − AUC of a later visit / AUC of the regime's first) (MEAL).
      plasticity_loss_new: the same for each regime's first visit, against the run's first visit.
      held_out_score: the mean score on the held-out regimes at the last evaluation.
    """

    forgetting: float = math.nan
    backward_transfer: float = math.nan
    forward_transfer: float = math.nan
    isolated_forgetting: float = math.nan
    zero_shot_transfer: float = math.nan
    plasticity_loss: float = math.nan
    plasticity_loss_new: float = math.nan
    held_out_score: float = math.nan


class EvaluationMatrix(NamedTuple):
    """The evaluations of one seed run.

    Attributes:
      steps: [steps] the sorted steps of the evaluations.
      regimes: [regimes] the sorted values of the column `regime`.
      held_out: [regimes] a mask.
      returns: [regimes, steps].
      contexts: [regimes, factors].
    """

    steps: np.ndarray
    regimes: np.ndarray
    held_out: np.ndarray
    returns: np.ndarray
    contexts: np.ndarray

    @classmethod
    def from_rows(cls, evaluations: Rows, factors: Sequence[str] = ()) -> Self:
        """Pivots one seed's rows of `evaluations`. `factors` are the columns of `contexts`."""
        steps, column = np.unique(evaluations["step"], return_inverse=True)
        regimes, first, row = np.unique(evaluations["regime"], True, True)
        returns = np.full((len(regimes), len(steps)), np.nan)
        returns[row, column] = evaluations["episode_return"]
        held_out = np.asarray(evaluations["held_out"], bool)[first]
        return cls(steps, regimes, held_out, returns, _stack_contexts(evaluations, factors, first))


class TrainingHistory(NamedTuple):
    """The visits of one seed run, which are its dwell periods, and its training returns.

    Attributes:
      start: [visits] the first step of each visit.
      stop: [visits] the step after its last.
      contexts: [visits, factors].
    """

    start: np.ndarray
    stop: np.ndarray
    contexts: np.ndarray
    returns: Returns

    @classmethod
    def from_rows(cls, segments: Rows, factors: Sequence[str], returns: Returns) -> Self:
        """Merges one seed's rows of `segments` between changes. It needs at least one row."""
        start = np.asarray(segments["start"])
        first = np.flatnonzero(np.asarray(segments["changed"], bool) | (start == start[0]))
        stop = np.append(start[first[1:]], start[-1] + np.asarray(segments["length"])[-1])
        return cls(start[first], stop, _stack_contexts(segments, factors, first), returns)

    def find_visits(self, context: np.ndarray) -> np.ndarray:
        """Returns the indices of the visits of the regime with `context` [factors]."""
        return np.flatnonzero(find_first_matches(np.vstack([context, self.contexts]))[1:] == 0)


def find_first_matches(contexts: np.ndarray) -> np.ndarray:
    """Returns [rows]: the index of the first row of `contexts` that equals each, up to rounding."""
    labels = np.zeros(contexts.shape, int)
    for factor, column in enumerate(contexts.T):
        values, indices = np.unique(column, return_inverse=True)
        tolerance = _CONTEXT_TOLERANCE * np.abs(values[np.isfinite(values)]).max(initial=0)
        labels[:, factor] = np.append(0, np.cumsum(np.diff(values) > tolerance))[indices]
    _, first_rows, regimes = np.unique(labels, True, True, axis=0)
    return np.asarray(first_rows[regimes.ravel()])


def compute_metrics(
    history: TrainingHistory,
    matrix: EvaluationMatrix | None = None,
    scratch_runs: Sequence[TrainingHistory] = (),
    scale: ScoreScale | None = None,
) -> ContinualMetrics:
    """Returns the metrics of one seed run.

    Args:
      history: its training.
      matrix: its evaluations, with the same factors, or None if it has none.
      scratch_runs: the runs of the same agent and seed that each learn one regime from scratch.
      scale: converts returns to scores. With None, the differences are in units of the return, and
        the ratios (forward transfer and loss of plasticity) are NaN.
    """
    metrics: dict[str, float] = {}
    if matrix is not None:
        scores = scale.normalize(matrix.returns) if scale else matrix.returns
        metrics |= _compute_evaluation_metrics(history, matrix, scores)
    if scale:
        metrics["forward_transfer"] = _compute_forward_transfer(history, scratch_runs, scale)
        metrics |= _compute_plasticity_losses(history, scale)
    return ContinualMetrics(**metrics)


def _compute_evaluation_metrics(
    history: TrainingHistory, matrix: EvaluationMatrix, scores: np.ndarray
) -> dict[str, float]:
    """Returns the metrics that depend on `scores` [regimes, steps]."""
    metrics = {"held_out_score": _compute_mean(scores[matrix.held_out, -1])}
    scores = scores[~matrix.held_out]
    visits = [history.find_visits(context) for context in matrix.contexts[~matrix.held_out]]
    if not any(map(len, visits)):  # Under drift, no segment has an evaluated context.
        return metrics

    drops = [_list_drops(history, *pair, matrix.steps) for pair in zip(visits, scores, strict=True)]
    forgetting = np.array([x.mean() for x in drops if len(x)])
    metrics["forgetting"] = _compute_mean(forgetting)
    metrics["backward_transfer"] = _compute_mean(np.maximum(-forgetting, 0))

    # Each interval ends at a visit's last evaluation. A visit without one joins the next interval.
    columns = np.unique(_find_last_evaluations(matrix.steps, np.append(0, history.stop)))
    gains = np.diff(scores[:, columns], axis=1)
    # [regimes, intervals + 1]: the number of visits that have started before each boundary.
    counts = np.array([np.searchsorted(history.start[x], matrix.steps[columns]) for x in visits])
    is_idle, was_visited = np.diff(counts, axis=1) == 0, counts[:, :-1] > 0
    metrics["isolated_forgetting"] = _compute_mean(0 - gains[is_idle & was_visited])
    metrics["zero_shot_transfer"] = _compute_mean(gains[is_idle & ~was_visited])
    return metrics


def _list_drops(
    history: TrainingHistory, visits: np.ndarray, scores: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Returns the score that one regime loses after each of its `visits` that can be scored.

    A visit needs an evaluation in its second half, and another one before the regime returns.
    """
    start, stop = history.start[visits], history.stop[visits]
    next_start = np.append(start, history.stop[-1])[1:]
    before, after = (_find_last_evaluations(steps, x) for x in (stop, next_start))
    is_scored = (steps[before] > (start + stop) / 2) & (after > before)
    return np.asarray(scores[before] - scores[after])[is_scored]


def _find_last_evaluations(steps: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Returns the index of the last of `steps` at or before each of `limits`. `steps[0]` is 0."""
    return np.searchsorted(steps, limits, side="right") - 1


def _compute_forward_transfer(
    history: TrainingHistory, scratch_runs: Sequence[TrainingHistory], scale: ScoreScale
) -> float:
    by_visit = {}
    for scratch in scratch_runs:
        first = history.find_visits(scratch.contexts[0])[:1]
        if first.any():  # Nothing can transfer to visit 0.
            auc, scratch_auc = scale.normalize(_compute_aucs(history, first, scratch, 0 * first))
            by_visit[first[0]] = (auc - scratch_auc) / np.maximum(1 - scratch_auc, MIN_DENOMINATOR)
    values = np.concatenate([[], *by_visit.values()])
    return _compute_mean(values[~np.isnan(values)])


def _compute_plasticity_losses(history: TrainingHistory, scale: ScoreScale) -> dict[str, float]:
    first_visits, visits = find_first_matches(history.contexts), np.arange(len(history.start))
    is_repeat = first_visits != visits
    references = np.where(is_repeat, first_visits, 0)
    auc, reference_auc = scale.normalize(_compute_aucs(history, visits, history, references))
    losses = np.maximum(reference_auc - auc, 0) / np.maximum(reference_auc, MIN_DENOMINATOR)
    is_scored = ~np.isnan(losses) & (visits > 0)
    repeats = is_scored & is_repeat
    regimes = first_visits[repeats]
    totals, counts = np.bincount(regimes, losses[repeats]), np.bincount(regimes)
    return {
        "plasticity_loss": _compute_mean(totals[counts > 0] / counts[counts > 0]),
        "plasticity_loss_new": _compute_mean(losses[is_scored & ~is_repeat]),
    }


def _compute_aucs(
    first: TrainingHistory,
    first_visits: np.ndarray,
    second: TrainingHistory,
    second_visits: np.ndarray,
) -> np.ndarray:
    """Returns [2, pairs]: the mean training return over the steps of both visits of each pair.

    Both means cover the same steps since the visit's start, and only episodes that lie entirely
    within their visit. They are NaN if there are no such steps.
    """
    low, high, curves = np.float64(0), np.float64(np.inf), []
    for history, visits in ((first, first_visits), (second, second_visits)):
        start, stop = history.start[visits], history.stop[visits]
        edges = np.append(0, history.returns.end)
        low = np.maximum(low, np.append(edges, np.inf)[np.searchsorted(edges, start)] - start)
        high = np.minimum(high, edges[np.searchsorted(edges, stop, side="right") - 1] - start)
        curves.append((start, edges, np.cumsum([0, *(np.diff(edges) * history.returns.value)])))
    length = np.where(high > low, high - low, np.nan)
    areas = [
        np.interp(start + high, edges, integral) - np.interp(start + low, edges, integral)
        for start, edges, integral in curves
    ]
    return np.asarray(areas / length)


def _stack_contexts(rows: Rows, factors: Sequence[str], indices: np.ndarray) -> np.ndarray:
    """Returns [indices, factors]."""
    columns = [np.asarray(rows[name], np.float32)[indices] for name in factors]
    return np.reshape(columns, (len(factors), len(indices))).T


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else math.nan
