import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import nsbench
import nsbench.gym
from nsbench.envs.registration import SCENARIOS
from nsbench.experiments.gymnasium_adapter.vector_adapter import VectorAdapter

CHANGES = {
    "point-goal": {"horizon": 5, "duration": 3, "hint": 0.1},
    "hopper-physics": {},
    "lock-fast": {},
    "point-pixels": {"horizon": 5, "pixels": {"size": 8}},
}
LONG_CASES = [pytest.param(x, marks=pytest.mark.long) for x in ("hopper-physics", "point-pixels")]


@functools.cache
def make_single_env(name):
    return nsbench.to_gymnasium(nsbench.make_env(name, seeds=1, **CHANGES[name]))


def make_env_pair(name, mode):
    """Returns the batched adapter and Gymnasium's own vectorization, which share compiled code."""
    single = make_single_env(name)
    expected = SyncVectorEnv([single.spec.make] * 3, autoreset_mode=mode)
    return VectorAdapter(single._compiled, None, None, 3, mode), expected


def assert_same_result(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        for x, y in zip(a, b, strict=True) if a.dtype == object else [(a, b)]:
            if x is not None or y is not None:
                np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["point-goal", "lock-fast", *LONG_CASES])
def test_vector_adapter_matches_sync_vector_env(name, mode):
    actual, expected = make_env_pair(name, mode)
    assert actual.observation_space == expected.observation_space
    assert actual.action_space == expected.action_space
    assert actual.metadata == expected.metadata

    def reset_both(seed=None, mask=None):
        options = {} if mask is None else {"reset_mask": np.array(mask)}
        assert_same_result(*(x.reset(seed=seed, options=dict(options)) for x in (actual, expected)))

    reset_both(seed=7)
    actual.action_space.seed(0)
    partial_end_count = 0
    for step in range(45):
        actions = actual.action_space.sample()
        result = actual.step(actions)
        assert_same_result(result, expected.step(actions))
        is_done = result[2] | result[3]
        partial_end_count += is_done.any() and not is_done.all()
        for array in jax.tree.leaves(result):
            array[...] = 0  # No result may alias the adapter's state.
        if is_done.any() and mode is AutoresetMode.DISABLED:
            with pytest.raises(gymnasium.error.ResetNeeded):
                actual.step(actions)
            reset_both(mask=is_done)
        if step == 1:
            reset_both(seed=[None, 1, 2], mask=[True, True, False])
        if step in (39, 40):
            reset_both()
    assert partial_end_count


def test_vector_adapter_rejects_invalid_arguments():
    env, _ = make_env_pair("lock-fast", AutoresetMode.NEXT_STEP)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0, 0, 0])
    with pytest.raises(nsbench.UsageError, match="num_envs=3 entries, got 2"):
        env.reset(seed=[1, 2])
    with pytest.raises(nsbench.UsageError, match="every sub-environment"):
        env.reset(options={"reset_mask": np.array([True, False, True])})
    env.reset()
    for actions, message in [
        ([0, 0], "shape"),
        ([0, 0, 99], "Discrete"),
        ([0, 0, 0.5], "Discrete"),
    ]:
        with pytest.raises(nsbench.UsageError, match=message):
            env.step(actions)
    with pytest.raises(nsbench.UsageError, match="Did you mean NextStep"):
        nsbench.to_gymnasium(env.env, num_envs=2, autoreset_mode="next_step")


def test_registry_has_every_scenario():
    names = [spec.name for spec in gymnasium.registry.values() if spec.namespace == "nsbench"]
    assert names == list(SCENARIOS)


@pytest.mark.filterwarnings("error::UserWarning")
def test_make_and_make_vec_pass_changes_and_options():
    single = gymnasium.make("nsbench.gym:nsbench/point-goal-v1", horizon=1)
    batch = gymnasium.make_vec("nsbench/point-goal-v1", 2, horizon=1, autoreset_mode="SameStep")
    assert single.unwrapped.env.name == batch.env.name == "point-goal(horizon=1)"
    assert isinstance(batch, VectorAdapter) and batch.autoreset_mode is AutoresetMode.SAME_STEP


@pytest.mark.long
def test_vector_adapter_renders_the_images_of_single_environments():
    options = {"horizon": 1, "render_mode": "rgb_array"}
    single = gymnasium.make("nsbench.gym:nsbench/point-goal-v1", **options)
    batch = gymnasium.make_vec("nsbench/point-goal-v1", 2, **options)
    single.reset(seed=1)
    batch.reset(seed=0)
    assert single.step(np.ones(2, np.float32))[3] and batch.step(np.ones((2, 2)))[3].all()
    images = batch.render()
    assert (images[1] == single.render()).all() and (images[0] != images[1]).any()
