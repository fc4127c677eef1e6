import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from agent_runs import collect_alarms, make_detecting_agent, run_agent

import nsbench
from nsbench.agents.common.transition_scaling import TransitionScaler
from nsbench.analysis import readout

FINITE_SPEC = nsbench.Spec((2,), 3, 10, discrete=True, states=(2, 4))


@pytest.mark.parametrize("states", [(), (2, 4)])
def test_scaler_standardizes_one_hot_actions_and_finite_states(states):
    rng = np.random.default_rng(0)
    obs, action, reward = (
        rng.integers((2, 4), size=(31, 2)),
        rng.integers(3, size=30),
        rng.random(30),
    )
    scaler = TransitionScaler(nsbench.Spec((2,), 3, 10, discrete=True, states=states), "scaler")
    steps = nsbench.Transition(
        np.float32(obs[:-1]), action, reward, np.float32(obs[1:]), None, None
    )
    scaled = jax.jit(lambda steps: jax.lax.scan(scaler.update, scaler.init()[0], steps)[1])(steps)

    encoded = np.c_[np.eye(2)[obs[:, 0]], np.eye(4)[obs[:, 1]]] if states else obs
    raw = pd.DataFrame(np.c_[encoded[:-1], np.eye(3)[action], np.diff(encoded, axis=0), reward])
    expected = ((raw - raw.expanding().mean()) / raw.expanding().std(ddof=0)).fillna(0)
    np.testing.assert_allclose(np.hstack(scaled), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["change_point", "structured", "gru", "averages"])
def test_filter_accepts_a_discrete_transition(name):
    context_filter = nsbench.FILTERS[name](FINITE_SPEC)
    step = nsbench.Transition(jnp.zeros(2), jnp.int32(2), jnp.float32(0), jnp.ones(2), False, False)

    def update_once(key):
        return context_filter.update(context_filter.init(key, context_filter.settings), step)[1]

    assert jax.eval_shape(update_once, jax.random.key(0)).shape == (context_filter.size,)


def test_filter_rejects_images():
    with pytest.raises(nsbench.UsageError, match="requires vector observations"):
        nsbench.FILTERS["gru"](nsbench.Spec((8, 8, 3), 2, 10))


@pytest.mark.long
def test_change_point_filter_infers_the_action_order_of_a_lock():
    env = nsbench.make_env("lock", regimes=[{}, {"action_order": [1, 0]}], duration=500)
    _, records = run_agent(env, nsbench.context(nsbench.AGENTS["random"])(env.spec), 40_000)
    belief, context = records.diagnostics["belief"], records.transition.regime.context
    assert readout.compute_r2(belief[-10_000:], context["action_order"][-10_000:, :1]) > 0.8


@pytest.mark.long
def test_residual_detector_raises_one_alarm_after_the_actions_of_a_lock_swap():
    regimes = [{}, {"action_order": [1, 0]}]
    env = nsbench.make_env("lock", regimes=regimes, order="once", duration=20_000)
    agent = make_detecting_agent(env, "residuals")
    for alarms in collect_alarms(env, agent, 23_000, seed_count=2, vectorize=False):
        assert alarms.sum() == alarms[20_000:].sum() == 1
