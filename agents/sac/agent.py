"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905), which learns online from replay."""

import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agent import AGENTS, Agent, Observation, Situated, Transition, as_contextual
from nsbench.agents.baselines import sample_uniform_action
from nsbench.agents.common.network_metrics import compute_network_metrics
from nsbench.agents.common.networks import compute_activations
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.sac.networks import Networks, Weights
from nsbench.agents.sac.replay import ReplayBuffer, ReplayState
from nsbench.agents.sac.settings import SACSettings
from nsbench.environment import Diagnostics, Spec
from nsbench.errors import UsageError
from nsbench.utils.control_flow import apply_if
from nsbench.utils.pytrees import declare_format_1_fields

_TEMPERATURE_LR, _TEMPERATURE_B1 = 1e-4, 0.5  # Adam's settings in PAD's reference implementation.


@declare_format_1_fields(optimizer_state="optimiser", metrics="shown")
class LearnerState(NamedTuple):
    """The part of the state that a gradient step changes."""

    weights: Weights
    targets: optax.Params  # The two target critics.
    optimizer_state: optax.OptState
    extra: Any  # The additional state of a subclass.
    metrics: Diagnostics  # The metrics of the last gradient step.


@declare_format_1_fields(buffer="ring", has_pending="happened")
class SACState(NamedTuple):
    """Only `act` writes the large fields: the stream may discard an `update`, and so copies it."""

    settings: SACSettings
    learned: LearnerState
    moments: Moments  # The statistics of vector observations.
    buffer: ReplayState
    last: Transition
    has_pending: jax.Array  # Whether `last` has yet to be added to `buffer`.
    wait: jax.Array  # The number of steps until the next gradient step.
    warm: jax.Array  # Whether the warm-up has ended.
    pixels_from_0_to_1: jax.Array  # NaN after a pixel outside [0, 1], which fails the seed.


