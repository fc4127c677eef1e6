"""Computes the rows of every table of the online phase."""

import collections
from typing import Any

import numpy as np

from nsbench.context_encoding import drop_state_entries
from nsbench.environment import EvaluationContexts
from nsbench.errors import UsageError
from nsbench.recording.columns import BATCH_INDEX, Columns, flatten_fields, join_rows
from nsbench.recording.dwell_periods import AGE_BINS, DwellPeriodTracker
from nsbench.recording.interval_sums import Intervals
from nsbench.recording.record_buffer import Blocks, RecordLayout
from nsbench.recording.recorder import Recorder, RecorderOptions
from nsbench.storage.schema import EVALUATION_COLUMNS, KEY_COLUMNS
from nsbench.storage.step_sample import is_sampled

AGE_BLOCK_STEPS = 50_000  # `by_age` has separate rows for each such block. No chunk spans two.
_RESERVED_COLUMNS = (*KEY_COLUMNS, BATCH_INDEX, "step", "start", "length", "complete")


class StreamRecorder(Recorder):
    """Records every table except `pretraining`.

    Attributes:
      diverged: [seeds] the number of steps on which the simulation diverged.
    """

    def __init__(self, options: RecorderOptions, layout: RecordLayout) -> None:
        super().__init__(options, layout)
        seed_count = len(options.seed_keys)
        # [step count or reward sum, seeds, before or after the first change, age bins]
        self._age_sums = np.zeros((2, seed_count, 2, len(AGE_BINS)))
        self.diverged = np.zeros(seed_count, np.int64)
        self._periods = DwellPeriodTracker(seed_count)

    def get_state(self) -> dict[str, np.ndarray]:
        periods = {"stays": self._periods.open_periods, "totals": self._periods.cumulative_rewards}
        return super().get_state() | {"by_age": self._age_sums, "diverged": self.diverged} | periods

    def add_evaluation(
        self,
        step: int,
        is_periodic: bool,
        contexts: EvaluationContexts,
        result: Any,
        active: np.ndarray,
    ) -> None:
        """Buffers the rows of one evaluation.

        Args:
          step: the number of training steps before it.
          is_periodic: False if only the end of the run caused it. An extension then drops its rows.
          contexts: NumPy arrays [batch_size, count, ...].
          result: an `Evaluation` of NumPy arrays [batch_size, count].
          active: [seeds] whether to record each seed.
        """
        fields = result._asdict()
        diagnostics = fields.pop("diagnostics")
        factors = flatten_fields({name: np.asarray(x) for name, x in contexts.context.items()})
        _check_unique_columns([*EVALUATION_COLUMNS, BATCH_INDEX, *factors, *diagnostics])
        index = batch_index, regime = np.nonzero(contexts.valid[: len(active)] & active[:, None])
        fields = {"held_out": contexts.held_out} | fields | factors | diagnostics
        rows = {BATCH_INDEX: batch_index, "step": np.full(len(regime), step), "regime": regime}
        rows |= {name: values[index] for name, values in fields.items()}
        rows["complete"] = np.full(len(regime), is_periodic)
        self._rows["evaluations"].append(rows)
        unpublished = self._latest_rows.get("evaluations")
        self._latest_rows["evaluations"] = join_rows([unpublished, rows]) if unpublished else rows

    def _add_rows(self, first: int, steps: int, blocks: Blocks, active: np.ndarray) -> np.ndarray:
        start, stop = self._options.trace_window
        indices = first + np.arange(steps)
        in_trace = (indices >= start) & (indices < stop)
        with_trace = bool(steps == 0 or in_trace.any())
        record = self._layout.read_steps(blocks, steps, len(active), with_trace)
        if with_trace:
            self._add_trace(first, record, active[:, None] & in_trace)
        step, regime, diverged = record.transition, record.transition.regime, record.diverged
        self.diverged += diverged.sum(axis=1) * active

        # The agent's update is discarded on a diverged step, so its diagnostics are excluded.
        diagnostics = {
            name: np.where(diverged, 0, x)
            for name, x in record.diagnostics.items()
            if x is not None and x.ndim == 2
        }
        values = {"reward": step.reward, "diverged": diverged} | diagnostics
        ends = (indices + 1) % self._options.bin_steps == 0
        bins = self._sum_intervals("curves", first, values, ends, active)
        self._rows["curves"].append(_make_curve_rows(bins, complete=True))

        values = {"reward": step.reward, "terminated": step.terminated, "diverged": diverged}
        ends = step.terminated | step.truncated
        episodes = self._sum_intervals("episodes", first, values, ends, active)
        self._rows["episodes"].append(_make_episode_rows(episodes))

        context = flatten_fields(regime.context)
        values = {"reward": step.reward, "segment": regime.segment, "changed": regime.changed}
        values |= context
        segments = self._sum_intervals("segments", first, values, record.ends_segment, active)
        self._rows["segments"].append(_make_segment_rows(segments, complete=True))
        factors = drop_state_entries(context)
        periods = self._periods.add_steps(first, step.reward, regime.changed, factors, active)
        self._rows["stays"].append(periods)

        alarms = diagnostics.get("alarm", np.zeros_like(diverged))
        batch_index, offset = np.nonzero(alarms * active[:, None])
        self._rows["alarms"].append({BATCH_INDEX: batch_index, "step": first + offset})
        self._add_age_sums(first, record.since_change[active], step.reward[active], active)
        if "belief" in record.diagnostics or (context and start < stop):  # trace=(0, 0) opts out.
            self._add_beliefs(first, record, blocks, active)
        return step.reward

    def _get_incomplete_rows(self, table: str) -> list[Columns]:
        if table == "by_age":
            all_seeds = np.ones(len(self.step_counts), bool)
            return [self._make_age_rows(self.step_counts, all_seeds, complete=False)]
        if table == "stays":
            return [self._periods.get_incomplete_rows()]
        if make_rows := {"curves": _make_curve_rows, "segments": _make_segment_rows}.get(table):
            return [make_rows(self._sums[table].get_incomplete(self.step_counts), complete=False)]
        return []

    def _add_trace(self, first: int, record: Any, mask: np.ndarray) -> None:
        """Buffers a row of `trace` for each entry that is set in `mask` [seeds, steps]."""
        fields = record.transition._asdict()
        regime = fields.pop("regime")
        del fields["hint"]
        fields |= {"diverged": record.diverged, "segment": regime.segment, "age": regime.age}
        fields |= {"changed": regime.changed} | {f"hint.{k}": x for k, x in regime.hint.items()}
        fields, context = flatten_fields(fields), flatten_fields(regime.context)
        diagnostics = flatten_fields(record.diagnostics)
        _check_unique_columns([*_RESERVED_COLUMNS, *fields, *context, *diagnostics])
        rows = slice(None) if mask.all() else np.flatnonzero(mask)  # A slice copies nothing.
        columns = {name: x.ravel()[rows] for name, x in (fields | context | diagnostics).items()}
        batch_index, offset = np.nonzero(mask)
        self._rows["trace"].append({BATCH_INDEX: batch_index, "step": first + offset} | columns)

    def _add_beliefs(self, first: int, record: Any, blocks: Blocks, active: np.ndarray) -> None:
        """Buffers the rows of `beliefs`: the context and any belief, at the sampled steps."""
        context, diverged = flatten_fields(record.transition.regime.context), record.diverged
        indices = first + np.arange(diverged.shape[1])
        sampled = np.flatnonzero(is_sampled(indices, indices + 1))
        fields, diverged = (
            {name: x[:, sampled] for name, x in context.items()},
            diverged[:, sampled],
        )
        if "belief" in record.diagnostics:
            belief = self._layout.read_rows(
                blocks, lambda fields: fields.diagnostics["belief"], sampled, len(active)
            )
            for name, x in flatten_fields({"belief": belief}).items():
                fields[name] = np.where(diverged, np.float32("nan"), x.astype(np.float32))
        batch_index, offset = np.nonzero(np.broadcast_to(active[:, None], diverged.shape))
        columns = {BATCH_INDEX: batch_index, "step": indices[sampled[offset]]}
        self._rows["beliefs"].append(columns | {k: x[active].ravel() for k, x in fields.items()})

    def _add_age_sums(
        self, first: int, age: np.ndarray, reward: np.ndarray, active: np.ndarray
    ) -> None:
        """Accumulates `reward` [active seeds, steps] in the bins of `age`."""
        steps = age.shape[1]
        after_change = age <= first + np.arange(steps)  # Otherwise the age counts from step 0.
        age_bin = np.searchsorted(AGE_BINS, age, side="right") - 1
        index = np.flatnonzero(active)[:, None], after_change.astype(int), age_bin
        np.add.at(self._age_sums[0], index, 1.0)
        np.add.at(self._age_sums[1], index, reward.astype(np.float64))
        if (first + steps) % AGE_BLOCK_STEPS == 0:
            self._rows["by_age"].append(self._make_age_rows(self.step_counts + steps, active, True))
            self._age_sums[:, active] = 0

    def _make_age_rows(self, step_counts: np.ndarray, mask: np.ndarray, complete: bool) -> Columns:
        counts, reward_sums = self._age_sums
        index = batch_index, after_change, age_bin = np.nonzero(counts * mask[:, None, None])
        return {
            BATCH_INDEX: batch_index,
            "step": step_counts[batch_index],
            "after_change": after_change > 0,
            "age": AGE_BINS[age_bin],
            "reward": reward_sums[index] / counts[index],
            "count": counts[index].astype(np.int64),
            "complete": np.full(len(batch_index), complete),
        }


