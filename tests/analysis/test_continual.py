"""Cases worked by hand. A return of -100 has the score 0, and one of 100 has the score 1."""

import numpy as np
import pytest

from nsbench.analysis.continual import EvaluationMatrix, TrainingHistory, compute_metrics
from nsbench.analysis.scores import Returns, ScoreScale

SCALE = ScoreScale(baseline=-100, expert=100)


def to_returns(scores):
    return 200 * np.asarray(scores, float) - 100


def make_history(regimes, lengths=10, scores=(), episode_steps=5):
    """Regime i has the context mass = i. `scores` has one entry per episode."""
    lengths = np.broadcast_to(lengths, len(regimes))
    segments = {"start": np.cumsum(lengths) - lengths, "length": lengths, "mass": regimes}
    segments["changed"] = np.diff(regimes, prepend=regimes[0]) != 0
    ends = episode_steps * np.arange(1, len(scores) + 1)
    returns = Returns(ends, to_returns(scores), np.ones(len(scores)))
    return TrainingHistory.from_rows(segments, ["mass"], returns)


def make_matrix(scores, every=10, held_out=()):
    """`scores` is [regimes, evaluations]."""
    regime, column = np.indices(np.shape(scores)).reshape(2, -1)
    rows = {"step": every * column, "regime": regime, "mass": regime}
    rows |= {"held_out": np.isin(regime, held_out), "episode_return": to_returns(scores).ravel()}
    return EvaluationMatrix.from_rows(rows, ["mass"])


SEQUENCE = [
    [0.0, 0.8, 0.5, 0.2],
    [0.1, 0.3, 0.6, 0.7],
    [0.0, 0.1, 0.4, 0.9],
    [0.0, 0.9, 0.1, 0.3],  # Held out.
]


def test_metrics_of_a_sequence_without_repeats():
    metrics = compute_metrics(make_history([0, 1, 2]), make_matrix(SEQUENCE, 10, [3]), scale=SCALE)
    assert metrics.forgetting == pytest.approx((0.6 - 0.1) / 2)
    assert metrics.backward_transfer == pytest.approx((0 + 0.1) / 2)
    assert metrics.isolated_forgetting == pytest.approx((0.3 + 0.3 - 0.1) / 3)
    assert metrics.zero_shot_transfer == pytest.approx((0.2 + 0.1 + 0.3) / 3)
    assert metrics.held_out_score == pytest.approx(0.3)
    assert np.isnan([metrics.forward_transfer, metrics.plasticity_loss]).all()


def test_metrics_match_contexts_that_differ_by_rounding():
    scores = [[0, 0.8, 0.2, 1.0], [0, 0.1, 0.9, 0.7]]
    history = make_history([0, 1, 0], scores=[0.8, 0.8, 0.5, 0.5, 0.4, 0.4])
    scratch = make_history([1], scores=[0.2, 0.2])
    rounded = history._replace(contexts=history.contexts + np.float32([[1e-7], [2e-7], [-1e-7]]))
    metrics = compute_metrics(rounded, make_matrix(scores), [scratch], SCALE)
    assert metrics[:6] == pytest.approx(((0.6 + 0.2) / 2, 0, 0.3 / 0.8, 0.4, 0.1, 0.5))
    assert rounded.find_visits(np.float32([1.0001])).tolist() == []


def test_metrics_without_factors_have_one_regime():
    history = make_history([0], scores=[0.5, 0.5])._replace(contexts=np.zeros((1, 0)))
    matrix = make_matrix([[0, 1]])._replace(contexts=np.zeros((1, 0)))
    assert history.find_visits(matrix.contexts[0]).tolist() == [0]
    assert np.isnan(compute_metrics(history, matrix, scale=SCALE)).all()


def test_metrics_without_a_scale_are_differences_of_returns():
    history = make_history([0, 1, 2], scores=[0.5] * 6)
    metrics = compute_metrics(history, make_matrix(SEQUENCE, 10, [3]), [history])
    assert (metrics.forgetting, metrics.held_out_score) == pytest.approx((50, -40))
    assert np.isnan([metrics.forward_transfer, metrics.plasticity_loss_new]).all()


def test_forgetting_of_recurring_regimes_ends_at_the_next_visit():
    scores = [[0, 0.8, 0.2, 1.0, 0.6, 1.0], [0, 0.0, 0.9, 0.8, 1.0, 0.7]]
    metrics = compute_metrics(make_history([0, 1, 0, 1, 0]), make_matrix(scores), scale=SCALE)
    assert metrics.forgetting == pytest.approx(((0.6 + 0.4) / 2 + (0.1 + 0.3) / 2) / 2)


def test_forgetting_merges_segments_with_one_context():
    scores = [[0, 0.4, 0.8, 0.1], [0, 0, 0, 1]]
    metrics = compute_metrics(make_history([0, 0, 1]), make_matrix(scores), scale=SCALE)
    assert metrics.forgetting == pytest.approx(0.7)


