import numpy as np
import pandas as pd
import pytest
import scipy.stats
from env_rollouts import sample_regimes

import nsbench

pytestmark = pytest.mark.xdist_group("distributions")


@pytest.fixture(scope="module")
def scalar_regimes():
    context = {
        "goal": {"uniform": [-3.14159, 3.14159]},
        "gear.x": {"uniform": [0.5, 1.5]},
        "gear.y": {"choice": [-1, 0, 1]},
    }
    return sample_regimes(10_000, duration=1, context=context)


@pytest.fixture(scope="module")
def vector_regimes():
    context = {
        "goal_position": {"ring": [1, 3]},
        "gear": {"uniform": [[0, 1], [1, 3]]},
        "action_scale": {"choice": [-1, 1], "each": True},
        "action_order": {"shuffle": True},
        "action_delay": {"uniform": [1, 3]},
    }
    return sample_regimes(8000, duration=1, context=context)


def assert_uniform(values, low, high):
    assert scipy.stats.kstest(values, scipy.stats.uniform(low, high - low).cdf).pvalue > 0.001


def test_uniform_samples_a_scalar_between_its_bounds(scalar_regimes):
    assert_uniform(scalar_regimes.context["gear.x"], 0.5, 1.5)


def test_entries_are_sampled_independently(scalar_regimes):
    correlation = np.corrcoef(list(scalar_regimes.context.values()))
    np.testing.assert_allclose(correlation, np.eye(3), atol=0.04)


def test_scalar_features_are_standardized(scalar_regimes):
    assert scalar_regimes.features.shape == (10_000, 1 + 3 + 2)
    np.testing.assert_allclose(scalar_regimes.features.mean(axis=0), 0, atol=0.04)
    np.testing.assert_allclose(scalar_regimes.features.std(axis=0), 1, atol=0.04)


def test_angle_features_are_the_cosine_and_sine(scalar_regimes):
    angle = np.arctan2(scalar_regimes.features[:, 5], scalar_regimes.features[:, 4])
    np.testing.assert_allclose(angle, scalar_regimes.context["goal"], atol=1e-5)


def test_ring_samples_a_uniform_radius_and_angle(vector_regimes):
    x, y = vector_regimes.context["goal_position"].T
    assert_uniform(np.hypot(x, y), 1, 3)
    assert_uniform(np.arctan2(y, x), -np.pi, np.pi)


def test_uniform_samples_each_vector_entry_between_its_bounds(vector_regimes):
    assert_uniform(vector_regimes.context["gear"][:, 1], 1, 3)


def test_uniform_samples_integers_including_both_bounds(vector_regimes):
    assert np.unique(vector_regimes.context["action_delay"]).tolist() == [1, 2, 3]


def test_choice_with_each_samples_all_combinations(vector_regimes):
    assert len(np.unique(vector_regimes.context["action_scale"], axis=0)) == 4


def test_shuffle_samples_all_permutations(vector_regimes):
    assert np.unique(vector_regimes.context["action_order"], axis=0).tolist() == [[0, 1], [1, 0]]


def test_vector_features_are_standardized(vector_regimes):
    np.testing.assert_allclose(vector_regimes.features.mean(axis=0), 0, atol=0.05)
    np.testing.assert_allclose(vector_regimes.features[:, 1:].std(axis=0), 1, atol=0.05)


@pytest.fixture(scope="module")
def recurring_regimes():
    context = {"reward_scale": {"log_uniform": [0.02, 2]}}
    return sample_regimes(8000, duration=1, recurrence=0.6, context=context)


def test_log_uniform_has_a_uniform_logarithm_and_standardized_features(recurring_regimes):
    values, indices = np.unique(recurring_regimes.context["reward_scale"], return_index=True)
    assert_uniform(np.log(values), np.log(0.02), np.log(2))
    distribution = scipy.stats.loguniform(0.02, 2)
    expected = (values - distribution.mean()) / distribution.std()
    np.testing.assert_allclose(recurring_regimes.features[indices, 0], expected, atol=1e-5)


def test_recurrence_returns_uniformly_to_other_earlier_draws(recurring_regimes):
    draw_indices = pd.factorize(recurring_regimes.context["reward_scale"])[0]
    draw_counts = np.maximum.accumulate(draw_indices)[:-1] + 1
    is_return = draw_indices[1:] < draw_counts
    assert is_return.mean() == pytest.approx(0.6, abs=0.02)
    assert recurring_regimes.changed[1:].all()
    assert_uniform(((draw_indices[1:] + 0.5) / draw_counts)[is_return], 0, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"context": {"bonus": {"log_uniform": [0, 1]}}}, "positive bounds"),
        ({"context": {"action_delay": {"log_uniform": [1, 4]}}}, "real-valued factor"),
        (
            {"context": {"bonus": {"uniform": [0, 1]}}, "duration": 5, "recurrence": 2},
            "recurrence must be",
        ),
        ({"context": {"bonus": 1}, "recurrence": 0.5}, "0.5 has no effect"),
    ],
)
def test_invalid_log_uniform_or_recurrence_is_rejected(keys, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("point_mass", **keys)
