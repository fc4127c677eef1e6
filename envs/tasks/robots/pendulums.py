"""InvertedPendulum-v5 and InvertedDoublePendulum-v5."""

import jax
import jax.numpy as jnp

from nsbench.envs.engines.models import GYMNASIUM_ASSETS
from nsbench.envs.scene import View
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.robots.robot import Data, Robot


@TASKS.register("inverted_pendulum")
class InvertedPendulum(Robot):
    """Gymnasium's InvertedPendulum-v5: a pole on a cart. An episode ends when it tips."""

    file = GYMNASIUM_ASSETS / "inverted_pendulum.xml"
    view = View((0, 0, 0.25), 2.6, elevation=0)
    substeps = 2

    def reward(self, params: Params, data: Data) -> jax.Array:
        return jnp.where(self.terminated(data), 0.0, 1.0)

    def terminated(self, data: Data) -> jax.Array:
        return jnp.abs(data.qpos[1]) > 0.2


@TASKS.register("inverted_double_pendulum")
class InvertedDoublePendulum(Robot):
    """Gymnasium's InvertedDoublePendulum-v5: two poles on a cart. An episode ends when they tip."""

    file = GYMNASIUM_ASSETS / "inverted_double_pendulum.xml"
    view = View((0, 0, 0.5), 2.8, elevation=0)
    substeps = 5
    reset_noise = 0.1
    readings = ("site_xpos", "qfrc_constraint")

    def speed_noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (self.model.nv,), jnp.float32)

    def observe(self, data: Data) -> dict[str, jax.Array]:
        angles = data.qpos[1:]
        return {
            "positions": jnp.concatenate([data.qpos[:1], jnp.sin(angles), jnp.cos(angles)]),
            "speeds": jnp.clip(data.qvel, -10, 10),
            "contact_forces": jnp.clip(data.qfrc_constraint[:1], -10, 10),
        }

    def reward(self, params: Params, data: Data) -> jax.Array:
        (x, _, height), (_, lower, upper) = data.site_xpos[0], data.qvel
        cost = 0.01 * x**2 + (height - 2) ** 2 + 1e-3 * lower**2 + 5e-3 * upper**2
        return jnp.where(self.terminated(data), 0.0, 10.0) - cost

    def terminated(self, data: Data) -> jax.Array:
        return data.site_xpos[0, 2] <= 1
