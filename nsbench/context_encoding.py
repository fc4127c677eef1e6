"""Encodes a context as network inputs. An encoding is JSON data, which the manifest stores."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

Context = dict[str, jax.Array]
"""Each factor's value, a number or a vector, by name."""

STATE_PREFIX = "state."
"""Starts the name of a context entry that is a wrapper's state, and not a scheduled factor."""

_MAX_ONE_HOT_SIZE = 64

T = TypeVar("T")


class ContextEncoding(NamedTuple):
    """Maps the concatenated entries `names` of a context to features of mean 0 and variance 1."""

    kind: str  # "one_hot", "scaled" or "angle".
    names: Sequence[str]
    table: Sequence[Sequence[float]]  # "one_hot": the distinct values. Otherwise: [means, scales].

    @property
    def size(self) -> int:
        """The number of features."""
        if self.kind == "one_hot":
            return len(self.table) if len(self.table) > 1 else 0
        return 2 if self.kind == "angle" else len(self.table[0])


def make_scaled_encoding(names: Sequence[str], mean: ArrayLike, std: ArrayLike) -> ContextEncoding:
    """Returns the encoding (x - mean) / std. A `std` of 0 is replaced by 1."""
    means, stds = map(np.ravel, np.broadcast_arrays(mean, std))
    table = [means.tolist(), np.where(stds, stds, 1).tolist()]
    return ContextEncoding("scaled", list(names), table)


def make_uniform_encoding(
    names: Sequence[str], low: np.ndarray, high: np.ndarray
) -> ContextEncoding:
    """Returns the encoding that standardizes values that are uniform between `low` and `high`."""
    return make_scaled_encoding(names, (low + high) / 2, abs(high - low) / math.sqrt(12))


def make_angle_encoding(name: str) -> ContextEncoding:
    """Returns the encoding of an angle as its cosine and sine."""
    return ContextEncoding("angle", [name], [[0.0], [1.0]])


def make_one_hot_encoding(names: Sequence[str], rows: np.ndarray) -> ContextEncoding:
    """Returns the encoding of one of `rows` [count, ...]. Above 64 distinct rows, it is scaled."""
    rows = np.asarray(rows, np.float32).reshape(len(rows), -1)
    distinct = np.unique(rows, axis=0)
    if len(distinct) <= _MAX_ONE_HOT_SIZE:
        return ContextEncoding("one_hot", list(names), distinct.tolist())
    rows = np.nan_to_num(rows, posinf=0)
    return make_scaled_encoding(names, rows.mean(0), rows.std(0))


def get_encoded_size(encodings: Sequence[ContextEncoding]) -> int:
    """Returns the total number of features."""
    return sum(encoding.size for encoding in encodings)


def concatenate_entries(context: Mapping[str, jax.Array], names: Sequence[str]) -> jax.Array:
    """Returns the entries `names` of `context` as one float32 vector."""
    entries = [jnp.ravel(context[name]) for name in names]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *entries], dtype=jnp.float32)


def drop_state_entries(context: Mapping[str, T]) -> dict[str, T]:
    """Returns the entries or columns that identify a regime, which omits wrappers' states."""
    return {name: x for name, x in context.items() if not name.startswith(STATE_PREFIX)}


def zero_infinities(values: jax.Array) -> jax.Array:
    """Replaces each infinity, which stands for "no target", with 0."""
    return jnp.where(jnp.isinf(values), 0, values)


def encode_context(encodings: Sequence[ContextEncoding], context: Context) -> jax.Array:
    """Returns [get_encoded_size(encodings)] the features of `context`."""
    features = [jnp.zeros(0, jnp.float32)]
    for encoding in (x for x in encodings if x.size):
        values = concatenate_entries(context, encoding.names)
        table = np.array(encoding.table, np.float32)
        if encoding.kind == "one_hot":
            one_hot = (table == values).all(axis=1).astype(jnp.float32)
            features.append((encoding.size * one_hot - 1) / math.sqrt(encoding.size - 1))
        elif encoding.kind == "angle":
            features.append(math.sqrt(2) * jnp.concatenate([jnp.cos(values), jnp.sin(values)]))
        else:
            features.append((zero_infinities(values) - table[0]) / table[1])
    return jnp.concatenate(features)


def find_incompatibility(
    stored: Sequence[ContextEncoding], requested: Sequence[ContextEncoding]
) -> str | None:
    """Returns why `stored` cannot encode the contexts that `requested` was made for, or None."""
    stored_names = {name for x in stored if x.size for name in x.names}
    if missing := {name for x in requested if x.size for name in x.names} - stored_names:
        return f"it has no input for {min(missing)}"
    by_names = {tuple(x.names): x for x in requested}
    for old in (x for x in stored if x.size):
        names, new = " and ".join(old.names), by_names.get(tuple(old.names))
        if new is None or len(new.table[0]) != len(old.table[0]):
            return f"it expects {names}, written as in its own scenario"
        is_known = new.kind == "one_hot" and all(row in old.table for row in new.table)
        if old.kind == "one_hot" and not is_known:
            return f"its one-hot encoding has only the values of {names} that it was trained on"
    return None
