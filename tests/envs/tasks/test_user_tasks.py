"""Tasks that a user defines with an MJCF file, a Brax environment or plain JAX."""

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from fast_keys import make_fast_key
from mjcf import register_brax_ball, register_robot, run_robot, run_task
from support import run_steps

import nsbench

pytestmark = pytest.mark.usefixtures("scratch_registries")

# Gymnasium's robots lack explicit pairs, priorities, limited tendons, servos and keyframes.
SLED = """
<mujoco><option timestep="0.005"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 1" friction="0.8"/>
    <body name="sled" pos="0 0 0.099">
      <joint name="x" type="slide" axis="1 0 0"/><joint name="z" type="slide"/>
      <geom name="runner" size="0.1" friction="0.3" priority="1"/>
      <body name="arm" pos="0.5 0 0">
        <joint name="elbow" axis="0 1 0" pos="-0.3 0 0" damping="0.1"/>
        <geom name="hand" size="0.1" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="hand" friction="0.5 0.5"/></contact>
  <tendon><fixed name="rope" range="-1 0"><joint joint="x" coef="1"/></fixed></tendon>
  <actuator>
    <position joint="elbow" kp="5" ctrlrange="0 2"/><motor name="pull" tendon="rope"/>
  </actuator>
  <keyframe><key name="home" qpos="0.02 0 0"/></keyframe>
</mujoco>"""


def register_sled(directory, text=SLED):
    (directory / "sled.xml").write_text(text)

    @nsbench.TASKS.register("sled")
    class Sled(nsbench.Robot):
        file = directory / "sled.xml"
        substeps, keyframe, reset_noise, readings = 2, "home", 0, ("xpos",)

        def reward(self, params, data):
            return data.xpos[2, 0]


@pytest.mark.parametrize("engine", ["mujoco", "mjx"])
def test_robot_matches_a_model_compiled_with_its_factors(tmp_path, engine):
    def observe(self, data):
        return jnp.concatenate([data.qpos, data.qvel, data.xpos[2]])

    register_robot(tmp_path, SLED, substeps=2, keyframe="home", readings=("xpos",), observe=observe)
    context = {"mass.arm": 3, "friction.sled": 2, "friction.arm": 0.1, "gear.pull": -2}
    actual = run_robot(np.full((10, 2), 0.5), engine, context)[-1]

    edited = SLED.replace('"hand" size', '"hand" density="3000" size').replace('"0.3"', '"0.6"')
    edited = edited.replace('"0.5 0.5"', '"0.05 0.05"').replace('"pull"', '"pull" gear="-2"')
    data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(edited))
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.ctrl = [1.5, 0.5]
    mujoco.mj_step(model, data)
    assert data.ncon == 2 and mujoco.mjtConstraint.mjCNSTR_LIMIT_TENDON in data.efc_type
    mujoco.mj_step(model, data, 19)
    np.testing.assert_allclose(actual[:6], [*data.qpos, *data.qvel], atol=1e-4)
    np.testing.assert_allclose(actual[6:], data.xpos[2], atol=1e-5)


@pytest.mark.parametrize(("gear", "attributes"), [(0.5, 'kp="2.5" gear="1"'), (0, 'kp="0"')])
def test_gear_scales_a_servo_gain_and_not_its_target(tmp_path, gear, attributes):
    actions = np.ones((30, 2))
    register_robot(tmp_path, SLED, substeps=2, keyframe="home")
    actual = run_robot(actions, context={"gear.elbow": gear})
    register_robot(tmp_path, SLED.replace('kp="5"', attributes), substeps=2, keyframe="home")
    np.testing.assert_allclose(actual, run_robot(actions), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"plane": 2}, "slides along x and y"),
        ({"readings": ()}, r'readings = \("xpos",\)'),
        ({"start": lambda self, key: (np.zeros(2), np.zeros(3))}, "3 positions and 3 speeds"),
        ({"terminated": lambda self, data: data.qpos[:1] > 0}, "terminated must be one value"),
    ],
)
def test_robot_rejects_an_invalid_definition(tmp_path, fields, message):
    register_sled(tmp_path)
    nsbench.TASKS["sled"] = type("Sled", (nsbench.TASKS["sled"],), fields)
    with pytest.raises(nsbench.UsageError, match=message):
        run_steps(nsbench.make_env("sled"), make_fast_key(), np.zeros((1, 2)))


def test_robot_rejects_an_override_of_the_renamed_method_place():
    with pytest.raises(TypeError, match=r"place.* set_state"):
        type("Outdated", (nsbench.Robot,), {"place": lambda self, params, qpos, qvel: None})


def test_task_without_a_horizon_terminates():
    @nsbench.TASKS.register("counter")
    class Counter(nsbench.Task):
        spec = nsbench.Spec((1,), 1, horizon=None)

        def reset(self, params, key):
            return jnp.zeros(1), jnp.zeros(1)

        def step(self, params, state, action, key):
            return state + 1, nsbench.Outcome(state + 1, 0.0, state[0] == 2)

    step = run_steps(nsbench.make_env("counter"), make_fast_key(), np.zeros((7, 1)))[1]
    assert np.flatnonzero(step.terminated).tolist() == [2, 5]


def test_run_rejects_resuming_after_an_included_file_changes(tmp_path):
    def run_sled(steps):
        env = nsbench.make_env("sled")
        agent = nsbench.make_agent("zero", env)
        nsbench.run(
            env, agent, seeds=1, steps=steps, out=tmp_path / "run", progress=False, workers=0
        )

    register_sled(tmp_path, '<mujoco><include file="inner.xml"/></mujoco>')
    (tmp_path / "inner.xml").write_text(SLED)
    run_sled(5)
    run_sled(5)
    (tmp_path / "inner.xml").write_text(SLED.replace('kp="5"', 'kp="6"'))
    with pytest.raises(nsbench.UsageError, match=r"sled\.mjb has been edited"):
        run_sled(10)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<worldbody>", "<world>", r"sled\.xml: .*XML"),
        ('"home"', '"start"', "Valid: start"),
        ('kp="5"', 'kp="5" delay="0.01" nsample="3"', "use the factor action_delay"),
    ],
)
def test_robot_rejects_an_invalid_model(tmp_path, old, new, message):
    register_sled(tmp_path, SLED.replace(old, new))
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("sled")


@pytest.mark.filterwarnings("ignore")
def test_brax_task_applies_physical_factors(monkeypatch):
    register_brax_ball(monkeypatch)
    context = {"mass": 2, "wind": 3, "gear": -1, "gravity": 0.5}
    speeds = run_task(
        nsbench.make_env("brax/ball", context=context), np.ones((2, 1)), [context] * 2
    )
    np.testing.assert_allclose(speeds, np.outer([0.1, 0.2], [(3 - 1) / 2, -9.81 / 2]), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "engine", "message"),
    [
        ("brax/hopper", "mujoco", "runs on mjx, and not on mujoco"),
        ("brax/swimmer", "auto", "its own swimmer"),
        ("brax/half_cheetah", "auto", "Did you mean brax/halfcheetah"),
    ],
)
def test_make_env_rejects_an_unsupported_brax_task(name, engine, message):
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env(name, engine)
