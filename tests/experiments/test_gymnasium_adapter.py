import copy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from support import run_steps

import nsbench


@pytest.mark.filterwarnings("error::UserWarning", "error::DeprecationWarning")
@pytest.mark.parametrize("name", ["hopper-physics", "secbad-grid", "lock-fast", "point-pixels"])
def test_adapter_passes_check_env_without_warnings(name):
    check_env(nsbench.to_gymnasium(name))


@pytest.mark.parametrize(
    ("name", "space", "decode"),
    [
        ("point-pixels", Box(0, 255, (36, 36, 9), np.uint8), lambda obs: obs / 255),
        ("secbad-grid", Discrete(25), lambda obs: np.unravel_index(obs, (5, 5))),
    ],
)
def test_adapter_encodes_images_and_finite_states_losslessly(name, space, decode):
    env = nsbench.make_env(name)
    gym = nsbench.to_gymnasium(env)
    assert gym.observation_space == space
    gym.reset(seed=1)
    gym.action_space.seed(0)
    actions = np.array([gym.action_space.sample() for _ in range(8)])
    observations = np.asarray(run_steps(env, jax.random.key(1), actions)[1].next_obs)
    for action, expected in zip(actions, observations, strict=True):
        np.testing.assert_allclose(decode(gym.step(action)[0]), expected, atol=1e-6)


def test_adapter_rejects_an_image_outside_its_range():
    class Centered(nsbench.Wrapper):
        def init(self, key):
            state, obs = self.env.init(key)
            return state, obs - 0.5

    gym = nsbench.to_gymnasium(Centered(nsbench.make_env("point-pixels", pixels={"size": 8})))
    with pytest.raises(nsbench.UsageError, match="not an image from 0 to 1"):
        gym.reset(seed=0)


def test_adapter_renders_the_current_episode():
    gym = nsbench.to_gymnasium(nsbench.make_env("point-goal", horizon=3), render_mode="rgb_array")
    gym.reset(seed=0)
    images = [gym.render(), *(gym.step([1, 1]) and gym.render() for _ in range(3))]
    assert (images[0].shape, images[0].dtype) == ((480, 480, 3), np.uint8)
    assert (images[1] != images[2]).any() and (images[2] == images[3]).all()


