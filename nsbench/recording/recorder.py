"""Converts the steps of a chunk into rows of the result tables, on the host."""

import abc
import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from nsbench.phase import Pretraining
from nsbench.recording.columns import BATCH_INDEX, Columns, build_table, flatten_fields, join_rows
from nsbench.recording.interval_sums import Intervals, IntervalSums
from nsbench.recording.record_buffer import Blocks, RecordLayout


class RecorderOptions(NamedTuple):
    """What a recorder needs to know about its job and its shard."""

    env_name: str
    agent_name: str
    bin_steps: int
    trace_window: tuple[int, int]
    seed_keys: Sequence[tuple[str, int]]  # The trial and the seed for each batch index.


class Recorder(abc.ABC):
    """Buffers the rows of one phase for one shard.

    Attributes:
      step_counts: [seeds] the number of steps of this phase that each seed has taken.
      reward: the mean reward in the last chunk, or NaN if the phase records none.
    """

    def __init__(self, options: RecorderOptions, layout: RecordLayout) -> None:
        self._options, self._layout = options, layout
        self.step_counts = np.zeros(len(options.seed_keys), np.int64)
        self.reward = math.nan
        self._latest_rows: dict[str, Columns] = {}
        self._sums: dict[str, IntervalSums] = {}
        self._rows: dict[str, list[Columns]] = collections.defaultdict(list)

    def add_chunk(self, first: int, steps: int, blocks: Blocks, active: np.ndarray) -> None:
        """Records a chunk.

        Args:
          first: the index of the chunk's first step in the phase.
          steps: the number of steps in the chunk.
          blocks: the chunk's records.
          active: [seeds] whether to record each seed.
        """
        old_counts = {name: len(parts) for name, parts in self._rows.items()}
        rewards = self._add_rows(first, steps, blocks, active)
        if rewards is not None and steps and active.any():
            self.reward = float(rewards[active].mean())
        self.step_counts += steps * active
        self._latest_rows |= {
            name: join_rows(parts[old_counts.get(name, 0) :])
            for name, parts in self._rows.items()
            if name in ("curves", "episodes", "pretraining")
        }

    def pop_latest_rows(self) -> dict[str, Columns]:
        """Returns the rows for loggers that the last chunk completed, at most once."""
        rows, self._latest_rows = self._latest_rows, {}
        return rows

    def get_trace_bytes(self) -> int:
        """Returns the size of the buffered trace rows."""
        return sum(x.nbytes for part in self._rows.get("trace", ()) for x in part.values())

    def pop_tables(self) -> dict[str, pa.Table]:
        """Calls `pop_table` for every table."""
        return {name: self.pop_table(name) for name in list(self._rows)}

    def pop_table(self, name: str) -> pa.Table:
        """Removes and returns the buffered rows. A row that is not `complete` is returned again."""
        columns = join_rows(self._rows[name] + self._get_incomplete_rows(name))
        self._rows[name] = [{key: column[:0].copy() for key, column in columns.items()}]
        options = self._options
        return build_table(columns, options.env_name, options.agent_name, options.seed_keys)

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns the arrays for a checkpoint, by their stored names. It omits buffered rows."""
        partial_sums = {name: sums.partial_sums for name, sums in self._sums.items()}
        return {"lived": self.step_counts} | partial_sums

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restores the result of `get_state`."""
        for name, array in self.get_state().items():
            if array.size:
                array[...] = state[name]

    @abc.abstractmethod
    def _add_rows(self, first: int, steps: int, blocks: Blocks, active: np.ndarray) -> Any:
        """Buffers the rows of a chunk, and returns its rewards [seeds, steps], or None."""

    def _get_incomplete_rows(self, table: str) -> list[Columns]:
        return []

    def _sum_intervals(
        self, table: str, first: int, values: Columns, ends: np.ndarray, active: np.ndarray
    ) -> Intervals:
        if table not in self._sums:
            self._sums[table] = IntervalSums(list(values), len(active))
        ends = np.broadcast_to(ends, (len(active), ends.shape[-1]))
        return self._sums[table].add_steps(first, values, ends, active)


class PretrainingRecorder(Recorder):
    """Records the table `pretraining`: the mean of each diagnostic over each bin of steps."""

    def __init__(self, options: RecorderOptions, layout: RecordLayout, phase: Pretraining) -> None:
        super().__init__(options, layout)
        self._phase = phase

    def _add_rows(self, first: int, steps: int, blocks: Blocks, active: np.ndarray) -> Any:
        record = self._layout.read_steps(blocks, steps, len(active), with_trace=True)
        counts, stride = first + np.arange(1, steps + 1), self._phase.stride
        ends = (counts * stride % self._options.bin_steps < stride) | (counts == self._phase.steps)
        bins = self._sum_intervals("pretraining", first, flatten_fields(record), ends, active)
        for name, sums in bins.sums.items():
            rows = {BATCH_INDEX: bins.batch_index, "step": bins.end * stride}
            rows |= {"value": sums / bins.length, "phase": np.full(len(sums), self._phase.name)}
            self._rows["pretraining"].append(rows | {"name": np.full(len(sums), name)})
        return record.get("reward")
