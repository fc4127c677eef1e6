"""The online phase of PPO, in which the weights are frozen."""

import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agent import Agent, Observation, Transition, as_contextual
from nsbench.agents.common import networks
from nsbench.agents.common.network_metrics import compute_network_metrics
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.ppo.inference import Inference
from nsbench.agents.ppo.networks import Actor
from nsbench.agents.ppo.settings import PPOSettings
from nsbench.environment import Diagnostics


class PPOState(NamedTuple):
    settings: PPOSettings
    actor: optax.Params
    moments: Moments  # The statistics of the observations.
    model: Any  # The learned parameters of the `Inference`.
    memory: Any  # Its recurrent state. No other field changes in the online phase.


class FrozenPolicy(Agent):
    """An actor whose inputs are the observation, the context and the belief of `inference`."""

    lifelong = False
    actor: Actor
    inference = Inference()
    _takes_mean_action = False

    @property
    def input_size(self) -> int:
        return networks.get_obs_size(self.spec) + self.context_size + self.inference.belief_size

    def init(self, key: jax.Array, settings: PPOSettings) -> PPOState:
        actor_key, model_key = jax.random.split(key)
        return PPOState(
            settings=settings,
            actor=self.actor.init(actor_key, jnp.zeros(self.input_size), settings.deviation),
            moments=Moments.init((networks.get_obs_size(self.spec),)),
            model=self.inference.init(model_key),
            memory=self.inference.init_memory(),
        )

    def build_inputs(self, state: PPOState, obs: Observation, belief: jax.Array) -> jax.Array:
        """Returns the [input_size] input of the actor and the critic."""
        raw_obs, context = as_contextual(obs)
        encoded = networks.encode_obs(self.spec, raw_obs)
        standardized = networks.standardize_inputs(state.moments, encoded)
        return jnp.concatenate([standardized, context, belief])

    def clip_action(self, sample: jax.Array) -> jax.Array:
        return sample if self.spec.discrete else jnp.clip(sample, -1, 1)

    def act(self, state: PPOState, obs: Observation, key: jax.Array) -> tuple[PPOState, jax.Array]:
        belief = self.inference.get_belief(state.model, state.memory)
        policy = self.actor.apply(state.actor, self.build_inputs(state, obs, belief))
        is_greedy = self.settings.greedy or self._takes_mean_action
        sample = policy.mode if is_greedy else policy.sample_action(key)
        return state, self.clip_action(sample)

    def update(
        self, state: PPOState, transition: Transition, key: jax.Array
    ) -> tuple[PPOState, Diagnostics]:
        memory, diagnostics = self.inference.step(
            state.settings, state.model, state.memory, transition, key
        )
        return state._replace(memory=memory), diagnostics

    def keep_learned(self, trained: PPOState, state: PPOState) -> PPOState:
        return trained._replace(memory=state.memory)

    def with_mean_action(self) -> Agent:
        agent = copy.copy(self)
        agent._takes_mean_action = True
        return agent

    def measure_networks(self, state: PPOState, observations: Observation) -> Diagnostics:
        """Measures the actor, with the current belief. The critic exists only in pretraining."""
        belief = self.inference.get_belief(state.model, state.memory)
        inputs = jax.vmap(lambda obs: self.build_inputs(state, obs, belief))(observations)
        activations = networks.compute_activations(self.actor, state.actor, inputs)
        return compute_network_metrics({"actor": (state.actor, activations)})

    def abandon_episode(self, state: PPOState) -> PPOState:
        return state._replace(memory=self.inference.init_memory())
