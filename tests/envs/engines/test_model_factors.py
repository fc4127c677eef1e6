"""Action ranges and physical factors on MJCF models that differ from Gymnasium's."""

import numpy as np
import pytest
from fast_keys import make_fast_key
from mjcf import register_robot, run_mujoco, run_robot
from support import run_steps

import nsbench

pytestmark = pytest.mark.usefixtures("scratch_registries")
MOTOR = '<motor joint="x" ctrlrange="-1 1"/>'


def build_mjcf(actuator=MOTOR, joint="", floor="", geom="", body="", world="", sections=""):
    """Returns a sphere that slides along x and z on a floor."""
    return f"""<mujoco><worldbody><geom name="floor" type="plane" size="1 1 1" {floor}/>
      <body name="ball" pos="0 0 .099" {body}><joint name="x" type="slide" axis="1 0 0" {joint}/>
      <joint name="z" type="slide"/><geom name="ball" size=".1" mass="1" {geom}/></body>{world}
      </worldbody><actuator>{actuator}</actuator>{sections}</mujoco>"""


def build_flag(name, value="disable"):
    return f'<option><flag {name}="{value}"/></option>'


@pytest.mark.parametrize(
    ("actuator", "joint", "expected"),
    [
        ('<position joint="x" kp="9" gear="2"/>', 'range="1 3"', [2, 6]),
        ('<position joint="x" ctrllimited="false" ctrlrange="2 5"/>', "", [2, 5]),
        ('<motor joint="x" forcerange="-3 8"/>', "", [-3, 8]),
        ('<motor joint="x" gear="-2"/>', 'actuatorfrcrange="-4 8"', [-4, 2]),
        ('<motor joint="x" gear="50"/>', "", [-1, 1]),
        ('<muscle joint="x" lengthrange="-1 1"/>', "", [0, 1]),
    ],
)
def test_action_spans_the_range_that_the_model_implies(tmp_path, actuator, joint, expected):
    register_robot(tmp_path, build_mjcf(actuator, joint))
    controls = nsbench.make_env("model").task.controls(np.array([[-1], [1]]))
    assert controls.ravel().tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        build_mjcf('<position joint="x"/>'),
        build_mjcf('<velocity joint="x"/>', 'range="0 1"'),
        build_mjcf('<intvelocity joint="x" actrange="0 1"/>'),
        build_mjcf('<pid joint="x" kv="1" posrange="0 1"/>'),
        build_mjcf('<motor joint="x"/>', sections='<keyframe><key ctrl="3"/></keyframe>'),
    ],
)
def test_control_without_an_implied_range_is_rejected(tmp_path, text):
    register_robot(tmp_path, text, keyframe="" if "<key" in text else None)
    with pytest.raises(nsbench.UsageError, match="actuator 0 needs a ctrlrange"):
        nsbench.make_env("model")


SERVO = '<position joint="x" kp="{}" kv="{}" ctrlrange="1 2"/>'
TWO_MOTORS = 2 * '<motor joint="x" gear="{0}" ctrlrange="-1 1"/>'
MUSCLE = '<muscle joint="x" lengthrange="-1 1" ctrlrange="0 1" {}/>'


@pytest.mark.parametrize(
    ("original", "context", "edited", "controls"),
    [
        ({"actuator": SERVO.format(9, 1)}, {"gear": -2}, {"actuator": SERVO.format(18, 2)}, [1.25]),
        (
            {"actuator": '<velocity joint="x" kv="9" ctrlrange="0 2"/>'},
            {"gear": -2},
            {"actuator": '<velocity joint="x" kv="18"/>'},
            [-1.5],
        ),
        (
            {"actuator": '<motor joint="x" ctrlrange="0 90"/>', "joint": 'actuatorfrcrange="0 20"'},
            {"gear": -2},
            {"actuator": '<motor joint="x"/>'},
            [-40],
        ),
        (
            {"actuator": TWO_MOTORS.format(90), "joint": 'actuatorfrcrange="-20 20"'},
            {"gear.0": 2, "gear.1": 2},
            {"actuator": TWO_MOTORS.format(180), "joint": 'actuatorfrcrange="-40 40"'},
            [0.5, 0.5],
        ),
        (
            {"actuator": MUSCLE.format('scale="90"')},
            {"payload": 1},
            {"actuator": MUSCLE.format('force="90"'), "geom": 'mass="2"'},
            [0.75],
        ),
        (
            {"joint": 'damping="0 90" stiffness="0 0 900"', "geom": 'condim="1" priority="1"'},
            {"damping": 3, "stiffness": 4},
            {"joint": 'damping="0 270" stiffness="0 0 3600"', "geom": 'condim="1" priority="1"'},
            [0.5],
        ),
        (
            {"floor": 'friction=".2" priority="1"'},
            {"friction": 0.1},
            {"floor": 'friction=".02" priority="1"'},
            [0.5],
        ),
    ],
)
def test_factor_matches_an_edited_model(tmp_path, original, context, edited, controls):
    register_robot(tmp_path, build_mjcf(**original), substeps=50)
    observations = run_robot(np.full((5, len(controls)), 0.5), context=context)
    expected = run_mujoco(build_mjcf(**edited).replace('mass="1" mass', "mass"), [controls] * 5, 50)
    np.testing.assert_allclose(observations, expected, rtol=1e-3, atol=1e-5)