@pytest.mark.parametrize(
    ("name", "mode", "message"), [("lock", "rgb_array", "scene"), ("point-goal", "human", "human")]
)
def test_adapter_rejects_an_unsupported_render_mode(name, mode, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.to_gymnasium(name, render_mode=mode)


def test_adapter_matches_the_jax_environment_across_episodes():
    env = nsbench.make_env("point-goal", horizon=30, hint=0.1, **{"context.action_delay": 1})
    actions = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    expected = jax.device_get(run_steps(env, jax.random.key(3), np.float32(actions))[1])
    assert expected.regime.changed.any()

    gym = nsbench.to_gymnasium(env)
    gym.reset(seed=3)
    for t, action in enumerate(actions):
        obs, reward, terminated, truncated, info = gym.step(action)
        np.testing.assert_allclose(
            [*obs, reward], [*expected.next_obs[t], expected.reward[t]], atol=1e-5
        )
        assert (terminated, truncated) == (False, expected.truncated[t])
        assert info["context"]["goal"] == expected.regime.context["goal"][t]
        assert info["hint"]["goal"] == pytest.approx(expected.regime.hint["goal"][t], abs=1e-6)
        assert (info["age"], info["changed"]) == (
            expected.regime.age[t],
            expected.regime.changed[t],
        )
        if truncated:
            with pytest.raises(gymnasium.error.ResetNeeded):
                gym.step(action)
            np.testing.assert_allclose(gym.reset()[0], expected.obs[t], atol=1e-6)


@pytest.mark.parametrize(
    ("clock", "goals"),
    [
        ("steps", [0, 0, 1, 1, 0, 0]),
        ("episodes", [0] * 6 + [1] * 3),
        ("episode_steps", [0, 0, 1] * 2),
    ],
)
def test_adapter_early_reset_continues_the_schedule(clock, goals):
    env = nsbench.make_env("point_mass", clock=clock, duration=2, regimes=[{}, {"goal": 1}])
    gym = gymnasium.wrappers.TimeLimit(nsbench.to_gymnasium(env), 3)
    starts, infos = [gym.reset(seed=0)[0]], []
    for _ in goals:
        *_, truncated, info = gym.step(np.zeros(2))
        infos.append(info)
        if truncated:
            starts.append(gym.reset()[0])
    assert [info["context"]["goal"] for info in infos] == goals
    assert [info["changed"] for info in infos] == [False, *(np.diff(goals) != 0)]
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_adapter_rejects_a_state_whose_type_changes():
    class RewardSum(nsbench.Wrapper):
        def init(self, key):
            state, obs = self.env.init(key)
            return (state, 0), obs

        def step(self, state, action):
            inner, step = self.env.step(state[0], action)
            return (inner, state[1] + step.reward), step

        def regime(self, state):
            return self.env.regime(state[0])

    gym = nsbench.to_gymnasium(RewardSum(nsbench.make_env("point-goal")))
    gym.reset(seed=0)
    with pytest.raises(nsbench.UsageError, match=r"from int32\[\] to float32\[\]"):
        gym.step(np.zeros(2))


@pytest.mark.parametrize("name", ["point-goal", "cheetah-dir"])
def test_adapter_deepcopy_continues_independently_from_the_same_state(name):
    original = nsbench.to_gymnasium(nsbench.make_env(name, seeds=1, horizon=3))
    action = np.full(original.action_space.shape, 0.3)

    def collect_results(gym):
        return [gym.step(action), gym.step(action), gym.reset(), gym.step(action)]

    original.reset(seed=0)
    original.action_space.seed(0)
    original.step(action)
    duplicate = copy.deepcopy(gymnasium.wrappers.TimeLimit(original, 100)).unwrapped
    np.testing.assert_equal(collect_results(duplicate), collect_results(original))
    assert duplicate.np_random.random() == original.np_random.random()
    np.testing.assert_equal(duplicate.action_space.sample(), original.action_space.sample())


def test_adapter_results_are_writable_and_do_not_alias_its_state():
    env = nsbench.make_env("point-goal", horizon=3)
    gym, action = nsbench.to_gymnasium(env), np.ones(2)

    def collect_results(process_result):
        results = [process_result(gym.reset(seed=0))]
        for _ in range(2):
            results += [process_result(gym.step(action)) for _ in range(3)]
            results.append(process_result(gym.reset()))
        return results

    def copy_and_overwrite(result):
        duplicate = copy.deepcopy(result)
        result[0][...] = result[-1]["features"][...] = np.nan
        return duplicate

    retained = collect_results(lambda result: result)
    np.testing.assert_equal(collect_results(copy_and_overwrite), retained)


def test_adapter_info_has_python_scalars_and_arrays_of_the_original_types():
    class Reporting(nsbench.Wrapper):
        def step(self, state, action):
            state, step = self.env.step(state, action)
            diagnostics = {"signs": jnp.append(action, 1) > 0, "count": jnp.int8(-3)}
            return state, step._replace(diagnostics=diagnostics)

    gym = nsbench.to_gymnasium(Reporting(nsbench.make_env("point-goal")))
    gym.reset(seed=0)
    *result, info = gym.step([1, -1])
    assert list(map(type, result)) == [np.ndarray, float, bool, bool]
    assert info.pop("signs").tolist() == [True, False, True] and info["count"] == -3
    assert type(info["context"]["goal"]) is float and info["features"].dtype == np.float32
    assert {name: type(value) for name, value in info.items()} == {
        **dict.fromkeys(["count", "segment", "age"], int),
        **dict.fromkeys(["context", "hint"], dict),
        **dict.fromkeys(["changed", "diverged"], bool),
        **dict.fromkeys(["features", "next_features"], np.ndarray),
    }


def test_adapter_rejects_an_action_of_the_wrong_shape():
    gym = nsbench.to_gymnasium("point-goal")
    gym.reset(seed=0)
    for action in (0.5, [0.5], [[0.5, 0.5]], [0.5] * 3):
        with pytest.raises(nsbench.UsageError, match=r"action must have shape \(2,\)"):
            gym.step(action)
