"""An actor and a critic V(s) that learn with eligibility traces, one transition at a time.

It follows Stream AC(λ) (Elsayed et al. 2024, arXiv 2410.14606). A subclass chooses the default
parts and the step sizes, and can add a recurrent state.
"""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nsbench.agent import Observation, Transition
from nsbench.agents.parts.assembly import NetworkSpec
from nsbench.agents.parts.module import ForwardPass, LearnerModule, NetworkInputs
from nsbench.agents.parts.update_rules import StepSize, UpdateStep
from nsbench.agents.stream_ac.base import NetworkState, TraceLearner, TraceState
from nsbench.agents.stream_ac.policies import CategoricalPolicy, GaussianPolicy
from nsbench.environment import Diagnostics


class TraceAC(TraceLearner):
    """The base class of the actor-critics whose actor follows the likelihood-ratio gradient."""

    @abc.abstractmethod
    def _get_step_sizes(self, settings: Any) -> tuple[StepSize, StepSize]:
        """Returns the step sizes of the actor and of the critic."""

    def act(
        self, state: TraceState, obs: Observation, key: jax.Array
    ) -> tuple[TraceState, jax.Array]:
        noise = self._policy.draw_noise(key, state.episode.noise.shape, jnp.float32)
        noise = jnp.zeros_like(noise) if self._takes_mean_action else noise
        state, episode = self._observe_first_obs(state, obs), state.episode._replace(noise=noise)
        inputs = self._make_inputs(state, obs, episode.time)
        actor = self._update_memory(state.actor, inputs.x, episode.last)
        critic = self._update_memory(state.critic, inputs.x, episode.last)
        outputs, _ = self._apply_network(self._get_parts(state).get_module("actor"), actor, inputs)
        state = state._replace(actor=actor, critic=critic, episode=episode)
        return state, self._policy.get_action(outputs, noise)

    def update(
        self, state: TraceState, transition: Transition, key: jax.Array
    ) -> tuple[TraceState, Diagnostics]:
        """Computes δ, and updates both networks along their traces."""
        settings, episode, actor, critic = state.settings, state.episode, state.actor, state.critic
        state, observed = self._observe_transition(state, transition)
        actor_module, critic_module = map(self._get_parts(state).get_module, ("actor", "critic"))

        def compute_value(params: optax.Params) -> tuple[jax.Array, ForwardPass]:
            network = critic._replace(params=params)
            outputs, forward_pass = self._apply_network(critic_module, network, observed.inputs)
            return outputs[0], forward_pass

        (value, critic_pass), critic_gradient = jax.value_and_grad(compute_value, has_aux=True)(
            critic.params
        )
        next_critic = self._update_memory(critic, observed.next_inputs.x, state.episode.last)
        next_outputs, _ = self._apply_network(critic_module, next_critic, observed.next_inputs)
        td_error = observed.scaled_reward + observed.discount * next_outputs[0] - value

        def compute_objective(params: optax.Params) -> tuple[jax.Array, Any]:
            """Returns log π of the action plus the entropy bonus."""
            network = actor._replace(params=params)
            outputs, forward_pass = self._apply_network(actor_module, network, observed.inputs)
            log_prob, entropy = self._policy.evaluate_action(outputs, episode.noise)
            objective = log_prob + self._compute_bonus(settings, outputs, entropy, td_error)
            return objective, (entropy, forward_pass)

        def make_step(gradient: optax.Updates, step_size: StepSize) -> UpdateStep:
            loss_gradient = optax.tree.scale(-td_error, gradient)
            decay = settings.gamma * settings.trace_decay
            return UpdateStep(
                gradient, td_error, loss_gradient, decay, episode.time == 0, *step_size
            )

        actor_gradient, (entropy, actor_pass) = jax.grad(compute_objective, has_aux=True)(
            actor.params
        )
        actor_step_size, critic_step_size = self._get_step_sizes(settings)
        steps = {
            "actor": (make_step(actor_gradient, actor_step_size), actor_pass),
            "critic": (make_step(critic_gradient, critic_step_size), critic_pass),
        }
        state, diagnostics = self._apply_steps(state, steps, transition.obs, key)
        return state, {"td_error": td_error, "value": value, "entropy": entropy, **diagnostics}

    @property
    def _policy(self) -> CategoricalPolicy | GaussianPolicy:
        return CategoricalPolicy() if self.spec.discrete else GaussianPolicy()

    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        input_size = self._get_obs_size() + int(self.observes_time)
        policy_size = self.spec.action_size * (1 if self.spec.discrete else 2)
        return {
            "actor": NetworkSpec(input_size, {"last": policy_size}, has_trace=True),
            "critic": NetworkSpec(input_size, {"last": 1}, has_trace=True),
        }

    def _compute_bonus(
        self, settings: Any, outputs: jax.Array, entropy: jax.Array, td_error: jax.Array
    ) -> jax.Array:
        """Returns the actor's regularizer times the sign of δ, since δ multiplies its gradient."""
        return settings.entropy * jnp.sign(td_error) * entropy

    def _update_memory(self, state: NetworkState, x: jax.Array, last: jax.Array) -> NetworkState:
        """Advances any recurrent state by the input `x` and the action and reward before it."""
        return state

    def _apply_network(
        self, module: LearnerModule, state: NetworkState, inputs: NetworkInputs
    ) -> tuple[jax.Array, ForwardPass]:
        """Returns the concatenated results of the output layers, and the intermediate values."""
        outputs, forward_pass = module.compute_outputs(state.params, inputs)
        return outputs[0] if len(outputs) == 1 else jnp.concatenate(outputs), forward_pass

    def _run_networks(self, state: TraceState, obs: Observation) -> Mapping[str, ForwardPass]:
        """Uses the middle of an episode as the time, and the recurrent state of `state`."""
        parts = self._get_parts(state)
        inputs = self._make_inputs(state, obs, (self.spec.horizon or 0) // 2)
        return {
            name: self._apply_network(parts.get_module(name), getattr(state, name), inputs)[1]
            for name in ("actor", "critic")
        }
