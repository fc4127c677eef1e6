"""Continual backpropagation (Dohare et al. 2024), with the contribution utility."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.parts.layers import Layer, Layers
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep, Transform
from nsbench.settings import Settings, setting
from nsbench.utils.control_flow import apply_if

_MAX_RATE = 1e-3  # At this rate, a layer of up to 1,000 units replaces at most one per step.


@dataclasses.dataclass(frozen=True)
class ContinualBackpropSettings(Settings):
    """The settings of continual backpropagation.

    Attributes:
      rate: ρ, the fraction of the mature units that is replaced per step.
      maturity: the age in steps up to which a unit is not replaced.
      utility_decay: η. The reference code has 0.99, with a batch of transitions in each update.
    """

    rate: float = setting(1e-4, low=0, high=_MAX_RATE)
    maturity: float = setting(10_000.0, low=0)
    utility_decay: float = setting(0.999, low=0, high=0.999999)


class UnitStatistics(NamedTuple):
    """The state of one hidden layer."""

    utility: jax.Array  # [size] The bias-corrected moving average of |h| · mean|outgoing weights|.
    age: jax.Array  # [size] int32. The number of steps since each unit's initialization.
    pending: jax.Array  # [] The fractional number of units that are due for replacement.
    init_bound: jax.Array  # [] New weights are uniform in ± this, with the initial variance.


@TRANSFORMS.register("continual_backprop")
class ContinualBackprop(Transform):
    """Replaces the least useful mature units of each hidden layer at a constant rate."""

    defaults = ContinualBackpropSettings()

    def init(self, key: jax.Array, layers: Layers) -> tuple[UnitStatistics, ...]:
        return tuple(
            UnitStatistics(
                utility=jnp.zeros_like(layer.bias),
                age=jnp.zeros(layer.bias.shape, jnp.int32),
                pending=jnp.float32(0),
                init_bound=jnp.sqrt(3 * jnp.mean(layer.kernel**2)),
            )
            for layer in layers[:-1]
        )

    def apply(
        self, state: tuple[UnitStatistics, ...], step: NetworkStep
    ) -> tuple[tuple[UnitStatistics, ...], NetworkStep]:
        state = tuple(map(self._update_statistics, state, step.activations, step.old_layers[1:]))
        max_replacements = math.ceil(_MAX_RATE * max(units.age.size for units in state))
        fan_ins = [layer.fan_in for layer in step.layers[:-1]]
        shape, key = (max_replacements, len(state), max(fan_ins), 1), step.key
        all_samples = apply_if(
            jnp.stack([units.pending for units in state]).max() >= 1,
            lambda _: jax.random.uniform(key, shape, jnp.float32, -1, 1),
            jnp.zeros(shape, jnp.float32),
        )
        for samples in all_samples:
            fresh = tuple(
                Layer(units.init_bound * sample[:fan_in], jnp.float32(0))
                for units, sample, fan_in in zip(state, samples, fan_ins, strict=True)
            )
            masks = tuple(map(self._select_unit, state))
            step = step.reset_units(masks, fresh)
            # `cleared_units` includes those that an earlier transformation has reset.
            state = tuple(map(_restart_ages, state, step.cleared_units or ()))
        return state, step

    def _update_statistics(
        self, units: UnitStatistics, activations: jax.Array, next_layer: Layer
    ) -> UnitStatistics:
        settings, age = self.settings, optax.safe_increment(units.age)
        # On a CPU, a matrix product is several times faster than `jnp.mean`.
        output_size = next_layer.bias.size
        outgoing = jnp.abs(next_layer.kernel) @ jnp.full(output_size, 1 / output_size, jnp.float32)
        contribution = jnp.abs(activations) * outgoing
        # (1 - η) / (1 - η^age) is 1 at age 1, so a new unit does not inherit the old utility.
        log_decay = jnp.log(settings.utility_decay)
        weight = jnp.expm1(log_decay) / jnp.expm1(age * log_decay)
        mature_count = jnp.sum(age > settings.maturity, dtype=jnp.float32)
        return units._replace(
            utility=units.utility + weight * (contribution - units.utility),
            age=age,
            pending=units.pending + settings.rate * mature_count,
        )

    def _select_unit(self, units: UnitStatistics) -> jax.Array:
        """Returns a mask [size] of the least useful mature unit, if a replacement is due."""
        is_mature = units.age > self.settings.maturity
        index = jnp.argmin(jnp.where(is_mature, units.utility, jnp.inf))
        return (units.pending >= 1) & (jnp.arange(units.age.size) == index)


def _restart_ages(units: UnitStatistics, is_reset: jax.Array) -> UnitStatistics:
    """Returns `units` after the reset of the units `is_reset` [size] and of one that was due."""
    pending = jnp.where(units.pending >= 1, units.pending - 1, units.pending)
    return units._replace(age=jnp.where(is_reset, 0, units.age), pending=pending)
