"""Checks that a robot's position along the ground can be reset to 0 without changing its motion."""

import mujoco
import numpy as np

from nsbench.envs.engines.models import compute_generic_pose
from nsbench.errors import UsageError


def check_plane(model: mujoco.MjModel, plane: int) -> None:
    """Raises UsageError unless `model` is invariant to the first `plane` entries of its qpos."""
    if not _has_planar_root(model, plane):
        raise UsageError(
            f"plane = {plane} needs a model that begins with a free joint, or with that "
            "many slides along x and y that have no limit and no spring."
        )
    if plane and (reference := _find_fixed_reference(model, plane)):
        raise UsageError(f"plane = {plane} needs an unbounded ground, not {reference}.")


def _has_planar_root(model: mujoco.MjModel, plane: int) -> bool:
    """Returns whether qpos[:plane] is the world's unconstrained x, or x and y."""
    if plane not in (0, 1, 2) or plane > model.nq:
        return False
    if not plane or model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE:
        return True
    is_slide = model.jnt_type[:plane] == mujoco.mjtJoint.mjJNT_SLIDE.value
    is_bounded = model.jnt_limited[:plane] | (model.jnt_stiffness[:plane] != 0)
    axes = compute_generic_pose(model).xaxis[:plane]
    return bool(is_slide.all() and not is_bounded.any() and np.allclose(axes, np.eye(3)[:plane]))


def _find_fixed_reference(model: mujoco.MjModel, plane: int) -> str | None:
    """Describes an element that would move with the robot if its position were reset to 0."""
    if model.ntree > 1:
        return "a second moving body tree"
    collides = model.geom_contype + model.geom_conaffinity > 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    data = compute_generic_pose(model)
    is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
    is_level = is_plane & np.isclose(data.geom_xmat[:, 8], 1)
    if ((model.body_treeid[model.geom_bodyid] < 0) & collides & ~is_level).any():
        return "a fixed geom that is not a level plane"
    for distance in (-1e4, 1e4):
        shifted = mujoco.MjData(model)
        shifted.qpos = data.qpos + distance * (np.arange(model.nq) < plane)
        mujoco.mj_forward(model, shifted)
        if not np.allclose(shifted.qacc, data.qacc, rtol=1e-3, atol=1e-3):
            return "a tendon, equality or servo that depends on the position"
    return None
