import jax
import numpy as np
import pytest

import nsbench
from nsbench.agents.detectors.calibrated.calibration import Calibration
from nsbench.agents.detectors.calibrated.detector import FirstStepTest
from nsbench.agents.detectors.calibrated.first_step import FirstStepModel
from nsbench.agents.detectors.calibrated.window_scores import WindowScores


def test_first_step_model_matches_least_squares_in_float64():
    rng, count = np.random.default_rng(0), 20_000
    inputs = rng.normal(size=(count, 5))
    errors = rng.normal(size=(count, 3)) * [1, 0.1, 1e-3] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    samples = np.float32(np.hstack([inputs, inputs @ rng.normal(size=(5, 3)) + errors]))
    weights = np.float32(rng.uniform(0.5, 1, count))
    model, _ = jax.lax.scan(
        lambda model, x: (model.add_sample(*x), None), FirstStepModel.init(8), (samples, weights)
    )

    x, y = np.split(np.float64(samples) * np.sqrt(np.float64(weights))[:, None], [5], axis=1)
    coefficients = np.linalg.lstsq(x, y)[0]
    covariance = (y - x @ coefficients).T @ (y - x @ coefficients) / count
    for sample in np.float64(samples[:5]) * [1, 1, 1, 1, 1, 1, 1, 1.01]:
        error = sample[5:] - sample[:5] @ coefficients
        leverage = sample[:5] @ np.linalg.solve(x.T @ x, sample[:5])
        expected = np.log(error @ np.linalg.solve(covariance, error) / (1 + leverage))
        assert model.compute_log_error(np.float32(sample), 5) == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(("mean", "std"), [(-7, 0.5), (3, 1)])
def test_calibration_standardizes_a_gaussian_statistic(mean, std):
    values = np.float32(np.random.default_rng(0).normal(mean, std, 5000))
    z_scores = np.asarray(jax.lax.scan(Calibration.update, Calibration.init(), values)[1])
    assert not z_scores[:20].any()
    assert np.quantile(z_scores[500:], [0.5, 0.977]) == pytest.approx([0, 2], abs=0.25)


def test_window_scores_ignore_a_constant_bias_and_detect_a_new_one():
    rng, gains = np.random.default_rng(0), np.float32([0.5] * 60 + [-0.5])
    actions, noise = np.float32(rng.normal(size=(2, len(gains), 100, 2)))

    def run_window(scores, window):
        def add_step(scores, step):
            return scores.add_step(step[0], np.zeros(2, np.float32), step[1], True), None

        return jax.lax.scan(add_step, scores, window)[0].close_window()

    errors = gains[:, None, None] * actions + noise
    deviations = jax.lax.scan(run_window, WindowScores.init(2, 2), (errors, actions))[1]
    assert deviations[20:-1].max() < 1.5 and deviations[-1] > 2.5


@pytest.mark.optimised
@pytest.mark.parametrize("episode_steps", [7, 2500])
def test_calibrated_detector_tests_one_window_per_episode_or_period(episode_steps):
    detector = nsbench.DETECTORS["calibrated"](nsbench.Spec((1,), 1, episode_steps))
    steps = np.arange(7500)

    def update(state, step):
        obs = jax.numpy.sin(step[None] * 1.0)
        is_last = (step + 1) % episode_steps == 0
        transition = nsbench.Transition(obs, obs**2, obs[0], obs**3, np.False_, is_last)
        return detector.update(state, transition, False)[0], None

    state = jax.lax.scan(update, detector.init(jax.random.key(0), detector.settings), steps)[0]
    times = steps[2000:] % episode_steps
    assert state.first_step.model.sample_count == np.sum(times == 0)
    is_unfinished = times[-1] < min(episode_steps, 100) - 1
    assert state.window.scores.window_count == np.sum(times % 1000 == 0) - is_unfinished


def test_first_step_test_has_no_outlier_while_its_regression_becomes_determined():
    rng = np.random.default_rng(0)
    inputs, errors = rng.normal(size=(60, 100, 30)), rng.normal(size=(60, 100, 18))
    samples = np.concatenate([inputs, inputs @ rng.normal(size=(30, 18)) + 0.3 * errors], axis=-1)
    initial = FirstStepTest(FirstStepModel.init(48), Calibration.init(), np.float32(0))

    def add_sample(test, sample):
        test = test.update(sample, 30)
        return test, test.z_score

    z_scores = jax.vmap(lambda x: jax.lax.scan(add_sample, initial, x)[1])(np.float32(samples))
    assert z_scores[:, -1].all() and z_scores.max() < 4
