"""Checks the tables of docs/models.md on both engines.

Each row has an MJCF fragment. The supported fragments of a group share one model, which keeps the
number of compilations low.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import pytest
from mjcf import register_robot, run_mujoco, run_robot

import nsbench

pytestmark = pytest.mark.usefixtures("scratch_registries")
ENGINES = ("mujoco", "mjx")
STEP_COUNT = 20


class Fragment(NamedTuple):
    """In its texts, @ is replaced by the fragment's index, which makes the names unique."""

    error: str = ""  # A regular expression for the message, where the row is rejected.
    actuator: str = ""
    joint: str = ""  # Attributes of the joint j@.
    body: str = ""  # Attributes of the body b@.
    geom: str = 'contype="0" conaffinity="0"'
    world: str = ""
    sections: str = ""
    option: str = ""
    flags: str = ""
    group: str = "default"


def make_actuator(tag, attributes, error="", target='joint="j@"', **fields):
    return Fragment(error, f'<{tag} {target} ctrlrange="0 2" {attributes}/>', **fields)


def make_option(group, attributes, error="", **fields):
    return Fragment(error, option=attributes, group=group, **fields)


def make_flags(group, value, names, error="", **fields):
    text = " ".join(f'{name}="{value}"' for name in names.split())
    return Fragment(error, flags=text, group=group, **fields)


def make_sensors(text, error="", **fields):
    return Fragment(error, sections=f"<sensor>{text}</sensor>", **fields)


TENDON = '<tendon><fixed name="t@" {}><joint joint="j@" coef="2"/></fixed></tendon>'
BALL = """<body pos="0 0 2"><joint name="ball@" type="ball"/>
  <geom size=".3" mass="1" contype="0" conaffinity="0"/></body>"""
ON_BALL = {"target": 'joint="ball@"', "world": BALL}
SLIDER = """<geom name="floor@" type="plane" size="1 1 1" contype="0" conaffinity="{mask}"/>
  <body name="slider@" pos="0 0 .099"><joint name="x@" type="slide" axis="1 0 0"/>
  <joint type="slide"/>
  <geom name="foot@" size=".1" mass="1" contype="{mask}" conaffinity="0" {geom}/></body>"""
PUSH = '<motor joint="x@" gear="8" ctrlrange="0 2"/>'
PID_PLUGIN = """<extension><plugin plugin="mujoco.pid"><instance name="pid">
  <config key="kp" value="4"/><config key="slewmax" value="3"/></instance></plugin></extension>"""
WALL = '<geom name="wall@" type="box" size=".1 .1 .1" pos="0 0 .79" contype="0" conaffinity="0"/>'
NO_GEAR = {"group": "no gear"}


def make_slider(mask, geom="", **fields):
    return Fragment(actuator=PUSH, world=SLIDER.format(mask=mask, geom=geom), **fields)


