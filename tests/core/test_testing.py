"""`nsbench.testing` accepts valid components, and names the violation of each invalid one."""

import jax.numpy as jnp
import numpy as np
import pytest

import nsbench
from nsbench import testing

pytestmark = pytest.mark.usefixtures("scratch_registries")


def raises_contract_error(message):
    return pytest.raises(AssertionError, match=message)


@pytest.mark.parametrize("name", ["random", "zero", "avg", "oracle_avg", "context_avg"])
def test_check_agent_accepts_builtin_agents(name):
    testing.check_agent(name, steps=200, **({"width": 4} if "avg" in name else {}))


def test_check_task_accepts_a_task_with_discrete_actions():
    testing.check_task("grid_world")


def test_check_factor_accepts_a_permutation():
    testing.check_factor("action_order", "point_mass")


def test_check_schedule_accepts_a_random_walk_per_part():
    testing.check_schedule("point_mass", "gear", walk=[-3, 3], sd=1, each=True)


def test_check_schedule_accepts_an_episode_clock_and_a_limit_that_float32_rounds():
    testing.check_schedule("hopper", "mass", linear=[1, 0.1], over=9, clock="episodes", steps=20)


def test_check_filter_accepts_a_builtin_filter_with_settings():
    testing.check_filter("averages", steps=50, rate=0.2)


def test_check_filter_accepts_discrete_actions():
    testing.check_filter("averages", env="lock-swap", steps=20)


def scale_gear_in_place(params, value):
    params["actuator_gear"] *= float(value)
    return params


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda params, value: params, "factor custom on point_mass: it does nothing"),
        (lambda params, value: params | {"goal": value}, "neutral value 1.0 does not leave"),
        (lambda params, value: params | {"goal": jnp.log(value)}, "at 0.0: .*not finite.* step 10"),
        (scale_gear_in_place, r"changes params\['actuator_gear'\] in place"),
    ],
)
def test_check_factor_names_the_violation(apply, message):
    nsbench.factor("custom", needs="goal", neutral=1, low=0, high=2)(apply)
    with raises_contract_error(message):
        testing.check_factor("custom", "point_mass", steps=20)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x, "it does nothing"),
        (lambda x: jnp.stack([x, x]), r"it goes from float32\[\] to float32\[2\]"),
        (lambda x: x + 1, "on tick 4: gear must be from -3 to 3, not 4"),
        (lambda x: x / x, "on tick 1: gear must be a finite number"),
    ],
)
def test_check_schedule_names_the_violation(step, message):
    @nsbench.SCHEDULES.register("custom")
    class Custom(nsbench.Schedule):
        def __init__(self, binding, argument):
            self.name = binding.name

        def init(self, key):
            return jnp.float32(0)

        def step(self, state):
            return step(state)

        def context(self, state):
            return {self.name: state}

    with raises_contract_error(message):
        testing.check_schedule("point_mass", "gear", custom=True, steps=20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda step: step, "it does nothing"),
        (lambda step: step._replace(obs=2 * step.obs), "obs differs from next_obs"),
        (
            lambda step: step._replace(reward=step.reward / 0),
            r"step\.reward is not finite on step 0",
        ),
        (lambda step: step._replace(reward=step.obs), r"step\.reward has shape \(2,\)"),
    ],
)
def test_check_wrapper_names_the_violation(change, message):
    @nsbench.WRAPPERS.register("custom")
    class Custom(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            return state, change(step)

    with raises_contract_error(f"wrapper custom: {message}"):
        testing.check_wrapper("custom", steps=20)


@pytest.mark.parametrize(
    ("dynamics", "message"),
    [
        (lambda x, action: x, "actions change neither"),
        (lambda x, action: x + action / 0, "not finite"),
        (lambda x, action: action + np.random.rand(), "Draw from the key"),
        (lambda x, action: jnp.tile(x, 2), r"task goes from float32\[1\] to float32\[2\]"),
    ],
)
def test_check_task_names_the_violation(dynamics, message):
    @nsbench.TASKS.register("custom")
    class Custom(nsbench.Task):
        spec = nsbench.Spec((1,), 1, horizon=5)

        def reset(self, params, key):
            return jnp.zeros(1), jnp.zeros(1)

        def step(self, params, state, action, key):
            return dynamics(state, action), nsbench.Outcome(dynamics(state, action), 0.0)

    with raises_contract_error(f"task custom: .*{message}"):
        testing.check_task("custom", steps=20)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda x: (x, jnp.zeros(2)), "it does nothing"),
        (lambda x: (x, jnp.zeros(3)), r"z has shape \(3,\), and its size is 2"),
        (lambda x: (jnp.sqrt(x - 0.5), x), "field filter is not finite on step 2"),
        (lambda x: (jnp.tile(x, 2), x), r"filter goes from float32\[2\] to float32\[4\]"),
    ],
)
def test_check_filter_names_the_violation(update, message):
    @nsbench.FILTERS.register("custom")
    class Custom(nsbench.Filter):
        size = 2

        def init(self, key, settings):
            return np.ones(2, np.float32)

        def update(self, state, transition):
            return *update(state), {}

    with raises_contract_error(f"filter custom: .*{message}"):
        testing.check_filter("custom", steps=20)


def test_check_agent_rejects_actions_outside_their_range():
    env = nsbench.make_env("point-goal")

    class OutOfRange(nsbench.AGENTS["zero"]):
        def act(self, state, obs, key):
            return state, jnp.full(2, 1.5)

    with raises_contract_error(r"agent OutOfRange: an action is not in \[-1, 1\] on step 0"):
        testing.check_agent(OutOfRange(env.spec), env)


def test_check_agent_rejects_a_fractional_discrete_action():
    class Fractional(nsbench.AGENTS["zero"]):
        def act(self, state, obs, key):
            return state, jnp.float32(0.5)

    env = nsbench.make_env("grid_world")
    with raises_contract_error("a discrete action is not an integer on step 0"):
        testing.check_agent(Fractional(env.spec), env, steps=2)
