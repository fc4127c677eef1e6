"""Collects PPO's rollouts from parallel streams of one scenario that share their weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import AgentWrapper, Observation, Transition
from nsbench.agents.ppo.base import FrozenPolicy, PPOState
from nsbench.agents.ppo.inference import PolicyExtras, Rollout
from nsbench.environment import Diagnostics, Environment
from nsbench.runtime.stream import Stream, StreamState


class _ActorState(NamedTuple):
    memory: Any
    inputs: jax.Array  # The input of the last `act`.
    sample: jax.Array  # Its action before clipping.


class _RolloutActor(AgentWrapper):
    """Samples actions in one stream. The weights are outside its state, so streams share them."""

    learner: FrozenPolicy

    def __init__(self, policy: FrozenPolicy, weights: PPOState) -> None:
        super().__init__(policy.spec)
        self.learner, self.weights = policy, weights
        self.inference = policy.inference.get_pretraining_inference()
        self.privileges = policy.privileges | self.inference.privileges

    def init(self, key: jax.Array, settings: None) -> _ActorState:
        inputs = jnp.zeros(self.learner.input_size)
        sample = self.learner.actor.apply(self.weights.actor, inputs).mode
        return _ActorState(self.inference.init_memory(), inputs, sample)

    def act(self, state: _ActorState, obs: Observation, key: jax.Array) -> tuple[Any, jax.Array]:
        inputs = self.build_inputs(state.memory, obs)
        sample = self.learner.actor.apply(self.weights.actor, inputs).sample_action(key)
        return _ActorState(state.memory, inputs, sample), self.learner.clip_action(sample)

    def update(self, state: Any, transition: Transition, key: jax.Array) -> tuple[Any, Diagnostics]:
        memory, diagnostics = self.inference.step(
            self.weights.settings, self.weights.model, state.memory, transition, key
        )
        return state._replace(memory=memory), diagnostics

    def abandon_episode(self, state: _ActorState) -> _ActorState:
        return state._replace(memory=self.inference.init_memory())

    def build_inputs(self, memory: Any, obs: Observation) -> jax.Array:
        belief = self.inference.get_belief(self.weights.model, memory)
        return self.learner.build_inputs(self.weights, obs, belief)


class _RolloutStream(Stream):
    """A stream whose records have `PolicyExtras` in place of the agent's diagnostics."""

    agent: _RolloutActor

    def update_agent(
        self, state: _ActorState, transition: Transition, key: jax.Array
    ) -> tuple[_ActorState, Diagnostics, PolicyExtras]:
        updated, diagnostics = self.agent.update(state, transition, key)
        next_inputs = self.agent.build_inputs(updated.memory, transition.next_obs)
        inference = self.agent.inference.get_extras(state.memory, diagnostics)
        extras = PolicyExtras(state.inputs, next_inputs, state.sample, transition.hint, inference)
        return updated, {}, extras


def init_streams(
    policy: FrozenPolicy, weights: PPOState, env: Environment, key: jax.Array
) -> StreamState:
    """Returns [envs] initial states of streams, each with its own sequence of regimes."""
    actor = _RolloutActor(policy, weights)
    keys = jax.random.split(key, policy.settings.envs)
    return jax.vmap(lambda key: Stream(env, actor).init(key, actor.init(key, None)))(keys)


def collect_rollout(
    policy: FrozenPolicy, weights: PPOState, env: Environment, streams: StreamState, t: jax.Array
) -> tuple[StreamState, Rollout]:
    """Takes `rollout` steps in all streams, from step `t`. Returns their states and the rollout."""
    step = jax.vmap(_RolloutStream(env, _RolloutActor(policy, weights)).step, (0, None))
    next_streams, record = jax.lax.scan(step, streams, t + jnp.arange(policy.settings.rollout))
    transition = record.transition._replace(regime=None)
    return next_streams, Rollout(transition, record.extras, ~record.diverged, streams.agent.memory)
