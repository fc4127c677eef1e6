"""Two hard-exploration tasks, each with two chains that lead to a reward."""

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.environment import Spec
from nsbench.envs.task import TASKS, Params
from nsbench.envs.tasks.finite_mdp.base import FiniteTask, Outcomes

_CHAINS = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])  # The start is state 0.
_ENDS = _CHAINS[:, -1]
_PARAMS = FiniteTask.params | {"end_rewards": np.full(2, np.inf, np.float32)}


def _get_end_reward(params: Params, state: jax.Array, defaults: list[float]) -> jax.Array:
    """Returns the reward of `state` if it ends a chain, and otherwise 0."""
    is_end, rewards = state == _ENDS, params["end_rewards"]
    return jnp.sum(is_end * jnp.where(jnp.isinf(rewards), np.array(defaults, np.float32), rewards))


@TASKS.register("lock")
class Lock(FiniteTask):
    """RestartQ-UCB's combination lock. One wrong action leads to a sink with a small reward."""

    spec = Spec((1,), 2, 5, True, states=(10,), reward_range=(0, 1))
    params = _PARAMS

    def get_outcomes(self, params: Params, state: jax.Array, action: jax.Array) -> Outcomes:
        sink, failure_rate = 9, 0.02  # A failure has the other action's effect.
        successors = np.full((10, 2), sink)
        successors[0], successors[_ENDS, 0] = _CHAINS[:, 0], _ENDS
        successors[_CHAINS[:, :-1], 0] = _CHAINS[:, 1:]
        intended = np.eye(10, dtype=np.float32)[successors]
        transitions = (1 - failure_rate) * intended + failure_rate * intended[:, ::-1]
        probabilities = jnp.asarray(transitions)[state, action]
        reward = _get_end_reward(params, state, defaults=[1, 0.25])
        return probabilities, jnp.where(np.arange(10) == sink, 1 / 40, reward)


@TASKS.register("river")
class River(FiniteTask):
    """Forked RiverSwim: left, right against the current, or across to the other river."""

    spec = Spec((1,), 3, 20, True, states=(9,), reward_range=(0, 1))
    params = _PARAMS

    def get_outcomes(self, params: Params, state: jax.Array, action: jax.Array) -> Outcomes:
        back, ahead, across = (np.arange(9) for _ in range(3))
        back[_CHAINS[:, 0]], back[_CHAINS[:, 1:]] = 0, _CHAINS[:, :-1]
        ahead[0], ahead[_CHAINS[:, :-1]] = _CHAINS[0, 0], _CHAINS[:, 1:]
        across[_CHAINS] = _CHAINS[::-1]
        identity = np.eye(9, dtype=np.float32)
        right = 0.3 * identity[ahead] + 0.6 * identity + 0.1 * identity[back]
        transitions = np.stack([identity[back], right, identity[across]], axis=1)
        probabilities = jnp.asarray(transitions)[state, action]
        reward = (action == 1) * _get_end_reward(params, state, defaults=[1, 0.95])
        return probabilities, jnp.full(9, reward + 0.05 * (state + action == 0))
