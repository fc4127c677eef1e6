"""The built-in scenarios, and the formulas of the papers that some of them reproduce."""

import re

import gymnasium
import jax
import numpy as np
import pytest
from env_rollouts import run_env, run_timeline

import nsbench
from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.registration import SCENARIOS
from nsbench.envs.tasks.robots.robot import Data
from nsbench.utils.parsing import read_toml

SECBAD_GOAL_GROUP = pytest.mark.xdist_group("secbad_goal")
GOAL_ACTIONS = np.random.default_rng(0).uniform(-1, 1, (2000, 6)).astype(np.float32)
# These have the task and the factors of a scenario of the suite `secbad`, so they need --full.
LONG_SCENARIO_PATTERN = "secbad-paper-(cheetah-.*|ant-dir)"


def list_distinct_scenarios():
    """Returns one scenario of each set that differs only in the mean of a geometric duration."""
    names = {}
    for name, path in SCENARIOS.items():
        definition = read_toml(path)[0] | {"description": ""}
        names.setdefault(re.sub(r"'geometric': \d+", "'geometric'", repr(definition)), name)
    return [
        pytest.param(x, marks=pytest.mark.long) if re.fullmatch(LONG_SCENARIO_PATTERN, x) else x
        for x in names.values()
    ]


@pytest.mark.parametrize("name", list_distinct_scenarios())
def test_scenario_passes_check_env(name):
    changes = {"pixels.size": 8} if "pixels" in read_toml(SCENARIOS[name])[0] else {}
    nsbench.testing.check_env(nsbench.make_env(name, seeds=1, **changes), steps=300)


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_has_a_context_and_a_version(name):
    env = nsbench.make_env(name)
    assert env.spec.context_size > 0 or env.name.endswith("-pixels")  # These are stationary.
    assert env.definition["version"] >= 1


def test_mbcd_cheetah_has_twelve_regimes_in_order():
    regime = run_timeline(nsbench.make_env("mbcd-cheetah").timeline, 520_000)
    assert np.flatnonzero(regime.changed).tolist() == list(range(40_000, 480_000, 40_000))
    columns = ("target_speed", "gear.bthigh", "gear.bshin", "wind")
    rows = np.column_stack([regime.context[name][::40_000] for name in columns]).tolist()
    normal, flip, wind, speed = [1.5, 1, 1, 0], [1.5, -1, -1, 0], [1.5, 1, 1, -4], [2, 1, 1, 0]
    assert rows == [normal, flip, wind, speed] * 2 + [wind, normal, speed, flip, flip]


def test_lilac_cheetah_follows_sines_of_the_episode_index():
    context = run_timeline(nsbench.make_env("lilac-cheetah").timeline, 300, episode_steps=3).context
    episode = np.arange(300) // 3
    np.testing.assert_allclose(context["target_speed"], 1.5 + 1.5 * np.sin(episode / 2), atol=1e-5)
    np.testing.assert_allclose(context["wind"], 4 * np.sin(0.2 * episode), atol=1e-5)


def test_slippery_ant_moves_like_gymnasium_with_the_authors_edit_of_its_model(tmp_path):
    env = nsbench.make_env("slippery-ant", "mujoco")
    actions = np.float32(np.repeat(np.random.default_rng(0).uniform(-0.4, 0.4, (4, 8)), 4, axis=0))

    def run_fixed(friction):
        fixed = env.fix_context({"friction": friction})
        state, obs = fixed.init(jax.random.key(0))
        return obs, jax.lax.scan(fixed.step, state, actions)[1].next_obs[-1]

    model, run_compiled, final_positions = (GYMNASIUM_ASSETS / "ant.xml"), jax.jit(run_fixed), []
    for friction in (0.02, 2.0):
        first_obs, last_obs = jax.device_get(run_compiled(friction))
        path = tmp_path / f"{friction}.xml"
        path.write_text(model.read_text().replace('friction="1 ', f'friction="{friction} '))
        reference = gymnasium.make("Ant-v5", xml_file=str(path)).unwrapped
        reference.set_state(np.r_[0, 0, first_obs[:13]], first_obs[13:27])
        expected = [reference.step(action)[0] for action in actions][-1]
        np.testing.assert_allclose(last_obs[:13], expected[:13], atol=1e-3)
        final_positions.append(last_obs[:13])
    assert np.ptp(final_positions, axis=0).max() > 0.05


@pytest.fixture(scope="module")
def goal_steps():
    return run_env(nsbench.make_env("secbad-cheetah-goal", "mujoco"), GOAL_ACTIONS, seed=100)


@SECBAD_GOAL_GROUP
def test_secbad_goal_rewards_the_distance_to_the_noisy_goal(goal_steps):
    distance = abs(goal_steps.next_obs[:, 0] - goal_steps.regime.hint["goal_position"])
    expected = -distance - 0.1 * (GOAL_ACTIONS**2).sum(axis=1)
    np.testing.assert_allclose(goal_steps.reward, expected, atol=1e-4)


@SECBAD_GOAL_GROUP
def test_secbad_goal_has_unit_noise(goal_steps):
    noise = goal_steps.regime.hint["goal_position"] - goal_steps.regime.context["goal_position"]
    assert noise.std() == pytest.approx(1, rel=0.05)


@SECBAD_GOAL_GROUP
def test_secbad_goal_starts_a_segment_with_each_episode(goal_steps):
    assert np.flatnonzero(goal_steps.truncated).tolist() == list(range(199, 2000, 200))
    assert (goal_steps.regime.age[::200] == 1).all()


