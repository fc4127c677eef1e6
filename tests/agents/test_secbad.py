import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from optimization import enable_optimization
from support import assert_same_trees

import nsbench
from nsbench.agent import Transition
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.secbad import age_posterior, elbo
from nsbench.agents.secbad.hint_model import HintModel
from nsbench.agents.secbad.networks import Belief, EncoderInputs

NOISE = 0.5  # The variance of an observation y around the context c, where c ~ N(0, 1).
SMALL = {"width": 32, "recurrent": 32, "envs": 8, "rollout": 50, "lr": 3e-3, "model_lr": 3e-3}
TWO_GOALS = {"duration": 30, "context": {"goal": {"choice": [0, 3.14]}}}
shares_run = pytest.mark.xdist_group("secbad")


@functools.partial(jax.jit, static_argnames="count")
def filter_observations(ys, hazards, count):
    """Returns the candidates after each y, for a conjugate model with beliefs (mean, variance)."""
    prior = jnp.float32(0), jnp.float32(1)

    def add_observation(candidates, y):
        def compute_log_likelihood(belief):
            return jax.scipy.stats.norm.logpdf(y, belief[0], jnp.sqrt(belief[1] + NOISE))

        def update_beliefs(belief):
            gain = belief[1] / (belief[1] + NOISE)
            return belief[0] + gain * (y - belief[0]), (1 - gain) * belief[1]

        candidates = age_posterior.update_candidates(
            candidates, prior, hazards[candidates.age], compute_log_likelihood, update_beliefs
        )
        return candidates, candidates

    return jax.lax.scan(add_observation, age_posterior.init_candidates(prior, count), ys)[1]


def enumerate_segmentations(ys, length_probs):
    """Returns the exact probability of each age, and the context's mean and variance."""

    @functools.cache
    def get_density(segment):
        return scipy.stats.multivariate_normal.pdf(segment, cov=1 + NOISE * np.eye(len(segment)))

    age_probs, moments = np.zeros(len(ys) + 1), np.zeros(2)
    for cuts in itertools.product([False, True], repeat=len(ys) - 1):
        *completed, last = segments = np.split(ys, 1 + np.flatnonzero(cuts))
        prob = np.prod([length_probs[len(x)] for x in completed]) * length_probs[len(last) :].sum()
        prob *= np.prod([get_density(tuple(x)) for x in segments])
        variance = NOISE / (NOISE + len(last))
        mean = variance * last.sum() / NOISE
        age_probs[len(last)] += prob
        moments += prob * np.array([mean, variance + mean**2])
    mean, square = moments / age_probs.sum()
    return age_probs / age_probs.sum(), mean, square - mean**2


@pytest.mark.parametrize("seed", range(3))
def test_update_candidates_equals_the_enumeration_of_all_segmentations(seed):
    rng = np.random.default_rng(seed)
    length_probs = np.append(0, rng.dirichlet(np.ones(10)))
    if seed == 0:
        length_probs[1] = 0  # Covers a hazard of 0.
    length_probs /= length_probs.sum()
    ys = np.repeat(rng.normal(size=3), 3)[:8] + NOISE**0.5 * rng.normal(size=8)
    hazards = length_probs / np.cumsum(length_probs[::-1])[::-1]
    ages, log_weights, (means, variances) = jax.device_get(filter_observations(ys, hazards, 8))
    for t, weights in enumerate(np.exp(log_weights)):
        age_probs, mean, variance = enumerate_segmentations(ys[: t + 1], length_probs)
        np.testing.assert_allclose(np.bincount(ages[t], weights, t + 2), age_probs, atol=2e-5)
        belief = jax.jit(Belief.match_mixture)(Belief(means[t], np.log(variances[t])), weights)
        actual = belief.mean, np.exp(belief.log_variance)
        assert actual == pytest.approx((mean, variance), abs=1e-4)


def test_update_candidates_with_few_slots_approximates_the_exact_posterior():
    ys = np.repeat([1.5, -1.5, 1.0], 100) + NOISE**0.5 * np.random.default_rng(0).normal(size=300)
    pruned, exact = jax.device_get(
        [filter_observations(ys, np.full(301, 0.01), n) for n in (16, 300)]
    )
    means = [(np.exp(x.log_weight) * x.belief[0]).sum(axis=1) for x in (pruned, exact)]
    assert np.abs(means[0] - means[1]).mean() < 0.01
    assert pruned.age[-1, pruned.log_weight[-1].argmax()] == pytest.approx(100, abs=2)


def test_find_boundaries_uses_the_age_at_the_last_step_of_each_segment():
    ages = np.array([7, 8, 9, 2, 1, 4, 5, 1, 2])  # Later steps revise the boundary at step 4.
    assert np.flatnonzero(jax.jit(age_posterior.find_boundaries)(ages)).tolist() == [2, 7]


