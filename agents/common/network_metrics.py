"""Measures of a network's loss of plasticity, for `Agent.measure_networks`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nsbench.environment import Diagnostics

_DORMANT_THRESHOLD = 0.1


def compute_network_metrics(networks: Mapping[str, tuple[Any, Sequence[jax.Array]]]) -> Diagnostics:
    """Computes the fraction of dormant units and the L2 norm of the parameters.

    As in ReDo (Sokar et al. 2023, arXiv 2302.12902), a unit is dormant if its mean absolute
    activation is at most 0.1 times the mean over its layer.

    Args:
      networks: by name, a network's parameters as any pytree, and the activations [batch, units] of
        each of its hidden layers.

    Returns:
      The scalars `dormant_fraction` and `weight_norm` of all networks together, and
      `NAME_dormant_fraction` and `NAME_weight_norm` of each.
    """
    groups = {"": list(networks.values())} | {f"{name}_": [x] for name, x in networks.items()}
    metrics = {}
    for prefix, group in groups.items():
        masks = [_find_dormant_units(x) for _, activations in group for x in activations]
        leaves = jax.tree.leaves([params for params, _ in group])
        metrics[f"{prefix}dormant_fraction"] = jnp.mean(jnp.concatenate(masks), dtype=jnp.float32)
        metrics[f"{prefix}weight_norm"] = jnp.sqrt(sum(jnp.sum(jnp.square(x)) for x in leaves))
    return metrics


def _find_dormant_units(activations: jax.Array) -> jax.Array:
    """Returns a boolean [units]. Every unit of a layer that is always 0 is dormant."""
    magnitudes = jnp.mean(jnp.abs(activations), axis=0)
    return magnitudes <= _DORMANT_THRESHOLD * jnp.mean(magnitudes)
