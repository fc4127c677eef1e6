"""A detector for any episodic task, which compares episodes of random actions with each other.

These probe episodes are independent of each other and of the learner, so a change of policy cannot
raise an alarm.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.detectors.base import DETECTORS, Detector
from nsbench.agents.detectors.glr import GLR, compute_bernoulli_kl, compute_gaussian_kl
from nsbench.environment import Spec
from nsbench.errors import UsageError
from nsbench.settings import Settings, setting
from nsbench.utils.control_flow import apply_if, select_tree

_SLOT_COUNT = 16
_MAX_HORIZON = 100_000
_MAX_SHIFT = 2.0  # In standard deviations. Clipping gives a skewed summary sub-Gaussian tails.
_OUTLIER = 4.0  # In standard deviations.
_MIN_PROBES = 8  # The number of episodes that estimate the standard deviation before any test.


@dataclasses.dataclass(frozen=True)
class ProbeSettings(Settings):
    share: float = setting(0.1, low=0, high=1)  # The fraction of episodes that are probes.
    delta: float = setting(1e-2, low=1e-30, high=1e6)  # δ, divided among the summary's entries.


class ProbeState(NamedTuple):
    settings: ProbeSettings
    steps: jax.Array  # [] int32. The number of steps taken in this probe episode.
    sums: jax.Array  # [size - 2] Of the features of those steps.
    extremes: jax.Array  # [2] The maximum of the reward and of its negative in those steps.
    moments: Moments  # [size] Of the episodes' summaries.
    shifts: GLR  # Tests the mean of the summaries.
    outliers: GLR  # Tests the frequency of outliers among them.


@DETECTORS.register("probes")
class ProbeDetector(Detector):
    """GLR tests on summaries of episodes with random actions."""

    defaults = ProbeSettings()
    probes = True

    def __init__(self, spec: Spec, settings: ProbeSettings | None = None) -> None:
        super().__init__(spec, settings)
        if len(spec.obs_shape) != 1:
            raise UsageError(f"detector=probes needs vector observations, not {spec.obs_shape}.")
        if not spec.horizon or spec.horizon > _MAX_HORIZON:
            raise UsageError(f"detector=probes needs episodes of at most {_MAX_HORIZON:,} steps.")
        self.size = 3 + spec.obs_shape[0] * (2 + spec.action_size)

    def init(self, key: jax.Array, settings: ProbeSettings) -> ProbeState:
        sums, extremes = jnp.zeros(self.size - 2, jnp.float32), jnp.zeros(2, jnp.float32)
        moments, test = Moments.init((self.size,)), GLR.init(self.size, _SLOT_COUNT)
        return ProbeState(settings, jnp.int32(0), sums, extremes, moments, test, test)

    def update(self, state: ProbeState, transition: Transition, probing: jax.Array) -> tuple:
        sums = state.sums + self._compute_features(transition)
        rewards = jnp.stack([transition.reward, -transition.reward])
        extremes = jnp.where(state.steps == 0, rewards, jnp.maximum(state.extremes, rewards))
        updated = state._replace(steps=state.steps + 1, sums=sums, extremes=extremes)
        state = select_tree(probing, updated, state)
        done = probing & (transition.terminated | transition.truncated)
        state, alarm = apply_if(done, lambda x: self._test_episode(x[0]), (state, jnp.array(False)))
        return state, alarm, {}

    def probe_share(self, state: ProbeState, restarts: jax.Array) -> float:
        return state.settings.share

    def abandon_episode(self, state: ProbeState) -> ProbeState:
        return state._replace(steps=jnp.int32(0), sums=jnp.zeros_like(state.sums))

    def _compute_features(self, step: Transition) -> jax.Array:
        """Returns the concatenation of r, s', r · s' and a ⊗ (s' - s)."""
        action, reward = step.action, step.reward
        if self.spec.discrete:
            action = jax.nn.one_hot(action, self.spec.action_size) - 1 / self.spec.action_size
        effects = jnp.outer(action, step.next_obs - step.obs).ravel()
        return jnp.concatenate([reward[None], step.next_obs, reward * step.next_obs, effects])

    def _test_episode(self, state: ProbeState) -> tuple[ProbeState, jax.Array]:
        """Tests the summary of a finished probe episode. Returns the state and the alarm.

        Outliers are clipped before they enter `moments`. Otherwise, the first episode after a
        change would inflate the standard deviation and hide the next ones.
        """
        settings, old = state.settings, state.moments
        summary = jnp.append(state.sums / state.steps, state.extremes)
        n, is_ready = jnp.maximum(old.samples, 2), old.samples >= _MIN_PROBES
        std = jnp.sqrt(old.variance * (n + 1) / (n - 1)) + 1e-4 * jnp.abs(old.mean) + 1e-12
        t = is_ready * (summary - old.mean) / std
        shift, is_outlier = jnp.clip(t, -_MAX_SHIFT, _MAX_SHIFT), jnp.float32(jnp.abs(t) > _OUTLIER)
        shifts, shift_ratios = state.shifts.update(shift, compute_gaussian_kl)
        outliers, outlier_ratios = state.outliers.update(is_outlier, compute_bernoulli_kl)
        clipped = jnp.where(is_ready, old.mean + std * jnp.clip(t, -_OUTLIER, _OUTLIER), summary)
        state = state._replace(moments=old.add(clipped), shifts=shifts, outliers=outliers)
        ratio = jnp.maximum(shift_ratios, outlier_ratios).max()
        alarm = ratio >= shifts.get_threshold(settings.delta / self.size)
        return self.abandon_episode(state), alarm
