"""Baseline agents that do not learn. Scores are reported relative to their returns."""

from typing import Any

import jax
import jax.numpy as jnp

from nsbench.agent import AGENTS, Agent, Observation, Transition
from nsbench.environment import Spec


def sample_uniform_action(spec: Spec, key: jax.Array) -> jax.Array:
    """Returns a uniformly random action index, or a vector [action_size] in [-1, 1]."""
    if spec.discrete:
        return jax.random.randint(key, (), 0, spec.action_size)
    return jax.random.uniform(key, (spec.action_size,), minval=-1, maxval=1)


class _StatelessAgent(Agent):
    def init(self, key: jax.Array, settings: Any) -> tuple:
        return ()

    def update(self, state: tuple, transition: Transition, key: jax.Array) -> tuple[tuple, dict]:
        return state, {}

    def keep_learned(self, trained: tuple, state: tuple) -> tuple:
        return state


@AGENTS.register("random")
class Random(_StatelessAgent):
    """Takes uniformly random actions."""

    def act(self, state: tuple, obs: Observation, key: jax.Array) -> tuple[tuple, jax.Array]:
        return state, sample_uniform_action(self.spec, key)

    def with_mean_action(self) -> Agent:
        """Returns `Zero`. Discrete actions are all equally likely, and ties break at random."""
        return self if self.spec.discrete else Zero(self.spec)


@AGENTS.register("zero")
class Zero(_StatelessAgent):
    """Always takes the action 0."""

    def act(self, state: tuple, obs: Observation, key: jax.Array) -> tuple[tuple, jax.Array]:
        return state, jnp.int32(0) if self.spec.discrete else jnp.zeros(self.spec.action_size)

    def with_mean_action(self) -> Agent:
        return self
