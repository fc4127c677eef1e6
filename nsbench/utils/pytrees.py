"""Pytree utilities, and the conversion to the named arrays that are stored and reported."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nsbench.errors import UsageError

T = TypeVar("T")


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """Returns each leaf by its dotted path, such as "agent.actor.params.first.kernel"."""
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def declare_format_1_fields(**stored_names: str) -> Callable[[T], T]:
    """Returns a decorator that gives each renamed field of a state class its name in format 1."""

    def set_names(cls: Any) -> Any:
        cls.FORMAT_1_FIELDS = stored_names
        return cls

    return set_names


def get_format_1_names(tree: Any) -> dict[str, str]:
    """Maps each leaf's dotted path to the one under which format 1 stored it."""
    names = {}
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    for path, child in children:
        if not path:
            return {"": ""}
        name = jax.tree_util.keystr(path, simple=True)
        old_name = getattr(type(tree), "FORMAT_1_FIELDS", {}).get(name, name)
        for suffix, old_suffix in get_format_1_names(child).items():
            names[f"{name}.{suffix}".rstrip(".")] = f"{old_name}.{old_suffix}".rstrip(".")
    return names


def _migrate_names(arrays: Mapping[str, Any], shape_tree: Any) -> Mapping[str, Any]:
    """Returns `arrays` under the present names of the leaves of `shape_tree`."""
    if arrays.keys() <= get_named_leaves(shape_tree).keys():
        return arrays
    new_names = {old: new for new, old in get_format_1_names(shape_tree).items()}
    return {new_names.get(name, name): array for name, array in arrays.items()}


def is_key(leaf: Any) -> bool:
    """Returns whether `leaf` is a typed random key, or the shape of one."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Returns the leaves on the host, by dotted path. It omits empty ones, which Orbax rejects."""
    leaves = {name: leaf for name, leaf in get_named_leaves(tree).items() if leaf.size}
    return {k: np.asarray(jax.random.key_data(x) if is_key(x) else x) for k, x in leaves.items()}


def from_arrays(arrays: Mapping[str, Any], shape_tree: Any) -> Any:
    """Inverts `to_arrays`, and returns a pytree with the structure of `shape_tree`."""
    arrays = _migrate_names(arrays, shape_tree)

    def restore_leaf(name: str, leaf: Any) -> Any:
        if not leaf.size:
            return np.zeros(leaf.shape, leaf.dtype)
        return jax.random.wrap_key_data(arrays[name]) if is_key(leaf) else arrays[name]

    leaves = [restore_leaf(name, leaf) for name, leaf in get_named_leaves(shape_tree).items()]
    return jax.tree.unflatten(jax.tree.structure(shape_tree), leaves)


def match_shapes(arrays: Mapping[str, Any], shape_tree: Any) -> bool:
    """Returns whether `arrays` has the names and shapes that `shape_tree` requires."""
    arrays = _migrate_names(arrays, shape_tree)
    leaves = {name: leaf for name, leaf in get_named_leaves(shape_tree).items() if leaf.size}
    return leaves.keys() == arrays.keys() and all(
        leaf.shape == (arrays[name].shape[:-1] if is_key(leaf) else arrays[name].shape)
        for name, leaf in leaves.items()
    )


def check_same_shapes(before: Any, after: Any, dtypes: bool = True) -> None:
    """Raises UsageError if a step has changed a state's shapes or, with `dtypes`, its dtypes."""
    old_types = {name: jax.typeof(x) for name, x in get_named_leaves(before).items()}
    new_types = {name: jax.typeof(x) for name, x in get_named_leaves(after).items()}
    for name in old_types | new_types:
        a: Any = old_types.get(name)
        b: Any = new_types.get(name)
        if a is None or b is None or a.shape != b.shape or (dtypes and a.dtype != b.dtype):
            a, b = ("nothing" if x is None else f"{x.dtype}{list(x.shape)}" for x in (a, b))
            raise UsageError(
                f"a state must keep its shape and type, but {name or 'it'} goes from "
                f"{a} to {b} in one step."
            )


def count_bytes(tree: Any) -> int:
    """Returns the total size of the leaves, which may be arrays or shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def remove_batch_axis(tree: Any) -> Any:
    """Returns the shapes of `tree` without their leading axis."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


def remove_weak_types(tree: T) -> T:
    """Returns `tree` as strongly typed arrays. A weak type would make a second call recompile."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, arrays)
