"""Sums values over intervals of steps, for all seeds of a shard, one chunk at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Intervals(NamedTuple):
    """Arrays with one entry per interval."""

    batch_index: np.ndarray
    end: np.ndarray  # The number of steps that the seed has taken at the interval's end.
    length: np.ndarray
    sums: dict[str, np.ndarray]


class IntervalSums:
    """Adds in float64, strictly in order, so that no result depends on where a chunk ends.

    Attributes:
      partial_sums: [1 + len(names), seeds] the length and the sums of each incomplete interval.
    """

    def __init__(self, names: list[str], seed_count: int) -> None:
        self._names = names
        self.partial_sums: np.ndarray = np.zeros((1 + len(names), seed_count))

    def add_steps(
        self, first: int, values: Mapping[str, np.ndarray], ends: np.ndarray, active: np.ndarray
    ) -> Intervals:
        """Adds the steps of a chunk, and returns the intervals that they complete.

        Args:
          first: the index of the first step.
          values: [seeds, steps] by name.
          ends: [seeds, steps] whether an interval ends with that step.
          active: [seeds] whether to add each seed's steps.
        """
        seed_count, steps = ends.shape
        ends = ends & active[:, None]
        # A seed's row holds its partial sum, its steps, and a 0 that may start the next interval.
        starts = np.concatenate([np.tile([True, False], (seed_count, 1)), ends], axis=1)
        interval_index = np.cumsum(starts) - 1
        rows, sums = np.zeros((seed_count, steps + 2)), []
        terms = [np.ones(steps), *(values[name] for name in self._names)]
        for partial_sum, term in zip(self.partial_sums, terms, strict=True):
            rows[:, 0], rows[:, 1:-1] = partial_sum, np.where(active[:, None], term, 0.0)
            sums.append(np.bincount(interval_index, rows.ravel()))
        last = interval_index.reshape(seed_count, -1)[:, -1]
        self.partial_sums = np.stack(sums)[:, last]
        batch_index, offset = np.nonzero(ends)
        return self._make_intervals(batch_index, first + offset + 1, np.delete(sums, last, axis=1))

    def get_incomplete(self, step_counts: np.ndarray) -> Intervals:
        """Returns the incomplete intervals, given [seeds] the steps that each seed has taken."""
        (index,) = np.nonzero(self.partial_sums[0])
        return self._make_intervals(index, step_counts[index], self.partial_sums[:, index])

    def _make_intervals(self, index: np.ndarray, end: np.ndarray, sums: np.ndarray) -> Intervals:
        named_sums = dict(zip(self._names, sums[1:], strict=True))
        return Intervals(index, end, sums[0].astype(np.int64), named_sums)
