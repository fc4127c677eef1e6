"""Rows of a result table as NumPy columns, and their conversion to Arrow."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

Columns = dict[str, np.ndarray]
"""Rows of one table, by column name."""

BATCH_INDEX = "_batch_index"
"""The column with each row's index in the shard, which `build_table` replaces."""


def build_table(
    columns: Columns, env: str, agent: str, seed_keys: Sequence[tuple[str, int]]
) -> pa.Table:
    """Converts `columns` to Arrow, and replaces `BATCH_INDEX` with env, agent, trial and seed.

    Args:
      columns: the rows.
      env: the name of the environment.
      agent: the name of the agent.
      seed_keys: the trial and the seed for each batch index.
    """
    indices = columns[BATCH_INDEX]
    labels = {
        "env": pa.repeat(env, len(indices)),
        "agent": pa.repeat(agent, len(indices)),
        "trial": pa.array([trial for trial, _ in seed_keys]).take(indices),
        "seed": np.array([seed for _, seed in seed_keys])[indices],
    }
    return pa.table(labels | {name: x for name, x in columns.items() if name != BATCH_INDEX})


def join_rows(parts: Sequence[Columns]) -> Columns:
    """Returns the rows of all `parts`. If only one part has rows, it is not copied."""
    if len(nonempty := [part for part in parts if len(part[BATCH_INDEX])]) == 1:
        return nonempty[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flatten_fields(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Splits fields [seeds, steps, ...] into [seeds, steps]. A vector `x` gives `x_0`, `x_1`..."""
    scalars = {}
    for name, values in fields.items():
        if values.ndim == 2:
            scalars[name] = values
        else:
            entries = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
            scalars |= {f"{name}_{i}": entries[..., i] for i in range(entries.shape[-1])}
    return scalars
