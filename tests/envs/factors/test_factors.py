import gymnasium
import jax
import mujoco
import numpy as np
import pytest
from fast_keys import make_fast_key
from support import assert_same_trees, run_steps

import nsbench


def get_initial_params(task, context):
    """Returns the parameters that `context` sets, as NumPy arrays."""
    env = nsbench.make_env(task, "mujoco", context=context)
    return jax.device_get(jax.jit(lambda: env.init(make_fast_key())[0].params)())


def run_actions(env, actions):
    return jax.device_get(run_steps(env, make_fast_key(), actions)[1])


def run_point_mass(actions, **changes):
    """Starts at the center. The point moves by 0.2 times the action that its motors receive."""
    env = nsbench.make_env("point_mass", episodes=False, **changes)

    @jax.jit
    def run_from_center(actions):
        state, _ = env.init(make_fast_key())
        return jax.lax.scan(env.step, state._replace(task=np.zeros(2, np.float32)), actions)[1]

    return jax.device_get(run_from_center(np.float32(actions)))


@pytest.mark.parametrize(
    "context", [{"friction": 0.1}, {"friction.bfoot": 0.1}, {"friction.bfoot": 3, "friction": 0.5}]
)
def test_friction_scales_every_contact(context):
    model = nsbench.make_env("half_cheetah", "mujoco").task.model
    model.geom_friction = get_initial_params("half_cheetah", context)["geom_friction"]
    data = mujoco.MjData(model)
    data.qpos[1] = -0.5  # Into the floor.
    mujoco.mj_forward(model, data)
    bodies = [model.body(model.geom_bodyid[contact.geom2]).name for contact in data.contact]
    assert {"bfoot", "ffoot"} <= set(bodies)
    for body, contact in zip(bodies, data.contact, strict=True):
        scale = context.get("friction", 1) * context.get(f"friction.{body}", 1)
        assert contact.friction[0] == pytest.approx(0.4 * scale)


def test_factors_do_not_compound_over_repeated_changes():
    context = {"mass": 1.7, "gravity": 0.6, "friction": 0.3, "gear": 1.3, "wind": 2}
    env = nsbench.make_env("hopper", "mujoco", duration=1, regimes=[{}, context])
    initial_state, _ = env.init(make_fast_key())
    final_state, steps = run_steps(env, None, np.zeros((1000, 3)), initial_state)
    assert np.sum(np.asarray(steps.regime.changed)) == 999
    assert_same_trees(final_state.params, initial_state.params)


def test_part_factor_changes_only_its_part():
    gears = {"gear": 0.5, "gear.back_leg": -1, "gear.fshin": 0}
    params = get_initial_params("half_cheetah", gears | {"mass.torso": 2, "wind.ffoot": 3})
    masses = nsbench.make_env("half_cheetah", "mujoco").task.model.body_mass
    assert params["actuator_gear"][:, 0].tolist() == [-60, -45, -30, 60, 0, 15]
    np.testing.assert_allclose(params["body_mass"][1:] / masses[1:], [2, 1, 1, 1, 1, 1, 1], 1e-6)
    assert params["body_force"].tolist() == [[0, 0, 0]] * 7 + [[3, 0, 0]]


def test_direction_and_target_speed_change_only_the_speed_term():
    regimes = [{}, {"direction": -1}, {"target_speed": 0.5}]
    env = nsbench.make_env("half_cheetah", "mujoco", regimes=regimes, duration=15)
    actions = np.random.default_rng(0).uniform(-1, 1, (45, 6))
    neutral_rewards = run_actions(nsbench.make_env("half_cheetah", "mujoco"), actions).reward
    cost = 0.1 * (actions**2).sum(axis=1)
    speeds = (neutral_rewards + cost).reshape(3, 15)
    expected = np.concatenate([speeds[0], -speeds[1], -abs(speeds[2] - 0.5)]) - cost
    np.testing.assert_allclose(run_actions(env, actions).reward, expected, atol=1e-5)


def test_point_mass_goal_and_gear_apply_from_the_step_of_a_change():
    regimes = [{}, {"goal": np.pi, "gear.x": -1}]
    steps = run_point_mass([[1, 0], [1, 1]], regimes=regimes, duration=1)
    np.testing.assert_allclose(steps.next_obs, [[0.2, 0], [0, 0.2]], atol=1e-6)
    np.testing.assert_allclose(steps.reward, [1 - 0.8, 1 - np.hypot(1, 0.2)], atol=1e-6)


def test_factor_that_sets_an_unknown_parameter_is_rejected(scratch_registries):
    @nsbench.factor("typo", needs="goal", neutral=0, low=0, high=1)
    def set_misspelled_param(params, value):
        return params | {"gaol": value}

    with pytest.raises(nsbench.UsageError, match="gaol"):
        get_initial_params("point_mass", {"typo": 1})


def test_limb_includes_all_its_bodies_motors_and_joints():
    parts = nsbench.make_env("ant").task.parts
    indices = {kind: parts[kind].of("back_leg") for kind in ("body", "motor", "joint")}
    assert indices == {"body": [8, 9, 10], "motor": [6, 7], "joint": [10, 11]}


def test_vector_value_has_one_entry_for_each_part():
    context = {"gear": [1, 0, -1, 1, 1, 2], "gear.front_leg": [0.5, 1, -1]}
    gears = get_initial_params("half_cheetah", context)["actuator_gear"]
    assert gears[:, 0].tolist() == [120, 0, -60, 60, 60, -60]


def test_wind_vector_has_one_entry_for_each_axis():
    params = get_initial_params("half_cheetah", {"wind.torso": [1, 0, 3], "wind": -1})
    assert params["body_force"][:3].tolist() == [[0, 0, 0], [0, 0, 3], [-1, 0, 0]]


