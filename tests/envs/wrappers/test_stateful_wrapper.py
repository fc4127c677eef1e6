import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from env_rollouts import run_env

import nsbench
from nsbench import StatefulWrapper, WrapperFactor, testing

pytestmark = pytest.mark.usefixtures("scratch_registries")


class Battery(StatefulWrapper):
    """Loses `drain` on each step, is observed, and terminates the episode when it is empty."""

    factors = {"drain": WrapperFactor(default=1, low=0, high=4)}

    def __init__(self, env, capacity=4.0):
        super().__init__(env)
        self.capacity = capacity

    def init_state(self, key):
        return self.capacity

    def transform_step(self, charge, step, factors):
        charge -= factors["drain"]
        return charge, step._replace(terminated=step.terminated | (charge <= 0))

    def transform_obs(self, charge, obs, factors):
        return jnp.append(obs, charge)

    def reset_state(self, charge):
        return self.capacity

    def get_context(self, charge):
        return {"charge": charge}


def make_battery(task="point_mass", **changes):
    nsbench.WRAPPERS.register("battery")(Battery)
    return nsbench.make_env(task, wrappers="battery", **changes)


def get_fatigue(step_count, effort, rate, recovery, initial=0):
    """Returns the closed form [step_count, motors] for a constant effort."""
    total_rate = rate * effort + recovery
    limit = rate * effort / total_rate
    return limit + (initial - limit) * (1 - total_rate) ** np.arange(step_count)[:, None]


def test_motor_fatigue_follows_the_closed_form_across_regimes_and_episodes():
    regimes = [{"fatigue_rate": 0.2}, {"fatigue_rate": 0, "recovery_rate": 0.1}]
    env = nsbench.make_env(
        "point_mass", wrappers="motor_fatigue", regimes=regimes, duration=12, horizon=2
    )
    action = np.array([0.5, -1])
    steps = run_env(env, np.tile(np.float32([0.5, -3]), (24, 1)))  # -3 is clipped first.
    working = get_fatigue(13, abs(action), 0.2, 0.002)
    expected = np.concatenate([working[:12], get_fatigue(12, abs(action), 0, 0.1, working[12])])
    np.testing.assert_allclose(steps.regime.context["state.fatigue"], expected, atol=1e-6)
    displacements = (steps.next_obs[1:] - steps.obs[:-1])[1::2]  # From each episode's start.
    np.testing.assert_allclose(displacements, 0.2 * (1 - expected[2::2]) * action, atol=1e-6)
    np.testing.assert_allclose(steps.regime.features[:, 2:], (expected - 0.5) * 12**0.5, atol=1e-5)
    assert np.flatnonzero(steps.regime.changed).tolist() == [12]
    assert (env.spec.context_size, env.spec.hint_size) == (2 + 2, 2 + 2)


def test_motor_fatigue_per_episode_starts_from_zero():
    wrapper = {"name": "motor_fatigue", "per_episode": True}
    env = nsbench.make_env("point_mass", wrappers=wrapper, horizon=3)
    fatigue = run_env(env, np.ones((6, 2), np.float32)).regime.context["state.fatigue"]
    expected = get_fatigue(3, np.ones(2), 0.002, 0.002)
    np.testing.assert_allclose(fatigue, np.tile(expected, (2, 1)), atol=1e-7)


def test_diverged_step_does_not_enter_the_state():
    env = nsbench.make_env("point_mass", wrappers="motor_fatigue")
    steps = run_env(env, np.float32([[1, 1], [np.nan, 1], [1, 1]]))
    assert steps.diverged.tolist() == [False, True, False]
    np.testing.assert_allclose(steps.regime.context["state.fatigue"][:, 0], [0, 0.002, 0.002])


def test_hooks_can_extend_the_observation_and_end_an_episode():
    env = make_battery(regimes=[{}, {"drain": 2}], duration=4, horizon=4)
    env = cloudpickle.loads(cloudpickle.dumps(env))  # As a worker receives it.
    steps = run_env(env, np.ones((8, 2), np.float32))
    assert env.spec.obs_shape == (3,)
    assert steps.next_obs[:, 2].tolist() == [3, 2, 1, 0, 2, 0, 2, 0]
    assert steps.obs[:, 2].tolist() == [3, 2, 1, 4, 2, 4, 2, 4]
    assert np.flatnonzero(steps.terminated).tolist() == [3, 5, 7] and not steps.truncated.any()
    # Each termination starts exactly one inner episode, as in an environment with horizon 1.
    starts = run_env(nsbench.make_env("point_mass", horizon=1), np.ones((3, 2), np.float32)).obs
    np.testing.assert_allclose(steps.obs[steps.terminated, :2], starts, atol=1e-6)


def test_reset_restores_the_state_and_transforms_the_observation():
    env = make_battery()

    def step_and_reset(key):
        state, obs = env.reset(env.step(env.init(key)[0], jnp.zeros(2))[0])
        return obs, state.env.episode

    obs, episode = jax.jit(step_and_reset)(jax.random.key(0))
    assert (obs[2], episode) == (4, 1)


def test_hooks_receive_the_factor_with_jitter():
    env = make_battery(context={"drain": 0.1}, jitter=0.01)
    steps = run_env(env, np.zeros((10, 2), np.float32))
    drains = -np.diff(steps.next_obs[:, 2], prepend=4)
    np.testing.assert_allclose(drains, steps.regime.hint["drain"], atol=1e-6)
    assert drains.std() > 0.002