def test_find_segment_starts_returns_the_start_and_length_for_each_step():
    start, length = jax.jit(elbo.find_segment_starts)(np.isin(range(9), [2, 7]))
    assert start.tolist() == [0] * 2 + [2] * 5 + [7] * 2
    assert length.tolist() == [2] * 2 + [5] * 5 + [2] * 2


def test_belief_kl_equals_the_numerical_integral():
    a, b = Belief(np.array([0.5]), np.array([-1.0])), Belief(np.array([-1.0]), np.array([0.7]))
    p, q = (scipy.stats.norm(x.mean[0], np.exp(x.log_variance[0] / 2)) for x in (a, b))
    expected = p.expect(lambda x: p.logpdf(x) - q.logpdf(x))
    assert jax.jit(Belief.compute_kl)(a, b) == pytest.approx(expected, 1e-4)


def test_elbo_is_additive_over_segments():
    spec, steps = nsbench.Spec((2,), 2, 100), jnp.arange(12)
    agent = nsbench.make_agent("secbad", spec, **SMALL)
    network, settings = agent.inference.network, agent.settings

    @jax.jit
    def compute_loss(key, first_reward, second_reward):
        reward = jnp.where(steps < 5, first_reward, second_reward)[:, None]
        inputs = EncoderInputs.make_zeros(spec, (12,))._replace(reward=reward)
        sequence = elbo.Subsequence(
            inputs, np.zeros((12, 0)), steps == 5, steps >= 0, jnp.zeros(32)
        )
        params = network.init(key, EncoderInputs.make_zeros(spec)), {}
        return elbo.sum_losses(
            settings, elbo.compute_losses(network, settings, params, sequence, key)
        )

    rewards = itertools.product((0.0, -2.0), (0.0, 3.0))
    a, b, c, d = (float(compute_loss(jax.random.key(0), *pair)) for pair in rewards)
    assert a - b == pytest.approx(c - d, abs=1e-4) and abs(a - b) > 1


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory, env = tmp_path_factory.mktemp("secbad"), nsbench.make_env("point_mass", **TWO_GOALS)
    agent = nsbench.make_agent("secbad", env, pretraining_steps=60_000, **SMALL)
    with enable_optimization():
        nsbench.run(env, agent, seeds=[0], steps=1500, workers=0, out=directory)
    return directory


@pytest.fixture(scope="module")
def results(run_directory):
    return nsbench.load(run_directory)


@pytest.fixture(scope="module")
def state(results):
    return results.agent_state(0)


@shares_run
def test_secbad_detects_changes_within_three_steps(results):
    trace = results.trace
    assert (trace.believed_age.shift(-2)[trace.changed] <= 3).mean() > 0.9


@shares_run
def test_secbad_outperforms_any_context_free_policy(results):
    assert results.episodes.episode_return.mean() > 45  # A context-free policy returns at most 0.


@shares_run
def test_secbad_learns_the_hazard_from_true_boundaries(state):
    age_bins = jax.jit(age_posterior.get_age_bin)(np.array([10, 30]), False)
    hazard = jax.jit(age_posterior.estimate_hazard)(0.01, state.model.hazard_counts, age_bins)
    # Ages 29 and 30 share a bin. A tenth of the 2,000 segments end with an episode, in bin 0.
    assert hazard.tolist() == pytest.approx([1 / 3900, 1801 / 3900], rel=0.02)


@shares_run
def test_secbad_declares_its_pretraining_privileges(results):
    assert results.lives.privileges[0] == "boundaries in pretraining,hint in pretraining"


def run_deployment(run_directory, env):
    agent = nsbench.deploy(run_directory, env, mixture=True)
    return nsbench.run(env, agent, seeds=[0], steps=300, workers=0)


@pytest.fixture(scope="module")
def deployment(run_directory):
    return run_deployment(run_directory, nsbench.make_env("point-goal"))


