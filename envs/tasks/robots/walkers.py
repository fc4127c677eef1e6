"""Hopper-v5 and Walker2d-v5."""

import jax
import jax.numpy as jnp

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS
from nsbench.envs.tasks.robots.locomotion import LocomotionOptions, LocomotionTask
from nsbench.envs.tasks.robots.robot import Data


class _Walker(LocomotionTask):
    defaults = LocomotionOptions(control_cost=1e-3, healthy_reward=1.0)
    substeps = 4
    reset_noise = 5e-3

    def observe_body(self, data: Data) -> dict[str, jax.Array]:
        return super().observe_body(data) | {"speeds": jnp.clip(data.qvel, -10, 10)}


@TASKS.register("hopper")
class Hopper(_Walker):
    """Gymnasium's Hopper-v5: one leg in a plane. An episode ends when it falls."""

    file = GYMNASIUM_ASSETS / "hopper.xml"
    view = View((0, 0, 0.8), 2.6)

    def terminated(self, data: Data) -> jax.Array:
        height, angle = data.qpos[1:3]
        state = jnp.concatenate([data.qpos[2:], data.qvel])
        return ~((height > 0.7) & (jnp.abs(angle) < 0.2) & (jnp.abs(state) < 100).all())


@TASKS.register("walker2d")
class Walker2d(_Walker):
    """Gymnasium's Walker2d-v5: two legs in a plane. An episode ends when it falls."""

    file = GYMNASIUM_ASSETS / "walker2d_v5.xml"
    view = View((0, 0, 0.8), 2.6)
    limbs = {
        "right_leg": ("thigh_joint", "leg_joint", "foot_joint"),
        "left_leg": ("thigh_left_joint", "leg_left_joint", "foot_left_joint"),
    }

    def terminated(self, data: Data) -> jax.Array:
        height, angle = data.qpos[1:3]
        return ~((height > 0.8) & (height < 2.0) & (jnp.abs(angle) < 1.0))
