"""Reads a run one seed at a time, in memory that does not grow with the number of seeds."""

import contextlib
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nsbench.storage.manifest import Manifest
from nsbench.storage.schema import KEY_COLUMNS, TABLE_SCHEMAS
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.stored_sweep import open_runs
from nsbench.storage.sweep_index import SweepIndex

_MAX_TRACE_STEPS = 20_000  # Only the end of a longer trace is read.
_IN_MEMORY_BYTES = 2**25  # Per table. A larger table is buffered in a temporary file.
_TRACE_COLUMNS = ("step", "reward", "age", "belief")
# The other columns of the table `segments` are the factors.
_SEGMENT_COLUMNS = (*KEY_COLUMNS, "segment", "start", "length", "changed", "reward", "complete")


@dataclasses.dataclass(frozen=True)
class SeedRun:
    """The saved data of one seed of one trial.

    Attributes:
      budget: the requested number of steps.
      steps: the number of steps taken.
      diverged: the number of steps on which the physics diverged.
      failure: the "phase", "step" and "field" of the first non-finite value, if there was one.
      ended: whether it has reached `budget` or has failed.
      seconds_per_step: its worker's time per step, divided by the batch size.
      factors: the names of the context columns.
      rows: by table, a structured array in chronological order.
    """

    run: Manifest
    trial: str
    seed: int
    budget: int
    steps: int
    diverged: int
    failure: dict[str, Any] | None
    ended: bool
    seconds_per_step: float
    factors: Sequence[str]
    rows: dict[str, np.ndarray]


def read_seed_runs(
    stored: StoredRun,
    shard: int,
    tables: Collection[str],
    trace_columns: Sequence[str] = (),
    with_contexts: bool = False,
) -> Iterator[SeedRun]:
    """Yields the seed runs of one shard.

    Args:
      stored: the run.
      shard: the index of the shard.
      tables: the keys of `SeedRun.rows`. "pretraining" has only the rows of the episode return,
        or of the reward if the task has no episodes.
      trace_columns: the columns of "trace" to read in addition to the step, reward, age, belief
        and factors. A name also selects the entries of a vector, such as `name_0`.
      with_contexts: whether "segments" also has the length and the factors.
    """
    store, run = stored.open_shard(shard), stored.manifest
    store.check_files_exist()
    seed_keys, (timed_steps, seconds) = run.shards[shard], store.save.timed
    factors = [name for name in store.list_columns("segments") if name not in _SEGMENT_COLUMNS]
    start, stop = run.trace_window
    window = max(start, min(stop, run.steps) - _MAX_TRACE_STEPS), stop
    is_score = pc.field("name") == ("episode_return" if run.horizon else "reward")
    trace_pattern = re.compile(rf"({'|'.join([*_TRACE_COLUMNS, *trace_columns])})(_\d+)?")
    selected_columns = {
        "episodes": ["step", "episode_return", "terminated"],
        "segments": ["start", "changed"],
        "pretraining": ["step", "value"],
    }
    # Format 1 has no table `beliefs`, so its readout needs the contexts of the whole run.
    if with_contexts or (run.format_version == 1 and "trace" in tables):
        selected_columns["segments"] += ["length", *factors]
    with contextlib.ExitStack() as stack:
        buffers = {}
        for table in tables:
            names = selected_columns.get(table) or store.list_columns(table)
            names = [name for name in names if name not in KEY_COLUMNS]
            if table == "trace":
                names = [name for name in names if name in factors or trace_pattern.fullmatch(name)]
            file = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
            default_names = list(itertools.chain(*TABLE_SCHEMAS[table]))
            buffers[table] = _SeedRowBuffer(file, seed_keys, names or default_names)
            key_columns = ["trial", "seed"] if len(seed_keys) > 1 else []
            for rows in store.read_table(table, [*names, *key_columns, "name"], window):
                buffers[table].add_rows(rows.filter(is_score) if table == "pretraining" else rows)
        for batch_index, (trial, seed, record) in enumerate(store.list_seeds()):
            yield SeedRun(
                run=run,
                trial=trial,
                seed=seed,
                budget=run.steps,
                ended=bool(record["failure"]) or store.is_finished,
                seconds_per_step=seconds / timed_steps / len(seed_keys) if timed_steps else np.nan,
                factors=factors,
                rows={table: buffer.read_rows(batch_index) for table, buffer in buffers.items()},
                **record,
            )


def read_sweep_seed_runs(
    sweep: SweepIndex, stage: str, env: str, tables: Collection[str], agent: str | None = None
) -> Iterator[SeedRun]:
    """Yields the finished and failed seed runs of one stage of `sweep` on the scenario `env`."""
    jobs = [job for job in sweep.entries if (job.stage, job.env) == (stage, env)]
    for run in open_runs(sweep, [job for job in jobs if agent in (None, job.agent)]):
        for shard in range(len(run.manifest.shards)):
            yield from (x for x in read_seed_runs(run, shard, tables) if x.ended)


class _SeedRowBuffer:
    """Groups the interleaved rows of a shard by batch index, in a temporary file."""

    def __init__(self, file: IO[bytes], seed_keys: Sequence[Any], names: Sequence[str]) -> None:
        self._file, self._names = file, names
        self._batch_indices = {tuple(key): index for index, key in enumerate(seed_keys)}
        self._dtype = np.dtype([(name, float) for name in names])
        self._offsets: list[np.ndarray] = []  # [batch_size + 1] byte offsets per `add_rows` call.

    def add_rows(self, table: pa.Table) -> None:
        if not len(table):
            return
        columns = {name: table[name].to_numpy() for name in self._names}
        self._dtype = np.dtype([(name, column.dtype) for name, column in columns.items()])
        order: slice | np.ndarray = slice(None)
        counts = np.array([len(table)])
        if len(self._batch_indices) > 1:
            batch_indices = self._get_batch_indices(table)
            order = np.argsort(batch_indices, kind="stable")
            counts = np.bincount(batch_indices, minlength=len(self._batch_indices))
        rows = np.empty(len(table), self._dtype)
        for name, column in columns.items():
            rows[name] = column[order]
        self._offsets.append(self._file.tell() + np.cumsum([0, *counts]) * rows.itemsize)
        self._file.write(rows.view(np.uint8).data)

    def read_rows(self, batch_index: int) -> np.ndarray:
        blocks = []
        for offsets in self._offsets:
            self._file.seek(offsets[batch_index])
            blocks.append(self._file.read(offsets[batch_index + 1] - offsets[batch_index]))
        return np.frombuffer(b"".join(blocks), self._dtype)

    def _get_batch_indices(self, table: pa.Table) -> np.ndarray:
        """Returns [rows]. For speed, it looks up only the rows at which the key changes."""
        trials = table["trial"].combine_chunks()
        labels = trials.dictionary.to_pylist()
        keys = table["seed"].to_numpy() * len(labels) + trials.indices.to_numpy()
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
        unique_keys, inverse = np.unique(keys[starts], return_inverse=True)
        pairs = (divmod(key, len(labels)) for key in unique_keys.tolist())
        indices = [self._batch_indices[labels[trial], seed] for seed, trial in pairs]
        dtype = np.min_scalar_type(len(self._batch_indices))  # Small integers sort faster.
        return np.repeat(np.array(indices, dtype)[inverse], np.diff(starts, append=len(keys)))
