"""The Flax module of an actor or a critic, which combines a `Network` and a `Conditioning`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from nsbench.agents.common.layers import Linear
from nsbench.agents.parts.conditioning import Conditioning, HiddenLayer
from nsbench.agents.parts.layers import LayerNames
from nsbench.agents.parts.networks import Network
from nsbench.errors import UsageError


class NetworkInputs(NamedTuple):
    x: jax.Array  # [input_size]
    encoding: Any  # The result of `Conditioning.encode_context`.

    def append(self, x: jax.Array) -> "NetworkInputs":
        """Returns the inputs with the vector `x`, such as an action, appended."""
        return self._replace(x=jnp.concatenate([self.x, x]))


class ForwardPass(NamedTuple):
    """The intermediate values of a network for one input."""

    activations: tuple[jax.Array, ...]  # [size] for each hidden layer, before the conditioning.
    layer_inputs: Mapping[str, jax.Array]  # By the name of each `Linear` that ran once.


class LearnerModule(nn.Module):
    """Hidden layers, followed by one `Linear` layer for each entry of `output_sizes`."""

    network_name: str
    network: Network
    conditioning: Conditioning
    output_sizes: tuple[tuple[str, int], ...]

    @nn.nowrap
    def get_layer_names(self) -> LayerNames:
        """The names are checkpoint keys, and seed the initial weights."""
        count = len(self.network.hidden_sizes)
        hidden = ["first", "second", *(f"hidden_{index}" for index in range(2, count))][:count]
        return LayerNames(hidden, [name for name, _ in self.output_sizes])

    @nn.compact
    def __call__(self, inputs: NetworkInputs) -> tuple[list[jax.Array], tuple[jax.Array, ...]]:
        names, sizes = self.get_layer_names().hidden, self.network.hidden_sizes
        activations = {}

        def init_kernel(key: jax.Array, shape: Any, dtype: Any = None) -> jax.Array:
            return self.network.init_kernel(key, shape)

        def apply_layer(index: int, x: jax.Array) -> jax.Array:
            x = self.network.activate(Linear(sizes[index], init_kernel, name=names[index])(x))
            activations[index] = x
            layer = HiddenLayer(self.network_name, index)
            return self.conditioning.modulate(inputs.encoding, x, layer)

        features = self.network.compute_features(inputs.x, apply_layer)
        if list(activations) != list(range(len(sizes))):
            raise UsageError(
                f"{type(self.network).__name__}.compute_features must apply its {len(sizes)} "
                f"hidden layers in order, but applied {list(activations)}."
            )
        outputs = [Linear(n, init_kernel, name=name)(features) for name, n in self.output_sizes]
        return outputs, tuple(activations.values())

    @nn.nowrap
    def compute_outputs(
        self, params: Any, inputs: NetworkInputs
    ) -> tuple[list[jax.Array], ForwardPass]:
        """Returns the result [size] of each output layer, and the intermediate values."""
        result: Any = self.apply(params, inputs, mutable="intermediates")
        (outputs, activations), variables = result
        calls = {name: x.get("input", ()) for name, x in variables["intermediates"].items()}
        # The gradient of a layer that runs twice is not one outer product.
        layer_inputs = {name: x[0] for name, x in calls.items() if len(x) == 1}
        return outputs, ForwardPass(activations, layer_inputs)
