"""The filter that removes changes of the actuators, and encodes changes of the reward."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.common.transition_scaling import TransitionScaler
from nsbench.agents.common.world_model import WorldModel
from nsbench.agents.filters.base import FILTERS, Filter
from nsbench.agents.filters.belief import update_belief
from nsbench.agents.filters.shiryaev import ShiryaevTest
from nsbench.agents.filters.structured.action_map import ActionMap, ActionMapSettings
from nsbench.agents.filters.structured.reward_code import RewardCode, RewardCodeSettings
from nsbench.environment import Diagnostics, Spec
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting

_MAX_ACTION_SIZE = 100  # The action map stores the cube of the action size.
_MIN_RELATIVE_VARIANCE = 0.01  # Of the reward, relative to its squared mean.


@dataclasses.dataclass(frozen=True)
class StructuredSettings(Settings):
    """The settings of the structured filter.

    Attributes:
      hazard: the prior probability of a change per step.
      hypotheses: the number of candidate change points of the reward.
      steady: the minimum change of the reward's code that z follows at once.
      jump: the minimum change of that code and the action map that raises an alarm.
      actions: the settings of the action map.
      reward: the settings of the reward's code.
    """

    hazard: float = setting(5e-3, low=1e-30, high=0.5)
    hypotheses: int = setting(4, low=1, high=1024)
    steady: float = setting(0.3, low=1e-9)
    jump: float = setting(0.7, low=1e-3)
    actions: ActionMapSettings = ActionMapSettings()
    reward: RewardCodeSettings = RewardCodeSettings()


class StructuredState(NamedTuple):
    settings: StructuredSettings
    moments: Moments  # Of the transitions, with the effective actions.
    actions: ActionMap | None  # None if it is disabled, or if the actions are discrete.
    reward: RewardCode
    segment: ShiryaevTest
    z: jax.Array  # [size]


@FILTERS.register("structured")
class StructuredFilter(Filter):
    """Undoes reversed or rotated actuators, and outputs a code of the reward function."""

    defaults = StructuredSettings()

    def __init__(self, spec: Spec, settings: StructuredSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.scaler = TransitionScaler(spec, "the structured filter")
        actions, reward = self.settings.actions, self.settings.reward
        self.size, self._has_action_map = reward.size, actions.enabled and not spec.discrete
        if self._has_action_map and spec.action_size > _MAX_ACTION_SIZE:
            raise UsageError(
                f"the structured filter maps at most {_MAX_ACTION_SIZE} actions, got "
                f"{spec.action_size}. Set filter.actions.enabled=false."
            )
        self.dynamics = WorldModel(actions.width, self.scaler.obs_size, 0)
        self.reward = WorldModel(reward.width, 1, reward.size - 1, self.scaler.has_finite_states)

    def init(self, key: jax.Array, settings: StructuredSettings) -> StructuredState:
        keys, (moments, step) = jax.random.split(key), self.scaler.init()
        actions = ActionMap.init(keys[0], self.dynamics, step) if self._has_action_map else None
        reward = RewardCode.init(keys[1], self.reward, step.reward_inputs, settings.hypotheses)
        z = jnp.zeros(self.size, jnp.float32)
        segment = ShiryaevTest.init(len(_append_action_map(z, actions)))
        return StructuredState(settings, moments, actions, reward, segment, z)

    def update(
        self, state: StructuredState, transition: Transition
    ) -> tuple[StructuredState, jax.Array, Diagnostics]:
        settings, actions = state.settings, state.actions
        effective = transition._replace(action=self.unmap_action(state, transition.action))
        moments, step = self.scaler.update(state.moments, effective)
        if actions is not None:
            actions = actions.update(self.dynamics, settings.actions, step, transition.action)

        mean, variance = moments.mean[-1], moments.variance[-1]
        scale = jax.lax.rsqrt(variance + _MIN_RELATIVE_VARIANCE * mean**2 + 1e-16)
        rewards = scale * transition.reward, scale * mean
        reward, code = state.reward.update(
            self.reward, settings.reward, step.reward_inputs, *rewards, settings.hazard
        )
        z = update_belief(state.z, code, settings.steady)

        estimate = _append_action_map(code, actions)
        segment, alarm = state.segment.update(estimate, jnp.float32(settings.hazard), settings.jump)
        belief = _append_action_map(z, actions)
        diagnostics = {"alarm": alarm, "believed_age": segment.age, "belief": belief}
        return StructuredState(settings, moments, actions, reward, segment, z), z, diagnostics

    def map_action(self, state: StructuredState, action: jax.Array) -> jax.Array:
        if state.actions is None:
            return action
        return jnp.clip(jnp.sum(action[:, None] * state.actions.matrix, axis=0), -1, 1)

    def unmap_action(self, state: StructuredState, action: jax.Array) -> jax.Array:
        return action if state.actions is None else jnp.sum(state.actions.matrix * action, axis=1)

    def keep_learned(self, trained: StructuredState, state: StructuredState) -> StructuredState:
        actions = state.actions
        if actions is not None and trained.actions is not None:
            actions = actions._replace(learned=trained.actions.learned)
        reward = state.reward._replace(learned=trained.reward.learned)
        return trained._replace(actions=actions, reward=reward, segment=state.segment, z=state.z)


def _append_action_map(code: jax.Array, actions: ActionMap | None) -> jax.Array:
    """Appends the diagonal and the row sums of M, since all of M would be too many columns."""
    if actions is None:
        return code
    return jnp.concatenate([code, jnp.diagonal(actions.matrix), jnp.sum(actions.matrix, axis=1)])
