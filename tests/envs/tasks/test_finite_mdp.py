import functools
import itertools

import jax
import numpy as np
import pytest
from fast_keys import make_fast_key
from support import run_steps

import nsbench


def compute_tables(env):
    """Returns the transition probabilities and rewards, each [states, actions, states] float64."""

    @jax.jit
    def get_all_outcomes(states, actions):
        params = env.default_params | env.init(make_fast_key())[0].params
        return jax.vmap(jax.vmap(functools.partial(env.task.get_outcomes, params)))(states, actions)

    pairs = np.indices((np.prod(env.task.spec.states), env.spec.action_size))
    return np.array(get_all_outcomes(*pairs), float)


def compute_returns(transitions, rewards, horizon):
    """Returns the expected returns of the optimal and the uniformly random policy."""
    optimal = random = np.zeros(len(transitions))
    for _ in range(horizon):
        optimal = np.sum(transitions * (rewards + optimal), axis=2).max(axis=1)
        random = np.sum(transitions * (rewards + random), axis=2).mean(axis=1)
    return optimal[0], random[0]


def run_actions(env, actions):
    return jax.device_get(run_steps(env, make_fast_key(), actions)[1])


def test_lock_optimal_return_matches_its_closed_form():
    p, sink = 0.98, 1 / 40
    sink_return = sum(p**k * (1 - p) * (4 - k) * sink for k in range(4))
    expected = p**4 * (p * 1 + (1 - p) * 0.25) + sink_return
    assert compute_returns(*compute_tables(nsbench.make_env("lock")), 5)[0] == pytest.approx(
        expected
    )


def test_river_tables_match_the_published_mdp():
    transitions, rewards = compute_tables(nsbench.make_env("river"))
    np.testing.assert_allclose(transitions[6, 1], [0, 0, 0, 0, 0, 0.1, 0.6, 0.3, 0], 1e-6)
    assert transitions[2, 2, 6] == transitions[6, 2, 2] == transitions[5, 0, 0] == 1
    nonzero = {(s, a): round(rewards[s, a, 0], 6) for s, a in np.argwhere(rewards[..., 0])}
    assert nonzero == {(0, 0): 0.05, (4, 1): 1, (8, 1): 0.95}


def test_linear_mdp_is_linear_in_the_features_of_its_spec():
    env = nsbench.make_env("linear-fast")
    transitions, rewards = compute_tables(env)
    targets = np.column_stack([transitions.reshape(120, 30), rewards[..., 0].ravel()])
    features = np.array(env.spec.features)
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, targets)[0], targets, atol=1e-6)
    np.testing.assert_allclose(transitions.sum(axis=2), 1, 1e-5)


@pytest.mark.parametrize("name", ["lock", "river", "linear_mdp"])
def test_random_policy_regret_and_return_match_policy_evaluation(name):
    env, episodes = nsbench.make_env(name), 20_000
    horizon = env.spec.horizon
    optimal, random = compute_returns(*compute_tables(env), horizon)
    actions = np.random.default_rng(0).integers(env.spec.action_size, size=episodes * horizon)
    step = run_actions(env, actions)
    for x, expected in ((step.diagnostics["regret"], optimal - random), (step.reward, random)):
        sums = x.reshape(episodes, horizon).sum(axis=1, dtype=float)
        assert sums.mean() == pytest.approx(expected, abs=4 * sums.std() / episodes**0.5)


def test_regret_and_reward_sum_to_the_optimal_return_in_each_regime():
    regimes = [
        {"goal_position": [0, 2]},
        {"goal_position": [1, 0], "action_order": [4, 0, 1, 2, 3], "reward_scale": 2},
    ]
    changes = {"options.regret": True, "horizon": 3, "clock": "episodes", "duration": 1}
    env = nsbench.make_env("grid_world", regimes=regimes, **changes)
    plans = np.repeat(list(itertools.product(range(5), repeat=3)), 2, axis=0)
    step = run_actions(env, plans.ravel())
    regret = step.diagnostics["regret"].reshape(-1, 2, 3).sum(axis=2)
    returns = step.reward.reshape(-1, 2, 3).sum(axis=2)
    np.testing.assert_allclose(returns.max(axis=0), [1.9, 6], 1e-6)
    np.testing.assert_allclose(regret, returns.max(axis=0) - returns, atol=1e-5)


def test_slip_affects_the_transitions_and_the_regret():
    changes = {"options.regret": True, "horizon": 1, "context": {"slip": 0.5, "goal_position": 1}}
    step = run_actions(nsbench.make_env("grid_world", **changes), np.tile([2, 0], 4000))
    on_goal = np.mean(step.reward.reshape(-1, 2) == 1, axis=0)
    np.testing.assert_allclose(on_goal, [0.6, 0.1], atol=0.03)
    np.testing.assert_allclose(step.diagnostics["regret"][:2], [0, 0.5 * 1.1], atol=1e-6)


@pytest.mark.parametrize("changes", [{"episodes": False}, {"context.action_delay": 1}])
def test_regret_is_rejected_where_it_would_be_wrong(changes):
    with pytest.raises(nsbench.UsageError, match=r"options\.regret = false"):
        nsbench.make_env("river", **changes)
    nsbench.make_env("river", **changes, **{"options.regret": False})


@pytest.mark.parametrize(
    ("factor", "task"),
    [("end_rewards", "lock"), ("reward_draw", "linear_mdp"), ("transition_draw", "linear_mdp")],
)
def test_finite_mdp_factor_passes_check_factor(factor, task):
    nsbench.testing.check_factor(factor, task)