@shares_run
def test_deployed_secbad_ignores_the_true_regime(run_directory, deployment):
    class FalseRegime(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, step._replace(regime=jax.tree.map(jnp.ones_like, step.regime))

    misinformed = run_deployment(run_directory, FalseRegime(nsbench.make_env("point-goal")))
    np.testing.assert_array_equal(misinformed.trace.action_0, deployment.trace.action_0)


@shares_run
def test_deployed_secbad_keeps_its_weights_without_pretraining_again(state, deployment):
    assert_same_trees(state._replace(memory=None), deployment.agent_state(0)._replace(memory=None))
    assert deployment.lives.pretraining_steps[0] == 60_000 and deployment.pretraining.empty


@shares_run
def test_deployed_secbad_keeps_its_pretraining_privileges(run_directory):
    env = nsbench.make_env("point_mass")
    assert "hint in pretraining" in nsbench.deploy(run_directory, env).privileges
    with pytest.raises(nsbench.UsageError, match="hint cannot"):
        nsbench.deploy(run_directory, env, hint=False)


@shares_run
def test_report_plots_the_pretraining_and_the_age_posterior(run_directory, tmp_path):
    report = nsbench.report(run_directory, out=tmp_path)
    assert "60,000 steps of pretraining" in report.text
    assert len(list(tmp_path.glob("report/*-pretraining.png"))) == 1
    assert len(list(tmp_path.glob("report/*-timeline-secbad.png"))) == 1


@pytest.mark.parametrize(
    ("name", "settings", "privileges"),
    [
        ("secbad", {"boundaries": False, "hint": False}, ""),
        ("varibad", {}, "hint in pretraining"),
        ("secbad_hint", {}, "hint in pretraining"),
    ],
)
@pytest.mark.long
def test_ablations_pretrain_through_divergence(name, settings, privileges):
    class DivergingOnTheRight(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            diverged = step.next_obs[0] > 0.9
            return state, step._replace(diverged=diverged, truncated=step.truncated | diverged)

    env = DivergingOnTheRight(nsbench.make_env("point-goal", episodes=False))
    agent = nsbench.make_agent(name, env, pretraining_steps=8000, **SMALL | settings)
    results = nsbench.run(env, agent, seeds=[0], steps=100, workers=0)
    assert results.lives.privileges[0] == privileges and not results.lives.failed[0]
    rows = results.pretraining.pivot(index="step", columns="name", values="value")
    assert ("hint_loss" in rows) == bool(privileges) and rows.diverged.max() > 0
    assert rows.reward_loss.iloc[-1] < rows.reward_loss.iloc[0]


def test_varibad_treats_each_episode_as_a_segment():
    env = nsbench.make_env("secbad-grid", horizon=7)
    agent = nsbench.make_agent("varibad", env, pretraining_steps=0, **SMALL)
    trace = nsbench.run(env, agent, seeds=[0], steps=21, workers=0).trace
    assert trace.believed_age.tolist() == [*range(1, 8)] * 3


def test_hint_model_equals_the_conditional_of_the_joint_gaussian():
    hints = np.float32([[0.3], [1.1], [0.8], [1.4]])

    def make_moments(count, mean, variance):
        return Moments(np.int32(count), np.float32([[mean], [variance]]), np.zeros((2, 1)))

    # The noise has the variance 0.25, and the segment's mean has the prior N(-1, 2).
    model = HintModel(make_moments(9, -1, 2), make_moments(9, 2 * 0.5 / np.pi**0.5, 0), hints[0])
    segments = [make_moments(n, hints[:n].sum() / max(n, 1), 0) for n in range(4)]
    actual = sum(map(jax.jit(model.compute_log_likelihood), segments, hints))
    expected = scipy.stats.multivariate_normal.logpdf(hints[:, 0], [-1] * 4, 2 + 0.25 * np.eye(4))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_secbad_hint_finds_the_boundaries_from_the_hint_alone():
    spec = nsbench.Spec((1,), 1, 1000, hint_size=2)
    agent = nsbench.make_agent("secbad_hint", spec, recurrent=2, latents=1, decode_states=False)
    inference = agent.inference.get_pretraining_inference()
    assert agent.privileges == {"hint in pretraining"} and inference.privileges == {"hint"}
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), agent.state_like().model)

    @jax.jit
    def infer_boundaries(model, hints):
        def add_hint(memory, hint):
            zeros, flag = jnp.zeros(1), jnp.array(False)
            transition = Transition(zeros, zeros, zeros[0], zeros, flag, flag, hint=hint)
            memory, diagnostics = inference.step(agent.settings, model, memory, transition, None)
            return memory, diagnostics["believed_age"]

        ages = jax.lax.scan(add_hint, inference.init_memory(), hints)[1]
        return age_posterior.find_boundaries(ages)

    means = np.repeat([[-4, 0], [3, 0], [3, 2], [1, 2], [-2, -1]], [90, 120, 60, 100, 30], axis=0)
    noise = np.random.default_rng(0).normal(size=means.shape)
    for scale, std in [(1, 0), (1, 0.2), (100, 0.2)]:
        is_first = infer_boundaries(model, np.float32(scale * (means + std * noise)))
        # Until the first change, the hints give no estimate of the variance between segments.
        assert (90 + np.flatnonzero(np.asarray(is_first)[90:])).tolist() == [90, 210, 270, 370]


@pytest.mark.parametrize(
    ("scenario", "settings", "message"),
    [
        ("point-goal", {"hint": False}, "requires hint=true and boundaries=false"),
        ("point-goal", {"boundaries": True}, "requires hint=true and boundaries=false"),
        ("point_mass", {}, "requires a hint, and point_mass has no context"),
    ],
)
def test_secbad_hint_rejects_pretraining_that_does_not_use_the_hint(scenario, settings, message):
    env = nsbench.make_env(scenario)
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent("secbad_hint", env, **settings).pretraining(env)
