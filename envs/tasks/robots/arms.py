"""Reacher-v5 and Pusher-v5."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.robots.robot import Data, Robot, RobotOptions


class _Arm(Robot):
    """Moves a body to a marker, or to the hidden `goal_position` if a factor sets one."""

    readings = ("xpos",)
    params = {"goal_position": np.full(2, np.inf, np.float32)}

    def _get_xpos(self, body: str, data: Data) -> jax.Array:
        return data.xpos[self.model.body(body).id]

    def _compute_goal_distance(self, body: str, params: Params, data: Data) -> jax.Array:
        marker, hidden_goal = self._get_xpos(self.markers[0], data), params["goal_position"]
        goal = jnp.where(jnp.isinf(hidden_goal).any(), marker, marker.at[:2].set(hidden_goal))
        return jnp.linalg.norm(self._get_xpos(body, data) - goal)

    def _sample_qvel(self, key: jax.Array) -> jax.Array:
        """Returns initial velocities, which are nonzero only for the arm's `nu` leading joints."""
        return 5e-3 * self.speed_noise(key).at[self.model.nu :].set(0)


@TASKS.register("reacher")
class Reacher(_Arm):
    """Gymnasium's Reacher-v5: two links reach for a target."""

    defaults = RobotOptions(control_cost=1.0)
    file = GYMNASIUM_ASSETS / "reacher.xml"
    view = View((0, 0, 0), 0.6, elevation=-90)
    substeps = 2
    horizon = 50
    markers, carrier = ("target",), "fingertip"

    def start(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        arm_key, target_key, speed_key = jax.random.split(key, 3)
        area_fraction, revolutions = jax.random.uniform(target_key, (2,), jnp.float32)
        radius, angle = 0.2 * jnp.sqrt(area_fraction), math.tau * revolutions
        target = radius * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        arm = jax.random.uniform(arm_key, (2,), jnp.float32, -0.1, 0.1)
        return jnp.concatenate([arm, target]), self._sample_qvel(speed_key)

    def observe(self, data: Data) -> dict[str, jax.Array]:
        return {
            "positions": jnp.concatenate([jnp.cos(data.qpos[:2]), jnp.sin(data.qpos[:2])]),
            "target": data.qpos[2:],
            "speeds": data.qvel[:2],
            "offset": (self._get_xpos("fingertip", data) - self._get_xpos("target", data))[:2],
        }

    def reward(self, params: Params, data: Data) -> jax.Array:
        return -self._compute_goal_distance("fingertip", params, data)


@TASKS.register("pusher")
class Pusher(_Arm):
    """Gymnasium's Pusher-v5: an arm of seven joints pushes a cylinder to a goal."""

    defaults = RobotOptions(control_cost=0.1)
    file = GYMNASIUM_ASSETS / "pusher_v5.xml"
    view = View((0.3, -0.25, -0.1), 2.0, azimuth=150, elevation=-45)
    substeps = 5
    horizon = 100
    props, markers, carrier = ("object",), ("goal",), "tips_arm"

    def start(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Puts the cylinder at the first of 32 random positions that is clear of the goal.

        The probability that there is none is 1e-13.
        """
        position_key, speed_key = jax.random.split(key)
        low, high = np.array([[-0.3, -0.2], [0, 0.2]], np.float32)
        candidates = jax.random.uniform(position_key, (32, 2), jnp.float32, low, high)
        position = candidates[jnp.argmax(jnp.linalg.norm(candidates, axis=1) > 0.17)]
        return jnp.asarray(self.initial_qpos).at[7:9].set(position), self._sample_qvel(speed_key)

    def observe(self, data: Data) -> dict[str, jax.Array]:
        bodies = {name: self._get_xpos(name, data) for name in ("tips_arm", "object", "goal")}
        return {"positions": data.qpos[:7], "speeds": data.qvel[:7]} | bodies

    def reward(self, params: Params, data: Data) -> jax.Array:
        offset = self._get_xpos("object", data) - self._get_xpos("tips_arm", data)
        return -self._compute_goal_distance("object", params, data) - 0.5 * jnp.linalg.norm(offset)
