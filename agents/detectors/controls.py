"""Baseline detectors that test no data: two timers, and an oracle."""

import dataclasses

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.detectors.base import DETECTORS, Detector
from nsbench.environment import Spec
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class TimerSettings(Settings):
    every: float = setting(300_000.0, low=1, high=2e9)


@DETECTORS.register("steps")
class StepTimer(Detector):
    """Restarts after `every` steps."""

    defaults = TimerSettings()

    def init(self, key: jax.Array, settings: TimerSettings) -> tuple[TimerSettings, jax.Array]:
        return settings, jnp.int32(0)

    def update(self, state: tuple, transition: Transition, probing: jax.Array) -> tuple:
        settings, count = state
        count = count + self._get_increment(transition)
        return (settings, count), count >= settings.every, {}

    def _get_increment(self, transition: Transition) -> jax.Array | int:
        return 1


@DETECTORS.register("episodes")
class EpisodeTimer(StepTimer):
    """Restarts after `every` episodes."""

    defaults = TimerSettings(every=1000.0)

    def __init__(self, spec: Spec, settings: TimerSettings | None = None) -> None:
        super().__init__(spec, settings)
        if not spec.horizon:
            raise UsageError("detector=episodes needs episodes. Use detector=steps instead.")

    def _get_increment(self, transition: Transition) -> jax.Array:
        return transition.terminated | transition.truncated


@DETECTORS.register("truth")
class OracleDetector(Detector):
    """Restarts at the true changes.

    Its state is the last step's segment index, or -1. That reveals a change on a step where the
    simulation diverged, for which `update` is not called.
    """

    privileges = frozenset({"regime"})

    def init(self, key: jax.Array, settings: Settings) -> jax.Array:
        return jnp.int32(-1)

    def update(self, state: jax.Array, transition: Transition, probing: jax.Array) -> tuple:
        regime = transition.regime
        assert regime is not None
        missed = (state >= 0) & (regime.segment > state) & (regime.age > 1)
        return regime.segment, regime.changed | missed, {}