FRAGMENTS = {
    "`motor`": make_actuator("motor", 'gear="3"'),
    "`position`": make_actuator("position", 'kp="9" kv="1" gear="2"'),
    "`velocity`": make_actuator("velocity", 'kv="2"'),
    "`intvelocity`": make_actuator("intvelocity", 'kp="9" actrange="-1 1"'),
    "`cylinder`": make_actuator("cylinder", 'timeconst=".1" area="3" bias="1 0 0"'),
    "`general` with a fixed gain and a filter": make_actuator(
        "general", 'dyntype="filterexact" dynprm=".05" gainprm="3"'
    ),
    "`general` with an affine gain": make_actuator("general", 'gaintype="affine" gainprm="1 2 -1"'),
    "`damper`": make_actuator("damper", 'kv="2"'),
    "`muscle`": make_actuator("muscle", 'lengthrange="-1 1" scale="20"'),
    "`adhesion` (body transmission)": make_actuator(
        "adhesion", 'gain="5"', "BODY", 'body="slider@"', world=SLIDER.format(mask=2, geom="")
    ),
    "`pid`": make_actuator("pid", 'kp="9" kv="1" ki="5" slewmax="4" velrange="-1 1"', "PID"),
    "`pid` with an `ff` input": make_actuator(
        "pid", 'input="pos ff" ffrange="-1 1"', "PID", **NO_GEAR
    ),
    "`orientation`": make_actuator("orientation", 'kp="2" kv=".1"', "SO3", **ON_BALL),
    "`orientation` with a `quat` input": make_actuator(
        "orientation", 'input="quat"', "SO3", **ON_BALL
    ),
    "`dcmotor`": make_actuator(
        "dcmotor", 'resistance="1" motorconst="1" inductance=".1"', "dcmotor", **NO_GEAR
    ),
    "`plugin`": make_actuator(
        "plugin",
        'plugin="mujoco.pid" instance="pid" actdim="1"',
        "plugin",
        sections=PID_PLUGIN,
        **NO_GEAR,
    ),
    "`general` with a `user` type": make_actuator("general", 'gaintype="user"', "user"),
    "`jointinparent` transmission": make_actuator(
        "motor", 'gear="1 1 0"', target='jointinparent="ball@"', world=BALL
    ),
    "`tendon` transmission": make_actuator(
        "motor", "", "", 'tendon="t@"', sections=TENDON.format("")
    ),
    "`site` transmission": make_actuator("motor", 'gear="2 0 1"', target='site="s@"'),
    "`refsite` transmission": make_actuator(
        "position", 'kp="4"', target='site="s@" refsite="origin"'
    ),
    "Slider-crank transmission": make_actuator(
        "motor", 'cranklength="3"', "SLIDERCRANK", 'cranksite="s@" slidersite="origin"'
    ),
    "`forcerange`": make_actuator("position", 'kp="90" forcerange="-1 2"'),
    "`actuatorfrcrange` of a joint": make_actuator(
        "motor", 'gear="9"', joint='actuatorfrcrange="-1 2"'
    ),
    "`actuatorfrcrange` of a tendon": make_actuator(
        "position", 'kp="90"', "", 'tendon="t@"', sections=TENDON.format('actuatorfrcrange="-1 2"')
    ),
    "`actearly`": make_actuator(
        "general", 'dyntype="filter" dynprm=".1" actearly="true"', "actearly"
    ),
    "`damping` of an actuator": make_actuator("motor", 'damping="2"', "damping"),
    "`armature` of an actuator": make_actuator("motor", 'armature="2"', "armature"),
    "`actuatorgroupdisable`": make_actuator(
        "motor", 'group="2"', "actuatorgroupdisable", option='actuatorgroupdisable="2"', **NO_GEAR
    ),
    "`delay` or `nsample` of an actuator": make_actuator(
        "motor", 'delay=".01" nsample="3"', "delay"
    ),
    "Keyframe `qpos`, `qvel`, `act` and `ctrl`": make_actuator("intvelocity", 'actrange="-1 1"'),
    "Keyframe `time`, and `clock` sensors": make_sensors("<clock/>"),
    "Mocap bodies, and keyframe `mpos` and `mquat`": make_sensors(
        '<framepos objtype="site" objname="marker"/>',
        world='<body mocap="true" pos="1 2 3"><site name="marker" pos="1 0 0"/></body>',
    ),
    "Active and inactive equality constraints": Fragment(
        sections='<equality><joint joint1="j@"/><joint joint1="j0" active="false"/></equality>'
    ),
    "Joint limits and `frictionloss`": Fragment(joint='range="-.1 .1" frictionloss=".3"'),
    "Contacts and explicit contact pairs": make_slider(
        0, sections='<contact><pair geom1="floor@" geom2="foot@" friction=".3 .3"/></contact>'
    ),
    "`gravcomp` and `actuatorgravcomp`": Fragment(
        joint='actuatorgravcomp="true"', body='gravcomp=".5"', group="rk4"
    ),
    "`nuserdata`": Fragment(sections='<size nuserdata="3"/>'),
    "Polynomial `stiffness`": Fragment("polynomial stiffness", joint='stiffness="1 0 90"'),
    "Polynomial `damping`": Fragment("polynomial damping", joint='damping="1 2"'),
    "`surfacevel`": make_slider(4, 'surfacevel="1 0 0 0 0 0"', error="surfacevel"),
    "`adhesion` of a geom": make_slider(8, 'adhesion="3"', error="adhesion"),
    "Collisions of a cylinder with a box": Fragment(
        "CYLINDER.*BOX",
        geom='type="cylinder" contype="0" conaffinity="0"',
        world=WALL,
        sections='<contact><pair geom1="wall@" geom2="g@"/></contact>',
    ),
    "Limit, energy and geom distance sensors": make_sensors(
        '<jointlimitpos joint="j@"/><e_kinetic/><distance geom1="g0" geom2="g@" cutoff="9"/>',
        "mjSENS",
        joint='range="-.1 .1"',
        **NO_GEAR,
    ),
    "`user` sensors": make_sensors('<user dim="1"/>', "user sensor"),
    "`delay` or `nsample` of a sensor": make_sensors(
        '<jointpos joint="j@" nsample="2"/>', "nsample"
    ),
    "Plastic springs (`springyield`)": Fragment("plastic", joint='stiffness="9" springyield="1"'),
    "Flexes": Fragment(
        "flex",
        world='<flexcomp name="f" dim="1" count="2 1 1"><edge equality="true"/></flexcomp>',
    ),
    "Integrator `RK4`": make_option("rk4", 'integrator="RK4"'),
    "Integrator `implicitfast`": make_actuator(  # The servo saturates.
        "velocity", 'kv="90" forcerange="-1 1"', option='integrator="implicitfast"', group="fast"
    ),
    "Integrator `implicit`": make_option("implicit", 'integrator="implicit"', "IMPLICIT"),
    "Integrator `discrete`": make_option("discrete", 'integrator="discrete"', "discrete"),
    "Solver `CG`": make_slider(2, option='solver="CG"', group="elliptic"),
    "Solver `PGS`": Fragment(joint='range="-.1 .1"', option='solver="PGS"', group="fast"),
    "`noslip_iterations`": make_slider(
        2, error="noslip", option='noslip_iterations="3"', **NO_GEAR
    ),
    "Cone `elliptic`": make_option("elliptic", 'cone="elliptic"'),
    "`fricmix`": make_slider(4, 'friction=".2"', option='fricmix="min"', group="elliptic"),
    "`density`, `viscosity` and `wind`": make_option(
        "rk4", 'density="90" viscosity="1" wind="3 0 0"'
    ),
    "Fluid forces with `implicitfast`": make_option(
        "fluid", 'integrator="implicitfast" viscosity="1"', "fluid"
    ),
    "`fluidshape`": make_option(
        "fluid", 'density="90"', "fluidshape", geom='fluidshape="ellipsoid" contype="0"'
    ),
    "Disabled `contact`, `equality`, `limit` or `frictionloss`": make_flags(
        "flags",
        "disable",
        "contact equality limit frictionloss",
        joint='range="-.1 .1" frictionloss="1"',
        world=SLIDER.format(mask=2, geom=""),
        sections='<equality><joint joint1="j@"/></equality>',
    ),
    "Disabled `constraint`": make_flags("rk4", "disable", "constraint", joint='range="-.1 .1"'),
    "Disabled `gravity`, `spring` or `damper`": make_flags(
        "flags",
        "disable",
        "gravity spring damper",
        joint='stiffness="9" damping="90"',
        actuator=PUSH.replace("x@", "j@"),
    ),
    "Disabled `clampctrl`, `warmstart`, `filterparent`, `refsafe` or `eulerdamp`": make_flags(
        "elliptic",
        "disable",
        "clampctrl warmstart filterparent refsafe eulerdamp",
        joint='damping="9"',
    ),
    "Disabled `midphase`, `nativeccd`, `multiccd`, `island` or `autoreset`": make_flags(
        "elliptic", "disable", "midphase nativeccd multiccd island autoreset"
    ),
    "Disabled `actuation`": make_flags("", "disable", "actuation", "actuation"),
    "Disabled `sensor`, with the reading `sensordata`": make_flags(
        "", "disable", "sensor", "sensor"
    ),
    "Enabled `override`": make_slider(
        2, error="OVERRIDE", flags='override="enable"', group="implicit"
    ),
    "Enabled `energy`, `fwdinv` or `diagexact`": make_flags(
        "implicit", "enable", "energy fwdinv diagexact", "mjENBL"
    ),
    "Enabled `sleep`": make_flags("", "enable", "sleep", "sleep"),
}


