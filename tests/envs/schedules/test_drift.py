import math

import jax
import numpy as np
import pytest
import scipy.stats
from env_rollouts import run_env, sample_regimes

import nsbench

pytestmark = pytest.mark.xdist_group("drift")


@pytest.fixture(scope="module")
def sine_steps():
    context = {"gear.x": {"sine": [-1, 1], "period": 12.5, "phase": 1}}
    return run_env(nsbench.make_env("point_mass", context=context), np.full((40, 2), 0.1))


@pytest.fixture(scope="module")
def walk_values():
    context = {"gear": {"walk": [1, 3], "sd": 0.05, "each": True}}
    return sample_regimes(200_000, context=context).context["gear"]


def test_sine_reaches_the_task_on_every_step(sine_steps):
    expected = np.sin(math.tau * np.arange(40) / 12.5 + 1)
    np.testing.assert_allclose(sine_steps.regime.context["gear.x"], expected, atol=1e-6)
    np.testing.assert_allclose(np.diff(sine_steps.next_obs[:, 0]), 0.02 * expected[1:], atol=1e-6)


def test_drift_has_no_segments_or_changes(sine_steps):
    assert not sine_steps.regime.changed.any() and not sine_steps.regime.segment.any()


@pytest.mark.parametrize("period", [4 * math.pi, 730, 12_345_678.9])
def test_sine_keeps_its_phase_for_two_billion_ticks(period):
    env = nsbench.make_env("point_mass", context={"goal": {"sine": [-1, 1], "period": period}})
    ticks = np.array([2**24 + 1, 1_999_999_999])
    values = jax.jit(env.timeline.schedules[1].context)(ticks)["goal"]
    np.testing.assert_allclose(values, np.sin(math.tau * (ticks / period % 1)), atol=3e-6)


def test_walk_takes_independent_steps_of_its_standard_deviation(walk_values):
    covariance = np.cov(np.diff(walk_values, axis=0).T)
    np.testing.assert_allclose(covariance / 0.05**2, np.eye(2), atol=0.05)


def test_walk_starts_at_the_midpoint_and_covers_its_range_uniformly(walk_values):
    assert walk_values[0].tolist() == [2, 2] and walk_values.min() >= 1 and walk_values.max() <= 3
    assert scipy.stats.kstest(walk_values.ravel(), scipy.stats.uniform(1, 2).cdf).statistic < 0.05
