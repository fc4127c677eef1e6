"""Reduces one seed run to the few kilobytes that a report needs. Add a new metric here."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nsbench.analysis import metrics, readout, scores
from nsbench.analysis.seed_reader import SeedRun, read_seed_runs
from nsbench.experiments.reports.options import ReportOptions
from nsbench.experiments.reports.regime_summary import (
    Evaluations,
    RegimeSchedule,
    summarize_evaluations,
    summarize_schedule,
)
from nsbench.recording.dwell_periods import AGE_BINS
from nsbench.storage.manifest import Manifest
from nsbench.storage.schema import TABLE_SCHEMAS
from nsbench.storage.step_sample import is_sampled
from nsbench.storage.stored_run import StoredRun

# The diagnostics of an agent that keeps a posterior over the age of the current segment.
_CANDIDATE_COLUMNS = ("candidate_age", "candidate_weight")
_PRETRAINING_POINT_COUNT = 40
_CORE_CURVE_COLUMNS = ("step", "reward", "diverged", "length", "complete")


class TracedSteps(NamedTuple):
    """The traced steps of one seed run.

    Attributes:
      step: [steps] the step numbers. `reward` and each entry of `context` have the same shape.
      belief: [steps, entries]
      alarms: the steps of the alarms, or None if the agent has no change detector.
      age: [steps] the true age of the segment. It is empty if there are no candidates.
      candidates: [2, steps, candidates] the ages in the agent's posterior, and their weights.
    """

    seed: int
    step: np.ndarray
    reward: np.ndarray
    context: dict[str, np.ndarray]
    belief: np.ndarray
    alarms: np.ndarray | None
    age: np.ndarray
    candidates: np.ndarray


@dataclasses.dataclass(frozen=True)
class SeedSummary:
    """The summary of one seed run. The field names are keys of the reference files.

    Attributes:
      ended: whether the seed run has finished or failed.
      diverged: the number of steps on which the simulation diverged.
      has_stays: whether its dwell periods were recorded.
      numbers: the scores and metrics by name. A metric that does not apply is NaN.
      curve: [points] the returns. Each entry of `diagnostics` has the same shape.
      by_age: the mean reward in each of `AGE_BINS` after a change.
      pretraining: the returns at `get_pretraining_points`, or NaN.
      schedule: its dwell periods, if there are few enough to plot.
    """

    steps: int
    ended: bool
    failed: bool
    diverged: int
    has_stays: bool
    numbers: dict[str, float]
    curve: np.ndarray
    by_age: np.ndarray
    diagnostics: dict[str, np.ndarray]
    timeline: TracedSteps | None
    pretraining: np.ndarray
    schedule: RegimeSchedule | None
    evaluations: Evaluations | None


def read_report_rows(run: StoredRun, shard: int) -> Iterator[SeedRun]:
    """Yields the seed runs of one shard, with the columns that `summarize_seed_run` needs."""
    return read_seed_runs(run, shard, TABLE_SCHEMAS, _CANDIDATE_COLUMNS, with_contexts=True)


def summarize_seed_run(
    seed_run: SeedRun, points: np.ndarray, options: ReportOptions, with_timeline: bool
) -> SeedSummary:
    """Returns the scores, metrics and curves of one seed run.

    Args:
      seed_run: an item of `read_report_rows`.
      points: the steps at which the curves are evaluated.
      options: the parameters of the metrics.
      with_timeline: whether to keep the traced steps.
    """
    rows, start = seed_run.rows, int(options.skip * seed_run.budget)
    curves, periods, columns = rows["curves"], rows["stays"], rows["curves"].dtype.names or ()
    returns = scores.Returns.from_seed_run(seed_run)
    numbers = returns.compute_scores(seed_run.budget) | {
        "total_reward": scores.sum_over_steps(curves),
        "falls": 1000 * rows["episodes"]["terminated"].sum() / (seed_run.steps or math.nan),
        "microseconds": 1e6 * seed_run.seconds_per_step,
    }
    for name, column in (("dynamic_regret", "regret"), ("restarts", "restart")):
        numbers[name] = scores.sum_over_steps(curves, column) if column in columns else math.nan
    numbers["dip"], numbers["recovery"], numbers["never"] = metrics.compute_recovery(periods, start)
    numbers["left_at"], numbers["resumed_at"] = metrics.compute_revisit_rewards(periods, start)
    last_rewards = periods["last_reward"][:-1][periods["start"][1:] >= start]
    numbers["before"] = float(last_rewards.mean()) if len(last_rewards) else math.nan
    alarms = rows["alarms"]["step"] if "alarm" in columns else None
    numbers |= _compute_detection(seed_run, alarms, start, options.within)._asdict()
    numbers["false_alarms"] *= 100_000 / max(seed_run.steps - start, 1)
    numbers["readout"] = _compute_readout(seed_run, start)

    diagnostics = {}
    for name in (name for name in columns if name not in _CORE_CURVE_COLUMNS):
        weight = (curves["length"] - curves["diverged"]) * np.isfinite(curves[name])
        values = np.where(weight > 0, curves[name], 0)
        diagnostics[name] = scores.compute_binned_mean(curves["step"], values, weight, points)
    evaluations = summarize_evaluations(seed_run)
    return SeedSummary(
        steps=seed_run.steps,
        ended=seed_run.ended,
        failed=bool(seed_run.failure),
        diverged=seed_run.diverged,
        has_stays=bool(len(periods)),
        numbers=numbers,
        # An incomplete window would under-represent long episodes.
        curve=np.where(points <= seed_run.steps, returns.compute_curve(points), np.nan),
        by_age=metrics.compute_reward_by_age(rows["by_age"], start, AGE_BINS),
        diagnostics=diagnostics,
        timeline=_get_traced_steps(seed_run, alarms) if with_timeline else None,
        pretraining=_compute_pretraining_curve(seed_run),
        schedule=summarize_schedule(seed_run, returns, evaluations),
        evaluations=evaluations,
    )


def get_pretraining_points(run: Manifest) -> np.ndarray:
    """Returns the steps of pretraining at which its curve is evaluated."""
    return np.linspace(0, run.get_position(0), _PRETRAINING_POINT_COUNT + 1)[1:]


def _compute_detection(
    seed_run: SeedRun, alarms: np.ndarray | None, start: int, max_delay: float
) -> metrics.Detection:
    segments, context = seed_run.rows["segments"], _select_context(seed_run, seed_run.rows["trace"])
    changes = segments["start"][segments["changed"] > 0]
    is_drifting = not len(changes) and any((x != x[:1]).any() for x in context.values())
    if alarms is None or is_drifting:  # Under drift, an alarm is neither true nor false.
        return metrics.Detection(math.nan, math.nan, math.nan, math.nan)
    return metrics.compute_detection(changes, alarms, start, max_delay)


def _compute_readout(seed_run: SeedRun, start: int) -> float:
    """Uses the table `beliefs`, or the trace of a format 1 run if it represents the run."""
    rows, encodings = seed_run.rows["beliefs"], seed_run.run.features
    # A format 1 run that was extended has a sample of its later steps only.
    earlier_steps = np.arange(start, min(rows["step"][0], start + 2**20) if len(rows) else 0)
    if uses_trace := not len(rows) or is_sampled(earlier_steps, seed_run.budget).any():
        rows = seed_run.rows["trace"]
    rows = rows[rows["step"] >= start]
    context = _select_context(seed_run, rows)
    if uses_trace:
        segments = _select_context(seed_run, seed_run.rows["segments"])
        if not context or not readout.is_representative(context, segments, encodings):
            return math.nan
    return readout.compute_readout(_stack_columns(rows, "belief"), context, encodings)


def _compute_pretraining_curve(seed_run: SeedRun) -> np.ndarray:
    rows, points = seed_run.rows["pretraining"], get_pretraining_points(seed_run.run)
    if not len(rows):
        return np.full(len(points), np.nan)
    is_finite = np.isfinite(rows["value"])
    values = np.where(is_finite, rows["value"], 0)
    return scores.compute_binned_mean(rows["step"], values, is_finite, points)


def _get_traced_steps(seed_run: SeedRun, alarms: np.ndarray | None) -> TracedSteps | None:
    if not len(trace := seed_run.rows["trace"]):
        return None
    step, reward = trace["step"], trace["reward"]
    if alarms is not None:
        alarms = alarms[(alarms >= step[0]) & (alarms <= step[-1])]
    ages, weights = (_stack_columns(trace, name) for name in _CANDIDATE_COLUMNS)
    candidates = np.stack([ages, weights] if ages.shape == weights.shape else [ages[:, :0]] * 2)
    age = trace["age"] if candidates.size else np.zeros(0)
    context, belief = _select_context(seed_run, trace), _stack_columns(trace, "belief")
    return TracedSteps(seed_run.seed, step, reward, context, belief, alarms, age, candidates)


def _select_context(seed_run: SeedRun, rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: rows[name] for name in seed_run.factors if name in (rows.dtype.names or ())}


def _stack_columns(rows: np.ndarray, name: str) -> np.ndarray:
    """Returns the columns `name`, `name_0`, `name_1` and so on, with shape [rows, entries]."""
    columns = [rows[x] for x in rows.dtype.names or () if re.fullmatch(rf"{name}(_\d+)?", x)]
    return np.column_stack(columns) if columns else np.zeros((len(rows), 0))
