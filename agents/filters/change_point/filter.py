"""The change-point filter, which docs/context.md derives.

One channel predicts the dynamics and another the reward, because in a joint model the many noisy
outputs of the dynamics would dominate the reward. No RL gradient reaches either channel. Their
posterior means are combined into one estimate, from which the belief and the alarms follow.
"""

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
from nsbench.agents.filters.change_point.channel import Channel, ChannelSettings
from nsbench.agents.filters.shiryaev import ShiryaevTest
from nsbench.environment import Diagnostics, Spec
from nsbench.settings import Settings, override_settings, setting

_NOISE_SPREAD = 20.0  # Model errors alone can cause this spread, so a smaller one is attenuated.
_FINITE_NOISE_SPREAD = 2.0  # The same with finite states, where the minimum σ is much larger.
_MAX_SPREAD = 200.0  # Channels with larger spreads have equal weights.
_WARMUP_STEPS = 3e4  # For about this long, forgetting is at its maximum for any spread.


@dataclasses.dataclass(frozen=True)
class ChangePointSettings(Settings):
    """The settings of the change-point filter.

    Attributes:
      hazard: the prior probability of a change per step.
      hypotheses: the number of candidate change points that each channel keeps.
      forgetting: the maximum fraction of the evidence that is discarded per step.
      plain: the spread at which forgetting is halved. A channel's spread is the mean squared effect
        of its z on its outputs, in units of σ².
      gain: the multiplier of the output z.
      jump: the minimum change of the estimate that raises an alarm.
      steady: the minimum change of the estimate that the belief follows at once. Smaller changes
        are smoothed, since a value depends steeply on z, and jitter would dominate the TD error.
      dynamics: the settings of the dynamics channel.
      reward: the settings of the reward channel. It is not whitened, because where the state
        changes slowly, a persistent reward error is the only evidence of the context.
    """

    hazard: float = setting(1e-3, low=1e-30, high=0.5)
    hypotheses: int = setting(4, low=1, high=1024)
    forgetting: float = setting(0.05, low=0, high=0.5)
    plain: float = setting(40.0, low=1e-3)
    gain: float = setting(1.5, low=0)
    jump: float = setting(0.7, low=1e-3)
    steady: float = setting(0.6, low=1e-9)
    dynamics: ChannelSettings = ChannelSettings()
    reward: ChannelSettings = ChannelSettings(
        size=2, width=32, temper=1.0, whiten=False, outlier=100.0, sparsity=0.0, lr=1e-3
    )


class ChangePointState(NamedTuple):
    settings: ChangePointSettings
    moments: Moments  # Of the transitions.
    z_moments: Moments  # [size] Of the channels' posterior means.
    spreads: Moments  # [2] The mean is each channel's spread.
    alarms: jax.Array  # [] int32. The alarm count.
    dynamics: Channel
    reward: Channel
    segment: ShiryaevTest
    belief: jax.Array  # [size]


