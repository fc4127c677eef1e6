"""Adds two calibrated tests of each episode's start to `residuals`. See docs/restarts.md."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.detectors.base import DETECTORS, Detector
from nsbench.agents.detectors.calibrated.calibration import Calibration
from nsbench.agents.detectors.calibrated.first_step import FirstStepModel
from nsbench.agents.detectors.calibrated.window_scores import WindowScores
from nsbench.agents.detectors.residuals import ResidualDetector, ResidualSettings, ResidualState
from nsbench.environment import Spec
from nsbench.settings import Settings, declare_inline, setting
from nsbench.utils.control_flow import apply_if, select_tree

_SCALING_STEPS = 2000  # The first-step model needs a fixed scaling, which these steps determine.
_WARMUP_STEPS = 8000
_WINDOW_STEPS, _WINDOW_PERIOD = 100, 1000  # A long episode has one window per period.
_MIN_Z_SCORE, _MAX_Z_SCORE, _DRIFT = -2.0, 8.0, 4.0
_OUTLIER_EXCESS = 2.0  # A first step with a larger excess of its log error is downweighted.
_FREQUENCY_EXPONENT, _INTERVAL_RATE = 0.3, 0.1


@dataclasses.dataclass(frozen=True)
class CalibratedSettings(Settings):
    residuals: ResidualSettings = declare_inline(ResidualSettings())
    start_threshold: float = setting(5.0, low=0)  # Of `start_evidence`, in standard deviations.


class FirstStepTest(NamedTuple):
    model: FirstStepModel
    calibration: Calibration
    z_score: jax.Array  # [] Of the current episode. It is 0 once a window has used it.

    def update(self, sample: jax.Array, input_size: int) -> "FirstStepTest":
        log_error = self.model.compute_log_error(sample, input_size)
        excess = self.calibration.get_excess(log_error)
        model = self.model.add_sample(sample, jnp.exp(jnp.minimum(_OUTLIER_EXCESS - excess, 0)))
        calibration = self.calibration.extend_settling(self.model.is_underdetermined(sample))
        return FirstStepTest(model, *calibration.update(log_error))


class WindowTest(NamedTuple):
    scores: WindowScores
    calibration: Calibration
    interval: jax.Array  # [] The moving average of the number of steps between two windows.
    last_step: jax.Array  # [] int32. The step at which the last window ended.
    cusum: jax.Array  # [] Page's statistic of the sum of both tests' z-scores.

    def close_window(self, steps: jax.Array, first_step_z_score: jax.Array) -> "WindowTest":
        scores, log_deviation = self.scores.close_window()
        calibration, z_score = self.calibration.update(log_deviation)
        z_scores = jnp.clip(jnp.stack([z_score, first_step_z_score]), _MIN_Z_SCORE, _MAX_Z_SCORE)
        cusum = jnp.maximum(self.cusum + jnp.sum(z_scores) - _DRIFT, 0) * (steps >= _WARMUP_STEPS)
        rate = jnp.maximum(1 / scores.window_count, _INTERVAL_RATE)
        interval = self.interval + rate * (steps - self.last_step - self.interval)
        return WindowTest(scores, calibration, interval, steps, cusum)

    @property
    def evidence(self) -> jax.Array:
        """`cusum`, discounted for short episodes, which are more opportunities for an error."""
        return self.cusum * jnp.minimum(self.interval / _WINDOW_PERIOD, 1) ** _FREQUENCY_EXPONENT


class CalibratedState(NamedTuple):
    settings: CalibratedSettings
    residuals: ResidualState
    scaling: Moments  # Of the first `_SCALING_STEPS` transitions.
    first_step: FirstStepTest
    window: WindowTest


@DETECTORS.register("calibrated")
class CalibratedDetector(Detector):
    """`residuals`, and two tests of each episode's start that calibrate their own thresholds."""

    defaults = CalibratedSettings()

    def __init__(self, spec: Spec, settings: CalibratedSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.residuals = ResidualDetector(spec, self.settings.residuals)

    def init(self, key: jax.Array, settings: CalibratedSettings) -> CalibratedState:
        residuals, scaler = self.residuals.init(key, settings.residuals), self.residuals.scaler
        model = FirstStepModel.init(1 + self.spec.action_size + scaler.size)
        scores = WindowScores.init(self.spec.action_size, scaler.obs_size + 1)
        zero = jnp.float32(0)
        first_step = FirstStepTest(model, Calibration.init(), zero)
        window = WindowTest(scores, Calibration.init(), zero, jnp.int32(_SCALING_STEPS), zero)
        return CalibratedState(settings, residuals, residuals.moments, first_step, window)

    def update(self, state: CalibratedState, transition: Transition, probing: jax.Array) -> tuple:
        steps, time = state.residuals.moments.samples, state.residuals.time
        residuals, step, errors, variances = self.residuals.observe(state.residuals, transition)
        is_scaled = steps >= _SCALING_STEPS
        scaling = select_tree(is_scaled, state.scaling, residuals.moments)
        first_step = apply_if(
            is_scaled & (time == 0),
            lambda test: test.update(*self._make_sample(scaling, transition)),
            state.first_step,
        )

        window_time = time % _WINDOW_PERIOD
        is_open = (window_time == 0) | (state.window.scores.step_count > 0)
        predictions = jnp.append(step.obs_delta, step.reward) - errors
        scores = state.window.scores.add_step(
            errors * jax.lax.rsqrt(variances), predictions, step.action, is_scaled & is_open
        )
        has_ended = (scores.step_count >= _WINDOW_STEPS) | (residuals.time == 0)
        has_ended &= scores.step_count > 0
        window = apply_if(
            has_ended,
            lambda test: test.close_window(steps, first_step.z_score),
            state.window._replace(scores=scores),
        )
        first_step = first_step._replace(z_score=jnp.where(has_ended, 0, first_step.z_score))

        alarm, diagnostics = self.residuals.check_evidence(residuals)
        alarm |= window.evidence > state.settings.start_threshold
        state = CalibratedState(state.settings, residuals, scaling, first_step, window)
        return state, alarm, {**diagnostics, "start_evidence": window.evidence}

    def abandon_episode(self, state: CalibratedState) -> CalibratedState:
        window = state.window._replace(scores=state.window.scores.discard_window())
        return state._replace(
            residuals=self.residuals.abandon_episode(state.residuals), window=window
        )

    def _make_sample(self, scaling: Moments, transition: Transition) -> tuple[jax.Array, int]:
        """Returns (1, |a|, s, a, s' - s, r), and the number of its entries that are inputs.

        |a| models an actuator that starts at a joint limit, and can only move away from it.
        """
        scaler = self.residuals.scaler
        step = scaler.standardize_step(scaling, transition)
        magnitudes = jnp.zeros_like(step.action) if self.spec.discrete else abs(transition.action)
        inputs = jnp.concatenate([jnp.ones(1, jnp.float32), magnitudes, step.obs, step.action])
        return jnp.concatenate([inputs, step.obs_delta, step.reward]), len(inputs)