def _check_unique_columns(names: list[str]) -> None:
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UsageError(f"the results have a column {repeated[0]!r} already. Rename yours.")


def _make_curve_rows(bins: Intervals, complete: bool) -> Columns:
    sums = dict(bins.sums)
    reward, diverged = sums.pop("reward"), sums.pop("diverged").astype(np.int64)
    update_counts = np.where(bins.length > diverged, bins.length - diverged, np.nan)
    return {
        BATCH_INDEX: bins.batch_index,
        "step": bins.end,
        "reward": reward / bins.length,
        **{name: total / update_counts for name, total in sums.items()},
        "diverged": diverged,
        "length": bins.length,
        "complete": np.full(len(reward), complete),
    }


def _make_episode_rows(episodes: Intervals) -> Columns:
    return {
        BATCH_INDEX: episodes.batch_index,
        "step": episodes.end,
        "episode_return": episodes.sums["reward"],
        "length": episodes.length,
        "terminated": episodes.sums["terminated"] > 0,
        "diverged": episodes.sums["diverged"] > 0,
    }


def _make_segment_rows(segments: Intervals, complete: bool) -> Columns:
    means = {name: total / segments.length for name, total in segments.sums.items()}
    return {
        BATCH_INDEX: segments.batch_index,
        "segment": means.pop("segment").round().astype(np.int64),
        "start": segments.end - segments.length,
        "length": segments.length,
        "changed": means.pop("changed") > 0,
        "reward": means.pop("reward"),
        **{name: mean.astype(np.float32) for name, mean in means.items()},
        "complete": np.full(len(segments.batch_index), complete),
    }
