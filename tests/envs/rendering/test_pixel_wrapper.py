import jax
import numpy as np
import pytest
from env_rollouts import run_env

import nsbench
from nsbench.envs.factors import visual
from nsbench.envs.factors.base import FACTORS

pytestmark = pytest.mark.xdist_group("pixel_wrapper")

PIXELS = {"size": 24, "frames": 2}
# Each visual factor is set for one step. The first and the last step have none.
REGIMES = [{}, *({name: FACTORS[name].neutral + 1} for name in visual.get_default_params()), {}]


def run_point_mass(**scenario_keys):
    actions = np.random.default_rng(0).uniform(-1, 1, (len(REGIMES), 2))
    return run_env(nsbench.make_env("point_mass", horizon=8, **scenario_keys), actions)


@pytest.fixture(scope="module")
def vector_steps():
    return run_point_mass()


@pytest.fixture(scope="module")
def pixel_steps():
    return run_point_mass(pixels=PIXELS)


@pytest.fixture(scope="module")
def shifted_steps():
    return run_point_mass(pixels=PIXELS, regimes=REGIMES, duration=1)


def test_visual_factor_changes_the_frame_of_its_own_step(pixel_steps, shifted_steps):
    difference = np.abs(shifted_steps.next_obs - pixel_steps.next_obs)[..., 3:].max(axis=(1, 2, 3))
    assert len(REGIMES) == 12
    assert (difference > 1.5 / 255).tolist() == [bool(regime) for regime in REGIMES]


def test_visual_factors_leave_the_reward_unchanged(vector_steps, shifted_steps):
    np.testing.assert_allclose(shifted_steps.reward, vector_steps.reward, atol=1e-6)


def test_pixels_stack_frames_with_the_newest_last(pixel_steps):
    np.testing.assert_array_equal(pixel_steps.next_obs[1:, ..., :3], pixel_steps.obs[:-1, ..., 3:])


def test_pixels_repeat_the_first_frame_after_a_reset(pixel_steps):
    np.testing.assert_array_equal(pixel_steps.obs[7, ..., :3], pixel_steps.obs[7, ..., 3:])


def test_pixels_show_the_point_mass_at_its_position(vector_steps, pixel_steps):
    red, _, blue = pixel_steps.next_obs[0, ..., 3:].transpose(2, 0, 1)
    row, column = np.argwhere(red > blue).mean(axis=0)
    # The camera looks down from a height of 4.8, with x to the right and y upward.
    position = np.array([column - 11.5, 11.5 - row]) / 12 * 4.8 * np.tan(np.pi / 8)
    np.testing.assert_allclose(position, vector_steps.next_obs[0], atol=0.1)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("hopper", {"context": {"light": 2}}, "'light' requires pixels = true"),
        ("lock", {"pixels": True}, "cannot be rendered"),
        ("hopper", {"pixels": 64}, "size = 64"),
        ("hopper", {"pixels.size": 4096}, "pixels.size"),
        ("hopper", {"pixels": True, "context": {"sensor_noise": 1}}, "unknown factor"),
    ],
)
def test_make_env_rejects_invalid_pixel_settings(task, changes, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env(task, **changes)


@pytest.mark.long
def test_pixels_on_mjx_lower_for_cuda_without_a_host_callback():
    env, key = nsbench.make_env("cheetah-background", "mjx"), jax.random.key(0)
    agent = nsbench.make_agent("pad", env, replay=100)
    (phase,) = agent.pretraining(env)
    state = jax.eval_shape(lambda: phase.init(key, agent.init(key, agent.settings)))
    traced = jax.jit(phase.step).trace(state, np.int32(0))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
