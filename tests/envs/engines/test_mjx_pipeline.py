"""nsbench's MJX stages, against the C engine, unmodified MJX and float64 calculations."""

import collections
import concurrent.futures
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import scipy.optimize
from fast_keys import make_fast_key
from mjcf import register_brax_ball, register_robot

import nsbench
from nsbench.envs.engines.mjx import pipeline, solver
from nsbench.envs.engines.mjx.quiet_import import mjx
from nsbench.envs.engines.mjx.small_linalg import solve_augmented
from nsbench.runtime import hardware

# Every joint type, off-center anchors, welded and mocap bodies, and every kind of constraint row.
MECHANISM = """
<mujoco>
  <option timestep="0.005" impratio="2" {options}>{flags}</option>
  <default><geom contype="1" conaffinity="0"/><joint damping="0.1" armature="0.01"/></default>
  <worldbody>
    <geom type="plane" size="5 5 1" conaffinity="1" condim="1"/>
    <body mocap="true" pos="2 0 1" euler="10 20 30"><geom size="0.1" contype="0"/></body>
    <body pos="0 0 0.08" euler="0 10 20">
      <freejoint/><geom type="capsule" fromto="0 0 0 0.4 0 0" size="0.1"/>
      <body pos="0.4 0.1 0" euler="30 0 0">
        <joint type="ball" pos="0.05 0 0.02" range="0 10"/>
        <geom size="0.1" pos="0.2 0 0" condim="6" friction="1.2 0.05 0.1"/>
        <body pos="0.2 0 0.1"><geom type="box" size="0.1 0.05 0.02" contype="0"/>
          <site pos="0.1 0.2 0.3" euler="5 6 7"/></body>
      </body>
      <body pos="-0.2 0 0">
        <joint name="a" axis="0 1 1" pos="0.1 0 0.1" range="-5 5" margin="0.01"
          ref="2" frictionloss="0.5"/>
        <joint name="b" type="slide" axis="1 0 1" frictionloss="20"/>
        <geom size="0.12" condim="1"/>
      </body>
    </body>
    <body pos="0 1 0.05">
      <joint name="c" type="slide" axis="0 0 1"/><joint name="d" axis="1 0 0"/>
      <geom size="0.1" pos="0 0.1 0" condim="4" margin="0.02" friction="0.7 0.1 0.01"/>
    </body>
  </worldbody>
  <tendon>
    <fixed range="-0.05 0.05"><joint joint="a" coef="1"/><joint joint="d" coef="2"/></fixed>
  </tendon>
  <equality><joint joint1="b" joint2="c"/></equality>
</mujoco>"""
STATE_COUNT = 16
BODY_FIELDS = ("xpos", "xquat", "xmat", "xipos", "ximat", "xanchor", "xaxis", "subtree_com")
GEOM_FIELDS = ("geom_xpos", "geom_xmat", "site_xpos", "site_xmat")
DYNAMICS_FIELDS = ("cinert", "cdof", "cvel", "cdof_dot", "qfrc_bias", "qacc_smooth")
SOLVER_FIELDS = ("qacc", "qfrc_constraint")
CAPSULE_ON_PLANE = """<mujoco><worldbody><geom type="plane" size="1 1 1"/>
  <body><joint name="z" type="slide"/><geom type="capsule" size=".1 .1"/></body></worldbody>
  <actuator><motor joint="z"/></actuator></mujoco>"""


def create_model(options="", flags=""):
    text = MECHANISM.format(options=options, flags=flags)
    if "elliptic" in options:  # MJX rejects frictionless contacts with that cone.
        text = text.replace('condim="1"', 'condim="3"')
    return mujoco.MjModel.from_xml_string(text)


def sample_states(model):
    """Returns qpos, qvel and qacc_warmstart, each [STATE_COUNT, ...]."""
    rng = np.random.default_rng(0)
    qpos = model.qpos0 + 0.05 * rng.normal(size=(STATE_COUNT, model.nq))
    return np.float32(qpos), *np.float32(rng.normal(size=(2, STATE_COUNT, model.nv)))


