import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import assert_same_results

import nsbench
from nsbench.agents.common.episode_returns import EpisodeReturns
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.ppo.losses import Samples, compute_gae, compute_loss
from nsbench.agents.ppo.networks import Categorical, Gaussian
from nsbench.agents.ppo.settings import PPOSettings

SMALL = {"width": 32, "envs": 8, "rollout": 50, "lr": 3e-3}
shares_run = pytest.mark.xdist_group("ppo")


def test_compute_gae_sums_the_td_errors_until_the_episode_ends():
    rng, settings = np.random.default_rng(0), PPOSettings(gamma=0.9, gae_lambda=0.8)
    reward, value, next_value = rng.normal(size=(3, 12))
    steps = np.arange(12)
    terminated, truncated, valid = steps == 3, np.isin(steps, [6, 9]), steps != 9
    transition = nsbench.Transition(None, None, reward, None, terminated, truncated)
    errors = valid * (reward + 0.9 * np.where(terminated, 0, next_value) - value)
    expected = [
        sum(0.72 ** (i - t) * errors[i] for i in range(t, stop))
        for start, stop in ((0, 4), (4, 7), (7, 10), (10, 12))
        for t in range(start, stop)
    ]
    actual = jax.jit(compute_gae)(settings, transition, value, next_value, valid)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_gaussian_matches_scipy():
    mean, std, action = np.array([0.3, -2.0]), np.array([0.5, 2.0]), np.array([1.0, 0.5])
    expected = scipy.stats.multivariate_normal(mean, std**2)
    actual = jax.jit(lambda x: (x.log_prob(action), x.entropy))(Gaussian(mean, np.log(std)))
    assert actual == pytest.approx((expected.logpdf(action), expected.entropy()))


def test_categorical_matches_scipy():
    probs = np.array([0.1, 0.7, 0.2])
    actual = jax.jit(lambda x: (x.log_prob(2), x.entropy, x.mode))(Categorical(np.log(probs)))
    assert actual == pytest.approx((np.log(0.2), scipy.stats.entropy(probs), 1))


def test_compute_loss_clips_only_ratios_that_moved_with_their_advantage():
    ratios, advantage, zeros = (
        np.array([1.3, 1.3, 0.7, 0.7]),
        np.array([1.0, -1, 1, -1]),
        np.zeros(4),
    )
    log_prob = scipy.stats.norm.logpdf(1) - np.log(ratios)
    batch = Samples(None, np.ones((4, 1)), log_prob, advantage, zeros, np.ones(4))

    def get_loss(mean):
        return compute_loss(PPOSettings(), Gaussian(mean, zeros[:, None]), zeros, batch)[0]

    gradient = np.ravel(jax.jit(jax.grad(get_loss))(np.zeros((4, 1))))
    np.testing.assert_allclose(-4 * gradient, [0, -1.3, 0.7, 0], atol=1e-5)


def test_moments_add_batch_gives_the_statistics_of_all_values():
    x = np.random.default_rng(0).normal(size=(4, 5, 6, 3)) + np.arange(4)[:, None, None, None]
    moments, add_batch = Moments.init((3,)), jax.jit(Moments.add_batch)
    for batch in x:
        moments = add_batch(moments, batch)
    np.testing.assert_allclose(moments.values, [x.mean((0, 1, 2)), x.var((0, 1, 2))], rtol=1e-5)


def test_episode_returns_restart_after_each_episode():
    def add_step(returns, step):
        returns, discounted = returns.add_reward(*step, gamma=0.5)
        return returns, (returns.last, discounted)

    steps = jnp.array([2.0, 1, 4, 8]), jnp.array([False, True, False, True])
    last, discounted = jax.lax.scan(add_step, EpisodeReturns.init(), steps)[1]
    np.testing.assert_array_equal([last, discounted], [[np.nan, 3, 3, 12], [2, 2, 4, 10]])


def run_oracle_ppo(**options):
    env = nsbench.make_env("point-goal")
    agent = nsbench.make_agent("oracle_ppo", env, pretraining_steps=29_900, **SMALL)
    return nsbench.run(env, agent, seeds=[0], steps=2000, workers=0, **options)


@pytest.fixture(scope="module")
def results():
    return run_oracle_ppo()


@shares_run
def test_ppo_learns_continuous_actions_from_the_true_context(results):
    assert results.episodes.episode_return.mean() > 60  # Remaining at the center returns 0.


@shares_run
def test_ppo_rounds_pretraining_up_to_complete_rollouts(results):
    assert results.lives.pretraining_steps[0] == 30_000
    assert results.pretraining.step.unique()[[0, 1, -1]].tolist() == [1200, 2000, 30_000]


@shares_run
def test_ppo_resumes_an_interrupted_pretraining_exactly(results, tmp_path):
    def interrupt_pretraining(chunk):
        if chunk.phase == "pretraining" and chunk.step > 4000:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("nsbench.execution.shard_loop.SAVE_SECONDS", 0)
        run_oracle_ppo(out=tmp_path, callback=interrupt_pretraining)
    assert 0 < nsbench.load(tmp_path).pretraining.step.max() < 30_000
    assert_same_results(run_oracle_ppo(out=tmp_path), results)


@pytest.mark.long
def test_ppo_learns_discrete_actions():
    env = nsbench.make_env("grid_world")
    agent = nsbench.make_agent("ppo", env, pretraining_steps=20_000, greedy=True, **SMALL)
    results = nsbench.run(env, agent, seeds=[0], steps=60, workers=0)
    assert results.episodes.episode_return[0] == pytest.approx(
        53 - 0.7
    )  # The goal is 8 moves away.


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        ("ppo", {"minibatches": 7}, "2,000 steps cannot be split into 7 equal"),
        ("ppo", {"envs": 60_000}, "must be at most"),
        ("secbad", {"replay": 10_000, "envs": 100}, "exceeds the limit"),
        ("varibad", {"boundaries": False}, "boundaries"),
    ],
)
def test_ppo_rejects_invalid_settings(agent, settings, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent(agent, nsbench.Spec((2,), 2, 100), **settings)
