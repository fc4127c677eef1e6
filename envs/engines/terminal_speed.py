"""Limits the speed to which wind and a slope accelerate a robot that nothing else brakes."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.mjx.small_linalg import compute_dot
from nsbench.envs.engines.models import compute_body_jacobians
from nsbench.envs.task import Params, is_set

_TRACTION_FIELDS = ("body_mass", "geom_friction", "opt.gravity")
_X_AXIS = np.array([1, 0, 0], np.float32)


class SpeedLimiter:
    """Reduces the force of wind and slope along each unbounded translation of a model.

    Args:
      model: the unmodified model.
      terminal_speed: in m/s. The force is exact on a step in which it cannot reach this speed.
      braked_wind: the force along x, in N per body, that the default friction brakes. That
        part is never reduced, unless a factor sets the masses, the friction or gravity.
    """

    def __init__(self, model: mujoco.MjModel, terminal_speed: float, braked_wind: float) -> None:
        self._terminal_speed, self._braked_wind = terminal_speed, braked_wind
        data = mujoco.MjData(model)
        mujoco.mj_fwdPosition(model, data)
        linear, angular = compute_body_jacobians(model, data)
        is_bounded = (model.jnt_limited | (model.jnt_stiffness > 0))[model.dof_jntid]
        rotates = angular.any(axis=(0, 1))
        for dof, parent in enumerate(model.dof_parentid):
            rotates[dof] |= parent >= 0 and rotates[parent]
        self._dofs = np.flatnonzero(~is_bounded & ~rotates)
        # [dofs, nbody, 3] The constant direction in which a dof moves a body, or 0.
        self._directions = linear.transpose(2, 0, 1)[self._dofs].astype(np.float32)

    def limit_force(self, params: Params, qvel: jax.Array, seconds: float) -> jax.Array:
        """Returns [nbody, 3]: the "body_force" to apply during the next `seconds`."""
        force, masses = params["body_force"], jnp.float32(params["body_mass"])
        has_slope = is_set(params["ground_angle"])
        if not (is_set(force) or has_slope) or not len(self._dofs):
            return force
        driving_force = force
        if not any(is_set(params[name]) for name in _TRACTION_FIELDS):
            braked = self._braked_wind * _X_AXIS
            driving_force = force - jnp.clip(force, -braked, braked)
        if has_slope:
            weights = masses * (1 - params["body_gravcomp"]) * params["opt.gravity"][0]
            driving_force = force + weights[:, None] * _X_AXIS
        # Python's `sum` is unrolled, since a reduction would launch its own GPU kernel.
        directions, bodies = self._directions, range(len(masses))
        moved_masses = directions.any(axis=2) * masses
        components = compute_dot(driving_force, directions)  # [dofs, nbody]
        total_mass = sum(moved_masses[:, i] for i in bodies)
        speed_change = seconds * sum(components[:, i] for i in bodies) / total_mass
        headroom = self._terminal_speed - jnp.sign(speed_change) * qvel[self._dofs]
        fraction = jnp.clip(headroom / jnp.maximum(jnp.abs(speed_change), 1e-12), 0, 1)
        excess = ((1 - fraction)[:, None] * components)[..., None] * directions
        return force - sum(excess[i] for i in range(len(excess)))

    def exceeds_speed(self, qvel: jax.Array, speed: float) -> jax.Array:
        """Returns whether an unbounded translation is faster than `speed`, in m/s."""
        return jnp.any(jnp.abs(qvel[self._dofs]) > speed)