@AGENTS.register("sac")
class SAC(Agent):
    """Soft actor-critic, from states or from pixels: the reference learner with replay."""

    defaults = SACSettings()
    metric_names: tuple[str, ...] = ("critic_loss", "q", "entropy", "temperature")
    trunk_depth = 0  # The number of encoder layers that a self-supervised task shares.
    _takes_mean_action = False

    def __init__(self, spec: Spec, settings: Any = None, context_size: int = 0) -> None:
        super().__init__(spec, settings, context_size)
        require_supported_spec(spec, self.name)
        self.networks = Networks(spec, self.settings, context_size, self.trunk_depth)
        self.replay = ReplayBuffer(spec, self.settings, context_size)

    def init(self, key: jax.Array, settings: SACSettings) -> SACState:
        weights = self.networks.init(key) | {"log_temperature": jnp.log(settings.temperature)}
        metrics = dict.fromkeys(self.metric_names, jnp.float32(0))
        false, action = jnp.array(False), jnp.zeros(self.spec.action_size)
        next_obs = Situated(jnp.zeros(self.spec.obs_shape), jnp.zeros(self.context_size))
        return SACState(
            settings=settings,
            learned=LearnerState(weights, weights["critics"], init_adam(weights), (), metrics),
            moments=self.networks.init_moments(),
            buffer=self.replay.init(),
            last=Transition(None, action, jnp.float32(0), next_obs, false, false),
            has_pending=false,
            wait=jnp.int32(settings.warmup),
            warm=false,
            pixels_from_0_to_1=jnp.float32(0),
        )

    def act(self, state: SACState, obs: Observation, key: jax.Array) -> tuple[SACState, jax.Array]:
        sample_key, learn_key, act_key = jax.random.split(key, 3)
        obs, should_learn, moments = as_contextual(obs), state.wait == 0, state.moments
        buffer = self.replay.add_step(state.buffer, state.last, state.has_pending, obs)
        batch, mask = self.replay.sample_batch(buffer, sample_key, self.settings.batch)

        def learn_from_batch(learned: LearnerState) -> LearnerState:
            keys = jax.random.split(learn_key, 3)
            inputs = self.networks.preprocess_batch(moments, batch, keys[:2])
            return self.update_learner(state.settings, learned, inputs, mask, keys[2])

        learned = apply_if(should_learn, learn_from_batch, state.learned)
        is_out_of_range = self.spec.pixels and (jnp.abs(obs.obs - 0.5) > 0.501).any()
        inputs = Situated(self.networks.preprocess_obs(moments, obs.obs[None]), obs.context[None])
        features = self.networks.compute_features(state.learned.weights, inputs)
        action = self._choose_action(state, features, act_key)
        return state._replace(
            learned=learned,
            moments=moments if self.spec.pixels else moments.add(obs.obs),
            buffer=buffer,
            wait=jnp.where(should_learn, self.settings.every, state.wait) - 1,
            warm=state.warm | should_learn,
            pixels_from_0_to_1=jnp.where(is_out_of_range, jnp.nan, state.pixels_from_0_to_1),
        ), action

    def update(
        self, state: SACState, transition: Transition, key: jax.Array
    ) -> tuple[SACState, Diagnostics]:
        next_obs = as_contextual(transition.next_obs)
        last = transition._replace(obs=None, next_obs=next_obs, regime=None, hint=None)
        return state._replace(last=last, has_pending=jnp.array(True)), state.learned.metrics

    def abandon_episode(self, state: SACState) -> SACState:
        return state._replace(has_pending=jnp.array(False))

    def keep_learned(self, trained: SACState, state: SACState) -> SACState:
        return trained

    def with_mean_action(self) -> Agent:
        agent = copy.copy(self)
        agent._takes_mean_action = True
        return agent

    def measure_networks(self, state: SACState, observations: Observation) -> Diagnostics:
        """Measures the actor and the two critics, without an encoder, at the mean actions."""
        networks, weights = self.networks, state.learned.weights
        obs, context = jax.vmap(as_contextual)(observations)
        inputs = Situated(networks.preprocess_obs(state.moments, obs), context)
        features = networks.compute_features(weights, inputs)
        actions, _ = networks.sample_actions(weights["actor"], features)
        critic_inputs = jnp.concatenate([features, actions], axis=-1)
        actor = compute_activations(networks.actor, weights["actor"], features)
        critics = [
            layer
            for params in weights["critics"]
            for layer in compute_activations(networks.critic, params, critic_inputs)
        ]
        return compute_network_metrics(
            {"actor": (weights["actor"], actor), "critic": (weights["critics"], critics)}
        )

    def _choose_action(self, state: SACState, features: jax.Array, key: jax.Array) -> jax.Array:
        """Returns the action for `features` [1, size]. A sampled one is uniform in the warm-up."""
        actor = state.learned.weights["actor"]
        if self._takes_mean_action:
            return self.networks.sample_actions(actor, features)[0][0]
        actions, _ = self.networks.sample_actions(actor, features, key)
        return jnp.where(state.warm, actions[0], sample_uniform_action(self.spec, key))

    def update_learner(
        self, settings: Any, state: LearnerState, batch: Transition, mask: jax.Array, key: jax.Array
    ) -> LearnerState:
        """Takes one gradient step on the rows of the preprocessed `batch` that `mask` selects."""
        gradient, metrics = jax.grad(self.networks.compute_loss, has_aux=True)(
            state.weights, state.targets, settings.gamma, batch, mask, key
        )
        updates, optimizer_state = _compute_updates(settings.lr, gradient, state.optimizer_state)
        weights = optax.apply_updates(state.weights, updates)
        targets = optax.incremental_update(weights["critics"], state.targets, settings.tau)
        return LearnerState(weights, targets, optimizer_state, state.extra, metrics)


def init_adam(weights: Weights) -> optax.OptState:
    """Returns Adam's initial state, which does not depend on the learning rate."""
    return optax.adam(0.0).init(weights)


def _compute_updates(lr: float, gradient: Weights, optimizer_state: Any) -> tuple[Weights, Any]:
    """Takes an Adam step in which the temperature has its own learning rate and β₁."""
    name = "log_temperature"
    adam, scaling = optimizer_state
    temperature_update, (temperature_adam, _) = optax.adam(_TEMPERATURE_LR, _TEMPERATURE_B1).update(
        gradient[name], (adam._replace(mu=adam.mu[name], nu=adam.nu[name]), scaling)
    )
    updates, (adam, _) = optax.adam(lr).update(gradient, optimizer_state)
    adam = adam._replace(mu=adam.mu | {name: temperature_adam.mu})
    return updates | {name: temperature_update}, (adam, scaling)


def require_supported_spec(spec: Spec, agent_name: str) -> None:
    if spec.discrete or len(spec.obs_shape) not in (1, 3):
        raise UsageError(f"{agent_name} requires continuous actions, and vector or image inputs.")
