"""The table `stays`: the reward in each dwell period, from one change of context to the next.

It is computed online, because no table keeps every step. docs/metrics.md defines its columns.
Sums run strictly in order, so that no result depends on where a chunk ends.
"""

import numpy as np

from nsbench.recording.columns import BATCH_INDEX, Columns

# The first age of each bin of `by_age`: 1 to 8, and then four bins per doubling.
AGE_BINS = np.array([1, 2, 3, *(i << octave for octave in range(30) for i in (4, 5, 6, 7))])

# A period's first and last rewards are means over half of it, and over at most this many steps.
_MAX_EDGE_STEPS = 1000
_HISTORY_STEPS = 2 * _MAX_EDGE_STEPS
# The limits of the moving mean's window, which is a tenth of the previous period.
_MIN_WINDOW, _MAX_WINDOW = 10, 1000
_RECOVERY_FRACTION = 0.9  # The fraction of the dip that the moving mean must regain.
# "before" is the previous period's last reward, and "lowest" the minimum of the moving mean.
_FIELDS = ("start", "length", "regime", "first", "last", "before", "window", "lowest", "recovery")


class DwellPeriodTracker:
    """Tracks the dwell periods of all seeds of a shard.

    Attributes:
      cumulative_rewards: [seeds, _HISTORY_STEPS + 1] the total reward before each recent step.
      open_periods: [_FIELDS, seeds] each seed's incomplete period.
    """

    def __init__(self, seed_count: int) -> None:
        self.cumulative_rewards = np.zeros((seed_count, _HISTORY_STEPS + 1))
        self.open_periods = np.zeros((len(_FIELDS), seed_count))
        self.open_periods[_FIELDS.index("before")] = np.nan

    def add_steps(
        self,
        first: int,
        reward: np.ndarray,
        changed: np.ndarray,
        context: Columns,
        active: np.ndarray,
    ) -> Columns:
        """Adds the steps of a chunk, and returns the rows of the periods that they complete.

        Args:
          first: the index of the first step.
          reward: [seeds, steps].
          changed: [seeds, steps] whether a period starts with that step.
          context: [seeds, steps] for each scalar of the context.
          active: [seeds] whether to add each seed's steps.
        """
        (seeds,), steps = np.nonzero(active), reward.shape[1]
        totals = np.concatenate([self.cumulative_rewards[seeds], reward[seeds]], axis=1)
        np.cumsum(totals[:, _HISTORY_STEPS:], axis=1, out=totals[:, _HISTORY_STEPS:])

        def get_mean_reward(row: np.ndarray, stop: np.ndarray, length: np.ndarray) -> np.ndarray:
            index = row * totals.shape[1] + np.maximum(stop - first + _HISTORY_STEPS, length)
            return ((totals.take(index) - totals.take(index - length)) / length).astype(np.float32)

        # Each seed has one entry for its open period, and one for each period that starts here.
        starts = changed[seeds] | (first + np.arange(steps) == 0)
        row, column = np.nonzero(np.concatenate([np.ones((len(seeds), 1), bool), starts], axis=1))
        is_new, is_complete = column > 0, np.roll(column > 0, -1)
        table = dict(zip(_FIELDS, self.open_periods[:, seeds[row]], strict=True))
        start = np.where(is_new, first + column - 1, table["start"]).astype(np.int64)
        length = np.where(is_complete, np.roll(start, -1), first + steps) - start
        edge = np.clip(length // 2, 1, _MAX_EDGE_STEPS)
        last = get_mean_reward(row, start + length, edge)
        previous = np.flatnonzero(is_new) - 1
        table |= {"start": start, "length": length, "last": last}
        # A period that started before the history has its first reward already.
        recent = (start >= first - _HISTORY_STEPS) & (length > 0)
        table["first"][recent] = get_mean_reward(row[recent], (start + edge)[recent], edge[recent])
        new_index = seeds[row[is_new]], column[is_new] - 1
        table["regime"][is_new] = _hash_contexts([x[new_index] for x in context.values()])
        table["before"][is_new] = np.where(start[is_new] > 0, last[previous], np.nan)
        table["window"][is_new] = np.clip(length[previous] // 10, _MIN_WINDOW, _MAX_WINDOW)
        table["lowest"][is_new] = table["recovery"][is_new] = np.nan

        # Computes each moving mean that ends in this chunk, within a period that has not recovered.
        window = table["window"].astype(np.int64)
        first_stop = np.maximum(start + window, first + 1)
        count = np.maximum(start + length + 1 - first_stop, 0)
        count[~np.isnan(table["recovery"]) | np.isnan(table["before"])] = 0
        period = np.repeat(np.arange(len(count)), count)
        offset = np.cumsum(count) - count
        stop = np.arange(len(period)) + (first_stop - offset)[period]
        mean = get_mean_reward(row[period], stop, window[period])
        # Complex numbers are ordered by their real part first, so this minimum restarts by period.
        lowest = np.fmin(np.minimum.accumulate(-period + 1j * mean).imag, table["lowest"][period])
        dip = table["before"][period] - lowest
        recovered = np.flatnonzero(mean - lowest >= _RECOVERY_FRACTION * dip)
        recovered = recovered[np.diff(period[recovered], prepend=-1) > 0]  # The first per period.
        table["lowest"][count > 0] = lowest[(offset + count - 1)[count > 0]]
        table["lowest"][period[recovered]] = lowest[recovered]
        table["recovery"][period[recovered]] = stop[recovered] - (start + window)[period[recovered]]

        periods = np.stack([table[name] for name in _FIELDS])
        self.cumulative_rewards[seeds] = totals[:, steps:]
        self.open_periods[:, seeds] = periods[:, ~is_complete]
        return _make_rows(seeds[row[is_complete]], periods[:, is_complete], complete=True)

    def get_incomplete_rows(self) -> Columns:
        """Returns the row of each seed's open period."""
        return _make_rows(np.arange(self.open_periods.shape[1]), self.open_periods, complete=False)


def _make_rows(batch_index: np.ndarray, periods: np.ndarray, complete: bool) -> Columns:
    has_steps = periods[_FIELDS.index("length")] > 0
    table = dict(zip(_FIELDS, periods[:, has_steps], strict=True))
    return {
        BATCH_INDEX: batch_index[has_steps],
        **{name: table[name].astype(np.int64) for name in ("start", "length", "regime")},
        "first_reward": table["first"].astype(np.float32),
        "last_reward": table["last"].astype(np.float32),
        "dip": (table["before"] - table["lowest"]).astype(np.float32),
        "recovery": table["recovery"].copy(),
        "complete": np.full(has_steps.sum(), complete),
    }


def _hash_contexts(scalars: list[np.ndarray]) -> np.ndarray:
    """Returns a 53-bit hash of each context, which a float64 holds exactly."""
    hashes: np.ndarray = np.zeros(1, np.uint64)
    for values in scalars:
        bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # Maps -0 to 0.
        hashes = (hashes + bits + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes >> np.uint64(11)
