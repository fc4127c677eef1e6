"""The base class of the robots that are rewarded for moving, with their reward factors."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.task import Params, is_set
from nsbench.envs.tasks.robots.robot import Data, Robot, RobotOptions
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class LocomotionOptions(RobotOptions):
    healthy_reward: float = 0.0  # The reward for each step that does not terminate.
    observe_position: bool = False  # Prepends x, or x and y, to the observation.


@dataclasses.dataclass(frozen=True)
class PlanarLocomotionOptions(LocomotionOptions):
    """The options of a robot that can also move along y."""

    sideways_cost: float = setting(0.0, low=0)  # The weight of |speed across the heading|.
    # Whether `target_velocity` sets the heading, and rewards the speed along it up to its norm.
    project_velocity: bool = False


class LocomotionTask(Robot):
    """A robot that is rewarded for its speed along x, unless a factor sets another objective."""

    defaults = LocomotionOptions()
    plane = 1
    speed_weight: ClassVar[float] = 1.0

    def __init__(self, engine: str, options: Settings | None = None) -> None:
        super().__init__(engine, options)
        inf = np.full(self.plane, np.inf, np.float32)
        self.params |= {"direction": np.float32(1), "target_speed": inf[0], "goal_position": inf}
        if self.plane == 2:
            self.params |= {"heading": np.float32(0), "target_velocity": inf}

    def observe(self, data: Data) -> dict[str, jax.Array]:
        position = {"place": data.origin + data.qpos[: self.plane]}
        return (position if self.options.observe_position else {}) | self.observe_body(data)

    def observe_body(self, data: Data) -> dict[str, jax.Array]:
        """Returns the observation's components, except for the position along the ground."""
        return {"positions": data.qpos[self.plane :], "speeds": data.qvel}

    def reward(self, params: Params, data: Data) -> jax.Array:
        healthy = jnp.logical_not(self.terminated(data))
        bonus = self.options.healthy_reward * healthy - self.compute_contact_cost(data)
        return self.speed_weight * self._compute_progress(params, data) + bonus

    def compute_contact_cost(self, data: Data) -> jax.Array | float:
        """Returns the penalty for contact forces."""
        return 0.0

    def _compute_progress(self, params: Params, data: Data) -> jax.Array:
        """Returns the motion term. A goal overrides a target velocity, and that a target speed."""
        along, across = data.moved[0], data.moved[-1]
        if is_set(params.get("heading")):
            along, across = _project_on_heading(params["heading"], along, across)
        progress = speed = params["direction"] * along / self.seconds
        for name, value in {
            "target_speed": speed,
            "target_velocity": data.moved / self.seconds,
            "goal_position": data.origin + self.position(data),
        }.items():
            if not is_set(target := params.get(name)):
                continue
            if name == "target_velocity" and self.options.project_velocity:
                heading, has_target = jnp.arctan2(target[1], target[0]), jnp.isfinite(target).all()
                forward, sideways = _project_on_heading(heading, *data.moved)
                forward /= self.seconds
                folded_speed = jnp.minimum(forward, 2 * jnp.linalg.norm(target) - forward)
                progress = jnp.where(has_target, folded_speed, progress)
                across = jnp.where(has_target, sideways, across)
            else:
                error = value - target
                error = jnp.abs(error) if error.ndim == 0 else jnp.linalg.norm(error)
                progress = jnp.where(jnp.isinf(target).any(), progress, -error)
        if self.plane == 2 and self.options.sideways_cost:
            progress -= self.options.sideways_cost * jnp.abs(across) / self.seconds
        return progress


def _project_on_heading(
    heading: jax.Array, x: jax.Array, y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the components of (x, y) along and across the angle `heading`."""
    cos, sin = jnp.cos(heading), jnp.sin(heading)
    return cos * x + sin * y, cos * y - sin * x
