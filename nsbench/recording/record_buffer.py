"""Packs the records of a chunk into device buffers, and unpacks them on the host.

On a GPU, each array that a step writes costs a kernel launch, and each array that the host reads
costs a transfer. The fields of a record therefore share two int32 buffers: one for the fields that
the recorder needs on every step, and one for those that only the trace needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MAX_CHUNK_STEPS = 8192
_MAX_CHUNK_BYTES = 2**27
_TRANSFER_BYTES = 2**24  # The approximate size of the blocks in which a buffer leaves the device.
_TILE_SIZE = 8192  # Seeds times steps in one tile of the transposition, which fits an L1 cache.
_GATHER_STEPS = 16  # The number of steps in one transfer of `read_rows` from an accelerator.

Blocks = Sequence[Sequence[jax.Array]]
"""The result of `RecordLayout.split_buffers`: for each buffer, its consecutive blocks of steps."""


class _Field(NamedTuple):
    buffer_index: int  # 0 for a field that is always read, 1 for a trace-only field.
    columns: slice
    shape: tuple[int, ...]  # For one seed.
    dtype: np.dtype  # On the host.


class RecordLayout:
    """Assigns each field of a record to columns of a buffer [capacity, columns, width].

    Args:
      record: the shapes [width, ...] of one step's record.
      trace_only: the same tree, with True for each field that only the trace needs.
      width: the number of seeds.

    Attributes:
      capacity: the maximum number of steps in a chunk.
    """

    def __init__(self, record: Any, trace_only: Any, width: int) -> None:
        self._structure: Any = jax.tree.structure(record)
        self._width, self._column_counts = width, [0, 0]
        self._fields: list[_Field] = []
        for leaf, index in zip(jax.tree.leaves(record), jax.tree.leaves(trace_only), strict=True):
            start = self._column_counts[index]
            self._column_counts[index] += math.prod(leaf.shape[1:])
            columns = slice(start, self._column_counts[index])
            dtype = leaf.dtype if leaf.dtype.kind in "biu" else np.dtype(np.float32)
            self._fields.append(_Field(int(index), columns, leaf.shape[1:], dtype))
        step_bytes = 4 * width * max(sum(self._column_counts), 1)
        self.capacity = min(max(_MAX_CHUNK_BYTES // step_bytes, 1), _MAX_CHUNK_STEPS)

    def allocate_buffers(self) -> list[jax.Array]:
        """Returns the two buffers, filled with zeros."""
        return [jnp.zeros((self.capacity, n, self._width), jnp.int32) for n in self._column_counts]

    def write_step(
        self, buffers: Sequence[jax.Array], record: Any, index: jax.Array
    ) -> list[jax.Array]:
        """Returns `buffers` with `record` in row `index`."""
        columns = [[jnp.zeros((0, self._width), jnp.int32)] for _ in buffers]
        for field, leaf in zip(self._fields, jax.tree.leaves(record), strict=True):
            if field.dtype == np.float32:
                leaf = jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.int32)
            columns[field.buffer_index].append(leaf.astype(jnp.int32).reshape(self._width, -1).T)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
        rows = map(jnp.concatenate, columns)
        return [write(buffer, row, index, 0) for buffer, row in zip(buffers, rows, strict=True)]

    def split_buffers(self, buffers: Sequence[jax.Array]) -> Blocks:
        """Splits each buffer by step, so that the host can skip the blocks that were not written.

        Slicing to the number of steps would instead compile once for each chunk length.
        """
        return [
            jnp.array_split(buffer, min(1 + buffer.nbytes // _TRANSFER_BYTES, self.capacity))
            for buffer in buffers
        ]

    def read_steps(self, blocks: Blocks, step_count: int, seed_count: int, with_trace: bool) -> Any:
        """Returns the record as NumPy arrays [seed_count, step_count, ...].

        Floats become float32. Unless `with_trace` is set, trace-only fields are None, and their
        buffer remains on the device. With a `step_count` of 0, `blocks` is not read.
        """
        column_counts = self._column_counts if with_trace else self._column_counts[:1]
        buffers = [np.empty((count, seed_count, step_count), np.int32) for count in column_counts]
        for index, buffer in enumerate(buffers if step_count else ()):
            self._copy_transposed(blocks[index], buffer)

        def unpack_field(field: _Field) -> np.ndarray | None:
            if field.buffer_index >= len(buffers):
                return None
            return _decode_field(field, buffers[field.buffer_index][field.columns])

        return self._structure.unflatten(map(unpack_field, self._fields))

    def read_rows(
        self, blocks: Blocks, get_field: Callable[[Any], _Field], rows: np.ndarray, seed_count: int
    ) -> np.ndarray:
        """Returns one field as [seed_count, len(rows), ...], and transfers nothing else.

        Args:
          blocks: from `split_buffers`.
          get_field: selects the field from a record.
          rows: ascending indices of steps in the chunk. If it is empty, `blocks` is not read.
          seed_count: the number of seeds to return.
        """
        field = get_field(self._structure.unflatten(self._fields))
        start, stop = field.columns.start, field.columns.stop
        parts = [np.zeros((0, stop - start, self._width), np.int32)]
        for block in blocks[field.buffer_index] if len(rows) else ():
            if len(selected := rows[(rows >= 0) & (rows < len(block))]):
                parts.append(_read_block_rows(block, selected, start, stop))
            rows = rows - len(block)
        words = np.concatenate(parts)[..., :seed_count]
        return _decode_field(field, words.transpose(1, 2, 0))

    def _copy_transposed(self, blocks: Sequence[jax.Array], output: np.ndarray) -> None:
        """Fills `output` [columns, seeds, steps] from the leading blocks of one buffer."""
        _, seed_count, step_count = output.shape
        starts = np.cumsum([0, *map(len, blocks[:-1])])
        written = jax.device_get(list(blocks[: int(starts.searchsorted(step_count))]))
        tile_steps = max(_TILE_SIZE // self._width, 1)
        for start, block in zip(starts, written, strict=False):
            source = block[: step_count - start, :, :seed_count].transpose(1, 2, 0)
            target = output[..., start : start + len(block)]
            for step in range(0, source.shape[-1], tile_steps):
                target[..., step : step + tile_steps] = source[..., step : step + tile_steps]


def _decode_field(field: _Field, words: np.ndarray) -> np.ndarray:
    """Converts int32 [columns, seeds, steps] to the field's type and [seeds, steps, ...]."""
    is_float = field.dtype == np.float32
    values = words.view(np.float32) if is_float else words.astype(field.dtype, copy=False)
    return np.moveaxis(values, 0, -1).reshape(*words.shape[1:], *field.shape)


def _is_on_host(block: jax.Array) -> bool:
    return all(device.platform == "cpu" for device in block.devices())


def _read_block_rows(block: jax.Array, rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns `block[rows, start:stop]` on the host."""
    if _is_on_host(block):
        return np.asarray(block)[rows, start:stop]  # `np.asarray` copies nothing on a CPU.
    # Padding `rows` to groups of one size makes the gather compile once.
    groups = np.resize(np.int32(rows), (math.ceil(len(rows) / _GATHER_STEPS), _GATHER_STEPS))
    parts = jax.device_get([_gather_rows(block, group, start, stop) for group in groups])
    return np.concatenate(parts)[: len(rows)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _gather_rows(block: jax.Array, rows: jax.Array, start: int, stop: int) -> jax.Array:
    return block[rows, start:stop]
