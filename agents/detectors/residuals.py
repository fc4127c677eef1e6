"""A passive detector, which tests the errors of a model trained on the learner's transitions.

A model also has large errors in states that only a new policy visits. docs/restarts.md explains how
the detector distinguishes those from a change of the environment.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agent import Transition
from nsbench.agents.common.optimizers import RMSProp, RMSPropState, apply_annealed_step
from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.common.transition_scaling import ScaledTransition, TransitionScaler
from nsbench.agents.common.world_model import WorldModels
from nsbench.agents.detectors.base import DETECTORS, Detector
from nsbench.environment import Diagnostics, Spec
from nsbench.settings import Settings, setting
from nsbench.utils.pytrees import declare_format_1_fields

_ANNEAL_STEPS = 1000
_LAG_STEPS = 2000  # The tested model is a moving average of the trained one over this many steps.
_LONG_EPISODE_STEPS = 1000  # Testing resumes after this many steps, since no reset is expected.
_NOVELTY_STEPS = 10_000  # The span of `ResidualState.recent_obs`.
_DYNAMICS_DIVISOR, _REWARD_DIVISOR = 4.0, 2.5  # They apply to the evidence of a single output.
_PERSISTENT_DIVISOR = 16.0  # It applies to the square of an error that repeats the last one.
_MIN_SQUARE, _MAX_SQUARE = 3.0, 9.0  # The squared errors that add an evidence of 0 and of 1.


@dataclasses.dataclass(frozen=True)
class ResidualSettings(Settings):
    width: int = setting(64, low=1, high=8192)
    lr: float = setting(3e-3, low=0)  # The initial learning rate.
    threshold: float = setting(80.0, low=0)  # Of the evidence, to which a step adds at most 1.
    floor: float = setting(0.15, low=1e-6)  # The minimum σ of a standardized output.
    novel: float = setting(3.2, low=0)  # A state with a larger z-score in any entry is not tested.
    window: float = setting(250.0, low=1)  # The number of tested steps at the start of an episode.
    warmup: float = setting(5000.0, low=0)  # The number of steps before the first test.


@declare_format_1_fields(optimizer="optimiser", recent_obs="familiar")
class ResidualState(NamedTuple):
    settings: ResidualSettings
    moments: Moments  # Of the transitions.
    params: tuple
    optimizer: RMSPropState
    lagged: tuple  # The moving average of `params`.
    recent_obs: jax.Array  # [2, obs_size] The moving mean and variance of the observations.
    last: jax.Array  # [obs_size] The last error of the dynamics model.
    time: jax.Array  # [] int32. The number of steps taken in this episode.
    evidence: jax.Array  # [obs_size + 1] The CUSUM statistic of each output.


@DETECTORS.register("residuals")
class ResidualDetector(Detector):
    """Page's CUSUM test on a learned model's errors. It takes no actions of its own."""

    defaults = ResidualSettings()

    def __init__(self, spec: Spec, settings: ResidualSettings | None = None) -> None:
        super().__init__(spec, settings)
        self.scaler = TransitionScaler(spec, "the residual detector")
        # The higher minimum σ that the filters use for finite states would hide a change.
        self.models = WorldModels(self.scaler.obs_size, self.settings.width, z_size=0)

    def init(self, key: jax.Array, settings: ResidualSettings) -> ResidualState:
        moments, zeros = self.scaler.init()
        params = self.models.init(jax.random.split(key), zeros)
        return ResidualState(
            settings=settings,
            moments=moments,
            params=params,
            optimizer=RMSProp().init(params),
            lagged=params,
            recent_obs=jnp.stack([zeros.obs, zeros.obs + 1]),
            last=zeros.obs,
            time=jnp.int32(0),
            evidence=jnp.append(zeros.obs_delta, zeros.reward),
        )

    def update(self, state: ResidualState, transition: Transition, probing: jax.Array) -> tuple:
        state = self.observe(state, transition)[0]
        return state, *self.check_evidence(state)

    def observe(
        self, state: ResidualState, transition: Transition
    ) -> tuple[ResidualState, ScaledTransition, jax.Array, jax.Array]:
        """Adds the evidence of the lagged model's errors on `transition`, and trains the model.

        The dynamics errors are differenced over time. A stuck robot causes the same error on every
        step, whereas the error from a changed motor varies with the action.

        Returns:
          The new state, the standardized transition, and the errors and their variances, each
          [obs_size + 1] with the reward's entry last.
        """
        settings, steps = state.settings, state.moments.samples
        moments, step = self.scaler.update(state.moments, transition)

        errors, variances = self.models.compute_errors(state.lagged, step)
        variances += settings.floor**2
        squares = jnp.append((errors[:-1] - state.last) ** 2 / 2, errors[-1] ** 2)
        squares = jnp.maximum(squares, errors**2 / _PERSISTENT_DIVISOR)
        squares = jnp.minimum(squares / variances, _MAX_SQUARE)
        obs_mean, obs_variance = state.recent_obs
        offset = step.obs - obs_mean
        is_tested = (offset**2 <= settings.novel**2 * obs_variance + 1e-6).all()
        is_tested &= steps >= settings.warmup
        is_tested &= (state.time < settings.window) | (state.time >= _LONG_EPISODE_STEPS)
        increment = is_tested * (squares - _MIN_SQUARE) / (_MAX_SQUARE - _MIN_SQUARE)
        evidence = jnp.maximum(state.evidence + increment, 0)

        z = jnp.zeros(0, jnp.float32)
        gradient = jax.grad(lambda p: sum(self.models.compute_losses(p, step, z)))(state.params)
        params, optimizer = apply_annealed_step(
            state.params, gradient, state.optimizer, settings.lr, _ANNEAL_STEPS
        )
        weight = 1 / jnp.minimum(1 + steps / 8, _LAG_STEPS)
        obs_span = jnp.minimum(steps + 500, _NOVELTY_STEPS)
        state = state._replace(
            moments=moments,
            params=params,
            optimizer=optimizer,
            lagged=jax.tree.map(lambda old, new: old + weight * (new - old), state.lagged, params),
            recent_obs=state.recent_obs + jnp.stack([offset, offset**2 - obs_variance]) / obs_span,
            last=errors[:-1],
            time=jnp.where(transition.terminated | transition.truncated, 0, state.time + 1),
            evidence=evidence,
        )
        return state, step, errors, variances

    def check_evidence(self, state: ResidualState) -> tuple[jax.Array, Diagnostics]:
        """Returns whether to raise an alarm, and the diagnostics."""
        score = _compute_score(state.evidence)
        return score > state.settings.threshold, {"evidence": score}

    def abandon_episode(self, state: ResidualState) -> ResidualState:
        return state._replace(time=jnp.int32(0))


def _compute_score(evidence: jax.Array) -> jax.Array:
    """Returns the maximum evidence, after discounting the reward's and the largest of the others.

    A changed motor or mass affects several outputs, whereas a new posture often affects only one.
    """
    dynamics = evidence[:-1]
    is_largest = np.arange(len(dynamics)) == dynamics.argmax()
    dynamics = jnp.where(is_largest, dynamics / _DYNAMICS_DIVISOR, dynamics)
    return jnp.maximum(dynamics.max(), evidence[-1] / _REWARD_DIVISOR)
