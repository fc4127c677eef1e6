"""Context gating, which protects what a learner learned in one regime while it learns in another.

This is not part of the AVG paper. A context that is only an input does not prevent forgetting,
because a long dwell period overwrites every weight. If the context changes slowly, the gate
therefore masks most hidden units by context, and anneals the learning rates. If it changes quickly,
there is no time to forget, and the gate remains inactive.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agents.common.running_statistics import Moments
from nsbench.agents.parts.conditioning import (
    CONDITIONINGS,
    Conditioning,
    HiddenLayer,
    project_context,
)
from nsbench.environment import Diagnostics
from nsbench.settings import Settings, flatten_settings, get_stored_settings, override_settings
from nsbench.utils.pytrees import declare_format_1_fields

_AVERAGE_STEPS = 8_000  # The span of the moving average that isolates the context's slow part.
_NOISE_VARIANCE = 0.7  # A context with a much smaller variance does not activate the gate.
_RAMP_START, _RAMP_END = 0.28, 0.34  # The slow fraction of the variance at strengths 0 and 1.
_MASK_SLOPE = 4.0
_MASK_THRESHOLD = 0.3  # A standard normal quantile, at which about 40% of the units are active.
_ANNEAL_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class GateSettings(Settings):
    mask_units: bool = True  # It also masks the gradients of the output biases.
    anneal_step_size: bool = True


@declare_format_1_fields(slow_context="slow", active_steps="shut_steps")
class GateState(NamedTuple):
    slow_context: jax.Array  # [context_size] The moving average of the context.
    moments: Moments  # [2, context_size] Of the context and of `slow_context`.
    active_steps: jax.Array  # [] int32. The number of steps at strength 1.

    @property
    def strength(self) -> jax.Array:
        """The gate's activation, from 0 (no effect) to 1."""
        total_variance, slow_variance = jnp.sum(self.moments.variance, axis=-1)
        is_ready = self.moments.samples > 3 * _AVERAGE_STEPS
        slow_fraction = jnp.where(is_ready, slow_variance / (total_variance + _NOISE_VARIANCE), 0.0)
        return jnp.clip((slow_fraction - _RAMP_START) / (_RAMP_END - _RAMP_START), 0, 1)


@CONDITIONINGS.register("gate")
class ContextGating(Conditioning):
    """Also masks hidden units by the context and anneals the step sizes, if the context is slow.

    Each hidden unit is then active only in a fixed random cone of contexts.
    """

    defaults = GateSettings()

    @property
    def masks_units(self) -> bool:  # type: ignore[override]
        return self.settings.mask_units

    def init(self, key: jax.Array) -> GateState:
        slow_context = jnp.zeros(self.context_size, jnp.float32)
        return GateState(slow_context, Moments.init((2, self.context_size)), jnp.int32(0))

    def update(self, state: GateState, context: jax.Array) -> tuple[GateState, Diagnostics]:
        rate = 1 / jnp.minimum(state.moments.samples + 1, _AVERAGE_STEPS)
        slow_context = state.slow_context + rate * (context - state.slow_context)
        moments = state.moments.add(jnp.stack([context, slow_context]))
        active_steps = state.active_steps + (state.strength == 1)
        return GateState(slow_context, moments, active_steps), {"gate": state.strength}

    def encode_context(self, state: GateState, context: jax.Array) -> jax.Array:
        """Returns the multipliers [layers, width] of the hidden activations."""
        alignment = project_context(context, self.hidden_sizes)
        suppression = jnp.clip(0.5 - _MASK_SLOPE * (alignment - _MASK_THRESHOLD), 0, 1)
        return 1 - state.strength * suppression

    def modulate(self, encoding: jax.Array, x: jax.Array, layer: HiddenLayer) -> jax.Array:
        return x * encoding[layer.position][: len(x)] if self.masks_units else x

    def get_step_scale(self, state: GateState) -> jax.Array | None:
        if not self.settings.anneal_step_size:
            return None
        return jax.lax.rsqrt(1 + state.active_steps / _ANNEAL_STEPS)

    def adjust_output_gradient(self, state: GateState, gradient: jax.Array) -> jax.Array:
        """Masks the gradient, because all regimes share the output biases."""
        return (1 - state.strength) * gradient if self.masks_units else gradient


def replace_default_gate(defaults: Settings) -> Settings:
    """Returns the `defaults` of a learner, for an agent that gives it a context.

    AVG's field declares the gate, because stored runs omit it. The gate collapses if regimes never
    recur, so sign modulation replaces it.
    """
    has_gate = flatten_settings(defaults).get("conditioning") == "gate"
    if has_gate and "conditioning" not in get_stored_settings(defaults):
        return override_settings(defaults, {"conditioning": "sign"})
    return defaults
