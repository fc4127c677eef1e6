"""The interface of a transformation, which changes a network's weights after each update."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.agents.parts.layers import Layer, Layers
from nsbench.agents.parts.part import Part
from nsbench.errors import UsageError
from nsbench.registry import Registry
from nsbench.utils.control_flow import apply_if


class NetworkStep(NamedTuple):
    """One update of one network. Unit j of layer i is column j of its kernel and row j of the next.

    Attributes:
      network: "actor" or "critic".
      layers: the proposed weights, after the update rule and the earlier transformations.
      old_layers: the weights before this update.
      gradient: the gradient of this transition's loss at `old_layers`, without any trace.
      activations: [size] for each hidden layer, at `old_layers` and before the conditioning.
      step_size: the update rule's step size, whose scale differs between rules.
      key: a random key that is new for each step, network and transformation.
      init_layers: maps a key to newly initialized layers. A call can take milliseconds.
      cleared_units: the union of the masks that `clear_units` has received, or None.
    """

    network: str
    layers: Layers
    old_layers: Layers
    gradient: Layers
    activations: tuple[jax.Array, ...]
    step_size: jax.Array | float
    key: jax.Array
    init_layers: Callable[[jax.Array], Layers]
    cleared_units: tuple[jax.Array, ...] | None = None

    def reset_units(self, masks: Sequence[jax.Array], fresh: Layers | None = None) -> "NetworkStep":
        """Reinitializes hidden units, sets their outgoing weights to 0, and calls `clear_units`.

        Args:
          masks: a boolean [size] for each hidden layer, which is true for the units to reset.
          fresh: layers with the new incoming weights and biases, which may broadcast. The default
            is `init_layers(key)`, which is computed only on a step that resets a unit.

        Returns:
          The step with the new `layers`.
        """
        step = self.clear_units(masks)
        if fresh is None:
            has_reset = functools.reduce(jnp.logical_or, map(jnp.any, masks))
            zeros = jax.tree.map(jnp.zeros_like, self.layers[:-1])
            fresh = apply_if(has_reset, lambda _: self.init_layers(self.key)[:-1], zeros)
        layers = list(self.layers)
        for index, mask in enumerate(masks):
            layers[index] = Layer(
                jnp.where(mask, fresh[index].kernel, layers[index].kernel),
                jnp.where(mask, fresh[index].bias, layers[index].bias),
            )
        for index, mask in enumerate(masks, start=1):
            kernel = jnp.where(mask[:, None], 0, layers[index].kernel)
            layers[index] = layers[index]._replace(kernel=kernel)
        return step._replace(layers=tuple(layers))

    def clear_units(self, masks: Sequence[jax.Array]) -> "NetworkStep":
        """Makes the update rule discard the history of the units' incoming and outgoing weights.

        Args:
          masks: a boolean [size] for each hidden layer, which is true for the units to clear.
        """
        expected = [layer.bias.shape for layer in self.layers[:-1]]
        if (shapes := list(map(jnp.shape, masks))) != expected:
            raise UsageError(f"the unit masks must have the shapes {expected}, got {shapes}.")
        if (fan_ins := [(layer.fan_in,) for layer in self.layers[1:]]) != expected:
            raise UsageError(
                f"resetting units requires that each layer reads only the previous one, but the "
                f"hidden layers have the shapes {expected} and the next inputs {fan_ins}."
            )
        previous = self.cleared_units or (False,) * len(masks)
        return self._replace(cleared_units=tuple(map(jnp.logical_or, previous, masks)))

    def get_cleared_weights(self) -> Layers | None:
        """Returns boolean layers that are true at the weights of `cleared_units`, if it is set."""
        if self.cleared_units is None:
            return None
        rows = jnp.zeros(self.layers[0].fan_in, bool), *self.cleared_units
        columns = *self.cleared_units, jnp.zeros(self.layers[-1].bias.size, bool)
        return tuple(Layer(x[:, None] | y, y) for x, y in zip(rows, columns, strict=True))


class Transform(Part, abc.ABC):
    """Changes the weights of the actor and of the critic after each step of the update rule."""

    def init(self, key: jax.Array, layers: Layers) -> Any:
        """Returns the initial state for the network whose initial weights are `layers`."""
        return None

    @abc.abstractmethod
    def apply(self, state: Any, step: NetworkStep) -> tuple[Any, NetworkStep]:
        """Returns the new state, and `step` with the new `layers`."""


TRANSFORMS: Registry[type[Transform]] = Registry("transformation")
