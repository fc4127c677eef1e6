"""A network's weights in the public layout, in which every kernel is [fan_in, size].

`Linear` stores a kernel with its longer axis last. The functions here convert between the two.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nsbench.errors import UsageError


class Layer(NamedTuple):
    """The weights of the affine map `x @ kernel + bias`."""

    kernel: jax.Array  # [fan_in, size]
    bias: jax.Array  # [size]

    @property
    def fan_in(self) -> int:
        return self.kernel.shape[0]


Layers = tuple[Layer, ...]
"""The hidden layers in forward order, followed by one output layer."""


class LayerNames(NamedTuple):
    """The names of a network's `Linear` layers, by which its parameters convert to `Layers`."""

    hidden: Sequence[str]
    outputs: Sequence[str]  # They read the same features, so they are the columns of one `Layer`.

    def get_layers(self, params: Any) -> Layers:
        """Returns the layers of `params`, or of a pytree like it such as a gradient."""
        stored = get_stored_layers(params)
        layers = [_read_layer(stored[name]) for name in (*self.hidden, *self.outputs)]
        outputs = layers[len(self.hidden) :]
        output = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1), *outputs)
        return (*layers[: len(self.hidden)], output)

    def replace_layers(self, params: Any, layers: Layers) -> Any:
        """Returns `params` with the weights of `layers`. It inverts `get_layers`."""
        stored, (*hidden, output) = get_stored_layers(params), layers
        sizes = (stored[name]["bias"].size for name in self.outputs)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        outputs = [Layer(output.kernel[:, i:j], output.bias[i:j]) for i, j in bounds]
        named_layers = zip((*self.hidden, *self.outputs), (*hidden, *outputs), strict=True)
        changes = {name: _write_layer(stored[name], layer) for name, layer in named_layers}
        return replace_stored_layers(params, changes)


def get_stored_layers(params: Any) -> Mapping[str, Any]:
    """Returns the Flax layers by name. A recurrent learner nests them under the key "network"."""
    return params.get("network", params)["params"]


def replace_stored_layers(params: Any, changes: Mapping[str, Any]) -> Any:
    """Returns `params` with the Flax layers that `changes` names replaced."""
    variables = {"params": {**get_stored_layers(params), **changes}}
    return params | {"network": variables} if "network" in params else variables


def transpose_kernels(params: Any, tree: Any) -> Any:
    """Converts `tree` from the stored layout to the public one, or back.

    Args:
      params: parameters in the stored layout, which determine the kernels to transpose.
      tree: a pytree with the structure of `params`.
    """

    def convert_node(stored: Any, node: Any) -> Any:
        return node | {"kernel": node["kernel"].T} if _is_transposed(stored) else node

    return jax.tree.map(convert_node, params, tree, is_leaf=_is_transposed)


def require_dense_layers(rule: str, params: Any, applied: Collection[str] | None = None) -> None:
    """Raises UsageError for the update rule `rule` unless all `params` are in dense layers.

    Args:
      rule: the rule's name.
      params: one network's parameters.
      applied: if it is known, the names of the `Linear` layers that the network applies once.
    """
    other_names = sorted(params.keys() - {"params", "network"}) + [
        name
        for name, node in get_stored_layers(params).items()
        if not _is_dense_layer(node) or (applied is not None and name not in applied)
    ]
    if other_names:
        raise UsageError(
            f"update_rule={rule} trains only nsbench.Linear layers that are applied once, "
            f"got {other_names[0]}."
        )


def _is_dense_layer(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"kernel", "bias"}


def _is_transposed(node: Any) -> bool:
    """Returns whether `node` is a layer that stores its kernel as [size, fan_in]."""
    if not _is_dense_layer(node):
        return False
    return node["kernel"].ndim == 2 and node["kernel"].shape[1] != node["bias"].size


def _read_layer(stored: Any) -> Layer:
    return Layer(stored["kernel"].T if _is_transposed(stored) else stored["kernel"], stored["bias"])


def _write_layer(stored: Any, layer: Layer) -> dict[str, jax.Array]:
    kernel = layer.kernel.T if _is_transposed(stored) else layer.kernel
    return {"kernel": kernel, "bias": layer.bias}
