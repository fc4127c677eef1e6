import functools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import nsbench
from nsbench.agents.filters.hypotheses import Hypotheses
from nsbench.agents.filters.shiryaev import ShiryaevTest


@functools.partial(jax.jit, static_argnames="count")
def scan_posterior(targets, bases, hazard, forgetting, count):
    """Returns z, the log weights and the precisions after each observation."""

    def update(hypotheses, sample):
        prior = hypotheses.add_change_point(hazard).discount_evidence(forgetting)
        posterior = prior.observe(*sample)
        return posterior, (posterior.z, posterior.log_weight, posterior.precision)

    return jax.lax.scan(update, Hypotheses.init(count, bases.shape[1]), (targets, bases))[1]


def compute_reference_means(targets, bases, hazard, forgetting, count):
    """Yields the posterior mean after each observation, from the information form in float64."""
    size, output_size = bases.shape[1:]
    hypotheses = [(0.0, np.eye(size), np.zeros(size))]  # (log weight, Λ, η)
    for y, basis in zip(targets, bases, strict=True):
        if count > 1:
            likeliest = sorted(hypotheses, key=lambda h: -h[0])[: count - 1]
            hypotheses = [
                (w + np.log1p(-hazard), precision, eta) for w, precision, eta in likeliest
            ]
            hypotheses.append((np.log(hazard), np.eye(size), np.zeros(size)))
        for i, (w, precision, eta) in enumerate(hypotheses):
            precision = (1 - forgetting) * precision + forgetting * np.eye(size)
            eta, covariance = (1 - forgetting) * eta, np.linalg.inv(precision)
            shape = np.eye(output_size) + basis.T @ covariance @ basis
            predictive = scipy.stats.multivariate_t(basis.T @ covariance @ eta, shape, df=5)
            hypotheses[i] = w + predictive.logpdf(y), precision + basis @ basis.T, eta + basis @ y
        log_total = scipy.special.logsumexp([h[0] for h in hypotheses])
        hypotheses = [(w - log_total, precision, eta) for w, precision, eta in hypotheses]
        yield sum(np.exp(w) * np.linalg.solve(precision, eta) for w, precision, eta in hypotheses)


@pytest.mark.parametrize(
    ("forgetting", "count", "tolerance"), [(0.0, 4, 1e-3), (0.05, 4, 0.02), (0.05, 1, 0.02)]
)
def test_posterior_matches_the_information_form_in_float64(forgetting, count, tolerance):
    rng = np.random.default_rng(0)
    bases, contexts = rng.normal(size=(60, 3, 5)), np.repeat(rng.normal(size=(3, 3)), 20, axis=0)
    targets = np.einsum("tkd,tk->td", bases, contexts) + rng.normal(size=(60, 5))
    means, _, _ = scan_posterior(np.float32(targets), np.float32(bases), 0.01, forgetting, count)
    expected = list(compute_reference_means(targets, bases, 0.01, forgetting, count))
    np.testing.assert_allclose(means, expected, atol=tolerance)


def find_posterior_resets(shift, shift_step):
    """Returns the steps, relative to `shift_step`, at which the likeliest age drops by over 40."""
    targets = np.float32(np.random.default_rng(0).normal(size=(shift_step + 40, 1)))
    targets[shift_step:] += shift
    bases = np.full((len(targets), 1, 1), 8, np.float32)
    _, log_weights, precisions = jax.device_get(scan_posterior(targets, bases, 1e-4, 0.0, 4))
    precision = precisions[np.arange(len(targets)), log_weights.argmax(axis=1), 0, 0]
    ages = np.round((precision - 1) / 8**2)
    return np.flatnonzero(np.diff(ages[shift_step - 80 :]) < -40) + 1 - 80


@pytest.mark.parametrize("shift_step", [80, 300_000])
def test_posterior_resets_within_five_steps_of_a_shift(shift_step):
    (delay,) = find_posterior_resets(12, shift_step)
    assert 0 <= delay < 5


def test_posterior_does_not_reset_without_a_shift():
    assert not len(find_posterior_resets(0, 80))


@pytest.fixture(scope="module")
def shiryaev_outputs():
    """Returns alarms and ages for a spike at step 100, a jump at 200, and a drift from 400."""
    estimates = np.zeros((1000, 1), np.float32)
    estimates[100:102], estimates[200:], estimates[400:, 0] = 5, 2, np.linspace(2, -2, 600)

    def update(test, estimate):
        test, alarm = test.update(estimate, hazard=1e-3, jump=0.7)
        return test, (alarm, test.age)

    return jax.device_get(
        jax.jit(lambda: jax.lax.scan(update, ShiryaevTest.init(1), estimates))()[1]
    )


def test_shiryaev_raises_an_alarm_only_for_a_persistent_jump(shiryaev_outputs):
    alarms, _ = shiryaev_outputs
    # From odds of 1e-3, 99% needs an evidence of log(99,000) = 11.5, and a step gives 3.5.
    assert np.flatnonzero(alarms).tolist() == [203]


def test_shiryaev_counts_the_age_from_the_jump(shiryaev_outputs):
    _, ages = shiryaev_outputs
    np.testing.assert_allclose(ages[[50, 150, 203, 999]], [51, 151, 4, 800], atol=0.1)


@functools.cache  # A module-scoped fixture would be compiled without optimization.
def run_cheetah_legs():
    """Returns the last 20,000 of 60,000 steps of a fixed policy under hidden motor reversals."""
    env = nsbench.make_env("cheetah-legs", "mujoco")
    agent = nsbench.make_agent("context_avg", env, width=8, actor_lr=0)
    options = {"steps": 60_000, "trace": (40_000, 60_000), "workers": 0, "progress": False}
    return nsbench.run(env, agent, seeds=1, **options).trace


@pytest.mark.optimised
@pytest.mark.xdist_group("cheetah_legs")
class TestChangePointOnCheetahLegs:
    def test_belief_predicts_the_motor_signs(self):
        trace = run_cheetah_legs()
        belief = np.column_stack([trace.filter(like="belief_"), np.ones(len(trace))])
        signs = trace.filter(like="gear.").to_numpy()
        weights = np.linalg.lstsq(belief[:10_000], signs[:10_000])[0]
        assert np.mean(np.sign(belief[10_000:] @ weights) == signs[10_000:]) > 0.98

    def test_alarms_follow_changes_within_ten_steps(self):
        trace = run_cheetah_legs()
        delays = np.flatnonzero(trace.alarm)[:, None] - np.flatnonzero(trace.changed)
        is_match = (delays >= 0) & (delays <= 10)
        assert is_match.any(axis=0).mean() > 0.9  # Recall.
        assert is_match.any(axis=1).mean() > 0.9  # Precision.

    def test_hazard_estimates_the_rate_of_changes(self):
        # A regime is drawn every 300 steps on average, and a quarter of the draws repeat the last.
        assert run_cheetah_legs().hazard.iloc[-1] == pytest.approx(0.75 / 300, rel=0.2)

    def test_believed_age_tracks_the_true_age(self):
        trace = run_cheetah_legs()
        age = trace.groupby(trace.changed.cumsum()).cumcount() + 1
        first_change = np.flatnonzero(trace.changed)[0]
        assert np.median(np.abs(trace.believed_age - age)[first_change:]) < 3
