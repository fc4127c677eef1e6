"""Transformations that keep the weights near the scale or the values of an initialization."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax

from nsbench.agents.parts.layers import Layer, Layers
from nsbench.agents.parts.transforms import TRANSFORMS, NetworkStep, Transform
from nsbench.settings import Settings, setting
from nsbench.utils.control_flow import apply_if


@dataclasses.dataclass(frozen=True)
class WeightClippingSettings(Settings):
    kappa: float = setting(2.0, low=0)  # κ.
    clip_output: bool = False  # Whether to clip the output layer too, as the paper does.


@TRANSFORMS.register("weight_clipping")
class WeightClipping(Transform):
    """Clips weights and biases to ±κ/√fan_in (Elsayed et al. 2024).

    By default the output layer is exempt. The features of a streaming learner are normalized, so
    clipping that layer bounds the values that it can predict: |Q| to about κ in AVG.
    """

    defaults = WeightClippingSettings()

    def apply(self, state: None, step: NetworkStep) -> tuple[None, NetworkStep]:
        *hidden, output = step.layers
        if self.settings.clip_output:
            output = self._clip_layer(output)
        return state, step._replace(layers=(*map(self._clip_layer, hidden), output))

    def _clip_layer(self, layer: Layer) -> Layer:
        bound = self.settings.kappa / math.sqrt(layer.fan_in)
        return jax.tree.map(lambda weights: jnp.clip(weights, -bound, bound), layer)


@dataclasses.dataclass(frozen=True)
class L2InitSettings(Settings):
    rate: float = setting(1e-5, low=0, high=1)  # The fraction of w - w₀ that each step removes.


@TRANSFORMS.register("l2_init")
class L2Init(Transform):
    """Decays the weights toward their initial values w₀ (Kumar et al. 2023).

    The paper adds ½λ‖w - w₀‖² to the loss. Here the decay is decoupled from the update rule, as in
    AdamW, so that it does not enter a trace. Under SGD, `rate` is λ times the step size.
    """

    defaults = L2InitSettings()

    def init(self, key: jax.Array, layers: Layers) -> Layers:
        return layers

    def apply(self, state: Layers, step: NetworkStep) -> tuple[Layers, NetworkStep]:
        offsets = optax.tree.sub(state, step.layers)
        layers = optax.tree.add_scale(step.layers, self.settings.rate, offsets)
        return state, step._replace(layers=layers)


@dataclasses.dataclass(frozen=True)
class ShrinkAndPerturbSettings(Settings):
    shrink: float = setting(0.99, low=0, high=1)  # The multiplier of the weights.
    perturb: float = setting(0.01, low=0)  # The multiplier of a new initialization.
    period: float = setting(1000.0, low=1, high=2e9)  # In steps.


@TRANSFORMS.register("shrink_and_perturb")
class ShrinkAndPerturb(Transform):
    """Periodically shrinks the weights, and adds a scaled initialization (Ash and Adams 2020).

    The paper does so whenever new data arrives. Its state is the steps since the last application.
    """

    defaults = ShrinkAndPerturbSettings()

    def init(self, key: jax.Array, layers: Layers) -> jax.Array:
        return jnp.int32(0)

    def apply(self, state: jax.Array, step: NetworkStep) -> tuple[jax.Array, NetworkStep]:
        settings = self.settings

        def mix_layers(layers: Layers) -> Layers:
            shrunk = optax.tree.scale(settings.shrink, layers)
            return optax.tree.add_scale(shrunk, settings.perturb, step.init_layers(step.key))

        is_due = state + 1 >= settings.period
        layers = apply_if(is_due, mix_layers, step.layers)
        return jnp.where(is_due, 0, state + 1), step._replace(layers=layers)
