"""A point mass in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.scene import Floor, Pose, Scene, View, make_ball_scene
from nsbench.envs.task import TASKS, Outcome, Params, Parts, Task, is_set

_SPEED = 0.2  # Per step, at full action.
_WALL = 1.5
_RADIUS = 0.25  # It only affects rendering.
_BONUS_EDGE = -1.1  # The bonus region's edge, which is left of every initial position.


@TASKS.register("point_mass")
class PointMass(Task):
    """A point that observes only its position, and is rewarded for being near a hidden goal."""

    spec = Spec(obs_shape=(2,), action_size=2, horizon=100)
    params = {
        "goal": np.float32(0),
        "goal_position": np.full(2, np.inf, np.float32),
        "bonus": np.float32(0),
        "actuator_gear": np.ones((2, 1), np.float32),
    }
    parts = {"motor": Parts(2, {"x": [0], "y": [1]})}
    can_terminate = False

    def reset(self, params: Params, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
        return position, position

    def step(
        self, params: Params, state: jax.Array, action: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Outcome]:
        position = jnp.clip(state + _SPEED * action * params["actuator_gear"][:, 0], -_WALL, _WALL)
        goal = jnp.stack([jnp.cos(params["goal"]), jnp.sin(params["goal"])])
        goal = jnp.where(jnp.isinf(params["goal_position"]).any(), goal, params["goal_position"])
        reward = 1 - jnp.linalg.norm(position - goal)  # 1 at the goal, and 0 at the center.
        if is_set(params["bonus"]):
            reward += params["bonus"] * (position[0] < _BONUS_EDGE)
        return position, Outcome(position, reward)

    def scene(self) -> Scene:
        floor = Floor(-_RADIUS, 1.0, reach=(_WALL + _RADIUS,) * 2)
        return make_ball_scene(_RADIUS, floor, View((0, 0, 0), 4.8, elevation=-90))

    def get_pose(self, state: jax.Array) -> Pose:
        return Pose.of_ball(state)
