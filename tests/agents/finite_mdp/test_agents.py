import jax
import numpy as np
import pytest
from agent_runs import run_agent

import nsbench

HORIZON = 5  # Of the tasks `lock` and `linear_mdp`.


def train_agent(name, env, episode_count, **settings):
    """Returns the agent's final action values, and its transitions as (h, s, a, r, s')."""
    agent = nsbench.make_agent(name, env, **settings)
    state, records = run_agent(env, agent, episode_count * HORIZON)
    step = jax.device_get(records.transition)
    s, next_s = (obs[:, 0].astype(int) for obs in (step.obs, step.next_obs))
    stages = np.arange(len(s)) % HORIZON
    transitions = zip(stages, s, step.action, step.reward.astype(float), next_s, strict=True)
    return np.asarray(state.q), list(transitions)


def make_max_returns(*shape):
    """Returns H - h as [HORIZON + 1, *shape]."""
    return np.broadcast_to(np.arange(HORIZON, -1.0, -1), (*shape[::-1], HORIZON + 1)).T.copy()


def test_ucbmq_matches_its_equations():
    actual, transitions = train_agent("ucbmq", nsbench.make_env("lock"), 400, bonus=0.5)
    upper, v, w = make_max_returns(10, 2), make_max_returns(10), make_max_returns(10, 2, 10)
    q, visits = np.zeros((2, HORIZON, 10, 2))
    for h, s, a, r, next_s in transitions:
        index = h, s, a
        assert upper[index] > upper[h, s].max() - 1e-4  # The action is greedy.
        n = visits[index] = visits[index] + 1
        rate, momentum = 1 / n, HORIZON / (HORIZON + n) * (n - 1) / n
        next_value = v[h + 1, next_s]
        q[index] = (1 - rate) * q[index] + rate * (r + next_value)
        q[index] += momentum * (next_value - w[index][next_s])
        upper[index] = q[index] + min(0.5 * (rate**0.5 + (HORIZON - h) * rate), HORIZON - h)
        v[h, s] = np.clip(upper[h, s].max(), 0, v[h, s])
        w[index] = (rate + momentum) * v[h + 1] + (1 - rate - momentum) * w[index]
    np.testing.assert_allclose(actual, upper[:HORIZON], atol=1e-4)


def test_q_ucb_matches_its_equations():
    actual, transitions = train_agent("q_ucb", nsbench.make_env("lock"), 400)
    q, targets, rounds = make_max_returns(10, 2), {}, np.zeros((HORIZON, 10, 2), int)
    round_lengths = [HORIZON]
    for _ in range(30):
        round_lengths.append(round_lengths[-1] * (HORIZON + 1) // HORIZON)
    for h, s, a, r, next_s in transitions:
        index = h, s, a
        targets.setdefault(index, []).append(r + q[h + 1, next_s].max())
        if (n := len(targets[index])) == round_lengths[rounds[index]]:
            q[index] = min(q[index], np.mean(targets.pop(index)) + 0.05 * HORIZON / n**0.5)
            rounds[index] += 1
    np.testing.assert_allclose(actual, q[:HORIZON], atol=1e-4)
    assert rounds.max() > 10


def test_lsvi_ucb_matches_ridge_regression_on_all_transitions():
    env = nsbench.make_env("linear_mdp")
    actual, transitions = train_agent("lsvi_ucb", env, 200, bonus=0.7, ridge=2)
    phi, value = np.reshape(env.spec.features, (30, 4, 5)), np.zeros(30)
    for h in reversed(range(HORIZON)):
        _, s, a, r, next_s = map(np.array, zip(*transitions[h::HORIZON], strict=True))
        inverse = np.linalg.inv(2 * np.eye(5) + phi[s, a].T @ phi[s, a])
        bonus = 0.7 * np.sqrt(np.einsum("sai,ij,saj->sa", phi, inverse, phi))
        q = np.minimum(phi @ inverse @ phi[s, a].T @ (r + value[next_s]) + bonus, HORIZON - h)
        np.testing.assert_allclose(actual[h], q, atol=2e-4)
        value = q.max(axis=1)


@pytest.mark.parametrize(
    ("agent", "env", "changes", "message"),
    [
        ("ucbmq", "point-goal", {}, "ucbmq needs discrete actions"),
        ("darling_ucbmq", "lock", {"context.sensor_noise": 0.1}, "no sensor factor"),
        ("restartq_ucb", "lock", {"context.reward_scale": 3}, "known reward range"),
        ("ucbmq", "grid_world", {"episodes": False}, "needs episodes"),
        ("ucbmq", "grid_world", {"horizon": 10**6}, "limit is 100,000,000"),
        ("darling_lsvi_ucb", "lock", {}, "known features"),
        ("lsvi_ucb", "linear_mdp", {"context.slip": 0.1}, "no slip"),
        ("restart_avg", "lock", {}, "continuous actions"),
    ],
)
def test_make_agent_rejects_an_unsupported_environment(agent, env, changes, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_agent(agent, nsbench.make_env(env, **changes))
