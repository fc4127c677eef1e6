"""Reads one shard's files, and verifies each against its checksum."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nsbench.errors import RunError, UsageError
from nsbench.storage.checkpoint import Checkpoint, read_checkpoint
from nsbench.storage.manifest import Manifest
from nsbench.storage.schema import TABLE_SCHEMAS
from nsbench.storage.shard_status import STATUS_NAME, Save, ShardStatus, read_status
from nsbench.storage.step_sample import is_sampled
from nsbench.utils import files, locks

_BATCH_ROWS = 2**19


class ShardStore:
    """One shard of a run, as its status described it when this object was created.

    Attributes:
      directory: the run's directory.
      save: the save that is read. It is the one at `manifest.steps`, or else the latest.
    """

    def __init__(self, directory: Path, manifest: Manifest, index: int) -> None:
        self.directory, self.manifest, self.index = directory, manifest, index
        self.shard_directory = get_shard_directory(directory, index)
        self.status_path = self.shard_directory / STATUS_NAME
        self._buffers: dict[Path, bytes] = {}
        self._verified: set[Path] = set()
        self.reload_status()

    def reload_status(self) -> None:
        self.has_status = self.status_path.exists()
        self.status = ShardStatus()
        if self.has_status:
            self.status = read_status(self.status_path, self.manifest.format_version > 1)
        self.save = self.status.find_save(self.manifest.length) or self.status.latest

    @property
    def position(self) -> int:
        return self.save.position

    @property
    def is_finished(self) -> bool:
        return self.position >= self.manifest.length

    @property
    def is_locked(self) -> bool:
        return locks.is_locked(self.shard_directory)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The numbers of steps after pretraining at which the agents' states are stored."""
        start = self.manifest.get_position(0)
        positions = [] if self.manifest.external else [*self.save.kept_positions, self.position]
        return [position - start for position in positions if position > start]

    def get_failure(self, batch_index: int, step: int | None = None) -> dict[str, Any] | None:
        """Returns a seed's failure, or None if it had not failed after `step` steps."""
        failure = self.list_seeds()[batch_index][2]["failure"]
        if failure and step is not None and failure["phase"] == "stream":
            return failure if failure["step"] < step else None
        return failure

    def list_seeds(self) -> list[tuple[str, int, dict[str, Any]]]:
        """Returns the trial, the seed and the entry of `Save.lives` for each batch index."""
        keys = self.manifest.shards[self.index]
        records = self.save.lives or [{"steps": 0, "diverged": 0, "failure": None}] * len(keys)
        return [(trial, seed, x) for (trial, seed), x in zip(keys, records, strict=True)]

    def list_table_files(
        self, tables: Iterable[str] = TABLE_SCHEMAS, save: Save | None = None
    ) -> list[Path]:
        """Returns the visible paths of the files of `tables` in `save`, by default `self.save`."""
        names = (save or self.save).frames
        return [self.directory / table / name for table in tables for name in names.get(table, ())]

    def get_checkpoint_path(self, position: int) -> Path:
        return self.shard_directory / f"checkpoint-{position}"

    def check_files_exist(self) -> None:
        """Raises RunError if the tables cannot be read at `manifest.steps`. Reads no table."""
        if self.position > self.manifest.length:
            raise RunError(
                f"{self.status_path} is saved beyond steps={self.manifest.steps:,}, and has no "
                "results at that length."
            )
        for path in self.list_table_files():
            if path not in self._buffers and not locate_table_file(path).exists():
                raise _make_unreadable_error(path, "no such file")

    def verify_tables(self) -> None:
        """Raises RunError if a table file is missing or damaged."""
        for path in self.list_table_files():
            with self._open_table_file(path):
                pass

    def cache_tables(self) -> None:
        """Reads the table files into memory, where a run in progress cannot replace them."""
        for path in self.list_table_files():
            with contextlib.suppress(OSError):  # Reading that table reports the error.
                self._buffers[path] = locate_table_file(path).read_bytes()

    def read_table(
        self, table: str, columns: Iterable[str] | None = None, window: Sequence[int] | None = None
    ) -> Iterator[pa.Table]:
        """Yields the rows of `table` in batches.

        Args:
          table: a key of `TABLE_SCHEMAS`.
          columns: the columns to read in addition to "step" and "complete". None reads all.
          window: the steps [start, stop) of "trace" to read. The default is the run's window.
        """
        names = None if columns is None else list(dict.fromkeys([*columns, "step", "complete"]))
        return self._read_parts(table, self.list_table_files([table]), window, names)

    def list_columns(self, table: str) -> list[str]:
        """Returns the column names of `table`, or [] before its first save."""
        for path in self.list_table_files([table]):
            with self._open_table_file(path) as file:
                return list(file.schema_arrow.names)
        return []

    def read_checkpoint(self, position: int | None = None) -> Checkpoint:
        """Verifies and returns the checkpoint at `position`, by default that of `self.save`."""
        path = self.get_checkpoint_path(position or self.position)
        for name in self.save.checksums:
            if (file_path := self.directory / name).is_relative_to(path):
                try:
                    with file_path.open("rb") as file:
                        self._verify_checksum(file_path, file)
                except OSError as error:
                    raise _make_unreadable_error(file_path, error.strerror) from None
        return read_checkpoint(path)

    def read_agent_arrays(self, step: int | None = None) -> dict[str, np.ndarray]:
        """Returns the agents' part of a checkpoint, as [batch_size, ...] arrays by name.

        Args:
          step: one of `checkpoint_steps`. The default is the checkpoint of `self.save`.
        """
        if self.manifest.external:
            name = self.manifest.agent
            raise UsageError(f"{name} is an external agent, so its run has no agent state.")
        if step is not None and step not in self.checkpoint_steps:
            steps = ", ".join(map(str, self.checkpoint_steps)) or "none yet"
            raise UsageError(
                f"{self.directory} has no checkpoint at step {step}. Its checkpoints: {steps}."
            )
        state = self.read_checkpoint(step and self.manifest.get_position(step))["state"]
        names = [name for name in state if name.partition(".")[0] == "agent"]
        return {name.partition(".")[2]: state[name] for name in names}

    def _read_parts(
        self,
        table: str,
        parts: Sequence[Path | pa.Table],
        window: Sequence[int] | None = None,
        columns: Sequence[str] | None = None,
    ) -> Iterator[pa.Table]:
        """Yields the rows of consecutive saves. A later save replaces the incomplete rows."""
        start, stop = window or self.manifest.trace_window
        for part in parts:
            for rows in self._read_file(part, columns) if isinstance(part, Path) else [part]:
                if "complete" in rows.column_names and part is not parts[-1]:
                    rows = rows.filter(rows["complete"])
                if table == "trace":  # The window moves when a run is extended.
                    step = rows["step"].to_numpy()
                    in_window = (step >= start) & (step < stop)
                    rows = rows if in_window.all() else rows.filter(in_window)
                elif table == "beliefs":  # A longer run keeps a subset of these steps.
                    rows = rows.filter(is_sampled(rows["step"].to_numpy(), self.manifest.steps))
                yield rows

    def _read_file(self, path: Path, columns: Sequence[str] | None) -> Iterator[pa.Table]:
        dictionary_columns = None if columns is None else ["trial"]
        with self._open_table_file(path, read_dictionary=dictionary_columns) as file:
            names = columns and [name for name in columns if name in file.schema_arrow.names]
            if not file.metadata.num_rows:
                yield file.read(names)
            for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                yield pa.Table.from_batches([batch])

    @contextlib.contextmanager
    def _open_table_file(self, path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
        try:
            with self._open_source(path) as source:
                self._verify_checksum(path, source)
                with pq.ParquetFile(source, pre_buffer=False, **options) as file:
                    yield file
        except (OSError, pa.ArrowException) as error:
            raise _make_unreadable_error(path, str(error).partition("\n")[0]) from None

    def _open_source(self, path: Path) -> pa.NativeFile:
        if path in self._buffers:
            return pa.BufferReader(self._buffers[path])
        return pa.OSFile(os.fsencode(locate_table_file(path)))

    def _verify_checksum(self, path: Path, file: BinaryIO | pa.NativeFile) -> None:
        expected = self.save.checksums.get(path.relative_to(self.directory).as_posix())
        if expected and path not in self._verified:
            if files.hash_file(file) != expected:
                raise RunError(f"{path} is damaged: its checksum differs from {self.status_path}.")
            self._verified.add(path)


def get_shard_directory(directory: Path, index: int) -> Path:
    return directory / "shards" / f"{index:05d}"


def get_hidden_path(path: Path) -> Path:
    """Returns the path of a table file that is kept for another length of the run.

    Parquet readers skip names that begin with an underscore when they read a directory.
    """
    return path.with_name(f"_{path.name}")


def locate_table_file(path: Path) -> Path:
    """Returns `path`, or its hidden path if only that exists."""
    hidden_path = get_hidden_path(path)
    return hidden_path if not path.exists() and hidden_path.exists() else path


def _make_unreadable_error(path: Path, reason: str | None) -> RunError:
    return RunError(
        f"{path} is missing or damaged ({reason}). If the run is in progress, load it again."
    )
