"""A grid world in plain JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.scene import Floor, Pose, Scene, View, make_ball_scene
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.finite_mdp.base import FiniteOptions, FiniteTask, Outcomes
from nsbench.errors import UsageError
from nsbench.settings import setting

_MOVES = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]])  # Stay, up, right, down, left.


@dataclasses.dataclass(frozen=True)
class GridOptions(FiniteOptions):
    columns: int = setting(5, low=2, high=32)  # The number of cells along x.
    rows: int = setting(5, low=2, high=32)
    goal_reward: float = setting(1.0, low=-1000, high=1000)
    step_reward: float = setting(-0.1, low=-1000, high=1000)  # The reward on every other cell.
    bernoulli: bool = False  # Whether a reward is 0 or 1, with one of these two as its mean.


@TASKS.register("grid_world")
class GridWorld(FiniteTask):
    """A grid with five discrete moves. It observes its cell, and a hidden one is rewarded."""

    defaults = GridOptions(regret=False)
    params = FiniteTask.params | {"goal_position": np.full(2, np.inf, np.float32)}

    def __init__(self, engine: str, options: GridOptions | None = None) -> None:
        super().__init__(engine, options)
        shape = columns, rows = self.options.columns, self.options.rows
        step_reward, goal_reward = self.options.step_reward, self.options.goal_reward
        if goal_reward <= step_reward:
            raise UsageError(
                f"options.goal_reward must exceed step_reward={step_reward:g}, got {goal_reward:g}."
            )
        self.is_bernoulli = self.options.bernoulli
        if self.is_bernoulli and (step_reward < 0 or goal_reward > 1):
            raise UsageError(
                "options.bernoulli requires step_reward and goal_reward in [0, 1], "
                f"got {step_reward:g} and {goal_reward:g}."
            )
        reward_range = (0, 1) if self.is_bernoulli else (step_reward, goal_reward)
        self.spec = Spec((2,), len(_MOVES), 60, True, states=shape, reward_range=reward_range)
        self.limits = {"goal_position": (0, max(shape) - 1)}
        self._cells = np.indices(shape).reshape(2, -1).T
        # A square grid has a scalar bound, which the program hashes of its stored runs contain.
        self._max_cell = rows - 1 if columns == rows else self._cells[-1]

    def check_factor(self, name: str, indices: list[int], value: np.ndarray) -> None:
        max_cell = self._cells[-1]
        is_finite_goal = name == "goal_position" and np.isfinite(value).all()
        if is_finite_goal and (value > max_cell[: value.size]).any():  # A scalar sets only x.
            raise UsageError(
                f"goal_position must be at most {max_cell.tolist()}, got {value.tolist()}."
            )

    def get_outcomes(self, params: Params, state: jax.Array, action: jax.Array) -> Outcomes:
        cells, max_cell, options = self._cells, self._max_cell, self.options
        cell = jnp.clip(jnp.asarray(cells)[state] + jnp.asarray(_MOVES)[action], 0, max_cell)
        goal = params["goal_position"]
        goal = jnp.where(jnp.isinf(goal).any(), max_cell, jnp.round(goal))
        if options.columns != options.rows:  # `limits` clips jitter only to the longer side.
            goal = jnp.minimum(goal, max_cell)
        rewards = jnp.where((goal == cells).all(axis=1), options.goal_reward, options.step_reward)
        return jnp.float32((cell == cells).all(axis=1)), rewards

    def scene(self) -> Scene:
        center = self.options.columns / 2, self.options.rows / 2
        view = View((*center, 0), 1.3 * max(self.spec.states), elevation=-90)
        return make_ball_scene(0.35, Floor(-0.35, 1.0, center, center), view)

    def get_pose(self, state: jax.Array) -> Pose:
        return Pose.of_ball(jnp.asarray(self._cells)[state] + 0.5)