def read_table():
    """Returns the cells of each row of the support tables, by its first cell."""
    text = (Path(__file__).parents[3] / "docs/models.md").read_text("utf-8")
    rows = re.findall(r"^\| (.*?) \| ((?:supported|rejected) \|.*)\|$", text, re.M)
    columns = (*ENGINES, "gear")
    return {
        name: dict(zip(columns, map(str.strip, cells.split("|")), strict=False))
        for name, cells in rows
    }


TABLE = read_table()


def select_rows(engine, status):
    return [name for name, cells in TABLE.items() if cells[engine] == status]


def build_mjcf(fragments):
    """Returns a model with one pendulum for each fragment, and a keyframe that sets every field."""
    fragments = [make_actuator("motor", ""), *fragments]

    def join_fragments(template):
        texts = (template.format(**x._asdict()) for x in fragments)
        return "\n".join(text.replace("@", str(i)) for i, text in enumerate(texts))

    pendulum = """<body name="b@" pos="0 0 1" {body}><joint name="j@" axis="0 1 0" armature=".1"
      {joint}/><geom name="g@" size=".1 .1" pos=".1 0 0" mass="1" {geom}/>
      <site name="s@" pos=".3 0 .2"/></body>{world}"""
    text = f"""<mujoco><compiler angle="radian"/>
      <option timestep=".005" {join_fragments("{option}")}>
        <flag {join_fragments("{flags}")}/></option>
      <worldbody><site name="origin"/>{join_fragments(pendulum)}</worldbody>
      {join_fragments("{sections}")}
      <actuator>{join_fragments("{actuator}")}</actuator></mujoco>"""
    model = mujoco.MjModel.from_xml_string(text)
    hinges = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value]
    key = {
        "qpos": model.qpos0 + 0.05 * np.isin(range(model.nq), hinges),
        "qvel": [0.1] * model.nv,
        "act": [0.3] * model.na,
        "ctrl": [0.5] * model.nu,
        "mpos": [4, 5, 6] * model.nmocap,
        "mquat": [0, 0, 1, 0] * model.nmocap,
    }
    fields = " ".join(f'{n}="{" ".join(map(str, x))}"' for n, x in key.items() if len(x))
    keyframe = f'<keyframe><key name="home" time="7" {fields}/></keyframe>'
    return text.replace("</mujoco>", f"{keyframe}</mujoco>")