OTHER_FLOOR = '<geom type="box" size="1 1 1" pos="5 0 -1" friction=".1"/>'
MOCAP = '<body name="target" mocap="true"><geom size=".1" contype="0" conaffinity="0"/></body>'
SLIPPERY_BODY = '<body pos="0 0 2"><freejoint/><geom size=".1" friction=".1"/></body>'
WHEEL = '<body name="wheel" pos="0 0 2"><joint/><geom size=".1"/></body>'
PAIR = '<contact><pair geom1="floor" geom2="ball" condim="1"/></contact>'
ROPE = '<tendon><fixed range="{}"><joint joint="x" coef="1"/></fixed></tendon>'
EXCLUDE = '<contact><exclude body1="world" body2="ball"/></contact>'


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"sections": build_flag("contact")}, "friction", 2),
        ({"sections": build_flag("constraint")}, "friction", 2),
        ({"sections": build_flag("override", "enable")}, "friction", 2),
        ({"sections": PAIR}, "friction", 2),
        ({"sections": EXCLUDE}, "friction", 2),
        ({"geom": 'condim="1" priority="1"'}, "friction", 2),
        ({"geom": 'friction="0" priority="1"'}, "friction", 2),
        ({"geom": 'friction="0"', "sections": '<option fricmix="min"/>'}, "friction", 2),
        ({"sections": '<option fricmix="min"/>'}, "friction.ball", 2),
        ({"floor": 'priority="1"'}, "friction.ball", 2),
        ({"floor": 'priority="1"'}, "friction", [2]),
        ({"world": OTHER_FLOOR}, "friction.ball", 2),
        ({"world": 2 * SLIPPERY_BODY}, "friction.ball", 0.5),
        ({"joint": 'damping="1"', "sections": build_flag("damper")}, "damping", 2),
        ({"joint": 'stiffness="1"', "sections": build_flag("spring")}, "stiffness", 2),
        ({"sections": build_flag("gravity")}, "gravity", 2),
        ({"body": 'gravcomp="1"'}, "gravity", 2),
        ({"body": 'gravcomp="1"'}, "slope", 0.1),
        ({"world": MOCAP}, "mass.target", 2),
        ({"world": WHEEL}, "wind.wheel", 2),
        ({"world": WHEEL}, "payload.wheel", 2),
    ],
)
def test_ineffective_factor_is_rejected(tmp_path, fields, name, value):
    register_robot(tmp_path, build_mjcf(**fields))
    with pytest.raises(nsbench.UsageError) as error:
        nsbench.make_env("model", context={name: value})
    assert name.partition(".")[0] in str(error.value).partition("Valid")[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"world": OTHER_FLOOR}, "fixed geom"),
        ({"world": WHEEL}, "second moving body"),
        ({"actuator": SERVO.format(9, 1)}, "depends on the position"),
        ({"sections": ROPE.format("-20 20")}, "depends on the position"),
        ({"sections": ROPE.format("-5 1e9")}, "depends on the position"),
        ({"body": 'euler="0 -10 0"', "floor": 'pos="0 0 -1"'}, "slides along x and y"),
    ],
)
def test_plane_is_rejected_if_the_position_matters(tmp_path, fields, message):
    register_robot(tmp_path, build_mjcf(**fields), plane=1)
    with pytest.raises(nsbench.UsageError, match=message):
        nsbench.make_env("model")


def test_mjx_applies_a_custom_factor_to_a_field_that_is_zero_in_the_model(tmp_path):
    @nsbench.factor("drag", needs="dof_frictionloss", neutral=0, low=0, high=1)
    def drag(params, value):
        return params | {"dof_frictionloss": value * np.array([1, 0]), "opt.viscosity": value}

    register_robot(tmp_path, build_mjcf(geom='contype="0" conaffinity="0"'), substeps=10)
    observations = run_robot([[1]] * 3, "mjx", context={"drag": 0.5})
    edited = build_mjcf(
        joint='frictionloss=".5"',
        geom='contype="0" conaffinity="0"',
        sections='<option viscosity=".5"/>',
    )
    np.testing.assert_allclose(observations, run_mujoco(edited, [[1]] * 3, 10), atol=1e-5)


def test_clock_keeps_its_rate_in_a_long_episode_and_restarts_with_the_next(tmp_path):
    register_robot(tmp_path, build_mjcf(sections="<sensor><clock/></sensor>"))
    env = nsbench.make_env("model", horizon=100)
    state, _ = env.init(make_fast_key())
    physics = state.task.physics._replace(step_count=np.int32(10**8))
    state = state._replace(task=state.task._replace(physics=physics))
    steps = run_steps(env, None, np.zeros((102, 1), np.float32), state)[1]
    times = np.asarray(steps.next_obs)[:, 4]
    assert times[99] - times[0] == pytest.approx(0.198, abs=0.04)
    np.testing.assert_allclose(times[100:], [0, 0.002], atol=1e-6)
