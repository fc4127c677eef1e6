"""The features of an MJCF model that an engine would simulate wrongly. See docs/models.md."""

import mujoco
import numpy as np

from nsbench.envs.engines.actuators import get_enabled_mask
from nsbench.errors import UsageError


def check_model(model: mujoco.MjModel, file_name: str) -> None:
    """Raises UsageError if `model` has a feature that neither engine supports."""
    is_user_type = (
        (model.actuator_dyntype == mujoco.mjtDyn.mjDYN_USER.value)
        | (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_USER.value)
        | (model.actuator_biastype == mujoco.mjtBias.mjBIAS_USER.value)
    ) & (model.actuator_plugin < 0)
    enabled_count = model.actuator_ctrlnum[get_enabled_mask(model)].sum()
    no_state = "whose state nsbench does not carry from step to step"
    no_callback = "which needs a callback that nsbench does not install"
    problems = {
        "no actuator with a control, so actions have no effect": not model.nu,
        "all actuation disabled, by a flag or by actuatorgroupdisable": not enabled_count,
        f"a delay or history (nsample), {no_state}. For a delay, use the factor action_delay": (
            model.nhistory
        ),
        f"a stateful plugin, {no_state}": model.npluginstate,
        f"a flex, {no_state}": model.nflex,
        f"a plastic spring (springyield), {no_state}": model.nplastic,
        f"sleep enabled, {no_state}": model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP,
        f"an actuator with a user dyntype, gaintype or biastype, {no_callback}": is_user_type.any(),
        f"a user sensor, {no_callback}": mujoco.mjtSensor.mjSENS_USER.value in model.sensor_type,
    }
    for problem, is_present in problems.items():
        if is_present:
            raise UsageError(f"{file_name} has {problem}.")


def find_features_missing_from_mjx(model: mujoco.MjModel) -> list[str]:
    """Returns the features of `model` that `mjx.put_model` accepts and `mjx.step` lacks."""
    fields = {
        "dcmotor": [model.actuator_gaintype == mujoco.mjtGain.mjGAIN_DCMOTOR.value],
        "actearly": [model.actuator_actearly],
        "actuatorgroupdisable": [~get_enabled_mask(model)],
        "an actuator's damping": [model.actuator_damping, model.actuator_dampingpoly],
        "an actuator's armature": [model.actuator_armature],
        "polynomial damping": [model.dof_dampingpoly, model.tendon_dampingpoly],
        "polynomial stiffness": [model.jnt_stiffnesspoly, model.tendon_stiffnesspoly],
        "the integrator discrete": [model.opt.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE],
        "noslip_iterations": [model.opt.noslip_iterations],
        "surfacevel": [model.geom_surfacevel],
        "contact adhesion": [model.geom_adhesion, model.pair_adhesion],
        "fluidshape": [model.geom_fluid[:, 0] * (model.opt.density + model.opt.viscosity)],
        "a plugin": [model.nplugin],
        "a tactile sensor": [model.sensor_type == mujoco.mjtSensor.mjSENS_TACTILE.value],
    }
    return [name for name, values in fields.items() if any(map(np.any, values))]
