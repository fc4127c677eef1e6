"""MJX's passes over the kinematic tree, as operations on all bodies at once.

Each `compute_` function fills the same fields as the MJX function that it replaces in the pipeline.
MJX launches several kernels for each level of the tree. Here a sum over ancestors or descendants is
one masked reduction, and forward kinematics takes log2(depth) rounds of pointer jumping.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.mjx.quiet_import import math, mjx
from nsbench.envs.engines.mjx.small_linalg import compute_cross, compute_dot, multiply_matrices

_FREE, _BALL, _SLIDE = mjx.JointType.FREE, mjx.JointType.BALL, mjx.JointType.SLIDE
_IDENTITY_QUATERNION = np.array([1, 0, 0, 0])
_SKEW_INDICES = np.array([[0, 2, 1], [2, 0, 0], [1, 0, 0]])  # Of the matrix of a cross product.
_SKEW_SIGNS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])
_QUATERNION_INDICES = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])
_QUATERNION_SIGNS = np.array([[1, -1, -1, -1], [1, 1, 1, -1], [1, -1, 1, 1], [1, 1, -1, 1]])


def compute_poses(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Computes the world poses of bodies, inertial frames, geoms, sites and joints."""
    qpos = _normalize_quaternions(model, data.qpos)
    body_pos, body_quat = model.body_pos, model.body_quat
    if model.nmocap:
        is_mocap = model.body_mocapid >= 0
        body_pos = body_pos.at[is_mocap].set(data.mocap_pos)
        body_quat = body_quat.at[is_mocap].set(jax.vmap(math.normalize)(data.mocap_quat))
    joint_pos, joint_quat = _get_joint_transforms(model, qpos)

    # The nodes are the bodies' offsets, the joints, and the frames that are fixed to bodies.
    joint_nodes = model.nbody + np.arange(model.njnt)
    last_joint_nodes = model.nbody + model.body_jntadr + model.body_jntnum - 1
    body_nodes = np.where(model.body_jntnum > 0, last_joint_nodes, np.arange(model.nbody))
    is_first_joint = np.arange(model.njnt) == model.body_jntadr[model.jnt_bodyid]
    joint_parents = np.where(is_first_joint, model.jnt_bodyid, joint_nodes - 1)
    joint_parents[model.jnt_type == _FREE] = 0  # Its qpos is a pose in the world frame.
    owners = np.concatenate([np.arange(model.nbody), model.geom_bodyid, model.site_bodyid])
    parents = np.concatenate([body_nodes[model.body_parentid], joint_parents, body_nodes[owners]])
    positions = jnp.vstack([body_pos, joint_pos, model.body_ipos, model.geom_pos, model.site_pos])
    quats = jnp.vstack([body_quat, joint_quat, model.body_iquat, model.geom_quat, model.site_quat])

    transforms = _compose_from_root(parents, _to_matrices(positions, quats), multiply_matrices)
    rotations, origins = transforms[:, :3, :3], transforms[:, :3, 3]
    first_inertial = model.nbody + model.njnt
    first_geom, first_site = first_inertial + model.nbody, len(parents) - model.nsite

    def rotate_to_world(vectors: jax.Array) -> jax.Array:
        return jnp.sum(rotations[joint_parents] * vectors[:, None], axis=2)

    is_free = (model.jnt_type == _FREE)[:, None]
    anchors = origins[joint_parents] + rotate_to_world(model.jnt_pos)
    return data.replace(
        qpos=qpos,
        xanchor=jnp.where(is_free, joint_pos, anchors),
        xaxis=rotate_to_world(model.jnt_axis),
        xpos=origins[body_nodes],
        xquat=_compose_from_root(parents, quats, _multiply_quaternions)[body_nodes],
        xmat=rotations[body_nodes],
        xipos=origins[first_inertial:first_geom],
        ximat=rotations[first_inertial:first_geom],
        geom_xpos=origins[first_geom:first_site],
        geom_xmat=rotations[first_geom:first_site],
        site_xpos=origins[first_site:],
        site_xmat=rotations[first_site:],
    )


