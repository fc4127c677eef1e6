"""A MuJoCo model's actuators: the controls that actions span, and how `gear` scales their force."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.models import compute_body_jacobians, compute_generic_pose
from nsbench.envs.task import Params, is_set
from nsbench.errors import UsageError

_GAIN, _BIAS, _DYN, _TRN = mujoco.mjtGain, mujoco.mjtBias, mujoco.mjtDyn, mujoco.mjtTrn
_MUSCLE_FORCE_INDEX, _MUSCLE_SCALE_INDEX = 2, 3  # In a muscle's gainprm and biasprm.


def _format_actuator(model: mujoco.MjModel, index: int) -> str:
    name = mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, index)
    return f"actuator {name!r}" if name else f"actuator {index}"


def get_enabled_mask(model: mujoco.MjModel) -> np.ndarray:
    """Returns [nactuator]: whether neither `actuatorgroupdisable` nor a flag disables it."""
    disabled_groups = [group for group in range(31) if model.opt.disableactuator >> group & 1]
    has_actuation = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_ACTUATION
    return ~np.isin(model.actuator_group, disabled_groups) & has_actuation


def _get_muscle_masks(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Returns, for the gain and the bias parameters, [nactuator]: whether they are a muscle's."""
    return {
        "actuator_gainprm": model.actuator_gaintype == _GAIN.mjGAIN_MUSCLE.value,
        "actuator_biasprm": model.actuator_biastype == _BIAS.mjBIAS_MUSCLE.value,
    }


def fix_muscle_forces(model: mujoco.MjModel) -> None:
    """Replaces each automatic peak force by its value, in place.

    MuJoCo derives that force from the inertia, so a muscle would compensate for `mass`.
    """
    unit_accelerations = np.maximum(model.actuator_acc0[model.actuator_outadr], mujoco.mjMINVAL)
    for name, is_muscle in _get_muscle_masks(model).items():
        parameters = getattr(model, name)
        is_automatic = is_muscle & (parameters[:, _MUSCLE_FORCE_INDEX] < 0)
        forces = parameters[:, _MUSCLE_SCALE_INDEX] / unit_accelerations
        parameters[is_automatic, _MUSCLE_FORCE_INDEX] = forces[is_automatic]


def get_control_ranges(model: mujoco.MjModel, initial_ctrl: np.ndarray) -> np.ndarray:
    """Returns [nu, 2]: the controls for the actions -1 and 1.

    Raises:
      UsageError: if a control has no `ctrlrange`, and the model implies no range that includes its
        entry of `initial_ctrl`.
    """
    ranges, is_enabled = np.array(model.actuator_ctrlrange), get_enabled_mask(model)
    actuators = np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)
    for control in np.flatnonzero(ranges[:, 0] >= ranges[:, 1]):
        index = actuators[control]
        implied = _infer_control_range(model, index) if is_enabled[index] else np.array([-1, 1])
        prefix = f"{_format_actuator(model, index)} needs a ctrlrange for actions to span"
        if implied is None:
            raise UsageError(f"{prefix} (on a pid, posrange, velrange or ffrange).")
        ranges[control] = low, high = np.sort(implied)
        if initial_ctrl[control] and not low <= initial_ctrl[control] <= high:
            raise UsageError(
                f"{prefix}: the keyframe's ctrl={initial_ctrl[control]:g} is outside the default "
                f"range [{low:g}, {high:g}]."
            )
    return ranges


