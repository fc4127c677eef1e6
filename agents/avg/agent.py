"""Action Value Gradient (Vasan et al. 2024, arXiv 2411.15370), following its reference code."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nsbench.agents.parts.context_gating
import nsbench.agents.parts.rmsprop_rules  # noqa: F401  (these modules register the default parts)
from nsbench.agent import AGENTS, Observation, Transition, as_contextual, require_vectors
from nsbench.agents.avg.td_scaling import TDScale
from nsbench.agents.common.distributions import sample_squashed_gaussian
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.parts.assembly import LearnerParts, NetworkSpec, TrainedNetwork
from nsbench.agents.parts.conditioning import CONDITIONINGS
from nsbench.agents.parts.learner import StreamingLearner
from nsbench.agents.parts.module import ForwardPass, NetworkInputs
from nsbench.agents.parts.networks import NETWORKS
from nsbench.agents.parts.transforms import TRANSFORMS
from nsbench.agents.parts.update_rules import UPDATE_RULES, StepSize, UpdateStep
from nsbench.environment import Diagnostics
from nsbench.settings import PartChoice, Settings, declare_part, declare_part_list, setting
from nsbench.utils.control_flow import select_tree
from nsbench.utils.pytrees import declare_format_1_fields

_OBS_PRIOR = 1e-4  # As in Gymnasium's NormalizeObservation, which the reference code uses.


@dataclasses.dataclass(frozen=True)
class AVGSettings(Settings):
    """The defaults are the published settings for HalfCheetah, Ant and Humanoid."""

    width: int = setting(256, low=1, high=8192)
    actor_lr: float = setting(6.3e-3, low=0)
    critic_lr: float = setting(8.7e-3, low=0)
    alpha: float = setting(0.07, low=0)  # The entropy coefficient.
    gamma: float = setting(0.99, low=0, high=1)
    network: PartChoice = declare_part(NETWORKS, "penultimate_norm")
    update_rule: PartChoice = declare_part(UPDATE_RULES, "rmsprop")
    conditioning: PartChoice = declare_part(CONDITIONINGS, "gate")
    transforms: PartChoice = declare_part_list(TRANSFORMS)


@declare_format_1_fields(
    actor_optimizer="actor_optimiser", critic_optimizer="critic_optimiser", conditioning="gate"
)
class AVGState(NamedTuple):
    settings: AVGSettings
    actor: optax.Params
    critic: optax.Params
    actor_optimizer: Any  # The state of the update rule.
    critic_optimizer: Any
    obs_moments: Moments
    td_scale: TDScale
    episode_starts: jax.Array  # [] bool. If true, `act` adds its observation to `obs_moments`.
    noise: jax.Array  # [action_size] The standard normal sample of the last action.
    conditioning: Any  # None without a context.
    transforms: Mapping[str, Mapping[str, Any]]  # By network, and then by transformation.


@AGENTS.register("avg")
class AVG(StreamingLearner):
    """Action Value Gradient, context-free, with its published settings for HalfCheetah."""

    defaults = AVGSettings()

    def init(self, key: jax.Array, settings: AVGSettings) -> AVGState:
        parts = self._parts.bind_settings(settings)
        conditioning = parts.init_conditioning(key)
        actor_key, critic_key = jax.random.split(key)
        params = parts.init_params({"actor": actor_key, "critic": critic_key}, conditioning)
        actor, critic = (parts.init_network(name, key, x) for name, x in params.items())
        return AVGState(
            settings=settings,
            actor=actor.params,
            critic=critic.params,
            actor_optimizer=actor.update_rule,
            critic_optimizer=critic.update_rule,
            obs_moments=Moments.init(self.spec.obs_shape),
            td_scale=TDScale.init(),
            episode_starts=jnp.array(True),
            noise=jnp.zeros(self.spec.action_size, jnp.float32),
            conditioning=conditioning,
            transforms={"actor": actor.transforms, "critic": critic.transforms},
        )

    def act(self, state: AVGState, obs: Observation, key: jax.Array) -> tuple[AVGState, jax.Array]:
        moments = state.obs_moments.add(as_contextual(obs).obs, prior=_OBS_PRIOR)
        moments = select_tree(state.episode_starts, moments, state.obs_moments)
        noise = jax.random.normal(key, state.noise.shape, jnp.float32)
        noise = jnp.zeros_like(noise) if self._takes_mean_action else noise
        state = state._replace(obs_moments=moments, episode_starts=jnp.array(False), noise=noise)
        parts, inputs = self._get_parts(state), self._make_inputs(state, obs)
        (action, _), _ = _sample_action(parts, state.actor, inputs, noise)
        return state, action

    def update(
        self, state: AVGState, transition: Transition, key: jax.Array
    ) -> tuple[AVGState, Diagnostics]:
        settings, parts = state.settings, self._get_parts(state)
        x = self._make_inputs(state, transition.obs)
        moments = state.obs_moments.add(as_contextual(transition.next_obs).obs, prior=_OBS_PRIOR)
        state = state._replace(obs_moments=moments)
        next_x = self._make_inputs(state, transition.next_obs)

        # XLA shares this forward pass with `act`. One backward pass of Q serves both losses.
        sample_action: Callable = functools.partial(
            _sample_action, parts, inputs=x, noise=state.noise
        )
        (action, log_prob), actor_vjp, actor_pass = jax.vjp(
            sample_action, state.actor, has_aux=True
        )
        (q, critic_pass), (dq_dcritic, dq_daction) = jax.value_and_grad(
            lambda critic, action: _compute_q(parts, critic, x, action), (0, 1), has_aux=True
        )(state.critic, action)

        # δ = (r + γ (Q(s', a') - α log π(a' | s')) - Q(s, a)) / σ, with a new sample a'.
        next_noise = jax.random.normal(key, state.noise.shape, jnp.float32)
        (next_action, next_log_prob), _ = _sample_action(parts, state.actor, next_x, next_noise)
        next_value, _ = _compute_q(parts, state.critic, next_x, next_action)
        next_value -= settings.alpha * next_log_prob
        discount = jnp.where(transition.terminated, 0.0, settings.gamma)
        soft_reward = transition.reward - settings.alpha * log_prob
        td_scale = state.td_scale.update(soft_reward, discount, transition.terminated)
        td_error = (transition.reward + discount * next_value - q) / td_scale.sigma

        # The critic minimizes δ² by a semi-gradient, and the actor α log π(a | s) - Q(s, a).
        critic_gradient = optax.tree.scale(-2 * td_error / td_scale.sigma, dq_dcritic)
        (actor_gradient,) = actor_vjp((-dq_daction, jnp.full_like(log_prob, settings.alpha)))
        actor_step = _make_step(
            optax.tree.scale(-1.0, actor_gradient), 1.0, actor_gradient, settings.actor_lr
        )
        critic_step = _make_step(
            dq_dcritic, td_error * td_scale.sigma, critic_gradient, settings.critic_lr
        )
        actor = TrainedNetwork(state.actor, state.actor_optimizer, state.transforms["actor"])
        critic = TrainedNetwork(state.critic, state.critic_optimizer, state.transforms["critic"])
        conditioning = state.conditioning
        actor = parts.update_network("actor", actor, actor_step, actor_pass, conditioning, key)
        critic = parts.update_network("critic", critic, critic_step, critic_pass, conditioning, key)

        context = as_contextual(transition.obs).context
        conditioning, diagnostics = parts.conditioning.update(conditioning, context)
        state = state._replace(
            actor=actor.params,
            critic=critic.params,
            actor_optimizer=actor.update_rule,
            critic_optimizer=critic.update_rule,
            td_scale=td_scale,
            episode_starts=transition.terminated | transition.truncated,
            conditioning=conditioning,
            transforms={"actor": actor.transforms, "critic": critic.transforms},
        )
        return state, {"td_error": td_error, "q": q, "entropy": -log_prob, **diagnostics}

    def abandon_episode(self, state: AVGState) -> AVGState:
        return state._replace(episode_starts=jnp.array(True))

    def keep_learned(self, trained: AVGState, state: AVGState) -> AVGState:
        return trained._replace(episode_starts=state.episode_starts, noise=state.noise)

    def blend(self, old: AVGState, fresh: AVGState, mix: Callable) -> AVGState:
        actor, critic = jax.tree.map(mix, (old.actor, old.critic), (fresh.actor, fresh.critic))
        fresh = fresh._replace(obs_moments=old.obs_moments, conditioning=old.conditioning)
        return fresh._replace(actor=actor, critic=critic)

    def _get_network_specs(self) -> Mapping[str, NetworkSpec]:
        require_vectors(self.spec, "AVG")
        obs_size, size = self.spec.obs_shape[0], self.spec.action_size
        return {
            "actor": NetworkSpec(obs_size, {"mean": size, "log_variance": size}, has_trace=False),
            "critic": NetworkSpec(obs_size + size, {"value": 1}, has_trace=False),
        }

    def _get_params(self, state: AVGState) -> Mapping[str, Any]:
        return {"actor": state.actor, "critic": state.critic}

    def _run_networks(self, state: AVGState, obs: Observation) -> Mapping[str, ForwardPass]:
        parts, x = self._get_parts(state), self._make_inputs(state, obs)
        (action, _), actor_pass = _sample_action(parts, state.actor, x, jnp.zeros_like(state.noise))
        return {"actor": actor_pass, "critic": _compute_q(parts, state.critic, x, action)[1]}

    def _make_inputs(self, state: AVGState, obs: Observation) -> NetworkInputs:
        raw_obs, context = as_contextual(obs)
        x = state.obs_moments.normalize(raw_obs)
        return self._get_parts(state).make_inputs(state.conditioning, context, x)


@dataclasses.dataclass(frozen=True)
class FactoredAVGSettings(AVGSettings):
    update_rule: PartChoice = declare_part(UPDATE_RULES, "factored_rmsprop")


@AGENTS.register("factored_avg")
class FactoredAVG(AVG):
    """AVG with second moments factored by row and column, which is faster and halves the state."""

    defaults = FactoredAVGSettings()


def _sample_action(
    parts: LearnerParts, params: optax.Params, inputs: NetworkInputs, noise: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], ForwardPass]:
    """Returns the action for standard normal `noise` [action_size], and its log density."""
    # The reference code names the second a log standard deviation, but uses it as a log variance.
    (mean, log_variance), forward_pass = parts.get_module("actor").compute_outputs(params, inputs)
    return sample_squashed_gaussian(mean, jnp.clip(log_variance, -20, 2), noise), forward_pass


def _compute_q(
    parts: LearnerParts, params: optax.Params, inputs: NetworkInputs, action: jax.Array
) -> tuple[jax.Array, ForwardPass]:
    (q,), forward_pass = parts.get_module("critic").compute_outputs(params, inputs.append(action))
    return q[0], forward_pass


def _make_step(gradient: Any, td_error: Any, loss_gradient: Any, rate: float) -> UpdateStep:
    """Returns a step without a trace. Each transition is independent, like an episode's first."""
    return UpdateStep(gradient, td_error, loss_gradient, 0.0, True, *StepSize.from_value(rate))
