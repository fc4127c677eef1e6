"""Stream-RAC (Elsayed et al., arXiv 2410.14606v3): a reparameterized actor, and Q with traces."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nsbench.agent import AGENTS, Observation, Transition, require_vectors
from nsbench.agents.common.distributions import sample_squashed_gaussian
from nsbench.agents.parts.assembly import LearnerParts, NetworkSpec
from nsbench.agents.parts.module import ForwardPass, NetworkInputs
from nsbench.agents.parts.networks import NETWORKS
from nsbench.agents.parts.update_rules import UPDATE_RULES, StepSize, UpdateStep
from nsbench.agents.stream_ac.base import TraceLearner, TraceSettings, TraceState
from nsbench.agents.stream_ac.policies import get_mean_and_std
from nsbench.environment import Diagnostics
from nsbench.settings import PartChoice, declare_part, setting


@dataclasses.dataclass(frozen=True)
class RACSettings(TraceSettings):
    width: int = setting(256, low=1, high=8192)
    entropy: float = setting(0.025, low=0)  # The temperature τ is this divided by the action size.
    network: PartChoice = declare_part(NETWORKS, "layer_norm_erk")
    update_rule: PartChoice = declare_part(UPDATE_RULES, "max_normalized")
    actor_lr: float = setting(1e-4, low=0)
    critic_lr: float = setting(3e-4, low=0)


@AGENTS.register("stream_rac")
class StreamRAC(TraceLearner):
    """Stream-RAC, context-free, with its published settings."""

    defaults = RACSettings()
    clears_reward_trace = True

    def init(self, key: jax.Array, settings: TraceSettings) -> TraceState:
        state = super().init(key, settings)
        next_action = jnp.zeros(self.spec.action_size, jnp.float32)
        return state._replace(episode=state.episode._replace(next_action=next_action))

    def act(self, state: TraceState, obs: Observation, key: jax.Array) -> tuple[TraceState, Any]:
        """Takes the a' of the last TD target, or a new sample at the start of an episode."""
        state, episode = self._observe_first_obs(state, obs), state.episode
        inputs = self._make_inputs(state, obs, episode.time)
        noise = jax.random.normal(key, episode.noise.shape, jnp.float32)
        noise = jnp.zeros_like(noise) if self._takes_mean_action else noise
        action, _, _ = _sample_action(self._get_parts(state), state.actor.params, inputs, noise)
        is_new = self._takes_mean_action | (episode.time == 0)
        return state, jnp.where(is_new, action, jnp.asarray(episode.next_action))

    def update(
        self, state: TraceState, transition: Transition, key: jax.Array
    ) -> tuple[TraceState, Diagnostics]:
        settings: Any = state.settings
        parts, actor, critic = self._get_parts(state), state.actor.params, state.critic.params
        episode_starts, temperature = (
            state.episode.time == 0,
            settings.entropy / self.spec.action_size,
        )
        state, observed = self._observe_transition(state, transition)
        noise, next_noise = jax.random.normal(key, (2, self.spec.action_size), jnp.float32)

        def compute_soft_value(actor: Any, inputs: NetworkInputs, noise: jax.Array) -> tuple:
            """Returns Q(s, a) - τ log π(a | s) for the sample a, and then `_sample_action`'s."""
            action, log_prob, forward_pass = _sample_action(parts, actor, inputs, noise)
            q, _ = _compute_q(critic, parts, inputs, action)
            return q - temperature * log_prob, (action, log_prob, forward_pass)

        # δ = r + γ (Q(s', a') - τ log π(a' | s')) - Q(s, a), for the action a that was taken.
        next_value, (next_action, _, _) = compute_soft_value(
            actor, observed.next_inputs, next_noise
        )
        (q, critic_pass), critic_gradient = jax.value_and_grad(_compute_q, has_aux=True)(
            critic, parts, observed.inputs, transition.action
        )
        td_error = observed.scaled_reward + observed.discount * next_value - q
        critic_step = UpdateStep(
            critic_gradient,
            td_error,
            optax.tree.scale(-td_error, critic_gradient),
            settings.gamma * settings.trace_decay,
            episode_starts,
            *StepSize.from_value(settings.critic_lr),
        )

        # The actor ascends the soft value of a new sample, with δ = 1 and no trace.
        gradient, (_, log_prob, actor_pass) = jax.grad(compute_soft_value, has_aux=True)(
            actor, observed.inputs, noise
        )
        step_size = StepSize.from_value(settings.actor_lr)
        actor_step = UpdateStep(
            gradient, 1.0, optax.tree.scale(-1.0, gradient), 0.0, episode_starts, *step_size
        )

        steps = {"actor": (actor_step, actor_pass), "critic": (critic_step, critic_pass)}
        state, diagnostics = self._apply_steps(state, steps, transition.obs, key)
        state = state._replace(episode=state.episode._replace(next_action=next_action))
        return state, {"td_error": td_error, "q": q, "entropy": -log_prob, **diagnostics}

    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        require_vectors(self.spec, self.name)
        obs_size, size = self._get_obs_size(), self.spec.action_size
        return {
            "actor": NetworkSpec(obs_size, {"mean": size, "std": size}, has_trace=False),
            "critic": NetworkSpec(obs_size + size, {"last": 1}, has_trace=True),
        }

    def _run_networks(self, state: TraceState, obs: Observation) -> Mapping[str, ForwardPass]:
        parts, inputs = self._get_parts(state), self._make_inputs(state, obs, 0)
        noise = jnp.zeros(self.spec.action_size)
        action, _, actor_pass = _sample_action(parts, state.actor.params, inputs, noise)
        _, critic_pass = _compute_q(state.critic.params, parts, inputs, action)
        return {"actor": actor_pass, "critic": critic_pass}


def _sample_action(
    parts: LearnerParts, params: Any, inputs: NetworkInputs, noise: jax.Array
) -> tuple[jax.Array, jax.Array, ForwardPass]:
    """Returns the tanh-Gaussian's action for standard normal `noise`, and its log density."""
    outputs, forward_pass = parts.get_module("actor").compute_outputs(params, inputs)
    mean, std = get_mean_and_std(jnp.concatenate(outputs))
    return *sample_squashed_gaussian(mean, 2 * jnp.log(std), noise), forward_pass


def _compute_q(
    params: Any, parts: LearnerParts, inputs: NetworkInputs, action: jax.Array
) -> tuple[jax.Array, ForwardPass]:
    (q,), forward_pass = parts.get_module("critic").compute_outputs(params, inputs.append(action))
    return q[0], forward_pass