def run_mjx(function, model, states=None):
    device_model, data = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")

    def run_state(qpos, qvel, warmstart):
        return function(device_model, data.replace(qpos=qpos, qvel=qvel, qacc_warmstart=warmstart))

    with hardware.use_standard_numerics():
        return jax.device_get(jax.jit(jax.vmap(run_state))(*(states or sample_states(model))))


def run_mujoco(function, model):
    results = [mujoco.MjData(model) for _ in range(STATE_COUNT)]
    for data, *state in zip(results, *sample_states(model), strict=True):
        data.qpos, data.qvel, data.qacc_warmstart = state
        function(model, data)
    return results


def assert_field_close(actual, expected, name, tolerance):
    expected = np.array([getattr(data, name) for data in expected])
    actual = getattr(actual if name in vars(actual) else actual._impl, name)
    scale = np.abs(expected).max()
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=tolerance * scale)


@pytest.fixture(scope="module")
def forward_results():
    model = create_model()
    return run_mjx(pipeline.forward, model), run_mujoco(mujoco.mj_forward, model)


@pytest.mark.xdist_group("mechanism")
@pytest.mark.parametrize("name", [*BODY_FIELDS, *GEOM_FIELDS, *DYNAMICS_FIELDS, *SOLVER_FIELDS])
def test_forward_agrees_with_the_c_engine(forward_results, name):
    assert_field_close(*forward_results, name, 1e-4 if name in SOLVER_FIELDS else 1e-5)


@pytest.mark.xdist_group("mechanism")
def test_mechanism_exercises_every_kind_of_row(forward_results):
    kinds = mujoco.mjtConstraint
    used = {kinds(x) for data in forward_results[1] for x in data.efc_type[data.efc_force != 0]}
    unused = {kinds.mjCNSTR_CONTACT_ELLIPTIC, kinds.mjCNSTR_FRICTION_TENDON}
    assert used | unused >= {x for x in kinds.__members__.values() if "CAPSTAN" not in x.name}


def test_solver_supports_the_mechanism():
    model = create_model()
    assert solver.supports_model(mjx.put_model(model), mjx.make_data(model))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ('cone="elliptic"', ""),
        ('iterations="1"', ""),
        pytest.param('iterations="1"', '<flag warmstart="disable"/>', marks=pytest.mark.long),
        pytest.param('jacobian="sparse"', "", marks=pytest.mark.long),
        pytest.param('solver="CG"', "", marks=pytest.mark.long),
        pytest.param('integrator="RK4"', "", marks=pytest.mark.long),
        pytest.param('integrator="implicitfast"', "", marks=pytest.mark.long),
    ],
)
def test_step_follows_the_solver_options_of_the_model(options, flags):
    model = create_model(options, flags)
    expected = run_mujoco(mujoco.mj_step, model)
    assert_field_close(run_mjx(pipeline.step, model), expected, "qvel", 3e-3)


def test_step_stays_accurate_at_the_lowest_friction():
    model = nsbench.make_env("half_cheetah", "mujoco").task.model
    model.geom_friction *= 0.01  # A contact's D grows as 1 / friction².
    data, rng, states, expected = mujoco.MjData(model), np.random.default_rng(0), [], []
    for _ in range(1000):
        states.append([np.float32(x) for x in (data.qpos, data.qvel, data.qacc_warmstart)])
        data.qpos, data.qvel, data.qacc_warmstart = states[-1]
        mujoco.mj_step(model, data)
        expected.append(data.qvel.copy())
        data.qvel += rng.normal(size=model.nv)
    actual = run_mjx(pipeline.step, model, map(np.array, zip(*states, strict=True))).qvel
    assert np.quantile(np.abs(actual - np.array(expected)).max(axis=1), 0.99) < 3e-3


