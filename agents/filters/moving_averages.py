"""A baseline filter that learns no model, and leaves all inference to the learner."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.common.transition_scaling import TransitionScaler
from nsbench.agents.filters.base import FILTERS, Filter
from nsbench.environment import Diagnostics, Spec
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class AveragesSettings(Settings):
    rate: float = setting(0.0101, low=0, high=1)  # The weight of the newest transition.
    gain: float = setting(0.238, low=0)  # The multiplier of the output z.


class AveragesState(NamedTuple):
    settings: AveragesSettings
    moments: Moments  # Of the transitions.
    averages: jax.Array  # [scaler.size]


@FILTERS.register("averages")
class MovingAverages(Filter):
    """Outputs the last a, s' - s and r, and moving averages of those and of s."""

    defaults = AveragesSettings()

    def __init__(self, spec: Spec, settings: AveragesSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.scaler = TransitionScaler(spec, "the moving-average filter")
        self.size = 2 * self.scaler.size - self.scaler.obs_size

    def init(self, key: jax.Array, settings: AveragesSettings) -> AveragesState:
        moments, _ = self.scaler.init()
        return AveragesState(settings, moments, jnp.zeros(self.scaler.size, jnp.float32))

    def update(
        self, state: AveragesState, transition: Transition
    ) -> tuple[AveragesState, jax.Array, Diagnostics]:
        settings = state.settings
        moments, step = self.scaler.update(state.moments, transition)
        averages = state.averages + settings.rate * (jnp.concatenate(step) - state.averages)
        z = jnp.concatenate([step.action, step.obs_delta, step.reward, averages])
        return AveragesState(settings, moments, averages), settings.gain * z, {}

    def keep_learned(self, trained: AveragesState, state: AveragesState) -> AveragesState:
        return trained._replace(averages=state.averages)
