"""Finds, from a step's jaxpr, what must be checked to detect a non-finite value in a large array.

Reading every array after every step would cost a streaming agent a tenth of its time, and an agent
with a table or a replay buffer most of it. Two kinds of update need no such pass:

- Arithmetic, as in `0.9 * array + gradient`. A non-finite entry stays non-finite, so a check at
  the end of a chunk detects it. The same holds for `array.at[index].min(x)` and its `max`.
- Indexed writes, as in `array.at[index].set(row)`. An entry can become non-finite only through a
  written value, so a check of `row` detects it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal, Primitive

_COPIES = {"copy", "reshape", "squeeze", "stop_gradient", "transpose"}
# Maps a primitive to its kind of update, and the indices of the operands that it updates.
_UPDATES = {
    **dict.fromkeys(("add", "add_any", "sub", "mul"), ("arithmetic", (0, 1))),
    **dict.fromkeys(("div", "neg", "scatter-add", "scatter-sub"), ("arithmetic", (0,))),
    "scatter-min": ("min", (0,)),
    "scatter-max": ("max", (0,)),
    "scatter": ("write", (0,)),
    "dynamic_update_slice": ("write", (0,)),
}
_WRITTEN_OPERANDS = {"scatter": 2, "dynamic_update_slice": 1}
_MASK_PRESERVING = {*_COPIES, "broadcast_in_dim", "convert_element_type", "mul"}
_MASK = -1  # The key in `_Sources` of a value that was converted from booleans.


class _Update(NamedTuple):
    """How a value derives from an input: by operations of one `kind`, or None for a copy."""

    kind: str | None = None
    written: tuple[Any, ...] = ()  # Variables. None stands for one in a nested jaxpr.


_Sources = dict[int, _Update]  # By the index of the input.


def expose_written_values(step: Any, indices: Sequence[int]) -> tuple[Any, dict[int, list[int]]]:
    """Adds the values that `step` writes into its inputs `indices` to its outputs.

    Args:
      step: a closed jaxpr, whose output i is the next value of its input i.
      indices: the inputs to analyze.

    Returns:
      The extended jaxpr, and a map from an input's index to the indices of the outputs that are
      written into it. An input with arithmetic updates maps to an empty list. An input that is
      missing from the map must be checked in full after each step.
    """
    written = _find_written_values(step, indices)
    if any(None in values for values in written.values()):
        step = jax.make_jaxpr(functools.partial(_evaluate_inlined, step))(*step.in_avals)
        written = _find_written_values(step, indices)
    outputs, output_indices = list(step.jaxpr.outvars), {}
    for index, values in written.items():
        if None not in values:
            output_indices[index] = list(range(len(outputs), len(outputs) + len(values)))
            outputs += values
    return ClosedJaxpr(step.jaxpr.replace(outvars=outputs), step.consts), output_indices


def _find_written_values(step: Any, indices: Sequence[int]) -> dict[int, tuple[Any, ...]]:
    inputs = [{i: _Update()} if i in indices else {} for i in range(len(step.jaxpr.invars))]
    outputs = _propagate_sources(step.jaxpr, inputs, is_nested=False)
    return {i: outputs[i][i].written for i in indices if i in outputs[i]}


def _propagate_sources(jaxpr: Any, inputs: Sequence[_Sources], is_nested: bool) -> list[_Sources]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    sources = dict(zip(jaxpr.invars, inputs, strict=True))

    def get_sources(atom: Any) -> _Sources:
        return {} if isinstance(atom, Literal) else sources.get(atom, {})

    for eqn in jaxpr.eqns:
        results = _apply_equation(eqn, [get_sources(atom) for atom in eqn.invars], is_nested)
        sources.update(zip(eqn.outvars, results, strict=False))
    return [get_sources(atom) for atom in jaxpr.outvars]


def _apply_equation(eqn: Any, operands: list[_Sources], is_nested: bool) -> list[_Sources]:
    """Returns the sources of the results of `eqn`. An unknown primitive has none."""
    name, params = eqn.primitive.name, eqn.params
    if name == "convert_element_type" and eqn.invars[0].aval.dtype == jnp.bool_:
        return [{_MASK: _Update()}]
    if name == "jit":
        return _propagate_sources(params["jaxpr"], operands, True)
    if not any(operands):
        return []
    # XLA rewrites a product with a mask as a selection, which turns a NaN into 0.
    if name in _MASK_PRESERVING and any(_MASK in operand for operand in operands):
        return [{_MASK: _Update()}]
    if name in _COPIES:
        return operands[:1]
    if name == "select_n":
        return [_merge_branches(operands[1:])]
    if name == "cond":
        branches = [_propagate_sources(x, operands[1:], True) for x in params["branches"]]
        return [_merge_branches(results) for results in zip(*branches, strict=True)]
    if name == "while":
        return _apply_loop(params, operands[params["cond_nconsts"] :])
    if name not in _UPDATES:
        return []
    kind, indices = _UPDATES[name]
    written: tuple[Any, ...] = ()
    if name in _WRITTEN_OPERANDS:
        written = (None if is_nested else eqn.invars[_WRITTEN_OPERANDS[name]],)
    sources = {}
    for index in indices:
        for source, update in operands[index].items():
            if source != _MASK and update.kind in (None, kind):
                sources[source] = _Update(kind, _join_unique(update.written, written))
    return [sources]


def _apply_loop(params: Mapping[str, Any], operands: list[_Sources]) -> list[_Sources]:
    """Returns the sources that hold after any number of iterations."""
    constants, carry = operands[: params["body_nconsts"]], operands[params["body_nconsts"] :]
    while True:
        results = _propagate_sources(params["body_jaxpr"], constants + carry, True)
        merged = [_merge_branches(pair) for pair in zip(carry, results, strict=True)]
        if merged == carry:
            return carry
        carry = merged


def _merge_branches(branches: Sequence[_Sources]) -> _Sources:
    """Returns the sources that all `branches` have, with at most one kind of update."""
    merged = {}
    for source in set.intersection(*map(set, branches)):
        updates = [branch[source] for branch in branches]
        kinds = {update.kind for update in updates} - {None}
        if len(kinds) <= 1:
            written = _join_unique(*(update.written for update in updates))
            merged[source] = _Update(next(iter(kinds), None), written)
    return merged


def _join_unique(*groups: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple({id(value): value for group in groups for value in group}.values())


class _InlinedCall(Primitive):
    """Replaces the primitive of `jax.jit`, and evaluates the called jaxpr in the current trace."""

    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        return _evaluate_inlined(params["jaxpr"], *operands)


def _evaluate_inlined(closed_jaxpr: ClosedJaxpr, *operands: Any) -> Any:
    eqns = [
        eqn.replace(primitive=_InlinedCall("inlined_call")) if eqn.primitive.name == "jit" else eqn
        for eqn in closed_jaxpr.jaxpr.eqns
    ]
    jaxpr = closed_jaxpr.jaxpr.replace(eqns=eqns)
    return jax.core.eval_jaxpr(jaxpr, closed_jaxpr.consts, *operands)
