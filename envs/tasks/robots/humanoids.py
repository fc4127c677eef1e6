"""Humanoid-v5 and HumanoidStandup-v5.

Gymnasium's observation contains the inertias and the actuator forces, and expresses velocities and
torques about the center of mass. That would reveal hidden masses and gears. These tasks therefore
compute all of those components from the unmodified model.
"""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.robots.locomotion import LocomotionTask, PlanarLocomotionOptions
from nsbench.envs.tasks.robots.robot import Data, Robot, RobotOptions

# RK4 integrates damping explicitly, and diverges with more. MJX diverges with less friction.
HUMANOID_LIMITS = {"damping": (0.1, 3.0), "friction": (0.1, 10.0)}
STANDUP_LIMITS = HUMANOID_LIMITS | {"gravity": (0.1, 10.0)}  # Without gravity it rises forever.
_READINGS = ("xipos", "ximat", "subtree_com", "cvel", "cfrc_ext")
_LIMBS = {
    "right_leg": ("right_hip_x", "right_hip_z", "right_hip_y", "right_knee"),
    "right_arm": ("right_shoulder1", "right_shoulder2", "right_elbow"),
    "left_leg": ("left_hip_x", "left_hip_z", "left_hip_y", "left_knee"),
    "left_arm": ("left_shoulder1", "left_shoulder2", "left_elbow"),
}


@TASKS.register("humanoid")
class Humanoid(LocomotionTask):
    """Gymnasium's Humanoid-v5: a biped with arms. An episode ends when it falls."""

    defaults = PlanarLocomotionOptions(control_cost=0.1, healthy_reward=5.0)
    file = GYMNASIUM_ASSETS / "humanoid.xml"
    view = View((0, 0, 0.9), 2.8, azimuth=135)
    substeps, plane, readings, limbs = 5, 2, _READINGS, _LIMBS
    limits = HUMANOID_LIMITS
    speed_weight = 1.25

    def position(self, data: Data) -> jax.Array:
        return _compute_nominal_center(self.model, data)[:2]

    def observe_body(self, data: Data) -> dict[str, jax.Array]:
        return _observe_humanoid(self.model, data)

    def compute_contact_cost(self, data: Data) -> jax.Array:
        return _compute_contact_cost(self.model, data)

    def terminated(self, data: Data) -> jax.Array:
        return ~((data.qpos[2] > 1.0) & (data.qpos[2] < 2.0))


@TASKS.register("humanoid_standup")
class HumanoidStandup(Robot):
    """Gymnasium's HumanoidStandup-v5: it starts on its back, and is rewarded for its height."""

    defaults = RobotOptions(control_cost=0.1)
    file = GYMNASIUM_ASSETS / "humanoidstandup.xml"
    view = View((0.2, 0, 0.5), 3.0)
    substeps, plane, readings, limbs = 5, 2, _READINGS, _LIMBS
    limits = STANDUP_LIMITS
    rewards_height = True

    def observe(self, data: Data) -> dict[str, jax.Array]:
        return _observe_humanoid(self.model, data)

    def reward(self, params: Params, data: Data) -> jax.Array:
        return data.qpos[2] / self.model.opt.timestep + 1 - _compute_contact_cost(self.model, data)


def _observe_humanoid(model: mujoco.MjModel, data: Data) -> dict[str, jax.Array]:
    joint_order = np.argsort(model.actuator_trnid[:, 0])  # Each joint but the root has one motor.
    return {
        "positions": data.qpos[2:],
        "speeds": data.qvel,
        "inertias": _compute_inertias(model, data),
        "body_speeds": _compute_body_velocities(model, data),
        "motor_forces": (model.actuator_gear[:, 0].astype(np.float32) * data.command)[joint_order],
        "contact_forces": _compute_contact_forces(model, data),
    }


def _compute_nominal_center(model: mujoco.MjModel, data: Data) -> jax.Array:
    """Returns [3]: the center of mass for the unmodified masses."""
    mass_fractions = (model.body_mass / model.body_mass.sum()).astype(np.float32)
    return jnp.sum(mass_fractions[:, None] * data.xipos, 0)


def _compute_center_offset(model: mujoco.MjModel, data: Data) -> jax.Array:
    """Returns [3]: the vector from the true center of mass to the nominal one."""
    return _compute_nominal_center(model, data) - data.subtree_com[1]


def _compute_inertias(model: mujoco.MjModel, data: Data) -> jax.Array:
    """Returns `cinert` [nbody - 1, 10]: the inertia about the center, mass · offset, and mass."""
    mass = model.body_mass[1:, None].astype(np.float32)
    principal = model.body_inertia[1:].astype(np.float32)
    axes = data.ximat[1:].reshape(-1, 3, 3)
    offset = data.xipos[1:] - _compute_nominal_center(model, data)
    i, j = np.array([[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])
    rotated = jnp.sum(axes[:, i] * axes[:, j] * principal[:, None], axis=-1)
    parallel_axis = (i == j) * jnp.sum(offset**2, 1, keepdims=True) - offset[:, i] * offset[:, j]
    return jnp.hstack([rotated + mass * parallel_axis, mass * offset, mass])


def _compute_body_velocities(model: mujoco.MjModel, data: Data) -> jax.Array:
    """Returns `cvel` [nbody - 1, 6], about the nominal center of mass."""
    angular, linear = jnp.split(data.cvel[1:], 2, axis=1)
    return jnp.hstack([angular, linear + jnp.cross(angular, _compute_center_offset(model, data))])


def _compute_contact_forces(model: mujoco.MjModel, data: Data) -> jax.Array:
    """Returns `cfrc_ext` [nbody - 1, 6], with its torques about the nominal center of mass."""
    torque, force = jnp.split(data.cfrc_ext[1:], 2, axis=1)
    return jnp.hstack([torque - jnp.cross(_compute_center_offset(model, data), force), force])


def _compute_contact_cost(model: mujoco.MjModel, data: Data) -> jax.Array:
    return jnp.minimum(5e-7 * jnp.sum(_compute_contact_forces(model, data) ** 2), 10)
