import gymnasium
import jax
import numpy as np
import pytest
from fast_keys import make_fast_key
from mjcf import register_robot, run_robot
from support import run_steps

import nsbench

FREE_BODY = """<mujoco><option timestep=".01"/><worldbody><body><freejoint name="root"/>
  <geom size=".1" mass="2"/></body></worldbody>
  <actuator><motor joint="root"/></actuator></mujoco>"""


def run_random_steps(env, step_count, action_scale=1):
    actions = np.random.default_rng(0).uniform(-1, 1, (step_count, env.spec.action_size))
    return jax.device_get(run_steps(env, make_fast_key(), np.float32(action_scale * actions))[1])


@pytest.mark.usefixtures("scratch_registries")
@pytest.mark.parametrize("engine", ["mujoco", "mjx"])
def test_wind_and_slope_accelerate_uniformly_up_to_the_terminal_speed(tmp_path, engine):
    register_robot(tmp_path, FREE_BODY, substeps=10, terminal_speed=4)
    context = {"wind": [1, -6, 0], "slope": -0.2}
    velocities = run_robot(np.zeros((30, 1)), engine, context=context)[:, 7:9]
    accelerations = [1 / 2 + 9.81 * np.sin(0.2), -6 / 2]
    expected = np.clip(np.outer(0.1 * np.arange(1, 31), accelerations), -4, 4)
    np.testing.assert_allclose(velocities, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "context", "action_scale"),
    [
        ("half_cheetah", {"wind": 4, "friction": 0.1}, 0),
        ("half_cheetah", {"wind": 10, "mass": 0.1}, 1),
        ("half_cheetah", {"wind": 10}, 1),
        ("half_cheetah", {"slope": -0.3, "friction": 0.1}, 0),
        ("ant", {"wind": 4}, 1),
    ],
)
def test_mean_speed_stays_near_the_terminal_speed(task, context, action_scale):
    env = nsbench.make_env(task, "mujoco", context=context, episodes=False)
    step = run_random_steps(env, 1000, action_scale)
    assert not step.diverged.any() and 5 < step.reward[500:].mean() < 12


def test_speed_from_integration_error_counts_as_divergence():
    env = nsbench.make_env(
        "half_cheetah", context={"mass": 0.1, "gear": 3, "friction": 10, "gravity": 0}
    )
    step = run_random_steps(env, 5000)
    assert step.diverged.any() and np.abs(step.next_obs[:, 8]).max() <= 40


def test_protocol_wind_is_constant_at_any_speed():
    env = nsbench.make_env("half_cheetah", "mujoco", context={"wind": -4, "gear.bthigh": -1})
    reference = gymnasium.make("HalfCheetah-v5").unwrapped
    reference.set_state(np.zeros(9), -30 * np.eye(9)[0])
    reference.data.xfrc_applied[1:, 0] = -4

    @jax.jit
    def step_from(qpos, qvel):
        state, _ = env.init(make_fast_key())
        task_state, _ = env.task.set_state(env.default_params, qpos, qvel)
        return env.step(state._replace(task=task_state), np.zeros(6))[1].next_obs

    actual = step_from(reference.data.qpos, reference.data.qvel)
    np.testing.assert_allclose(actual, reference.step(np.zeros(6))[0], atol=1e-4)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"wind": [0, 0, 1]}, "wind cannot blow upward"),
        ({"wind": {"uniform": [0, 1], "each": True}}, "wind cannot blow upward"),
        ({"gravity": 0}, "gravity must be from 0.1"),
    ],
)
def test_standup_rejects_factors_that_lift_it_forever(context, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("humanoid_standup", context=context, duration=5)
