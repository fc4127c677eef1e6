import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nsbench


def get_state_shapes(env):
    return jax.eval_shape(lambda: env.init(jax.random.key(0))[0])


class InitOnly(nsbench.Wrapper):
    def init(self, key):
        state, obs = self.env.init(key)
        return (state, jnp.int32(0)), obs


class WithoutRegime(InitOnly):
    def step(self, state, action):
        inner_state, step = super().step(state[0], action)
        return (inner_state, state[1] + 1), step

    def reset(self, state):
        inner_state, obs = super().reset(state[0])
        return (inner_state, state[1]), obs


@pytest.mark.parametrize(
    ("method", "arguments"), [("step", [np.zeros(2)]), ("regime", []), ("reset", [])]
)
def test_stateful_wrapper_names_the_missing_method(method, arguments):
    env = nsbench.Wrapper(InitOnly(nsbench.make_env("point-goal")))
    with pytest.raises(nsbench.UsageError, match=rf"InitOnly.* must define {method}\(state"):
        jax.eval_shape(getattr(env, method), get_state_shapes(env), *arguments)


def test_run_rejects_a_stateful_wrapper_without_regime(tmp_path):
    env = WithoutRegime(nsbench.make_env("point-goal"))
    agent = nsbench.make_agent("zero", env)
    with pytest.raises(nsbench.UsageError, match=r"WithoutRegime.* must define regime\(state\)"):
        nsbench.run(env, agent, seeds=1, steps=5, out=tmp_path / "run", progress=False, workers=0)


def test_stateful_wrapper_can_pass_the_inner_state_to_super():
    env = WithoutRegime(nsbench.make_env("point-goal"))

    @jax.jit
    def step_and_reset():
        state, _ = env.step(env.init(jax.random.key(0))[0], np.zeros(2))
        return env.reset(state)[0]

    inner_state, step_count = step_and_reset()
    assert (inner_state.episode, step_count) == (1, 1)


def test_wrapper_that_only_changes_the_first_observation_inherits_regime():
    class Shifted(nsbench.Wrapper):
        def init(self, key):
            state, obs = self.env.init(key)
            return state, obs + 1

    env = Shifted(nsbench.make_env("point-goal"))
    assert jax.jit(lambda: env.regime(env.init(jax.random.key(0))[0]).age)() == 1