def test_forgetting_with_unaligned_evaluations_starts_within_the_visit():
    # The visits are 0-14, 14-18, 18-36 and 36-50. The second has no evaluation.
    history = make_history([0, 1, 2, 3], [14, 4, 18, 14])
    scores = [
        [0, 0.9, 0.0, 0.0, 0.0, 0.1],
        [0, 0.2, 0.7, 0.6, 0.6, 0.0],
        [0, 0.0, 0.2, 0.6, 0.5, 0.4],
        [0, 0.1, 0.1, 0.4, 0.8, 1.0],
    ]
    metrics = compute_metrics(history, make_matrix(scores), scale=SCALE)
    assert metrics.forgetting == pytest.approx((0.8 + 0.2) / 2)
    # The intervals are 0-10, 10-30 and 30-50.
    assert metrics.isolated_forgetting == pytest.approx((0.9 - 0.1 + 0.6 + 0.2) / 4)
    assert metrics.zero_shot_transfer == pytest.approx((0.2 + 0 + 0.1 + 0.3) / 4)


def test_forgetting_omits_a_visit_that_is_evaluated_only_in_its_first_half():
    history = make_history([0, 1, 2], [9, 9, 12])
    scores = [[0, 0, 0, 0], [0, 0.1, 0.9, 0.9], [0, 0, 0, 1]]
    assert np.isnan(compute_metrics(history, make_matrix(scores), scale=SCALE).forgetting)


def test_evaluation_metrics_are_undefined_if_no_visit_has_an_evaluated_context():
    metrics = compute_metrics(make_history([0.5], 30), make_matrix(SEQUENCE), scale=SCALE)
    assert np.isnan(metrics).all()


def test_metrics_of_a_stationary_run_are_undefined():
    segments = {"start": [0], "length": [10], "changed": [False]}
    history = TrainingHistory.from_rows(segments, [], make_history([0], scores=[1, 1]).returns)
    rows = {"step": [0, 10], "regime": [0, 0], "held_out": [0, 0], "episode_return": [1, 2]}
    assert np.isnan(
        compute_metrics(history, EvaluationMatrix.from_rows(rows), [history], SCALE)
    ).all()


def test_forward_transfer_compares_first_visits_with_runs_from_scratch():
    history = make_history([0, 1, 0, 2, 1], scores=[0, 0.2, 0.5, 0.9, 1, 1, 0.1, 0.3, 1, 1])
    scratch_runs = [
        make_history([0], scores=[0.9, 0.9]),  # The run's first regime is excluded.
        make_history([1], 15, scores=[0.2, 0.6, 1.0]),  # Only its first 10 steps count.
        make_history([2], 5, scores=[0.25]),  # It limits the comparison to 5 steps.
        make_history([3], scores=[0, 0]),  # This regime was not visited.
    ]
    expected = ((0.7 - 0.4) / 0.6 + (0.1 - 0.25) / 0.75) / 2
    assert compute_metrics(history, None, scratch_runs, SCALE).forward_transfer == pytest.approx(
        expected
    )


def test_forward_transfer_omits_the_episode_that_spans_a_change():
    # Regime 1 starts at step 7, and its complete episodes cover its steps 3 to 13.
    history = make_history([0, 1], [7, 13], scores=[0, -9, 0.5, 0.7])
    scratch = make_history([1], 15, scores=[0, 0.2, 0.5])
    scratch_auc = (2 * 0 + 5 * 0.2 + 3 * 0.5) / 10
    transfer = compute_metrics(history, None, [scratch], SCALE).forward_transfer
    assert transfer == pytest.approx((0.6 - scratch_auc) / (1 - scratch_auc))


def test_plasticity_loss_compares_each_repeat_with_the_regimes_first_visit():
    aucs = [0.8, 0.5, 0.6, 0.6, 0.2]
    metrics = compute_metrics(make_history([0, 1, 0, 1, 0], scores=np.repeat(aucs, 2)), scale=SCALE)
    assert metrics.plasticity_loss == pytest.approx(((0.25 + 0.75) / 2 + 0) / 2)
    assert metrics.plasticity_loss_new == pytest.approx(1 - 0.5 / 0.8)


def test_plasticity_loss_compares_visits_of_different_lengths_over_the_shorter():
    history = make_history([0, 1, 2, 0], [15, 5, 2, 13], [0.4, 0.8, 1, 0.3, 0, 0.1, 0.2])
    metrics = compute_metrics(history, scale=SCALE)
    assert metrics.plasticity_loss_new == pytest.approx(1 - 0.3 / 0.4)
    first_auc = (2 * 0.4 + 5 * 0.8 + 3 * 1) / 10  # Steps 3 to 13 of both visits.
    assert metrics.plasticity_loss == pytest.approx(1 - 0.15 / first_auc)


def test_ratios_have_a_minimum_denominator():
    history = make_history([0, 1, 0], 5, scores=[-0.01, 1.25, -0.03])
    metrics = compute_metrics(history, None, [make_history([1], 5, [1.2])], SCALE)
    assert (metrics.plasticity_loss, metrics.forward_transfer) == pytest.approx((0.2, 0.5))
