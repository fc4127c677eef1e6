import concurrent.futures

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from fast_keys import make_fast_key
from support import assert_same_trees

import nsbench
from nsbench.envs.engines.c_engine import CEngine
from nsbench.envs.engines.mjx.engine import MJXEngine
from nsbench.envs.engines.models import GYMNASIUM_ASSETS, load_model
from nsbench.envs.factors.base import FACTORS

BALL = """
<mujoco><option timestep="0.01"/><worldbody>
  <body pos="0 0 9"><freejoint/><geom size="0.1" mass="1"/></body>
</worldbody></mujoco>"""


def make_ball_engine(engine_class, readings=()):
    model = mujoco.MjModel.from_xml_string(BALL)
    return engine_class(model, substeps=10, readings=readings, keyframe=None)


def run_hopper(mass_scales):
    """Returns qpos [steps, nq] on the C engine, with the masses of each step scaled."""
    model, _ = load_model(GYMNASIUM_ASSETS / "hopper.xml")
    engine = CEngine(model, substeps=4, readings=(), keyframe=None)

    def step(physics, scale):
        params = engine.params | {"body_mass": scale * np.float32(model.body_mass)}
        physics = engine.step(params, physics, jnp.full(3, 0.3)).physics
        return physics, physics.qpos

    physics = engine.make_physics_state(jnp.float32(model.qpos0), jnp.zeros(model.nv))
    return jax.lax.scan(step, physics, mass_scales)[1]


def sample_mass_scales(*shape):
    return np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)


@pytest.mark.parametrize("engine_class", [CEngine, MJXEngine])
def test_engine_accelerates_a_ball_by_wind_and_gravity(engine_class):
    engine = make_ball_engine(engine_class)

    @jax.jit
    def compute_velocity(wind, gravity):
        params = FACTORS["wind"].apply(engine.params, wind * jnp.array([[0, 0, 0], [1, 0, 0]]))
        params = FACTORS["gravity"].apply(params, gravity)
        physics = engine.make_physics_state(jnp.float32(engine.model.qpos0), jnp.zeros(6))
        return engine.step(params, physics, jnp.zeros(0)).physics.qvel[:3]

    np.testing.assert_allclose(compute_velocity(2.0, 0.5), [0.2, 0, -0.5 * 9.81 * 0.1], atol=1e-6)


@pytest.mark.parametrize("engine_class", [CEngine, MJXEngine])
def test_engine_computes_readings_without_stepping(engine_class):
    engine = make_ball_engine(engine_class, readings=("xpos",))

    @jax.jit
    def compute_position(qpos):
        physics = engine.make_physics_state(qpos, jnp.ones(6))
        return engine.compute_readings(engine.params, physics)["xpos"][1]

    np.testing.assert_allclose(compute_position(np.float32([1, 2, 3, 1, 0, 0, 0])), [1, 2, 3])


def test_c_engine_flags_each_of_two_consecutive_divergences():
    """MuJoCo resets a simulation at 1e12 m/s and warns. It continues one at 1e7 m/s."""
    engine = make_ball_engine(CEngine)

    @jax.jit
    def check_divergence(speed):
        physics = engine.make_physics_state(jnp.float32(engine.model.qpos0), speed * jnp.eye(6)[0])
        return engine.step(engine.params, physics, jnp.zeros(0)).diverged

    flags = [bool(check_divergence(speed)) for speed in (1e7, 1e7, 0.0, 1e12, 1e12, 0.0)]
    assert flags == [True, True, False, True, True, False]


def test_c_engine_is_thread_safe():
    run_jitted, inputs = jax.jit(run_hopper), sample_mass_scales(8, 200)
    expected = [np.asarray(run_jitted(scales)) for scales in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda scales: np.asarray(run_jitted(scales)), inputs))
    assert_same_trees(actual, expected)


def test_c_engine_accepts_any_number_of_batch_axes():
    scales = sample_mass_scales(2, 3, 10)
    batched = np.asarray(jax.jit(jax.vmap(jax.vmap(run_hopper)))(scales))
    for index in [(0, 0), (1, 2)]:
        np.testing.assert_allclose(batched[index], jax.jit(run_hopper)(scales[index]), atol=1e-4)


def test_c_engine_gpu_callback_matches_the_in_place_callback(monkeypatch):
    scales = sample_mass_scales(10)
    expected = jax.jit(run_hopper)(scales)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda row, cpu, default: default(row))
    retraced = jax.jit(lambda scales: run_hopper(scales))
    np.testing.assert_array_equal(retraced(scales), expected)


def test_mjx_engine_traces_the_humanoid_despite_its_pgs_solver():
    key, c_task = make_fast_key(), nsbench.make_env("humanoid", "mujoco").task
    state, _ = jax.eval_shape(lambda: c_task.reset(c_task.params, key))
    task = nsbench.make_env("humanoid", "mjx").task
    _, outcome = jax.eval_shape(lambda x: task.step(task.params, x, jnp.zeros(17), key), state)
    assert outcome.obs.shape == (348,)
