from types import SimpleNamespace

import numpy as np
import pytest

from nsbench.analysis import scores
from nsbench.analysis.scores import Returns


def test_returns_are_means_over_the_episodes_that_end_in_a_window():
    episodes = {"step": [10, 80, 81, 100], "episode_return": [1.0, 3.0, 10.0, 20.0]}
    returns = Returns.from_rows(episodes, None, horizon=50)
    assert returns.compute_scores(100) == {"final": 15, "lifetime": 8.5}
    assert np.isnan(returns.compute_scores(200)["final"])
    np.testing.assert_array_equal(
        returns.compute_curve(np.array([40, 60, 80, 100])), [1, np.nan, 3, 15]
    )


def test_returns_of_a_continuing_task_are_rewards_per_thousand_steps():
    curves = {"step": [45, 90, 100], "reward": [0, 1, 3.0]}
    assert Returns.from_rows(None, curves, None).compute_scores(100) == {
        "final": 2000,
        "lifetime": 750,
    }
    assert scores.sum_over_steps(curves) == 75


def test_impute_failures_takes_the_lowest_finished_value():
    failed = [False, True, False]
    assert scores.impute_failures([3, -9, 5], failed).tolist() == [3, 3, 5]
    assert scores.impute_failures([3, -9, 5], failed, [np.nan, 1]).tolist() == [3, 1, 5]
    assert np.isnan(scores.impute_failures([3], [True]))
    curves = scores.impute_failures([[4, 9], [2, 7]], [[False, True], [False, False]], [[0, 8]])
    assert curves.tolist() == [[4, 7], [2, 7]]


@pytest.mark.parametrize(
    ("horizon", "budget"), [(1000, 500_000), (1000, 2500), (1000, 300), (None, 77_777), (7, 7)]
)
def test_curve_points_end_at_the_budget_and_are_at_least_an_episode_apart(horizon, budget):
    points = scores.get_curve_points(SimpleNamespace(horizon=horizon, bin_steps=1000), budget)
    assert points[-1] == budget and len(points) <= 50
    assert np.diff(points, prepend=0).min() >= min(horizon or 1000, budget)


def test_score_scale_is_linear_and_unclipped():
    scale = scores.ScoreScale(baseline=-1000, expert=-600)
    assert scale.normalize([-1200, -1000, -700, -400]).tolist() == [-0.5, 0, 0.75, 1.5]


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([[-38, -60], [-43, -70]], False),  # Above random, and below zero.
        ([[150, 90], [230, 100]], False),
        ([[150, 90], [270, 100]], True),
        ([[-13, 900], [np.nan, 1100]], True),  # It has collapsed after learning.
        (np.zeros((0, 2)), False),
    ],
)
def test_has_learned_requires_a_tenth_of_the_scale(returns, expected):
    assert scores.has_learned(returns, [], scores.ScoreScale(0, 2000)) == expected


def test_has_learned_without_a_scale_requires_an_advantage_over_both_baselines():
    baselines = np.broadcast_to(np.reshape([-200, 0], (2, 1, 1)), (2, 2, 2))
    assert not scores.has_learned([[-38, -60], [-43, -70]], baselines, None)
    # The mean of 10 and 28 is 19 and its standard error is 9. With 32, they are 21 and 11.
    assert scores.has_learned([[10, 0], [28, 0]], baselines, None)
    assert not scores.has_learned([[10, 0], [32, 0]], baselines, None)
    assert not scores.has_learned([[10, 0], [28, 0]], [], None)


@pytest.mark.parametrize(("zero_return", "expected"), [(340, False), (100, True), (np.nan, True)])
def test_has_learned_requires_a_margin_over_the_baselines_on_the_same_seeds(zero_return, expected):
    baselines = [[[-500, -500]], [[zero_return, zero_return]]]
    assert scores.has_learned([[340, 0]], baselines, scores.ScoreScale(0, 2000)) == expected
