"""Lets a probe skip the physics of an `LSMDP`, and start it from states that are rarely reached."""

import copy
import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Environment
from nsbench.envs.engines.c_engine import CEngine
from nsbench.envs.factors import actions
from nsbench.envs.task import Outcome, Params, Task, TaskWrapper
from nsbench.envs.tasks.finite_mdp.base import FiniteTask
from nsbench.envs.tasks.robots.robot import Robot, find_robot
from nsbench.probe.hooks import ProbeHooks

_MAX_POSITION_OFFSET = 1.5  # In m or rad.
_MAX_VELOCITY_OFFSET = 200.0  # In m/s or rad/s. It is multiplied by the square of the scale.
_OFFSET_COUNT = 2  # The mean number of offset coordinates. Few isolate each termination threshold.


class LSMDPProbeHooks(ProbeHooks):
    """The `ProbeHooks` of the `LSMDP` `env`."""

    skips_dynamics = True

    def __init__(self, env: Any) -> None:
        self._env = env

    @functools.cached_property
    def _shapes(self) -> Any:
        return jax.eval_shape(lambda: self._env.init(jax.random.key(0))[0])

    def hash_untraced_physics(self) -> str | None:
        """Hashes what the C engine's callback holds: the model, the substeps and the readings."""
        robot = find_robot(self._env.task)
        if robot is None or robot.engine != "mujoco":
            return None
        model = robot.simulator.model
        digest = hashlib.sha256(" ".join([str(robot.substeps), *robot.readings]).encode())
        for owner in (model.opt, model):
            for name in dir(owner):
                value = None if name.startswith("_") or "path" in name else getattr(owner, name)
                is_option = owner is not model and isinstance(value, int | float)
                if is_option or isinstance(value, np.ndarray):
                    # Rounding discards the last bits, which can depend on the C library.
                    digest.update(np.float32(np.round(np.float64(value), 9) + 0.0).tobytes())
        return digest.hexdigest()

    def make_cpu_env(self) -> Environment | None:
        """Gives an MJX robot the C engine, since MJX takes minutes to compile and run on a CPU."""
        env = copy.copy(self._env)
        task = env.task = copy.copy(env.task)
        while isinstance(task, TaskWrapper):
            task.task = copy.copy(task.task)
            task = task.task
        if not isinstance(task, Robot) or task.engine != "mjx":
            return None
        task.simulator = CEngine(task.model, task.substeps, task.readings, task.keyframe)
        env.engine = "mujoco"
        return env

    def make_schedule_envs(self) -> list[Environment]:
        """Adds a variant with one-step episodes if a schedule's clock counts episodes."""
        counts_episodes = any(x.clock == "episodes" for x in self._env.timeline.schedules)
        envs: list[Environment] = []
        for terminates in (False, True) if counts_episodes else (False,):
            env = copy.copy(self._env)
            env.task = _ConstantTask(env.task, self._shapes.task, terminates)
            env.compute_params = lambda _: _make_ones(self._shapes.params)
            envs.append(env)
        return envs

    def randomize_state(self, state: Any, key: jax.Array, scale: jax.Array) -> Any:
        env = self._env

        def is_env_state(node: Any) -> bool:
            return isinstance(node, type(self._shapes))

        def replace_task_state(node: Any) -> Any:
            if not is_env_state(node):
                return node
            params = env.compute_params(env.timeline.get_applied_context(node.timeline))
            task = _sample_task_state(env.task, env.default_params | params, key, scale)
            history = actions.init_history(env.default_params | params)
            return node._replace(task=task, history=history, params=params)

        return jax.tree.map(replace_task_state, state, is_leaf=is_env_state)


class _ConstantTask(TaskWrapper):
    """A task that has the shapes of `task`, and computes nothing."""

    def __init__(self, task: Task, state_shapes: Any, terminates: bool) -> None:
        super().__init__(task)
        self._state_shapes, self._terminates = state_shapes, terminates

    def reset(self, params: Params, key: jax.Array) -> tuple[Any, jax.Array]:
        return _make_ones(self._state_shapes), jnp.ones(self.spec.obs_shape)

    def step(
        self, params: Params, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, Outcome]:
        return state, Outcome(jnp.ones(self.spec.obs_shape), jnp.float32(1), self._terminates)


def _sample_task_state(task: Task, params: Params, key: jax.Array, scale: jax.Array) -> Any:
    start_key, position_key, velocity_key = jax.random.split(key, 3)
    if isinstance(task, Robot):
        task = copy.copy(task)
        qpos, qvel = task.start(start_key)
        qpos += _MAX_POSITION_OFFSET * scale * _sample_sparse_offset(position_key, len(qpos))
        qvel += _MAX_VELOCITY_OFFSET * scale**2 * _sample_sparse_offset(velocity_key, len(qvel))
        task.start = lambda key: (qpos, qvel)  # type: ignore[method-assign]
    state = task.reset(params, start_key)[0]
    if isinstance(task, FiniteTask):
        sampled = jax.random.randint(position_key, (), 0, math.prod(task.spec.states), jnp.int32)
        return jnp.where(scale > 0, sampled, state)
    return state


def _sample_sparse_offset(key: jax.Array, size: int) -> jax.Array:
    selection, offset = jax.random.uniform(key, (2, size), jnp.float32)
    return jnp.where(selection * size < _OFFSET_COUNT, 2 * offset - 1, 0)


def _make_ones(shapes: Any) -> Any:
    return jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), shapes)
