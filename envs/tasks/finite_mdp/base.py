"""The base class of the tabular tasks."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.envs.task import Outcome, Params, Task, is_set
from nsbench.settings import Settings

Outcomes = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class FiniteOptions(Settings):
    regret: bool = True  # Whether to report regret, which costs a value iteration at each change.


class FiniteTask(Task):
    """A finite MDP that starts in state 0. It observes the state's index in `spec.states`.

    Attributes:
      is_bernoulli: whether a reward is 0 or 1, with the mean that `get_outcomes` returns.
    """

    defaults = FiniteOptions()
    params = {"slip": np.float32(0)}
    can_terminate = False
    can_diverge = False
    is_bernoulli = False

    @abc.abstractmethod
    def get_outcomes(self, params: Params, state: jax.Array, action: jax.Array) -> Outcomes:
        """Returns the probability and the mean reward, each [states], of every next state."""

    def reset(self, params: Params, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.int32(0), jnp.zeros(self.spec.obs_shape, jnp.float32)

    def step(
        self, params: Params, state: jax.Array, action: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Outcome]:
        draws = jax.random.uniform(key, (4,))
        if is_set(params["slip"]):
            random_action = jnp.int32(draws[0] * self.spec.action_size)
            action = jnp.where(draws[1] < params["slip"], random_action, action)
        probabilities, rewards = self.get_outcomes(params, state, action)
        cdf = jnp.sum(np.tri(len(probabilities), dtype=np.float32) * probabilities, axis=1)
        state = jnp.sum(cdf[:-1] <= draws[2] * cdf[-1], dtype=jnp.int32)
        reward = jnp.float32(draws[3] < rewards[state]) if self.is_bernoulli else rewards[state]
        return state, Outcome(jnp.stack(jnp.unravel_index(state, self.spec.states)), reward)
