import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agent_runs import run_seed
from support import parse_env

import nsbench
from nsbench.runtime.stream import Stream
from nsbench.utils.control_flow import select_tree


@pytest.mark.long
@pytest.mark.optimised
def test_context_avg_closes_most_of_the_gap_on_a_hidden_goal():
    env = nsbench.make_env("point-goal")

    def measure_final_return(name):
        agent = nsbench.make_agent(name, env, width=64)
        results = nsbench.run(env, agent, seeds=2, steps=60_000, workers=0, progress=False)
        return results.episodes.query("step > 45_000").episode_return.mean()

    context_free, oracle, inferred = map(measure_final_return, ("avg", "oracle_avg", "context_avg"))
    assert oracle > context_free + 30
    assert (inferred - context_free) / (oracle - context_free) > 0.7


class CorruptedRegime(nsbench.Wrapper):
    """Reports a wrong regime if `is_enabled`, and leaves the dynamics unchanged."""

    def __init__(self, env, is_enabled):
        super().__init__(env)
        self.is_enabled = is_enabled

    def corrupt_regime(self, regime):
        corrupted = jax.tree.map(lambda x: ~x if x.dtype == bool else 3 - 2 * x, regime)
        return select_tree(self.is_enabled, corrupted, regime)

    def regime(self, state):
        return self.corrupt_regime(self.env.regime(state))

    def step(self, state, action):
        state, step = self.env.step(state, action)
        return state, step._replace(regime=self.corrupt_regime(step.regime))


@pytest.mark.parametrize(("name", "uses_regime"), [("context_avg", False), ("oracle_avg", True)])
def test_actions_depend_on_the_true_regime_only_for_an_oracle(name, uses_regime):
    env = nsbench.make_env("point-goal")
    agent = nsbench.make_agent(name, env, width=8)

    @jax.jit
    def collect_transitions(is_corrupted):
        _, records = run_seed(CorruptedRegime(env, is_corrupted), agent, 3000, jax.random.key(0))
        return records.transition

    true, corrupted = (jax.device_get(collect_transitions(flag)) for flag in (False, True))
    assert np.mean(true.regime.context["goal"] != corrupted.regime.context["goal"]) > 0.9
    assert np.mean(true.regime.age != corrupted.regime.age) > 0.9
    assert np.mean(true.regime.changed != corrupted.regime.changed) > 0.9
    assert np.array_equal(true.action, corrupted.action) != uses_regime


def test_context_keeps_the_learner_privileges():
    class PrivilegedAVG(nsbench.AGENTS["avg"]):
        privileges = frozenset({"regime"})

    assert nsbench.context(PrivilegedAVG).privileges == {"regime"}


def test_context_rejects_an_oracle_learner():
    with pytest.raises(nsbench.UsageError, match="none to infer"):
        nsbench.context(nsbench.oracle(nsbench.AGENTS["avg"]))


def test_context_rejects_a_learner_that_pretrains():
    class PretrainedAVG(nsbench.AGENTS["avg"]):
        def pretraining(self, env):
            return [object()]

    env = nsbench.make_env("point-goal")
    with pytest.raises(nsbench.UsageError, match="pretrains"):
        nsbench.context(PretrainedAVG)(env.spec).pretraining(env)


@pytest.mark.parametrize("engine", ["mujoco", "mjx"])
def test_transitions_remain_float32_with_x64_enabled(engine):
    env = parse_env('task = "hopper"\ncontext = { mass = 2, wind = 1 }', engine)
    agent = nsbench.make_agent("context_avg", env, width=4)
    stream = Stream(env, agent)

    def collect_transitions(key):
        state = stream.init(key, agent.init(key, jax.tree.map(jnp.float32, agent.settings)))
        return jax.lax.scan(stream.step, state, jnp.arange(2))[1].transition

    with jax.enable_x64(True):
        transition = jax.eval_shape(collect_transitions, jax.random.key(0))
    assert transition.action.dtype == transition.obs.dtype == transition.reward.dtype == "float32"