def _infer_control_range(model: mujoco.MjModel, index: int) -> np.ndarray | None:
    """Returns the ends, in either order, of the range that an actuator's other limits imply."""
    gain, bias = model.actuator_gainprm[index, 0], model.actuator_biasprm[index, :3]
    gain_type, dynamics = model.actuator_gaintype[index], model.actuator_dyntype[index]
    if dynamics == _DYN.mjDYN_MUSCLE.value or gain_type == _GAIN.mjGAIN_MUSCLE.value:
        return np.array([0, 1])
    if gain_type != _GAIN.mjGAIN_FIXED.value or not gain or model.actuator_plugin[index] >= 0:
        return None
    has_feedback = model.actuator_biastype[index] != _BIAS.mjBIAS_NONE.value and bias[1:].any()
    if dynamics == _DYN.mjDYN_INTEGRATOR.value:  # The control is a rate.
        return None if has_feedback else np.array([-1, 1])

    target, transmission = model.actuator_trnid[index, 0], model.actuator_trntype[index]
    gear = model.actuator_gear[model.actuator_outadr[index], 0]
    is_on_tendon = transmission == _TRN.mjTRN_TENDON.value
    is_on_joint = transmission in (_TRN.mjTRN_JOINT.value, _TRN.mjTRN_JOINTINPARENT.value)
    is_on_scalar_joint = is_on_joint and np.count_nonzero(model.dof_jntid == target) == 1
    if has_feedback:  # The targets at which the force is 0 at either limit.
        if bias[1] and is_on_scalar_joint and model.jnt_limited[target]:
            return np.array(-(bias[0] + bias[1] * gear * model.jnt_range[target]) / gain)
        if bias[1] and is_on_tendon and model.tendon_limited[target]:
            return np.array(-(bias[0] + bias[1] * gear * model.tendon_range[target]) / gain)
        return None
    if model.actuator_forcelimited[index]:
        return np.array(model.actuator_forcerange[index] / gain)
    if is_on_scalar_joint and model.jnt_actfrclimited[target] and gear:
        return np.array(model.jnt_actfrcrange[target] / (gain * gear))
    if is_on_tendon and model.tendon_actfrclimited[target]:
        return np.array(model.tendon_actfrcrange[target] / gain)
    return np.array([-1, 1])


