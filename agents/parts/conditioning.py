"""How a context enters a learner's networks, and how it changes their updates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nsbench.agents.common.layers import Linear
from nsbench.agents.parts.part import Part
from nsbench.environment import Diagnostics
from nsbench.registry import Registry
from nsbench.settings import Settings, setting

_CONTEXT_BIAS = 0.25  # A constant extra entry, so that a context of 0 also has a direction.


class HiddenLayer(NamedTuple):
    """Identifies a hidden layer."""

    network: str  # "actor" or "critic".
    position: int  # From 0, in forward order.


class Conditioning(Part):
    """Appends the context to the input of both networks, and changes nothing else.

    A subclass overrides what differs. A learner without a context does not use its conditioning.

    Attributes:
      context_size: the length of the context.
      hidden_sizes: the number of units in each hidden layer.
      masks_units: whether `modulate` sets units to exactly 0. If so, the update rules keep a
        weight's second moment while its gradient is 0.
    """

    masks_units = False

    def __init__(
        self, context_size: int, hidden_sizes: Sequence[int], settings: Settings | None = None
    ) -> None:
        super().__init__(settings)
        self.context_size, self.hidden_sizes = context_size, hidden_sizes

    def init(self, key: jax.Array) -> Any:
        """Returns the initial state. Freezing fixes it, and a soft restart keeps it."""
        return None

    def update(self, state: Any, context: jax.Array) -> tuple[Any, Diagnostics]:
        """Returns the state after a step in `context` [context_size], and diagnostics."""
        return state, {}

    def get_inputs(self, state: Any, context: jax.Array) -> jax.Array:
        """Returns the vector to append to the normalized observation. It may be empty."""
        return context

    def encode_context(self, state: Any, context: jax.Array) -> Any:
        """Returns a pytree of arrays for `modulate`. All layers of both networks share it."""
        return context

    def modulate(self, encoding: Any, x: jax.Array, layer: HiddenLayer) -> jax.Array:
        """Changes the activations of one hidden layer.

        It runs inside the network's compact Flax module, so it may create modules with parameters.
        The update rule trains those, and transformations do not see them.

        Args:
          encoding: the result of `encode_context`.
          x: [size] the activations.
          layer: the layer that `x` belongs to.

        Returns:
          [size] the input of the next layer.
        """
        return x

    def get_step_scale(self, state: Any) -> jax.Array | None:
        """Returns a scalar multiplier of both step sizes, or None to leave them unchanged."""
        return None

    def adjust_output_gradient(self, state: Any, gradient: jax.Array) -> jax.Array:
        """Changes the `gradient` [size] of an output bias, which no hidden unit modulates."""
        return gradient


CONDITIONINGS: Registry[type[Conditioning]] = Registry("conditioning")
CONDITIONINGS.register("input")(Conditioning)


@dataclasses.dataclass(frozen=True)
class SignSettings(Settings):
    fraction: float = setting(0.5, low=0, high=1)  # Of each layer's units that are modulated.
    slope: float = setting(2.0, low=0)


@CONDITIONINGS.register("sign")
class SignModulation(Conditioning):
    """Also multiplies a fraction of the units by tanh(slope · nᵢ·u), for the context's direction u.

    nᵢ is a fixed random vector, so each context reads the same weights through its own signs.
    """

    defaults = SignSettings()

    def encode_context(self, state: None, context: jax.Array) -> jax.Array:
        return jnp.tanh(self.settings.slope * project_context(context, self.hidden_sizes))

    def modulate(self, encoding: jax.Array, x: jax.Array, layer: HiddenLayer) -> jax.Array:
        is_modulated = jnp.arange(len(x)) + 0.5 < self.settings.fraction * len(x)
        return x * jnp.where(is_modulated, encoding[layer.position, : len(x)], 1)


@CONDITIONINGS.register("film")
class FiLM(Conditioning):
    """Also scales and shifts the activations by learned affine functions of the context."""

    def modulate(self, encoding: jax.Array, x: jax.Array, layer: HiddenLayer) -> jax.Array:
        linear = Linear(2 * len(x), nn.initializers.zeros, name=f"film_{layer.position}")
        scale, shift = jnp.split(linear(encoding), 2)
        return (1 + scale) * x + shift


def project_context(context: jax.Array, hidden_sizes: Sequence[int]) -> jax.Array:
    """Projects the direction of `context` [context_size] on a fixed random axis for each unit.

    Returns:
      [len(hidden_sizes), max(hidden_sizes)] values with mean 0 and variance 1 across the units.
    """
    context = jnp.append(context, _CONTEXT_BIAS)
    direction = context * jax.lax.rsqrt(jnp.sum(context**2))
    shape = len(hidden_sizes), max(hidden_sizes)
    return (direction @ _get_unit_axes(len(context), shape[0] * shape[1])).reshape(shape)


@functools.cache
def _get_unit_axes(context_size: int, unit_count: int) -> np.ndarray:
    """Returns a fixed random direction for each unit, as [context_size, unit_count].

    NumPy guarantees the stream of `RandomState` across versions. Caching returns the same array
    each time, which lets XLA share the forward pass between `act` and `update`.
    """
    axes = np.random.RandomState(0).normal(size=(context_size, unit_count))
    return (axes / np.sqrt(np.mean(axes**2, axis=0))).astype(np.float32)
