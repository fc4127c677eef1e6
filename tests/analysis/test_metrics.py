"""Compares each metric with hand-computed values."""

import math

import numpy as np
import pytest

from nsbench.analysis import metrics

NAN = math.nan


def test_recovery_counts_dwell_periods_that_never_recover():
    dwell_periods = {
        "start": [0, 100, 200, 300, 400, 500, 503],
        "dip": [NAN, 4, 2, 6, 8, NAN, 99],  # The first has no change, and one is too short.
        "recovery": [NAN, 10, 0, NAN, 30, NAN, NAN],
        "complete": [True] * 6 + [False],
    }
    assert metrics.compute_recovery(dwell_periods) == (5, 20, 0.25)
    assert metrics.compute_recovery(dwell_periods, since=300) == (7, math.inf, 0.5)
    assert np.isnan(metrics.compute_recovery(dwell_periods, since=500)).all()


def test_revisit_rewards_pair_consecutive_visits_of_a_regime():
    dwell_periods = {
        "start": [0, 10, 20, 30, 40, 50],
        "regime": [7, 3, 7, 9, 7, 3],
        "first_reward": [0, 0, 4, 0, 8, 99],
        "last_reward": [10, 50, 20, 70, 30, 99],
        "complete": [True] * 5 + [False],
    }
    assert metrics.compute_revisit_rewards(dwell_periods) == (15, 6)
    assert metrics.compute_revisit_rewards(dwell_periods, since=21) == (20, 8)
    assert np.isnan(metrics.compute_revisit_rewards(dwell_periods | {"regime": range(6)})).all()


def test_detection_matches_alarms_to_changes_one_to_one():
    changes, alarms = [100, 200, 300, 400], [50, 103, 105, 300, 450]
    # The alarms at 103, 300 and 450 detect the changes at 100, 300 and 400.
    assert metrics.compute_detection(changes, alarms) == pytest.approx((53 / 3, 1 / 4, 2 / 5, 2))
    assert metrics.compute_detection(changes, alarms, within=10) == (1.5, 2 / 4, 3 / 5, 3)
    # The alarm at 103 belongs to a change that does not count, and is still not false.
    assert metrics.compute_detection(changes, alarms, since=101) == (25, 1 / 3, 1 / 4, 1)
    np.testing.assert_equal(tuple(metrics.compute_detection(changes, [])), (NAN, 1, NAN, 0))
    np.testing.assert_equal(tuple(metrics.compute_detection([], alarms)), (NAN, NAN, 1, 5))


def test_reward_by_age_weights_steps_and_omits_those_before_the_first_change():
    columns = {"step": [50, 100, 150, 150, 150], "after_change": [True] * 4 + [False]}
    columns |= {"age": [1, 1, 1, 3, 1], "reward": [9.0, 1, 5, 2, 9], "count": [1, 3, 1, 1, 1]}
    rows = {name: np.array(column) for name, column in columns.items()}
    np.testing.assert_equal(
        metrics.compute_reward_by_age(rows, 50, np.array([1, 2, 3])), [2, NAN, 2]
    )