def test_search_line_finds_the_float64_minimum():
    rng = np.random.default_rng(0)
    residual, rate = np.float32(rng.normal(size=(2, 200, 12)))
    rate[:, 0] = 0
    stiffness = np.float32(10 ** rng.uniform(-1, 2, residual.shape))
    curvature = 1 + np.sum(stiffness * rate**2, axis=1, where=residual < 0)
    breakpoints = solver.Breakpoints(np.zeros_like(residual), -stiffness)
    lengths, crossed = jax.jit(jax.vmap(solver.search_line))(breakpoints, residual, rate, curvature)

    def compute_derivative(length, i):
        violation = np.minimum(residual[i] + np.float64(length) * rate[i], 0)
        change = violation - residual[i].clip(max=0)
        return length - curvature[i] + stiffness[i] * rate[i] @ change

    expected = [scipy.optimize.brentq(compute_derivative, 0, 1e4, (i,)) for i in range(200)]
    np.testing.assert_allclose(lengths, expected, rtol=1e-4)
    np.testing.assert_array_equal(crossed, ((residual + rate < 0) != (residual < 0)).any(axis=1))
    assert min(expected) < 0.5 and max(expected) > 1.5


def test_iterative_line_search_ends_when_the_cost_cannot_improve():
    Point = collections.namedtuple("Point", "cost deriv_0 deriv_1")
    Search = collections.namedtuple("Search", "iteration lo hi")

    def halve_slope(x):
        return Search(x.iteration + 1, x.lo._replace(deriv_0=x.lo.deriv_0 / 2), x.hi)

    def count_iterations(cost, slope):
        start = Search(0, Point(cost, slope, 1.0), Point(cost, 1e9, 1.0))
        loop = pipeline._general_solver._while_loop_scan
        return loop(lambda x: x.iteration < 50, halve_slope, start, 50).iteration

    # float32's epsilon is 2^-23, so a slope of 2^-11 is flat at a cost of 2.
    counts = jax.vmap(count_iterations)(jnp.array([2.0, 2, 8, 0]), jnp.array([0.0, 1, 1, 1]))
    assert counts.tolist() == [0, 11, 10, 50]


@pytest.mark.parametrize("size", [1, 9, 33])
def test_solve_augmented_agrees_with_float64(size):
    rng = np.random.default_rng(size)
    root = rng.normal(size=(size, 2 * size)) * np.logspace(-1, 1, size)[:, None]
    matrix, vector = np.float32(root @ root.T), np.float32(rng.normal(size=size))
    expected = np.linalg.solve(np.float64(matrix), vector)
    actual = jax.jit(solve_augmented)(np.column_stack([matrix, vector]))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("scratch_registries")
@pytest.mark.parametrize("name", ["model", "brax/ball"])
def test_tracing_in_other_threads_leaves_mjx_unchanged(tmp_path, monkeypatch, name):
    register_robot(tmp_path, CAPSULE_ON_PLANE)
    register_brax_ball(monkeypatch)
    task = nsbench.make_env(name, "mjx").task
    key = make_fast_key()
    state, _ = jax.eval_shape(lambda: task.reset(task.params, key))
    modules = [m for n, m in sys.modules.items() if n.startswith(("mujoco.mjx", "brax.mjx"))]
    colliders = sys.modules["mujoco.mjx._src.collision_driver"]._COLLISION_FUNC

    def list_bindings():
        namespaces = [colliders, *map(vars, modules)]
        return [id(x) for items in namespaces for k, x in items.items() if "__" not in str(k)]

    def trace_step():
        jax.eval_shape(lambda x: task.step(task.params, x, jnp.zeros(1), key), state)

    expected = list_bindings()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(trace_step) for _ in range(2)]
        while concurrent.futures.wait(futures, timeout=0.02).not_done:
            assert list_bindings() == expected
    assert [future.result() for future in futures] == [None, None]
    assert list_bindings() == expected
    collider = colliders[mjx.GeomType.PLANE, mjx.GeomType.CAPSULE]
    assert collider is mjx._src.collision_primitive.plane_capsule
