"""The state, inputs and reward scaling that the learners with eligibility traces share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

import nsbench.agents.parts.trace_rules  # noqa: F401  (registers the default update rules)
from nsbench.agent import Observation, Transition, as_contextual
from nsbench.agents.common.networks import encode_action, encode_obs, get_obs_size
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.parts.assembly import LearnerParts, TrainedNetwork
from nsbench.agents.parts.conditioning import CONDITIONINGS
from nsbench.agents.parts.learner import StreamingLearner
from nsbench.agents.parts.module import ForwardPass, NetworkInputs
from nsbench.agents.parts.networks import NETWORKS
from nsbench.agents.parts.transforms import TRANSFORMS
from nsbench.agents.parts.update_rules import UPDATE_RULES, UpdateStep
from nsbench.environment import Diagnostics
from nsbench.errors import UsageError
from nsbench.settings import PartChoice, Settings, declare_part, declare_part_list, setting
from nsbench.utils.control_flow import select_tree
from nsbench.utils.pytrees import declare_format_1_fields


@dataclasses.dataclass(frozen=True)
class TraceSettings(Settings):
    width: int = setting(128, low=1, high=8192)
    gamma: float = setting(0.99, low=0, high=1)
    trace_decay: float = setting(0.8, low=0, high=1)  # λ.
    entropy: float = setting(0.01, low=0)  # The entropy coefficient.
    network: PartChoice = declare_part(NETWORKS, "layer_norm")
    update_rule: PartChoice = declare_part(UPDATE_RULES, "obgd")
    conditioning: PartChoice = declare_part(CONDITIONINGS, "input")
    transforms: PartChoice = declare_part_list(TRANSFORMS)


@declare_format_1_fields(update_rule="rule")
class NetworkState(NamedTuple):
    """The state of the actor or of the critic."""

    params: optax.Params
    update_rule: Any  # It holds the eligibility trace.
    memory: Any = None  # The recurrent state of a subclass.


class EpisodeState(NamedTuple):
    """The part of the state that is carried between steps and is not learned."""

    time: jax.Array  # [] int32. The number of steps taken in this episode.
    noise: jax.Array  # [action_size] The random sample from which the last action was computed.
    reward_trace: jax.Array  # [] The discounted sum of past rewards.
    last: jax.Array  # [action_size + 1] The last action and reward, kept across episodes.
    next_action: jax.Array | None = None  # [action_size] The a' of Stream-RAC's last TD target.


class TraceState(NamedTuple):
    settings: TraceSettings
    actor: NetworkState
    critic: NetworkState
    obs_moments: Moments
    trace_moments: Moments  # Of `episode.reward_trace`.
    reward_moments: Moments
    episode: EpisodeState
    conditioning: Any
    transforms: Mapping[str, Mapping[str, Any]]  # By network, and then by transformation.


class Observed(NamedTuple):
    """A transition as the networks receive it."""

    inputs: NetworkInputs
    next_inputs: NetworkInputs
    scaled_reward: jax.Array
    discount: jax.Array


class TraceLearner(StreamingLearner):
    """The base class of the learners with eligibility traces.

    Attributes:
      observes_time: whether the episode's time is an input. If so, a truncation is a termination.
      clears_reward_trace: whether the reward trace is 0 at the start of each episode. Otherwise it
        uses the discount of the TD target, as in the reference code of Stream AC (2024) and
        Intentional AC. The reward of a terminal transition then starts the next trace.
    """

    observes_time: ClassVar[bool] = False
    clears_reward_trace: ClassVar[bool] = False

    def init(self, key: jax.Array, settings: TraceSettings) -> TraceState:
        parts = self._parts.bind_settings(settings)
        conditioning = parts.init_conditioning(key)
        actor_key, critic_key = jax.random.split(key)
        params = self._init_params(parts, {"actor": actor_key, "critic": critic_key}, conditioning)
        actor, critic = (parts.init_network(name, key, x) for name, x in params.items())
        action = jnp.zeros(self.spec.action_size, jnp.float32)
        return TraceState(
            settings=settings,
            actor=NetworkState(actor.params, actor.update_rule, self._init_memory(actor.params)),
            critic=NetworkState(
                critic.params, critic.update_rule, self._init_memory(critic.params)
            ),
            obs_moments=Moments.init((self._get_obs_size(),)),
            trace_moments=Moments.init(),
            reward_moments=Moments.init(),
            episode=EpisodeState(jnp.int32(0), action, jnp.float32(0), jnp.pad(action, (0, 1))),
            conditioning=conditioning,
            transforms={"actor": actor.transforms, "critic": critic.transforms},
        )

    def abandon_episode(self, state: TraceState) -> TraceState:
        episode = state.episode._replace(time=jnp.int32(0), reward_trace=jnp.float32(0))
        return state._replace(episode=episode)

    def keep_learned(self, trained: TraceState, state: TraceState) -> TraceState:
        actor = trained.actor._replace(memory=state.actor.memory)
        critic = trained.critic._replace(memory=state.critic.memory)
        return trained._replace(actor=actor, critic=critic, episode=state.episode)

    def blend(self, old: TraceState, fresh: TraceState, mix: Callable) -> TraceState:
        actor, critic = (
            new._replace(params=jax.tree.map(mix, trained.params, new.params))
            for trained, new in ((old.actor, fresh.actor), (old.critic, fresh.critic))
        )
        fresh = fresh._replace(obs_moments=old.obs_moments, conditioning=old.conditioning)
        return fresh._replace(actor=actor, critic=critic)

    def _init_params(
        self, parts: LearnerParts, keys: Mapping[str, jax.Array], conditioning: Any
    ) -> Mapping[str, Any]:
        return parts.init_params(keys, conditioning)

    def _init_memory(self, params: optax.Params) -> Any:
        return None

    def _get_params(self, state: TraceState) -> Mapping[str, Any]:
        return {"actor": state.actor.params, "critic": state.critic.params}

    def _get_obs_size(self) -> int:
        """Returns the length of an encoded observation."""
        if len(self.spec.obs_shape) != 1:
            raise UsageError(
                f"{self.name} requires vector observations, got the shape {self.spec.obs_shape}."
            )
        return get_obs_size(self.spec) if self.spec.discrete else self.spec.obs_shape[0]

    def _encode_obs(self, obs: Observation) -> jax.Array:
        """Returns `obs` without its context. A finite task's state is one-hot encoded."""
        raw_obs = as_contextual(obs).obs
        return encode_obs(self.spec, raw_obs) if self.spec.discrete else raw_obs

    def _make_inputs(self, state: TraceState, obs: Observation, time: Any) -> NetworkInputs:
        """Concatenates the normalized observation, any time feature t/T - ½, and the context."""
        moments, context = state.obs_moments, as_contextual(obs).context
        progress = time / (self.spec.horizon or math.inf) - 0.5
        time_feature = jnp.full(int(self.observes_time), progress, jnp.float32)
        x = (self._encode_obs(obs) - moments.mean) * _get_inverse_std(moments)
        return self._get_parts(state).make_inputs(state.conditioning, context, x, time_feature)

    def _observe_first_obs(self, state: TraceState, obs: Observation) -> TraceState:
        """Adds `obs` to the statistics if it starts an episode. `update` has added any other."""
        moments = state.obs_moments.add(self._encode_obs(obs))
        moments = select_tree(state.episode.time == 0, moments, state.obs_moments)
        return state._replace(obs_moments=moments)

    def _observe_transition(
        self, state: TraceState, transition: Transition
    ) -> tuple[TraceState, Observed]:
        """Advances the statistics and the episode's state, and normalizes `transition`."""
        episode, gamma = state.episode, state.settings.gamma
        inputs = self._make_inputs(state, transition.obs, episode.time)
        obs_moments = state.obs_moments.add(self._encode_obs(transition.next_obs))
        state = state._replace(obs_moments=obs_moments)
        next_inputs = self._make_inputs(state, transition.next_obs, episode.time + 1)

        done = transition.terminated | transition.truncated
        discount = jnp.where(done if self.observes_time else transition.terminated, 0.0, gamma)
        decay = jnp.where(episode.time == 0, 0.0, gamma) if self.clears_reward_trace else discount
        reward_trace = decay * episode.reward_trace + transition.reward
        trace_moments = state.trace_moments.add(reward_trace)
        reward_moments = state.reward_moments.add(transition.reward)
        action = encode_action(self.spec, transition.action)
        episode = episode._replace(
            time=jnp.where(done, 0, episode.time + 1),
            reward_trace=reward_trace,
            last=jnp.append(action, reward_moments.normalize(transition.reward)),
        )
        state = state._replace(
            trace_moments=trace_moments, reward_moments=reward_moments, episode=episode
        )
        scaled_reward = transition.reward * _get_inverse_std(trace_moments)
        return state, Observed(inputs, next_inputs, scaled_reward, discount)

    def _apply_steps(
        self,
        state: TraceState,
        steps: Mapping[str, tuple[UpdateStep, ForwardPass]],
        obs: Observation,
        key: jax.Array,
    ) -> tuple[TraceState, Diagnostics]:
        """Updates each network by its entry of `steps`, and the conditioning by `obs`."""
        parts, changes, transforms = self._get_parts(state), {}, {}
        for name, (step, forward_pass) in steps.items():
            old = getattr(state, name)
            network = TrainedNetwork(old.params, old.update_rule, state.transforms[name])
            new = parts.update_network(name, network, step, forward_pass, state.conditioning, key)
            changes[name] = old._replace(params=new.params, update_rule=new.update_rule)
            transforms[name] = new.transforms
        context = as_contextual(obs).context
        conditioning, diagnostics = parts.conditioning.update(state.conditioning, context)
        state = state._replace(conditioning=conditioning, transforms=transforms, **changes)
        return state, diagnostics


def _get_inverse_std(moments: Moments) -> jax.Array:
    """Returns the inverse of the sample standard deviation, or 1 with fewer than two samples."""
    count = moments.samples
    variance = jnp.where(count < 2, 1.0, moments.variance * count / jnp.maximum(count - 1, 1))
    return jax.lax.rsqrt(variance + 1e-8)
