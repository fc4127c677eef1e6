"""Episodes, and the interaction of a task with its timeline."""

import jax
import numpy as np
import pytest
from env_rollouts import run_env
from support import assert_same_trees

import nsbench

POINT_MASS_GROUP = pytest.mark.xdist_group("lsmdp_point_mass")


def get_state_shapes(env):
    return jax.eval_shape(lambda: env.init(jax.random.key(0))[0])


@pytest.fixture(scope="module")
def point_mass_steps():
    """100 episodes of 100 steps, in which the point mass is driven into a corner."""
    env = nsbench.make_env("point_mass", duration=70, regimes=[{}, {"goal": 1}, {"goal": 1}])
    return run_env(env, np.ones((10_000, 2)))


@POINT_MASS_GROUP
def test_step_truncates_at_the_horizon(point_mass_steps):
    assert np.flatnonzero(point_mass_steps.truncated).tolist() == list(range(99, 10_000, 100))


@POINT_MASS_GROUP
def test_step_samples_a_new_initial_state_for_each_episode(point_mass_steps):
    assert len(np.unique(point_mass_steps.obs[point_mass_steps.truncated], axis=0)) == 100


@POINT_MASS_GROUP
def test_step_returns_the_final_observation_in_next_obs(point_mass_steps):
    steps = point_mass_steps
    assert (steps.next_obs[steps.truncated] == 1.5).all()
    np.testing.assert_array_equal(steps.obs[~steps.truncated], steps.next_obs[~steps.truncated])


@POINT_MASS_GROUP
def test_regimes_cycle_across_episodes(point_mass_steps):
    regime = point_mass_steps.regime
    np.testing.assert_array_equal(regime.context["goal"][:350], np.repeat([0, 1, 1, 0, 1], 70))
    np.testing.assert_array_equal(regime.segment[:350], np.repeat(range(5), 70))
    np.testing.assert_array_equal(regime.age[:350], np.tile(range(1, 71), 5))


@POINT_MASS_GROUP
def test_regime_with_a_repeated_context_is_not_a_change(point_mass_steps):
    assert np.flatnonzero(point_mass_steps.regime.changed[:350]).tolist() == [70, 210, 280]


@POINT_MASS_GROUP
def test_regime_features_are_one_hot_over_distinct_contexts(point_mass_steps):
    assert point_mass_steps.regime.features[:141:70].tolist() == [[1, -1], [-1, 1], [-1, 1]]


def test_step_rejects_an_action_of_the_wrong_shape():
    env = nsbench.make_env("point-goal")
    with pytest.raises(nsbench.UsageError, match=r"shape \(2,\), not \(1,\)"):
        jax.eval_shape(env.step, get_state_shapes(env), np.zeros(1))


def test_step_reports_a_fall_at_the_horizon_as_a_termination():
    env = nsbench.make_env("hopper", "mujoco", horizon=1)

    def step_with_pitch(pitch):
        state, _ = env.init(jax.random.key(0))
        qpos, qvel = state.task.physics.qpos.at[2].set(pitch), state.task.physics.qvel
        task_state, _ = env.task.set_state(env.default_params, qpos, qvel)
        return env.step(state._replace(task=task_state), np.zeros(3))[1]

    upright, fallen = jax.device_get(list(map(jax.jit(step_with_pitch), [0.0, 1.0])))
    assert (upright.terminated, upright.truncated) == (False, True)
    assert (fallen.terminated, fallen.truncated) == (True, False)
    assert fallen.next_obs[1] > 0.9 and abs(fallen.obs[1]) < 0.01


def test_env_without_episodes_never_resets_a_fallen_robot():
    env = nsbench.make_env("hopper", "mujoco", episodes=False)
    steps = run_env(env, np.full((1100, 3), 0.5))  # The task's own horizon is 1,000.
    assert env.spec.horizon is None and not (steps.terminated | steps.truncated).any()
    assert (steps.next_obs[200:, 0] < 0.7).all() and abs(steps.reward[-100:]).max() < 0.5


def test_env_without_terminations_runs_to_the_scenario_horizon():
    env = nsbench.make_env("hopper", "mujoco", horizon=150, terminate=False)
    steps = run_env(env, np.full((300, 3), 0.5))
    assert np.flatnonzero(steps.truncated).tolist() == [149, 299] and not steps.terminated.any()
    assert steps.next_obs[149, 0] < 0.7 < steps.obs[149, 0]


def test_regimes_depend_on_the_seed_but_not_on_the_task_actions_or_batch():
    keys = {"duration": {"uniform": [2, 9]}, "context": {"gear": {"uniform": [0, 2]}}}
    point_mass, hopper = (nsbench.make_env(x, "mujoco", **keys) for x in ("point_mass", "hopper"))

    def run_point_mass(seed):
        state, _ = point_mass.init(jax.random.key(seed))
        return jax.lax.scan(point_mass.step, state, np.zeros((200, 2)))[1].regime

    batch = jax.device_get(jax.jit(jax.vmap(run_point_mass))(np.arange(8)))
    expected = run_env(hopper, np.ones((200, 3)), seed=3).regime
    assert_same_trees(jax.tree.map(lambda x: x[3], batch), expected)
    assert len(np.unique(batch.context["gear"][:, 0])) == 8


def test_unshifted_keeps_the_wrappers_and_removes_the_context():
    env = nsbench.Wrapper(nsbench.make_env("point-colours")).unshifted()
    regime = jax.eval_shape(env.regime, get_state_shapes(env))
    assert type(env) is nsbench.Wrapper and not regime.context and env.spec.pixels


def list_known_spec_fields(context):
    spec = nsbench.make_env("linear_mdp", context=context, options={"regret": False}).spec
    return [name for name in ("states", "features", "reward_range") if getattr(spec, name)]


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"reward_draw": 1}, ["states", "features", "reward_range"]),
        ({"reward_scale": 2}, ["states", "features"]),
        ({"slip": 0.1}, ["states", "reward_range"]),
        ({"action_order": {"shuffle": True, "duration": 5}}, ["states", "reward_range"]),
        ({"action_delay": 1}, ["reward_range"]),
        *[({f"sensor_{x}": 0.5}, ["reward_range"]) for x in ("scale", "bias", "noise", "dropout")],
    ],
)
def test_spec_omits_the_fields_that_a_builtin_factor_invalidates(context, expected):
    assert list_known_spec_fields(context) == expected


@pytest.mark.usefixtures("scratch_registries")
def test_spec_omits_the_fields_that_a_user_factor_invalidates():
    options = {"neutral": 0, "low": 0, "high": 1, "invalidates": ["reward_range"]}
    nsbench.factor("custom", needs="slip", **options)(lambda params, value: params)
    assert list_known_spec_fields({"custom": 1}) == ["states", "features"]


def test_factor_rejects_an_unknown_spec_field():
    with pytest.raises(nsbench.UsageError, match="Did you mean states"):
        nsbench.factor("custom", neutral=0, low=0, high=1, invalidates=["state"])
