import jax
import numpy as np
import pytest
from agent_runs import run_agent

import nsbench
from nsbench.settings import flatten_settings


def test_ablations_differ_from_context_ac_only_in_the_context():
    settings = flatten_settings(nsbench.AGENTS["context_ac"].defaults)
    expected = {name: x for name, x in settings.items() if not name.startswith("filter")}
    for name in ("context_free_ac", "oracle_ac"):
        assert flatten_settings(nsbench.AGENTS[name].defaults) == expected
    assert not nsbench.make_agent("context_ac", nsbench.Spec((3,), 2, 10)).privileges


@pytest.mark.parametrize("suite_name", ["core", "lifelong"])
def test_context_ac_has_one_setting_for_all_scenarios(suite_name):
    suite = nsbench.load_suite(suite_name)
    assert all(suite.settings(x, "context_ac") == {"width": 128} for x in suite.scenarios)


def test_first_actions_have_the_initial_std():
    agent = nsbench.make_agent("context_free_ac", nsbench.Spec((3,), 2, 10), initial_std=0.1)

    @jax.jit
    def sample_actions(keys):
        state = agent.init(keys[0], agent.settings)
        return jax.vmap(lambda key: agent.act(state, np.zeros(3, np.float32), key)[1])(keys)

    assert np.std(sample_actions(jax.random.split(jax.random.key(0), 2_000))) == pytest.approx(
        0.1, rel=0.05
    )


@pytest.mark.optimised
def test_context_ac_reaches_a_hidden_goal_with_reversed_motors():
    context = {"goal": {"choice": [0, np.pi]}, "gear": {"choice": [-1, 1], "each": True}}
    env = nsbench.make_env("point_mass", context=context, duration=170)
    _, records = run_agent(env, nsbench.make_agent("context_ac", env, width=32), 40_000)
    # The reward is 1 at the goal. A policy that ignores the goal has a mean of at most 0.
    assert records.transition.reward[-10_000:].mean() > 0.5


@pytest.mark.optimised
def test_softmax_policy_keeps_its_entropy_and_its_reward():
    env = nsbench.make_env("grid_world")
    _, records = run_agent(env, nsbench.make_agent("context_ac", env, width=32), 20_000)
    assert records.transition.reward[-5_000:].mean() > 0.8  # It is -0.1 after a collapse.
    assert records.diagnostics["entropy"][-2_000:].mean() > 0.05
