"""The parts of a MuJoCo model on which factors have an effect."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import mujoco
import numpy as np

from nsbench.envs.engines.models import compute_body_jacobians, compute_generic_pose
from nsbench.envs.task import Parts
from nsbench.errors import make_unknown_name_error

_DISABLE = mujoco.mjtDisableBit
_Indices = dict[str, list[int]]


def get_model_parts(
    model: mujoco.MjModel,
    limbs: Mapping[str, Sequence[str]],
    props: Sequence[str],
    markers: Sequence[str],
    carrier: str | None,
) -> dict[str, Parts]:
    """Returns the parts by kind. A motor, or an unnamed body, has the name of its joint.

    Args:
      model: the unmodified model.
      limbs, props, markers, carrier: the attributes of `ModelTask`.
    """
    motor_joints = np.where(model.actuator_trntype <= 1, model.actuator_trnid[:, 0], -1)
    bodies, joints, motors = _index_by_name(model, motor_joints)
    _check_names("body", [*props, *markers, *filter(None, [carrier])], bodies)
    _check_names("joint", [name for names in limbs.values() for name in names], joints)
    for limb, joint_names in limbs.items():
        joints[limb] = [i for name in joint_names for i in joints[name]]
        moved_bodies = np.flatnonzero(np.isin(model.body_weldid, model.jnt_bodyid[joints[limb]]))
        bodies[limb] = sorted({*bodies[limb], *moved_bodies.tolist()})
        motors[limb] = _find_indices(motor_joints, joints[limb])
    dofs = {name: _find_indices(model.dof_jntid, indices) for name, indices in joints.items()}
    body_ids = np.arange(model.nbody)
    is_marker = np.isin(body_ids, [model.body(name).id for name in markers])
    is_prop = np.isin(body_ids, [model.body(name).id for name in props])

    def make_parts(named: _Indices, is_valid: np.ndarray, body: np.ndarray) -> Parts:
        """`is_valid` and `body` have one entry for each element of this kind."""
        is_valid = is_valid & ~is_marker[body]
        valid = {name: [i for i in indices if is_valid[i]] for name, indices in named.items()}
        default = np.flatnonzero(is_valid & ~is_prop[body]).tolist()
        return Parts(len(is_valid), {name: x for name, x in valid.items() if name and x}, default)

    has_damper = (model.dof_damping > 0) | model.dof_dampingpoly.any(axis=1)
    has_spring = (model.jnt_stiffness > 0) | model.jnt_stiffnesspoly.any(axis=1)
    is_internal = has_damper | has_spring[model.dof_jntid] | np.isin(model.dof_jntid, motor_joints)
    has_damper &= not model.opt.disableflags & _DISABLE.mjDSBL_DAMPER
    has_spring &= not model.opt.disableflags & _DISABLE.mjDSBL_SPRING
    is_moving = model.body_treeid >= 0
    has_friction, is_scalable = _find_frictional_bodies(model)
    body_parts = make_parts(bodies, is_moving & (model.body_mass > 0), body_ids)
    surface_parts = make_parts(bodies, is_moving & is_scalable, body_ids)
    mounts = {name: indices[:1] for name, indices in body_parts.indices.items()}
    kinds = {
        "body": body_parts,
        "mount": Parts(model.nbody, mounts, body_parts.of(carrier)[:1]),
        "surface": surface_parts._replace(whole=body_ids[1:].tolist() if has_friction else []),
        "joint": make_parts(dofs, is_internal, model.dof_bodyid),
        "damper": make_parts(dofs, has_damper, model.dof_bodyid),
        "spring": make_parts(joints, has_spring, model.jnt_bodyid),
        "motor": make_parts(motors, np.ones(model.nactuator, bool), np.zeros(model.nactuator, int)),
    }
    if (model.actuator_ctrlnum != 1).any():
        actuators = np.repeat(np.arange(model.nactuator), model.actuator_ctrlnum)
        controls = {name: sorted(_find_indices(actuators, x)) for name, x in motors.items()}
        kinds["action"] = Parts(model.nu, {name: x for name, x in controls.items() if name and x})
    return kinds


def _index_by_name(model: mujoco.MjModel, motor_joints: np.ndarray) -> list[_Indices]:
    """Returns the indices of the bodies, the joints and the motors, each by name."""
    bodies, joints, motors = (collections.defaultdict[str, list[int]](list) for _ in range(3))
    for i in range(1, model.nbody):
        joint_name = model.joint(model.body_jntadr[i]).name if model.body_jntnum[i] else ""
        bodies[model.body(i).name or joint_name].append(i)
    for i in range(model.njnt):
        joints[model.joint(i).name].append(i)
    for i, joint in enumerate(motor_joints):
        motor_name = mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_ACTUATOR, i) or ""
        motors[(joint >= 0 and model.joint(joint).name) or motor_name].append(i)
    return [bodies, joints, motors]


def _check_names(kind: str, names: Iterable[str], indices: _Indices) -> None:
    for name in set(names) - indices.keys():
        raise make_unknown_name_error(kind, name, filter(None, indices))


def _find_indices(owners: np.ndarray, selected: Sequence[int]) -> list[int]:
    """Returns the indices at which `owners` has one of `selected`, in the order of `selected`."""
    return [i for owner in selected for i in np.flatnonzero(owners == owner).tolist()]


def _find_frictional_bodies(model: mujoco.MjModel) -> tuple[bool, np.ndarray]:
    """Returns whether any contact has friction, and [nbody] whose friction can be scaled alone.

    `friction` scales one body's contacts through the friction of the ground and of the other
    bodies, which it raises to the ground's. That is exact only if all ground geoms are equal,
    friction mixes by the maximum, and no raised geom sets the friction between two moving bodies.
    """
    no_contacts = _DISABLE.mjDSBL_CONTACT.value | _DISABLE.mjDSBL_CONSTRAINT.value
    is_overridden = model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_OVERRIDE
    if model.opt.disableflags & no_contacts or is_overridden:
        return False, np.zeros(model.nbody, bool)
    body, is_ground = model.geom_bodyid, model.body_treeid[model.geom_bodyid] < 0
    weld = np.where(is_ground, 0, model.body_weldid[body])
    parent = model.body_weldid[model.body_parentid[weld]]

    # `collides`, `has_priority` and `has_friction` are [ngeom, ngeom].
    collides = _symmetrize_mask(model.geom_contype[:, None] & model.geom_conaffinity > 0)
    collides &= weld[:, None] != weld
    if not model.opt.disableflags & _DISABLE.mjDSBL_FILTERPARENT:
        collides &= ~_symmetrize_mask((parent[:, None] == weld) & (weld > 0))
    collides &= ~_symmetrize_mask(np.isin((body[:, None] << 16) + body, model.exclude_signature))
    collides[model.pair_geom1, model.pair_geom2] = collides[model.pair_geom2, model.pair_geom1] = 0

    has_priority = model.geom_priority[:, None] >= model.geom_priority
    takes_maximum = model.opt.fricmix == mujoco.mjtFricMix.mjFRICMIX_MAX
    friction_size = 3 if model.geom_condim.max(initial=0) > 3 else 1
    is_nonzero = model.geom_friction[:, :friction_size].any(axis=1)
    has_friction = collides & _symmetrize_mask(has_priority & (model.geom_condim[:, None] > 1))
    if takes_maximum:
        has_friction &= _symmetrize_mask(has_priority & is_nonzero[:, None])
    else:
        has_friction &= ~_symmetrize_mask(has_priority & ~is_nonzero[:, None])

    # The factor takes the ground's friction from all its collidable geoms.
    grounds = is_ground & (model.geom_contype + model.geom_conaffinity > 0)
    settings = np.column_stack([model.geom_priority, model.geom_friction])
    is_uniform = takes_maximum and len(np.unique(settings[grounds], axis=0)) == 1
    differences = settings[grounds].max(axis=0, initial=0) - settings
    is_raised = (differences[:, 0] == 0) & (differences[:, 1 : 1 + friction_size] > 0).any(axis=1)
    is_exact = is_uniform and not (has_friction & has_priority & ~is_ground)[is_raised].any()
    ground_pairs = has_friction & is_ground
    is_separable = not ground_pairs.any() or (is_exact and has_priority[ground_pairs].all())
    is_rough = (model.pair_dim > 3) | (model.pair_dim > 1) & model.pair_friction[:, :2].any(axis=1)
    first, second = model.pair_geom1[is_rough], model.pair_geom2[is_rough]
    has_friction[first, second] = has_friction[second, first] = True
    on_ground = body[has_friction[:, is_ground].any(axis=1)]
    return bool(has_friction.any()), np.isin(np.arange(model.nbody), on_ground) & is_separable


def _symmetrize_mask(mask: np.ndarray) -> np.ndarray:
    return np.array(mask | mask.T)


def find_movable_axes(model: mujoco.MjModel) -> np.ndarray:
    """Returns [nbody, 3]: whether a body's center of mass can move along x, y and z."""
    jacobians = compute_body_jacobians(model, compute_generic_pose(model))[0]
    return np.array(np.abs(jacobians).max(axis=2, initial=0) >= 1e-9)


def find_ineffective_factors(model: mujoco.MjModel) -> list[str]:
    """Returns those of `gravity` and `slope` that change the force on no joint."""
    data = compute_generic_pose(model)
    # Compensation through a force-limited actuator can saturate.
    can_saturate = (model.jnt_actgravcomp & model.jnt_actfrclimited)[model.dof_jntid]
    weight = data.qfrc_bias - np.where(can_saturate, 0, data.qfrc_gravcomp)
    if np.abs(weight).max(initial=0) <= 1e-9:
        return ["gravity", "slope"]
    return [] if model.opt.gravity[[0, 2]].any() else ["slope"]
