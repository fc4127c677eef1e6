"""HalfCheetah-v5."""

import jax
import jax.numpy as jnp

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS
from nsbench.envs.tasks.robots.locomotion import LocomotionOptions, LocomotionTask


@TASKS.register("half_cheetah")
class HalfCheetah(LocomotionTask):
    """Gymnasium's HalfCheetah-v5: a planar runner that cannot fall."""

    defaults = LocomotionOptions(control_cost=0.1)
    file = GYMNASIUM_ASSETS / "half_cheetah.xml"
    view = View((0, 0, 0.5), 2.6)
    substeps = 5
    reset_noise = 0.1
    braked_wind = 4.0  # As in LILAC and MBCD: 28 N in total, against 55 N of friction.
    divergence_speed = 40.0
    limbs = {"back_leg": ("bthigh", "bshin", "bfoot"), "front_leg": ("fthigh", "fshin", "ffoot")}

    def speed_noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (self.model.nv,), jnp.float32)
