"""A task wrapper that repeats each action."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from nsbench.environment import Spec
from nsbench.envs.task import Outcome, Params, Task, TaskWrapper
from nsbench.utils.control_flow import select_tree


class ActionRepeat(TaskWrapper):
    """Applies each action for `count` steps of `task`, and sums their rewards.

    It stops early if `task` diverges, or if `task` terminates and `terminates` is true.
    """

    def __init__(self, task: Task, count: int, terminates: bool) -> None:
        super().__init__(task)
        self._count, self._terminates, spec = count, terminates, task.spec
        horizon = spec.horizon and math.ceil(spec.horizon / count)
        self.spec = Spec(spec.obs_shape, spec.action_size, horizon, spec.discrete)

    def step(
        self, params: Params, state: Any, action: jax.Array, key: jax.Array
    ) -> tuple[Any, Outcome]:
        def step_once(carry: tuple[Any, Outcome], key: jax.Array) -> tuple[Any, None]:
            state, total = carry
            state, (obs, reward, *flags) = self.task.step(params, state, action, key)
            obs, reward = jnp.float32(obs), jnp.float32(total.reward + reward)
            outcome = Outcome(obs, reward, *(jnp.asarray(flag, bool) for flag in flags))
            has_ended = jnp.asarray(total.terminated & self._terminates | total.diverged)
            return select_tree(has_ended, carry, (state, outcome)), None

        false = jnp.array(False)
        initial = Outcome(jnp.zeros(self.spec.obs_shape), jnp.float32(0), false, false)
        return jax.lax.scan(step_once, (state, initial), jax.random.split(key, self._count))[0]
