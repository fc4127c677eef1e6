"""Recycling dormant neurons (ReDo; Sokar et al. 2023, arXiv 2302.12902)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agents.parts.layers import Layers
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep, Transform
from nsbench.settings import Settings, setting
from nsbench.utils.control_flow import apply_if


@dataclasses.dataclass(frozen=True)
class ReDoSettings(Settings):
    threshold: float = setting(0.1, low=0, high=1)  # τ.
    period: float = setting(1000.0, low=1, high=1e6)  # The steps between two checks.


class ReDoState(NamedTuple):
    steps: jax.Array  # [] int32. The number of steps since the last check.
    magnitudes: tuple[jax.Array, ...]  # [size] per hidden layer. The sum of |h| over those steps.
    reset_count: jax.Array  # [] int32. The number of units reset so far.


@TRANSFORMS.register("redo")
class ReDo(Transform):
    """Periodically resets the units whose mean |h| is at most τ times the mean over their layer.

    The paper takes the mean over a batch from replay. Here it is over the period's transitions.
    """

    defaults = ReDoSettings()

    def init(self, key: jax.Array, layers: Layers) -> ReDoState:
        magnitudes = tuple(jnp.zeros_like(layer.bias) for layer in layers[:-1])
        return ReDoState(jnp.int32(0), magnitudes, jnp.int32(0))

    def apply(self, state: ReDoState, step: NetworkStep) -> tuple[ReDoState, NetworkStep]:
        magnitudes = jax.tree.map(lambda x, h: x + jnp.abs(h), state.magnitudes, step.activations)
        is_due = state.steps + 1 >= self.settings.period
        masks = [is_due & (x <= self.settings.threshold * x.mean()) for x in magnitudes]
        reset_count = jnp.concatenate(masks).sum(dtype=jnp.int32)

        def reset_layers(layers: Layers) -> Layers:
            fresh = step.init_layers(step.key)
            return step._replace(layers=layers).reset_units(masks, fresh).layers

        layers = apply_if(reset_count > 0, reset_layers, step.layers)
        state = ReDoState(
            steps=jnp.where(is_due, 0, state.steps + 1),
            magnitudes=tuple(jnp.where(is_due, 0, x) for x in magnitudes),
            reset_count=state.reset_count + reset_count,
        )
        return state, step._replace(layers=layers).clear_units(masks)
