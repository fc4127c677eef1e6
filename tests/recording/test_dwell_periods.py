import itertools

import numpy as np
import pandas as pd
import pytest

from nsbench.recording.columns import BATCH_INDEX
from nsbench.recording.dwell_periods import DwellPeriodTracker

COLUMNS = ["start", "length", "first_reward", "last_reward", "dip", "recovery"]


def record_periods(reward, context, cuts=()):
    """Returns the rows for rewards and contexts [seeds, steps], in chunks that end at `cuts`."""
    reward, context = np.float32(reward), np.float32(context)
    changed = np.diff(context, prepend=context[:, :1]) != 0
    tracker, active, tables = DwellPeriodTracker(len(reward)), np.ones(len(reward), bool), []
    edges = [0, 0, *cuts, reward.shape[1]]
    for first, stop in itertools.pairwise(edges):
        chunk = np.s_[:, first:stop]
        scalars = {"goal": context[chunk]}
        tables.append(tracker.add_steps(first, reward[chunk], changed[chunk], scalars, active))
    rows = pd.concat(map(pd.DataFrame, [*tables, tracker.get_incomplete_rows()]))
    return rows.sort_values([BATCH_INDEX, "start"], ignore_index=True)


def test_tracker_matches_a_hand_computed_example():
    # After 100 steps at 2, the moving mean has 10 steps. It falls by 5, to -3, and must return
    # to 1.5. That takes nine of its steps at 2: the window from step 29 of the period.
    reward = [2] * 100 + [-3] * 30 + [2] * 70 + [1] * 50 + [5] * 40 + [0] * 5
    context = [0] * 100 + [1] * 100 + [0] * 50 + [1] * 40 + [2] * 5
    rows = record_periods([reward], [context])
    np.testing.assert_array_equal(
        rows[COLUMNS],
        [
            [0, 100, 2, 2, np.nan, np.nan],  # It does not start with a change.
            [100, 100, -1, 2, 5, 29],
            [200, 50, 1, 1, 1, np.nan],  # It never recovers.
            [250, 40, 5, 5, -4, 0],  # The change raised the reward.
            [290, 5, 0, 0, np.nan, np.nan],  # It is shorter than the moving mean.
        ],
    )
    assert pd.factorize(rows.regime)[0].tolist() == [0, 1, 0, 1, 2]
    assert rows.complete.tolist() == [True] * 4 + [False]


def compute_reference_rows(reward, context):
    starts = [0, *np.flatnonzero(np.diff(context)) + 1]
    before = window = None
    for start, period in zip(starts, np.split(reward, starts[1:]), strict=True):
        edge = min(max(len(period) // 2, 1), 1000)
        lowest = recovery = np.nan
        for t in range(len(period) - window + 1) if window else ():
            moving = period[t : t + window].mean()
            lowest = np.fmin(lowest, moving)
            if moving >= before - 0.1 * (before - lowest):
                recovery = t
                break
        dip = before - lowest if window else np.nan
        before, window = period[-edge:].mean(), min(max(len(period) // 10, 10), 1000)
        yield start, len(period), period[:edge].mean(), before, dip, recovery


@pytest.fixture(scope="module", params=range(3))
def random_steps(request):
    """Returns rewards and contexts [3, 30_000], and the ends of some chunks."""
    rng, steps = np.random.default_rng(request.param), 30_000
    lengths = np.exp(rng.uniform(0, 9.5, (3, 200))).astype(int)
    context = np.stack([np.repeat(np.arange(200), row)[:steps] for row in lengths])
    reward = np.float32(rng.normal(size=context.shape) + np.sin(context * np.arange(steps) / 9e3))
    return reward, context, np.unique(np.exp(rng.uniform(0, np.log(steps), 80)).astype(int))


def test_tracker_matches_a_sequential_reference(random_steps):
    reward, context, _ = random_steps
    rows = record_periods(reward, context)
    for index in range(3):
        expected = list(compute_reference_rows(reward[index].astype(float), context[index]))
        np.testing.assert_allclose(rows[rows[BATCH_INDEX] == index][COLUMNS], expected, atol=1e-5)
    assert (rows.recovery > 0).any() and (rows.recovery.isna() & rows.dip.notna()).any()


def test_tracker_does_not_depend_on_chunk_boundaries(random_steps):
    reward, context, cuts = random_steps
    actual, expected = record_periods(reward, context, cuts), record_periods(reward, context)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
