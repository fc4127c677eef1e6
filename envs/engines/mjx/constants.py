"""A port of `mj_setConst`, which MJX lacks: the mass-dependent constants that scale constraints."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.mjx import dynamics
from nsbench.envs.engines.mjx.pipeline import smooth
from nsbench.envs.engines.mjx.quiet_import import mjx
from nsbench.envs.task import Params
from nsbench.runtime import hardware

_BODY_FIELDS = {"body_mass", "body_inertia", "body_ipos", "body_iquat", "body_pos", "body_quat"}
_MASS_MATRIX_FIELDS = _BODY_FIELDS | {"dof_armature", "jnt_pos", "jnt_axis", "tendon_armature"}


def derive_constants(mj_model: mujoco.MjModel, fields: Params, model: mjx.Model) -> Params:
    """Returns the constants of a model with changed fields.

    Args:
      mj_model: the unmodified model.
      fields: the changed fields by name.
      model: MJX's conversion of `mj_model`.

    Returns:
      The constants by field name. It is empty if `fields` does not affect the mass matrix.
    """
    if not fields.keys() & _MASS_MATRIX_FIELDS:
        return {}
    with hardware.use_standard_numerics():
        with jax.ensure_compile_time_eval():
            data = mjx.make_data(mj_model, impl="jax")
        return _compute_constants(mj_model, model.tree_replace(fields), data)


def _compute_constants(mj_model: mujoco.MjModel, model: mjx.Model, data: mjx.Data) -> Params:
    data = smooth.tendon(model, smooth.com_pos(model, smooth.kinematics(model, data)))
    data = smooth.tendon_armature(model, smooth.crb(model, data))
    inertia = mjx.full_m(model, data)
    inverse = jnp.linalg.inv(inertia)

    def compute_body_weights(point: jax.Array, body: jax.Array) -> jax.Array:
        """Returns [2]: the mean inverse inertia for a force and for a torque at `point`."""
        jacobians = dynamics.compute_jacobians(model, data, point, body)
        return jnp.stack([jnp.trace(j.T @ inverse @ j) / 3 for j in jacobians])

    # The weight of a body that only slides along the axes is its inverse mass.
    is_slider, dof_body = mj_model.body_simple[:, None] == 2, mj_model.dof_bodyid
    inverse_mass = 1 / jnp.maximum(model.body_mass, mujoco.mjMINVAL)
    weights = jax.vmap(compute_body_weights)(data.xipos, jnp.arange(mj_model.nbody))
    # The three axes of a free or ball joint's translation or rotation share their mean.
    groups = dynamics.get_dof_groups(mj_model)
    same_group = groups[:, None] == groups
    dof_weights = (same_group / same_group.sum(1, keepdims=True)) @ jnp.diag(inverse)
    constants = {
        "body_subtreemass": dynamics.get_ancestor_mask(mj_model.body_parentid).T @ model.body_mass,
        "body_invweight0": jnp.where(is_slider, inverse_mass[:, None] * np.array([1, 0]), weights),
        "dof_invweight0": jnp.where(is_slider[dof_body, 0], inverse_mass[dof_body], dof_weights),
        "stat.meaninertia": jnp.trace(inertia) / mj_model.nv,
    }
    if mj_model.ntendon:
        moments = data._impl.ten_J
        constants["tendon_invweight0"] = jnp.sum((moments @ inverse) * moments, axis=1)
    return constants
