"""The rows of joint limits and of pyramidal contacts, built with no scatter and no `dot_general`.

Each function returns MJX's `_Efc`, or None if the model has no such row.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nsbench.envs.engines.mjx import dynamics
from nsbench.envs.engines.mjx.quiet_import import constraint, mjx
from nsbench.envs.engines.mjx.small_linalg import compute_dot


def build_limit_rows(model: mjx.Model, data: mjx.Data) -> constraint._Efc | None:
    """Returns one row for each limited slide or hinge, for the nearer end of its range."""
    is_scalar = np.isin(model.jnt_type, (mjx.JointType.SLIDE, mjx.JointType.HINGE))
    joints = np.flatnonzero(is_scalar & model.jnt_limited)
    if model.opt.disableflags & mjx.DisableBit.LIMIT or not len(joints):
        return None
    qpos, dofs = data.qpos[model.jnt_qposadr[joints]], model.jnt_dofadr[joints]
    to_low, to_high = qpos - model.jnt_range[joints, 0], model.jnt_range[joints, 1] - qpos
    jacobian = jnp.where(to_low < to_high, 1, -1)[:, None] * np.eye(model.nv)[dofs]
    return _build_unilateral_rows(
        jacobian,
        jnp.minimum(to_low, to_high),
        model.jnt_margin[joints],
        invweight=model.dof_invweight0[dofs],
        solref=model.jnt_solref[joints],
        solimp=model.jnt_solimp[joints],
    )


def build_pyramid_rows(model: mjx.Model, data: mjx.Data, condim: int) -> constraint._Efc | None:
    """Returns two rows for each friction direction of each contact that has this `condim`."""
    contacts = np.flatnonzero(data._impl.contact.dim == condim)
    if not len(contacts):
        return None
    rows = np.repeat(contacts, 2 * (condim - 1))
    directions = np.tile(np.repeat(np.arange(1, condim), 2), len(contacts))
    contact = jax.tree.map(lambda x: x[rows], data._impl.contact)
    friction = data._impl.contact.friction[rows, directions - 1] * np.resize([1, -1], len(rows))
    # Directions 1 and 2 slide along the tangents. Directions 3 to 5 rotate about the frame's axes.
    scaled_axes = friction[:, None] * data._impl.contact.frame[rows, directions % 3]
    is_sliding = (directions < 3)[:, None]
    forces = contact.frame[:, 0] + jnp.where(is_sliding, scaled_axes, 0)
    torques = jnp.where(is_sliding, 0, scaled_axes)

    def project_wrench(point: Array, body: Array, force: Array, torque: Array) -> Array:
        linear, angular = dynamics.compute_jacobians(model, data, point, body)
        return compute_dot(linear, force) + compute_dot(angular, torque)

    bodies = jnp.asarray(model.geom_bodyid)[contact.geom.T]
    first, second = (jax.vmap(project_wrench)(contact.pos, x, forces, torques) for x in bodies)
    sliding_squared = contact.friction[:, 0] ** 2
    inverse_weight = model.body_invweight0[bodies[0], 0] + model.body_invweight0[bodies[1], 0]
    inverse_weight *= (1 + sliding_squared) * 2 * sliding_squared / model.opt.impratio
    return _build_unilateral_rows(
        second - first,
        contact.dist,
        contact.includemargin,
        invweight=inverse_weight,
        solref=contact.solref,
        solimp=contact.solimp,
    )


def _build_unilateral_rows(
    jacobian: Array, distance: Array, margin: Array, **fields: Array
) -> constraint._Efc:
    """Returns rows whose Jacobian is 0 unless `distance` is below `margin`."""
    violation = distance - margin
    return constraint._Efc(
        J=jacobian * (violation < 0)[:, None],
        pos_aref=jnp.minimum(violation, 0),
        pos_imp=violation,
        margin=margin,
        frictionloss=jnp.zeros_like(violation),
        **fields,
    )