def test_evaluation_contexts_fix_the_factors_and_omit_the_state():
    env = make_battery(regimes=[{}, {"drain": 2}], duration=1, held_out=[{"drain": 0.5}])
    contexts = jax.jit(env.list_evaluation_contexts)(jax.random.key(0)).context
    assert {name: x.tolist() for name, x in contexts.items()} == {"drain": [1, 2, 0.5]}
    steps = run_env(env.fix_context({"drain": 0.5}), np.zeros((3, 2), np.float32))
    assert steps.regime.context["state.charge"].tolist() == [4, 3.5, 3]


def test_wrapper_that_keeps_the_observation_keeps_its_frame_count():
    env = nsbench.make_env("point_mass", pixels={"size": 8}, wrappers="motor_fatigue")
    assert (env.spec.obs_shape, env.spec.frames) == ((8, 8, 9), 3)


def test_robot_accepts_a_wrapper_factor_beside_its_own():
    context = {"mass": 2, "fatigue_rate": {"sine": [0, 0.1], "period": 50}}
    env = nsbench.make_env("hopper", "mujoco", wrappers="motor_fatigue", context=context)
    step = jax.eval_shape(lambda: env.step(env.init(jax.random.key(0))[0], jnp.zeros(3))[1])
    assert sorted(step.regime.context) == ["fatigue_rate", "mass", "state.fatigue"]


def test_nested_wrappers_have_independent_keys():
    class Random(StatefulWrapper):
        def init_state(self, key):
            return jax.random.uniform(key)

    env = Random(nsbench.Wrapper(Random(nsbench.make_env("point_mass"))))
    state, _ = jax.jit(env.init)(jax.random.key(0))
    assert state.wrapper != state.env.wrapper


def test_run_records_the_state_without_changing_dwell_periods(tmp_path):
    regimes = [{"fatigue_rate": 0.01}, {"fatigue_rate": 0.02}]
    env = nsbench.make_env("point_mass", wrappers="motor_fatigue", regimes=regimes, duration=10)
    agent = nsbench.make_agent("random", env)
    results = nsbench.run(env, agent, seeds=1, steps=40, out=tmp_path, progress=False, workers=0)
    stays = results.stays
    assert stays.length.tolist() == [10] * 4
    assert stays.regime.factorize()[0].tolist() == [0, 1, 0, 1]
    assert (np.diff(results.segments["state.fatigue_0"]) > 0).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"context": {"fatigue_rate": 0.1}}, r'requires wrappers = \["motor_fatigue"\]'),
        ({"wrappers": "motor_fatigue", "context": {"fatigue_rate": 2}}, "fatigue_rate must be"),
        ({"wrappers": "motor_fatigue", "context": {"fatigue_rate.x": 0}}, "has no parts"),
        ({"wrappers": "motor_fatigue", "context": {"fatigue_rat": 0}}, "fatigue_rate"),
        ({"wrappers": {"name": "motor_fatigue", "per_episode": "false"}}, "must be like False"),
        ({"wrappers": {"name": "motor_fatigue", "fatigue_rate": 0.1}}, "unknown option of motor"),
        ({"wrappers": ["motor_fatigue"] * 2}, "adds state.fatigue to the context"),
        ({"wrappers": "motor_fatigue", "task": "lock"}, "requires continuous actions"),
    ],
)
def test_invalid_scenario_is_rejected(changes, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("point_mass", **changes)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"factors": {"mass": WrapperFactor(1, 0, 2)}}, "declares the factor 'mass', which exists"),
        ({"factors": {"drain": (1, 0, 2)}}, "must map identifiers to nsbench.WrapperFactor"),
        ({"context_ranges": {"x": (0, 1)}}, "has 'x', which get_context omits"),
        ({"transform_action": lambda _, state, a, factors: a}, r"must return \(state, action\)"),
        ({"transform_step": lambda _, s, step, f: (s, step._replace(obs=-step.obs))}, "step.obs"),
        ({"reset_state": lambda _, state: jnp.zeros(2)}, r"goes from nothing to float32\[2\]"),
    ],
)
def test_invalid_wrapper_is_rejected(members, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.WRAPPERS.register("custom")(type("Custom", (StatefulWrapper,), members))
        env = nsbench.make_env("point_mass", wrappers="custom")
        jax.eval_shape(lambda: env.step(env.init(jax.random.key(0))[0], jnp.zeros(2)))


def test_check_wrapper_accepts_a_stateful_wrapper_with_discrete_actions():
    nsbench.WRAPPERS.register("battery")(Battery)
    testing.check_wrapper("battery", env="lock", steps=10)


@pytest.mark.parametrize(
    ("get_reward", "message"),
    [
        (lambda scale: 1.0, "its factor scale does nothing"),
        (lambda scale: 1 / scale, "at scale = 0.0: step.reward is not finite"),
    ],
)
def test_check_wrapper_names_a_faulty_factor(get_reward, message):
    @nsbench.WRAPPERS.register("custom")
    class Custom(StatefulWrapper):
        factors = {"scale": WrapperFactor(1, 0, 2)}

        def transform_step(self, state, step, factors):
            return state, step._replace(reward=get_reward(factors["scale"]))

    with pytest.raises(AssertionError, match=message):
        testing.check_wrapper("custom", env="point_mass", steps=5)