def test_secbad_grid_rewards_only_the_goal_cell():
    actions = np.random.default_rng(0).integers(5, size=6000)
    steps = run_env(nsbench.make_env("secbad-grid"), actions, seed=100)
    goal = steps.regime.context["goal_position"]
    is_at_goal = (steps.next_obs == goal).all(axis=1)
    np.testing.assert_allclose(steps.reward, np.where(is_at_goal, 1, -0.1))
    assert is_at_goal.sum() > 50
    assert len(np.unique(goal, axis=0)) == 21 and goal.max(axis=1).min() == 2


def compute_paper_velocity_reward(velocity, target):
    """Returns Ant Velocity's reward before costs, by the cases of the SeCBAD paper's A.6."""
    norm = np.linalg.norm(target)
    forward = velocity @ target / norm
    sideways = np.sqrt(velocity @ velocity - forward**2)
    return (forward if forward < norm else 2 * norm - forward) - 0.3 * sideways


def test_secbad_paper_ant_vel_matches_gymnasium_without_contact_forces():
    env = nsbench.make_env("secbad-paper-ant-vel", "mujoco")
    actions = np.random.default_rng(0).uniform(-1, 1, (8, 8)).astype(np.float32)

    def run_actions(key):
        state, obs = env.init(key)
        return state.task.origin, obs, jax.lax.scan(env.step, state, actions)[1]

    origin, obs, steps = jax.device_get(jax.jit(run_actions)(jax.random.key(0)))
    options = {"include_cfrc_ext_in_observation": False, "ctrl_cost_weight": 0.05}
    reference = gymnasium.make("Ant-v5", **options).unwrapped
    reference.set_state(np.r_[origin, obs[:13]], obs[13:])
    contact_rewards = []
    for t, target in enumerate(steps.regime.hint["target_velocity"]):
        next_obs, *_, info = reference.step(actions[t])
        velocity = np.array([info["x_velocity"], info["y_velocity"]])
        contact_rewards.append(info["reward_contact"])
        expected = compute_paper_velocity_reward(velocity, target) + info["reward_ctrl"]
        assert steps.reward[t] == pytest.approx(expected + contact_rewards[-1], abs=2e-4)
        np.testing.assert_allclose(steps.next_obs[t], next_obs, atol=1e-3)
    assert obs.shape == (27,) and min(contact_rewards) < -1e-3


def test_project_velocity_matches_its_closed_form():
    task = nsbench.make_env("secbad-paper-ant-vel", "mujoco").task

    def compute_reward(velocity, target):
        fields = {"qpos": np.zeros(3), "xpos": np.zeros((2, 3)), "cfrc_ext": np.zeros((2, 6))}
        data = Data(moved=velocity * task.seconds, origin=np.zeros(2), **fields)
        return task.reward(task.params | {"target_velocity": target}, data)

    # The velocity has the norm 5. A target of 0 or inf has no direction, so the heading is +x.
    expected_by_target = {
        (6, 8): 5,
        (3, 4): 5,
        (0.6, 0.8): 2 - 5,
        (-3, -4): -5,
        (0, 1): 2 - 4 - 0.3 * 3,
        (4, -3): -0.3 * 5,
        (0, 0): -3 - 0.3 * 4,
        (np.inf, np.inf): 3 - 0.3 * 4,
    }
    targets = np.float32(list(expected_by_target))
    actual = jax.jit(jax.vmap(compute_reward, (None, 0)))(np.float32([3, 4]), targets)
    np.testing.assert_allclose(actual, list(expected_by_target.values()), atol=1e-5)


def test_secbad_paper_grid_has_twenty_cells_with_bernoulli_rewards():
    # The jitter moves the goal beyond the shorter side, where the nearest cell is rewarded.
    env = nsbench.make_env("secbad-paper-grid", jitter=1)
    actions = np.random.default_rng(0).integers(5, size=20_000)
    steps = run_env(env, actions)
    moves = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]])[actions]
    cells = np.where(np.roll(steps.truncated, 1)[:, None], 0, np.roll(steps.next_obs, 1, axis=0))
    np.testing.assert_array_equal(steps.next_obs, np.clip(cells + moves, 0, [3, 4]))
    goal = np.clip(np.round(steps.regime.hint["goal_position"]), 0, [3, 4])
    is_at_goal = (steps.next_obs == goal).all(axis=1)
    assert set(steps.reward) == set(env.spec.reward_range) == {0, 1}
    assert steps.reward[is_at_goal].mean() == pytest.approx(0.9, abs=0.03)
    assert steps.reward[~is_at_goal].mean() == pytest.approx(0.1, abs=0.01)
    assert len(np.unique(steps.regime.context["goal_position"], axis=0)) == 20


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("secbad-paper-grid", {"context.goal_position": [4, 0]}, r"at most \[3, 4\], got \[4"),
        ("secbad-paper-grid", {"context.goal_position": 4}, r"at most \[3, 4\], got 4"),
        ("grid_world", {"options.bernoulli": True}, r"in \[0, 1\], got -0.1 and 1"),
        ("grid_world", {"options.goal_reward": -1}, "must exceed step_reward=-0.1, got -1"),
        ("swimmer", {"options.project_velocity": True}, "the context has no target_velocity"),
        ("ant", {"options.observe_contact_forces": False, "pixels": True}, "pixels replace"),
    ],
)
def test_invalid_task_option_is_rejected(name, changes, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env(name, **changes)