class ActuatorScaler:
    """Derives a model's fields from "actuator_strength", the product of all `gear` entries.

    MuJoCo's gear also scales an actuator's length, damping and armature, and scales neither
    adhesion nor a joint's force limit. So it multiplies the force only on a model of plain motors.

    Attributes:
      params: "actuator_strength", unless the model has only plain motors.
    """

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model = model
        gain_type, bias_type = model.actuator_gaintype, model.actuator_biastype
        has_fixed_gain = gain_type == _GAIN.mjGAIN_FIXED.value
        has_bias = bias_type != _BIAS.mjBIAS_NONE.value
        is_adhesion = model.actuator_trntype == _TRN.mjTRN_BODY.value
        is_pid, is_so3 = gain_type == _GAIN.mjGAIN_PID.value, gain_type == _GAIN.mjGAIN_SO3.value
        has_feedforward = model.actuator_ctrlspec & mujoco.mjtCtrlInput.mjINPUT_FF.value > 0
        takes_quaternion = model.actuator_ctrlspec == mujoco.mjtCtrlChart.mjCHART_QUAT.value
        is_plugin = model.actuator_plugin >= 0
        self._unscalable = {
            "a dcmotor": gain_type == _GAIN.mjGAIN_DCMOTOR.value,
            "a plugin": is_plugin,
            "a pid with an ff input": is_pid & has_feedforward,
        }
        self._irreversible = {
            "a muscle": gain_type == _GAIN.mjGAIN_MUSCLE.value,
            "an adhesion actuator": is_adhesion,
            "a damper or other affine gain": gain_type == _GAIN.mjGAIN_AFFINE.value,
            "an orientation servo with a quaternion input": is_so3 & takes_quaternion,
        }
        self._has_target = is_pid | is_so3 | (has_bias & (model.actuator_biasprm[:, 1] != 0))
        has_load = model.actuator_dampingpoly.any(axis=1) | (model.actuator_damping != 0)
        has_load |= model.actuator_armature != 0
        is_plain = has_fixed_gain & ~(has_bias | is_adhesion | has_load | is_plugin)
        gear_suffices = is_plain.all() and not model.jnt_actfrclimited.any()
        self.params = {} if gear_suffices else {"actuator_strength": np.ones(model.nactuator)}

    def check_strengths(self, indices: list[int], strengths: np.ndarray) -> None:
        """Raises UsageError if one of the actuators `indices` cannot take its `gear` value."""
        for index, strength in zip(indices, np.broadcast_to(strengths, len(indices)), strict=True):
            label = _format_actuator(self._model, index)
            for description, mask in self._unscalable.items():
                if mask[index] and strength != 1:
                    raise UsageError(f"gear cannot scale {label}, {description}. Use action_scale.")
            for description, mask in self._irreversible.items():
                if mask[index] and strength < 0:
                    raise UsageError(f"gear={strength:g} cannot reverse {label}, {description}.")

    def scale_fields(self, params: Params) -> Params:
        """Returns the gains, gears and force limits for `params["actuator_strength"]`."""
        if not is_set(strength := params.get("actuator_strength")):
            return {}
        model = self._model
        # Jitter can produce values that `check_strengths` rejects.
        strength = jnp.where(sum(self._unscalable.values()), 1, strength)
        strength = jnp.where(sum(self._irreversible.values()), jnp.maximum(strength, 0), strength)
        magnitude = jnp.abs(strength)
        sign = jnp.where((strength < 0) & ~self._has_target, -1, 1)
        outputs = np.repeat(np.arange(model.nactuator), model.actuator_outnum)
        fields = {
            "actuator_gear": sign[outputs, None] * params["actuator_gear"],
            "actuator_forcerange": magnitude[:, None] * params["actuator_forcerange"],
        }
        for name, is_muscle in _get_muscle_masks(model).items():
            is_peak_force = np.arange(params[name].shape[1]) == _MUSCLE_FORCE_INDEX
            is_scaled = ~is_muscle[:, None] | is_peak_force
            fields[name] = jnp.where(is_scaled, magnitude[:, None], 1) * params[name]

        def scale_limits(limits: jax.Array, drivers: np.ndarray) -> jax.Array:
            """Scales each limit by the largest magnitude among the actuators that share it."""
            strongest = jnp.max(drivers * magnitude, axis=1)
            return jnp.where(drivers.any(axis=1), strongest, 1)[:, None] * limits

        if model.jnt_actfrclimited.any():
            drivers = _find_joint_drivers(model) & get_enabled_mask(model)
            limits = scale_limits(params["jnt_actfrcrange"], drivers)
            is_reversed = drivers.any(axis=1) & jnp.all((sign < 0) | ~drivers, axis=1)
            fields["jnt_actfrcrange"] = jnp.where(is_reversed[:, None], -limits[:, ::-1], limits)
        if model.tendon_actfrclimited.any():
            drivers = np.arange(model.ntendon)[:, None] == model.actuator_trnid[:, 0]
            drivers &= (model.actuator_trntype == _TRN.mjTRN_TENDON.value) & get_enabled_mask(model)
            fields["tendon_actfrcrange"] = scale_limits(params["tendon_actfrcrange"], drivers)
        return fields

    def mirror_targets(self, params: Params, ctrl: jax.Array, center: np.ndarray) -> jax.Array:
        """Reflects the controls of reversed position servos about `center`, within their ranges."""
        if not is_set(strength := params.get("actuator_strength")):
            return ctrl
        actuators = np.repeat(np.arange(self._model.nactuator), self._model.actuator_ctrlnum)
        is_reversible = sum((self._unscalable | self._irreversible).values()) == 0
        is_mirrored = (strength < 0) & self._has_target & is_reversible
        return jnp.where(is_mirrored[actuators], 2 * center - ctrl, ctrl)


def _find_joint_drivers(model: mujoco.MjModel) -> np.ndarray:
    """Returns [njnt, nactuator]: whether an actuator applies a force to a joint."""
    data, moments = compute_generic_pose(model), np.zeros((model.nout, model.nv))
    mujoco.mju_sparse2dense(
        moments, data.actuator_moment, data.moment_rownnz, data.moment_rowadr, data.moment_colind
    )
    moments = moments[model.actuator_outadr]
    is_adhesion = model.actuator_trntype == _TRN.mjTRN_BODY.value  # Its moment needs a contact.
    jacobians = compute_body_jacobians(model, data)[0, model.actuator_trnid[is_adhesion, 0]]
    moments[is_adhesion] = np.linalg.norm(jacobians, axis=1)
    return np.abs(moments.T[model.jnt_dofadr]) > 1e-9