def test_mass_does_not_scale_the_payload():
    params = get_initial_params("half_cheetah", {"payload": 3, "mass": 2})
    assert params["body_mass"].sum() == pytest.approx(2 * 14 + 3)


def test_factor_acts_on_a_prop_only_if_it_names_it():
    assert not get_initial_params("pusher", {"wind": 5})["body_force"][-2:].any()
    assert get_initial_params("pusher", {"wind.object": 5})["body_force"][-2, 0] == 5


@pytest.mark.parametrize(
    ("task", "factor"),
    [
        ("swimmer", "gravity"),
        ("swimmer", "friction"),
        ("swimmer", "damping"),
        ("swimmer", "stiffness"),
        ("pusher", "friction"),
        ("reacher", "slope"),
        ("hopper", "heading"),
        ("humanoid_standup", "direction"),
        ("grid_world", "action_noise"),
    ],
)
def test_ineffective_factor_is_rejected_with_the_valid_names(task, factor):
    with pytest.raises(nsbench.UsageError, match=rf"'{factor}'.* Valid: action_.*reward_scale"):
        nsbench.make_env(task, context={factor: 0.1})


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"action_order": [1, 0]}, [[0, 1], [0.5, 0], [-1, 0.2]]),
        ({"action_rotation": np.pi / 2}, [[0, 1], [-0.5, 0], [1, 0.2]]),
        ({"action_delay": 1}, [[0, 0], [1, 0], [0, 0.5]]),
        ({"action_delay.x": 2}, [[0, 0], [0, 0.5], [1, -1]]),
        ({"action_scale": [0, -4]}, [[0, 0], [0, -1], [0, 1]]),
        ({"action_bias.1": 0.25}, [[1, 0.25], [0, 0.75], [0.2, -0.75]]),
        ({"action_order": [1, 0], "action_scale.y": -1}, [[0, -1], [0.5, 0], [-1, -0.2]]),
    ],
)
def test_action_factor_transforms_the_applied_action(context, expected):
    positions = run_point_mass([[1, 0], [0, 0.5], [0.2, -1]], context=context).next_obs
    np.testing.assert_allclose(np.diff(positions, axis=0, prepend=0) / 0.2, expected, atol=1e-5)


def test_action_delay_is_cleared_between_episodes():
    env = nsbench.make_env("grid_world", horizon=3, context={"action_delay": 2})
    cells = run_actions(env, np.full(6, 2)).next_obs
    assert cells[:, 0].tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"sensor_order": [1, 0]}, [-0.1, 0.2]),
        ({"sensor_scale": 2, "sensor_bias.0": 1}, [1.4, -0.2]),
        ({"sensor_dropout.1": 1}, [0.2, 0]),
        ({"sensor_bias": [1, 2], "sensor_order": [1, 0]}, [1.9, 1.2]),
    ],
)
def test_sensor_factor_changes_the_observation_and_not_the_reward(context, expected):
    step = run_point_mass([[1, -0.5]], context=context)
    np.testing.assert_allclose(step.next_obs[0], expected, atol=1e-6)
    assert step.reward[0] == pytest.approx(1 - np.hypot(0.8, 0.1))


def test_sensor_noise_is_independent_with_the_given_deviation():
    context = {"sensor_noise": 0.3, "sensor_noise.0": 0.4}
    noise = run_point_mass(np.zeros((4000, 2)), context=context).next_obs
    np.testing.assert_allclose(np.cov(noise.T), np.diag([0.25, 0.09]), atol=0.015)


def test_action_noise_has_the_given_deviation():
    positions = run_point_mass(np.zeros((4000, 2)), context={"action_noise": 0.01}).next_obs
    np.testing.assert_allclose(np.diff(positions, axis=0).std(axis=0) / 0.2, 0.01, rtol=0.05)


def test_sensor_dropout_is_independent_with_the_given_probability():
    context = {"sensor_bias": 1, "sensor_dropout": 0.25}
    is_dropped = run_point_mass(np.zeros((4000, 2)), context=context).next_obs == 0
    np.testing.assert_allclose(is_dropped.mean(axis=0), 0.25, atol=0.02)
    assert is_dropped.all(axis=1).mean() == pytest.approx(1 / 16, abs=0.02)


def test_ant_reward_factors_match_their_formulas():
    env = nsbench.make_env(
        "ant",
        "mujoco",
        options={"control_cost": 0, "healthy_reward": 0, "observe_position": True},
        duration=1,
        regimes=[
            {"heading": 2},
            {"target_velocity": [1, -1]},
            {"goal_position": [3, 4], "reward_scale": 2},
        ],
        **{"options.sideways_cost": 0.5},
    )
    state, obs = env.init(make_fast_key())
    reference = gymnasium.make("Ant-v5", exclude_current_positions_from_observation=False).unwrapped
    reference.set_state(*np.split(np.float64(obs)[:29], [15]))
    actions = np.random.default_rng(0).uniform(-1, 1, (3, 8)).astype(np.float32)
    step = jax.device_get(run_steps(env, None, actions, state)[1])
    for t, action in enumerate(actions):
        obs, *_, info = reference.step(action)
        velocity = np.array([info["x_velocity"], info["y_velocity"]])
        along, across = velocity @ [np.cos(2), np.sin(2)], velocity @ [-np.sin(2), np.cos(2)]
        distance = np.linalg.norm(reference.data.xpos[1, :2] - [3, 4])
        progress = [along, -np.linalg.norm(velocity - [1, -1]), -distance][t]
        expected = progress - 0.5 * abs(velocity[1] if t else across) + info["reward_contact"]
        assert step.reward[t] == pytest.approx(expected * (2 if t == 2 else 1), abs=1e-3)
        np.testing.assert_allclose(step.next_obs[t], obs, atol=1e-3)