def compute_centers_of_mass(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Computes the subtrees' centers of mass, and inertias and motion axes about them."""
    weights = get_ancestor_mask(model.body_parentid).T * model.body_mass
    masses = weights.sum(axis=1, keepdims=True)
    centers = multiply_matrices(weights, data.xipos) / jnp.maximum(masses, mujoco.mjMINVAL)
    centers = jnp.where(masses < mujoco.mjMINVAL, data.xipos, centers)
    root_centers = centers[model.body_rootid]

    # MuJoCo's layout: xx, yy, zz, xy, xz, yz, mass * offset, mass.
    rows, columns = np.array([0, 1, 2, 0, 0, 1]), np.array([0, 1, 2, 1, 2, 2])
    offsets, mass = data.xipos - root_centers, model.body_mass[:, None]
    rotated = compute_dot(data.ximat[:, rows] * model.body_inertia[:, None], data.ximat[:, columns])
    squares = offsets[:, [1, 0, 0, 0, 0, 0]] ** 2 + offsets[:, [2, 2, 1, 0, 0, 0]] ** 2
    shift = jnp.where(rows == columns, squares, -offsets[:, rows] * offsets[:, columns])
    cinert = jnp.hstack([rotated + mass * shift, mass * offsets, mass])

    joint_type = model.jnt_type[model.dof_jntid]
    index_in_joint = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    is_free_translation = (joint_type == _FREE) & (index_in_joint < 3)
    axes = data.xaxis[model.dof_jntid]
    if (has_three_axes := np.isin(joint_type, (_FREE, _BALL))).any():
        body_axes = data.xmat[model.dof_bodyid, :, index_in_joint % 3]
        axes = jnp.where(has_three_axes[:, None], body_axes, axes)
        axes = jnp.where(is_free_translation[:, None], np.eye(3)[index_in_joint % 3], axes)
    levers = root_centers[model.dof_bodyid] - data.xanchor[model.dof_jntid]
    cdof = jnp.where(
        (is_free_translation | (joint_type == _SLIDE))[:, None],
        jnp.pad(axes, ((0, 0), (3, 0))),
        jnp.hstack([axes, compute_cross(axes, levers)]),
    )
    return data.tree_replace({"subtree_com": centers, "cdof": cdof, "_impl.cinert": cinert})


def compute_mass_matrix(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Computes the dense mass matrix by the composite rigid body algorithm."""
    subtree_mask = get_ancestor_mask(model.body_parentid).T
    subtree_mask[0] = False  # MuJoCo leaves the world's composite inertia at 0.
    composite = multiply_matrices(subtree_mask, data._impl.cinert)
    momenta = _apply_inertia(composite[model.dof_bodyid], data.cdof)
    products = jnp.sum(momenta[:, None] * data.cdof, axis=2)
    is_ancestor = get_ancestor_mask(model.dof_parentid)
    matrix = jnp.where(is_ancestor, products, jnp.where(is_ancestor.T, products.T, 0))
    matrix += np.eye(model.nv) * model.dof_armature
    return data.tree_replace({"_impl.crb": composite, "_impl.M": matrix})


def compute_velocities(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Computes the bodies' spatial velocities and the motion axes' time derivatives."""
    # An axis moves with the degrees of freedom before it, but not with those of its own group.
    groups = get_dof_groups(model)
    preceding_mask = get_ancestor_mask(model.dof_parentid) & (groups[:, None] != groups)
    masks = np.vstack([_get_body_dof_mask(model), preceding_mask])
    velocities = multiply_matrices(masks, data.cdof * data.qvel[:, None])
    cdof_dot = _cross_spatial(velocities[model.nbody :], data.cdof, is_force=False)
    return data.replace(cvel=velocities[: model.nbody], cdof_dot=cdof_dot)


def compute_bias_forces(model: mjx.Model, data: mjx.Data) -> mjx.Data:
    """Computes the Coriolis, centrifugal and gravitational forces."""
    body_dof_mask, cinert = _get_body_dof_mask(model), data._impl.cinert
    accelerations = multiply_matrices(body_dof_mask, data.cdof_dot * data.qvel[:, None])
    if not model.opt.disableflags & mjx.DisableBit.GRAVITY:
        accelerations -= jnp.pad(model.opt.gravity, (3, 0))
    forces = _apply_inertia(cinert, accelerations)
    forces += _cross_spatial(data.cvel, _apply_inertia(cinert, data.cvel), is_force=True)
    projected = body_dof_mask.T[:, :, None] * forces * data.cdof[:, None]
    return data.replace(qfrc_bias=projected.sum(axis=(1, 2)))


def compute_jacobians(
    model: mjx.Model, data: mjx.Data, point: jax.Array, body_id: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the translational and rotational Jacobians [nv, 3] of `point` on a body."""
    mask = jnp.asarray(_get_body_dof_mask(model), jnp.float32)[body_id][:, None]
    offsets = point - data.subtree_com[model.body_rootid[model.dof_bodyid]]
    angular, linear = data.cdof[:, :3], data.cdof[:, 3:]
    return mask * (linear + compute_cross(angular, offsets)), mask * angular


def get_ancestor_mask(parents: np.ndarray) -> np.ndarray:
    """Returns [i, j]: whether j is i or an ancestor of i. A parent's index is below its child's."""
    mask = np.eye(len(parents), dtype=bool)
    for child, parent in enumerate(parents):
        if parent >= 0:
            mask[child] |= mask[parent]
    return mask


def get_dof_groups(model: mjx.Model | mujoco.MjModel) -> np.ndarray:
    """Returns [nv] labels, equal for the three axes of one joint's translation or rotation."""
    index_in_joint = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    return 2 * model.dof_jntid + index_in_joint // 3


def _get_body_dof_mask(model: mjx.Model) -> np.ndarray:
    """Returns [nbody, nv]: whether a degree of freedom moves a body."""
    return get_ancestor_mask(model.body_parentid)[:, model.dof_bodyid]


def _normalize_quaternions(model: mjx.Model, qpos: jax.Array) -> jax.Array:
    starts = model.jnt_qposadr + 3 * (model.jnt_type == _FREE)
    for start in starts[np.isin(model.jnt_type, (_FREE, _BALL))]:
        qpos = qpos.at[start : start + 4].set(math.normalize(qpos[start : start + 4]))
    return qpos


def _get_joint_transforms(model: mjx.Model, qpos: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each joint's translation [njnt, 3] and rotation [njnt, 4] in the frame before it."""
    joint_type, address = model.jnt_type[:, None], model.jnt_qposadr[:, None]
    displacements = (qpos - model.qpos0)[address]
    half_angles = jnp.where(joint_type == _SLIDE, 0, displacements / 2)
    axes = jnp.pad(model.jnt_axis, ((0, 0), (1, 0)))
    quats = jnp.cos(half_angles) * _IDENTITY_QUATERNION + jnp.sin(half_angles) * axes
    translations = (joint_type == _SLIDE) * displacements * model.jnt_axis
    is_free = joint_type == _FREE
    if (has_quaternion := is_free | (joint_type == _BALL)).any():
        entries = qpos[has_quaternion * (address + 3 * is_free + np.arange(4))]
        quats = jnp.where(has_quaternion, entries, quats)
        translations = jnp.where(is_free, qpos[is_free * (address + np.arange(3))], translations)
    # A rotation about the anchor p moves the origin by p - R p. A free joint's anchor is 0.
    twice_cross = 2 * compute_cross(quats[:, 1:], model.jnt_pos)
    translations -= quats[:, :1] * twice_cross
    return translations - compute_cross(quats[:, 1:], twice_cross), quats


def _to_matrices(positions: jax.Array, quats: jax.Array) -> jax.Array:
    """Returns homogeneous transforms [n, 4, 4]."""
    upper = jnp.concatenate([jax.vmap(math.quat_to_mat)(quats), positions[:, :, None]], axis=2)
    return jnp.pad(upper, ((0, 0), (0, 1), (0, 0))) + np.diag([0, 0, 0, 1])


def _compose_from_root(
    parents: np.ndarray, transforms: jax.Array, multiply: Callable[..., jax.Array]
) -> jax.Array:
    """Returns each node's product of `transforms` from the root, node 0, which is the identity."""
    while parents.any():
        transforms, parents = multiply(transforms[parents], transforms), parents[parents]
    return transforms


def _multiply_quaternions(u: jax.Array, v: jax.Array) -> jax.Array:
    return jnp.sum(_QUATERNION_SIGNS * u[:, None] * v[:, _QUATERNION_INDICES], axis=2)


def _apply_inertia(inertias: jax.Array, motions: jax.Array) -> jax.Array:
    """Multiplies spatial inertias [n, 10] by motion vectors [n, 6].

    An inertia's 6 × 6 matrix is [[I, h×], [-h×, m]].
    """
    symmetric_indices = np.array([[0, 3, 4], [3, 1, 5], [4, 5, 2]])
    skew_indices = 6 + _SKEW_INDICES
    indices = np.block([[symmetric_indices, skew_indices], [skew_indices, np.full((3, 3), 9)]])
    signs = np.block([[np.ones((3, 3)), _SKEW_SIGNS], [-_SKEW_SIGNS, np.eye(3)]])
    return _multiply_pattern(inertias, indices, signs, motions)


def _cross_spatial(velocities: jax.Array, vectors: jax.Array, is_force: bool) -> jax.Array:
    """Returns the spatial cross products of velocities [n, 6] with motions or forces [n, 6].

    The product's 6 × 6 matrix is [[w×, 0], [v×, w×]]. For a force it is the negated transpose.
    """
    indices = np.block([[_SKEW_INDICES, _SKEW_INDICES], [3 + _SKEW_INDICES, _SKEW_INDICES]])
    signs = np.kron([[1, 0], [1, 1]], _SKEW_SIGNS)
    if is_force:
        indices, signs = indices.T, -signs.T
    return _multiply_pattern(velocities, indices, signs, vectors)


def _multiply_pattern(
    entries: jax.Array, indices: np.ndarray, signs: np.ndarray, vectors: jax.Array
) -> jax.Array:
    """Multiplies each matrix `signs * entries[i, indices]` by `vectors[i]`."""
    columns = [signs[:, k] * entries[:, indices[:, k]] * vectors[:, k, None] for k in range(6)]
    return functools.reduce(jnp.add, columns)  # A reduction would not fuse with its neighbors.
