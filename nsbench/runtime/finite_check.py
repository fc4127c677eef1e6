"""Detects non-finite values in the float fields of a state, inside the compiled loop.

A seed fails on the first step after which a field is not finite, wherever chunks end. The check of
a single step is exact. That of a longer chunk misses nothing, but may flag a value that was
computed and never stored. `Shard` bisects a flagged chunk down to a single step.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nsbench.phase import Phase
from nsbench.runtime.finite_analysis import expose_written_values
from nsbench.utils import pytrees

# Arrays up to this size are concatenated into one kernel. Each larger one takes a reduction.
_MAX_SMALL_SIZE = 128


class FiniteCheck:
    """Computes flags: 0 for a finite value, else +inf or NaN, which a sum of flags preserves.

    Args:
      phase: selects the fields to check.
      step: the closed jaxpr of one seed's step. Its inputs and outputs begin with the state.
      state_shapes: the shapes of one seed's state.

    Attributes:
      fields: the names of the checked fields.
      state_size: the number of flags that `flag_state` returns.
      step_size: the number of flags that `take_step` returns.
    """

    def __init__(self, phase: Phase, step: ClosedJaxpr, state_shapes: Any) -> None:
        self._phase = phase
        selection, shapes = jax.make_jaxpr(phase.get_checked_state, return_shape=True)(state_shapes)
        inputs = {id(variable): index for index, variable in enumerate(selection.jaxpr.invars)}
        leaves = pytrees.get_named_leaves(shapes)
        sizes, large_indices = {}, {}
        for (name, leaf), variable in zip(leaves.items(), selection.jaxpr.outvars, strict=True):
            if leaf.size and jax.dtypes.issubdtype(leaf.dtype, jnp.inexact):
                sizes[name] = leaf.size
                if leaf.size > _MAX_SMALL_SIZE and id(variable) in inputs:
                    large_indices[name] = inputs[id(variable)]
        self.fields = list(sizes)

        self._step, written = expose_written_values(step, list(large_indices.values()))
        self._output_count = len(step.out_avals)
        self._read_fields = [name for name in sizes if large_indices.get(name) not in written]
        writes = [(name, i) for name, x in large_indices.items() for i in written.get(x, ())]
        self._written_indices = [index for _, index in writes]
        step_sizes = [(name, sizes[name]) for name in self._read_fields]
        step_sizes += [(name, self._step.out_avals[index].size) for name, index in writes]
        self._field_indices = self._list_field_indices([*sizes.items(), *step_sizes])
        self.step_size = len(self._list_field_indices(step_sizes))
        self.state_size = len(self._field_indices) - self.step_size

    def take_step(self, state: Any, t: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """Returns the flat outputs of `step`, and [step_size] the flags to accumulate."""
        leaves, structure = jax.tree.flatten(state)
        outputs = jaxpr_as_fun(self._step)(*leaves, t)
        fields = self._get_fields(jax.tree.unflatten(structure, outputs[: len(leaves)]))
        arrays = [fields[name] for name in self._read_fields]
        arrays += [outputs[index] for index in self._written_indices]
        return outputs[: self._output_count], _get_flags(arrays)

    def flag_state(self, state: Any) -> jax.Array:
        """Returns [state_size] the flags of all fields of one seed's `state`."""
        fields = self._get_fields(state)
        return _get_flags(fields[name] for name in self.fields)

    def find_non_finite(self, flags: jax.Array | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns [seeds, fields] whether a field has had a NaN, and whether an infinity.

        Each row of `flags` concatenates those of `flag_state` and those of `take_step`.
        """
        flags = np.asarray(flags)
        found = np.zeros((2, len(flags), len(self.fields)), bool)
        kinds, seeds, columns = np.nonzero([np.isnan(flags), np.isinf(flags)])
        found[kinds, seeds, self._field_indices[columns]] = True
        return found[0], found[1]

    def _get_fields(self, state: Any) -> dict[str, Any]:
        return pytrees.get_named_leaves(self._phase.get_checked_state(state))

    def _list_field_indices(self, sizes: list[tuple[str, int]]) -> np.ndarray:
        """Returns the field's index for each flag of arrays with these fields and sizes."""
        indices = np.array([self.fields.index(name) for name, _ in sizes], int)
        counts = np.array([size if size <= _MAX_SMALL_SIZE else 1 for _, size in sizes], int)
        return np.repeat(indices, counts)


def _get_flags(arrays: Iterable[jax.Array]) -> jax.Array:
    """Concatenates the flags of each small array's entries, and their sum for each large one.

    A maximum cannot replace the sum: on a CPU, jax 0.10 ignores NaN in that of a large array.
    """

    def flag_entries(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(x), 0, jnp.abs(x))

    rows = [
        jnp.ravel(x) if jnp.size(x) <= _MAX_SMALL_SIZE else jnp.sum(flag_entries(x))[None]
        for x in arrays
    ]
    return flag_entries(jnp.concatenate([jnp.zeros(0), *rows]))
