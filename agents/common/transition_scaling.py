"""Standardizes transitions, as the inputs and targets of a world model."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agent import Transition
from nsbench.agents.common.networks import encode_action, encode_obs, get_obs_size
from nsbench.agents.common.running_statistics import Moments
from nsbench.environment import Spec
from nsbench.errors import UsageError
from nsbench.utils.pytrees import declare_format_1_fields

_MAX_Z_SCORE = 6.0  # A sensor that is almost always 0, such as a contact force, reaches hundreds.


@declare_format_1_fields(obs_delta="change")
class ScaledTransition(NamedTuple):
    """A transition with each entry standardized by its running moments and clipped to ±6."""

    obs: jax.Array  # [obs_size]
    action: jax.Array  # [action_size]
    obs_delta: jax.Array  # [obs_size] s' - s.
    reward: jax.Array  # [1]

    @property
    def dynamics_inputs(self) -> tuple[jax.Array, jax.Array]:
        """The inputs of a `WorldModel` that predicts `obs_delta`."""
        return self.obs, self.action

    @property
    def reward_inputs(self) -> tuple[jax.Array, jax.Array]:
        """The inputs of a `WorldModel` that predicts `reward`."""
        return self.obs[:0], jnp.concatenate([self.obs, self.action, self.obs_delta])


class TransitionScaler:
    """Standardizes transitions. Its state is a `Moments` of `size` entries.

    A discrete action is one-hot encoded first. With it, so is each entry of a finite state, whose
    index has no meaningful order.

    Args:
      spec: the environment's spec, which must have vector observations.
      component_name: the filter or detector to name in the error for any other spec.

    Attributes:
      has_finite_states: whether the observations are one-hot encoded.
      obs_size: the length of an encoded observation.
      size: the total length of a `ScaledTransition`.
    """

    def __init__(self, spec: Spec, component_name: str) -> None:
        if len(spec.obs_shape) != 1:
            raise UsageError(
                f"{component_name} requires vector observations, got the shape {spec.obs_shape}."
            )
        self._spec = spec
        self.has_finite_states = spec.discrete and bool(spec.states)
        self.obs_size = get_obs_size(spec) if self.has_finite_states else spec.obs_shape[0]
        sizes = self.obs_size, spec.action_size, self.obs_size, 1
        *self._split_indices, self.size = itertools.accumulate(sizes)

    def init(self) -> tuple[Moments, ScaledTransition]:
        """Returns the initial state, and a transition of zeros with which to initialize models."""
        zeros = jnp.split(jnp.zeros(self.size, jnp.float32), self._split_indices)
        return Moments.init((self.size,)), ScaledTransition(*zeros)

    def update(self, moments: Moments, step: Transition) -> tuple[Moments, ScaledTransition]:
        """Adds `step` to `moments`, and returns them and the standardized `step`."""
        moments = moments.add(self._encode_transition(step))
        return moments, self.standardize_step(moments, step)

    def standardize_step(self, moments: Moments, step: Transition) -> ScaledTransition:
        """Returns `step`, standardized by `moments`."""
        scaled = moments.normalize(self._encode_transition(step))
        scaled = jnp.clip(scaled, -_MAX_Z_SCORE, _MAX_Z_SCORE)
        return ScaledTransition(*jnp.split(scaled, self._split_indices))

    def _encode_transition(self, step: Transition) -> jax.Array:
        obs, action, next_obs = step.obs, step.action, step.next_obs
        if self._spec.discrete:
            obs, next_obs = encode_obs(self._spec, obs), encode_obs(self._spec, next_obs)
            action = encode_action(self._spec, action)
        return jnp.concatenate([obs, action, next_obs - obs, step.reward[None]])