@FILTERS.register("change_point")
class ChangePoint(Filter):
    """Bayesian change-point inference over a learned model that is linear in the context."""

    defaults = ChangePointSettings()

    def __init__(self, spec: Spec, settings: ChangePointSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.scaler = TransitionScaler(spec, "the change-point filter")
        dynamics, reward = self.settings.dynamics, self.settings.reward
        is_finite = self.scaler.has_finite_states
        self.dynamics = WorldModel(dynamics.width, self.scaler.obs_size, dynamics.size, is_finite)
        self.reward = WorldModel(reward.width, 1, reward.size, is_finite)
        self._noise_spread = _FINITE_NOISE_SPREAD if is_finite else _NOISE_SPREAD
        self.size = dynamics.size + reward.size

    def init(self, key: jax.Array, settings: ChangePointSettings) -> ChangePointState:
        keys, count = jax.random.split(key), settings.hypotheses
        moments, step = self.scaler.init()
        return ChangePointState(
            settings=settings,
            moments=moments,
            z_moments=Moments.init((self.size,)),
            spreads=Moments.init((2,)),
            alarms=jnp.int32(0),
            dynamics=Channel.init(keys[0], self.dynamics, step.dynamics_inputs, count),
            reward=Channel.init(keys[1], self.reward, step.reward_inputs, count),
            segment=ShiryaevTest.init(self.size),
            belief=jnp.zeros(self.size, jnp.float32),
        )

    def update(
        self, state: ChangePointState, transition: Transition
    ) -> tuple[ChangePointState, jax.Array, Diagnostics]:
        settings, steps = state.settings, state.moments.samples
        moments, step = self.scaler.update(state.moments, transition)
        hazard = (1 + state.alarms) / (1 / settings.hazard + steps)

        # Without forgetting z is constant, so a model that has found no context never learns one.
        signal = state.spreads.mean.sum() / settings.plain
        decay = settings.forgetting / (1 + jnp.minimum(signal, (steps / _WARMUP_STEPS) ** 2))
        dynamics, dynamics_loss = state.dynamics.update(
            self.dynamics, settings.dynamics, step.dynamics_inputs, step.obs_delta, hazard, decay
        )
        reward, reward_loss = state.reward.update(
            self.reward, settings.reward, step.reward_inputs, step.reward, hazard, decay
        )
        state = state._replace(moments=moments, dynamics=dynamics, reward=reward)

        state, estimate = self._combine_channels(state)
        segment, alarm = state.segment.update(estimate, hazard, settings.jump)
        belief = update_belief(state.belief, estimate, settings.steady)
        state = state._replace(alarms=state.alarms + alarm, segment=segment, belief=belief)
        diagnostics = {
            "alarm": alarm,
            "believed_age": segment.age,
            "hazard": hazard,
            "spread": state.spreads.mean.sum(),
            "dynamics_loss": dynamics_loss,
            "reward_loss": reward_loss,
        }
        return state, settings.gain * belief, diagnostics

    def keep_learned(self, trained: ChangePointState, state: ChangePointState) -> ChangePointState:
        return trained._replace(
            dynamics=state.dynamics._replace(learned=trained.dynamics.learned),
            reward=state.reward._replace(learned=trained.reward.learned),
            segment=state.segment,
            belief=state.belief,
        )

    def _combine_channels(self, state: ChangePointState) -> tuple[ChangePointState, jax.Array]:
        """Returns `state` with new `z_moments` and `spreads`, and the estimate [size].

        Each channel's z is centered, and measured by its effect on the outputs. A channel with a
        much smaller spread than the other mostly follows its model's errors, and is scaled down.
        """
        z = jnp.concatenate([state.dynamics.hypotheses.z, state.reward.hypotheses.z])
        z_moments = state.z_moments.add(z)
        dynamics_z, reward_z = jnp.split(z - z_moments.mean, [self.dynamics.z_size])
        effects = state.dynamics.compute_effect(dynamics_z), state.reward.compute_effect(reward_z)
        spreads = state.spreads.add(jnp.stack([jnp.sum(effect**2) for effect in effects]))

        weights = jnp.minimum(spreads.mean, _MAX_SPREAD)
        total, noise_spread = weights.sum(), self._noise_spread
        variances = weights**2 / (weights.max() + 1e-20) * total / (total**2 + noise_spread**2)
        scales = jnp.sqrt(variances / (spreads.mean + 1e-20))
        estimate = jnp.concatenate([scales[0] * effects[0], scales[1] * effects[1]])
        return state._replace(z_moments=z_moments, spreads=spreads), estimate


@FILTERS.register("single_hypothesis")
class SingleHypothesis(ChangePoint):
    """The change-point filter with one hypothesis, which adapts only by forgetting."""

    defaults = override_settings(
        ChangePointSettings(hypotheses=1, forgetting=0.218, plain=1e9, gain=0.969, steady=0.258),
        {"dynamics.lr": 5.66e-4, "reward.lr": 2.01e-3},
    )