def test_table_has_one_row_for_each_fragment():
    assert list(TABLE) == list(FRAGMENTS)


def test_table_lists_each_actuator_element_of_the_installed_mujoco():
    shortcuts = {x.removeprefix("set_to_") for x in dir(mujoco.MjsActuator) if "set_to_" in x}
    assert len(shortcuts) > 8 and shortcuts <= set(re.findall(r"`(\w+)`", " ".join(TABLE)))


@pytest.mark.parametrize(
    ("engine", "group"),
    sorted({(x, FRAGMENTS[row].group) for x in ENGINES for row in select_rows(x, "supported")}),
)
def test_supported_features_match_mujoco(tmp_path, engine, group):
    fragments = [FRAGMENTS[row] for row in select_rows(engine, "supported")]
    text = build_mjcf([x for x in fragments if x.group == group])
    model = mujoco.MjModel.from_xml_string(text)
    actions = np.random.default_rng(0).uniform(-0.8, 0.8, (STEP_COUNT + 1, model.nu))
    low, high = model.actuator_ctrlrange.T
    substeps = 1 if group == "default" else 3
    expected = run_mujoco(text, low + (high - low) * (actions + 1) / 2, substeps)

    register_robot(tmp_path, text, keyframe="home", substeps=substeps)
    if group == "default":  # On the last step, gear must halve the force of every actuator.
        observations, scale = run_robot(actions, engine, {"gear": 1}, {"gear": 0.5}), 0.5
    else:
        observations, scale = run_robot(actions, engine), 1
    np.testing.assert_allclose(observations[:-1], expected[:-1], atol=5e-4, rtol=1e-4)
    forces = np.s_[-1, -model.nv :]
    np.testing.assert_allclose(observations[forces], scale * expected[forces], atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("engine", "row"), [(x, row) for x in ENGINES for row in select_rows(x, "rejected")]
)
def test_rejected_feature_is_named(tmp_path, engine, row):
    register_robot(tmp_path, build_mjcf([FRAGMENTS[row]]))
    with pytest.raises(nsbench.UsageError) as error:
        nsbench.make_env("model", engine)
    message = str(error.value).replace(str(tmp_path), "")
    assert FRAGMENTS[row].error and re.search(FRAGMENTS[row].error, message)


@pytest.mark.parametrize("row", [row for row, cells in TABLE.items() if cells.get("gear")])
def test_gear_accepts_the_documented_values(tmp_path, row):
    register_robot(tmp_path, build_mjcf([FRAGMENTS[row]]))
    accepted = {"any": (-1, 0.5), "at least 0": (0.5,), "rejected": ()}[TABLE[row]["gear"]]
    for value in (-1, 0.5):
        rejection = pytest.raises(nsbench.UsageError, match=r"gear.* actuator")
        with contextlib.nullcontext() if value in accepted else rejection:
            nsbench.make_env("model", "mujoco", context={"gear.1": value})
