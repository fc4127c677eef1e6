"""Ant-v5."""

import dataclasses

import jax
import jax.numpy as jnp

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS
from nsbench.envs.tasks.robots.locomotion import LocomotionTask, PlanarLocomotionOptions
from nsbench.envs.tasks.robots.robot import Data


@dataclasses.dataclass(frozen=True)
class AntOptions(PlanarLocomotionOptions):
    observe_contact_forces: bool = True  # The contact cost applies in either case.


@TASKS.register("ant")
class Ant(LocomotionTask):
    """Gymnasium's Ant-v5: four legs, with contact forces in the observation."""

    defaults = AntOptions(control_cost=0.5, healthy_reward=1.0)
    file = GYMNASIUM_ASSETS / "ant.xml"
    view = View((0, 0, 0.4), 4.2, elevation=-35)
    substeps = 5
    reset_noise = 0.1
    plane = 2
    readings = ("xpos", "cfrc_ext")
    limbs = {  # Each has the name of the body that attaches it to the torso.
        "front_left_leg": ("hip_1", "ankle_1"),
        "front_right_leg": ("hip_2", "ankle_2"),
        "back_leg": ("hip_3", "ankle_3"),
        "right_back_leg": ("hip_4", "ankle_4"),
    }

    def speed_noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (self.model.nv,), jnp.float32)

    def position(self, data: Data) -> jax.Array:
        return data.xpos[1, :2]  # As in Gymnasium, the torso's position lags by one substep.

    def observe_body(self, data: Data) -> dict[str, jax.Array]:
        components = super().observe_body(data)
        if self.options.observe_contact_forces:
            components["contact_forces"] = _clip_contact_forces(data)
        return components

    def compute_contact_cost(self, data: Data) -> jax.Array:
        return 5e-4 * jnp.sum(_clip_contact_forces(data) ** 2)

    def terminated(self, data: Data) -> jax.Array:
        return ~((data.qpos[2] >= 0.2) & (data.qpos[2] <= 1.0))


def _clip_contact_forces(data: Data) -> jax.Array:
    return jnp.clip(data.cfrc_ext[1:], -1, 1)
