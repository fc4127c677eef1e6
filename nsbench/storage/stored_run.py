"""A run on disk: its manifest and its shards."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from nsbench.errors import RunError
from nsbench.storage.manifest import Manifest, read_manifest, write_manifest
from nsbench.storage.schema import DEFAULT_TRACE_STEPS, TABLE_SCHEMAS
from nsbench.storage.shard_store import ShardStore
from nsbench.storage.shard_writer import find_orphans, find_renames, lock_shard
from nsbench.utils import files

_TABLE_FILE_NAME = re.compile(r"[._]?(\d+)-\d{10}\.parquet((\.\w+)?\.draft)?")


class StoredRun:
    """A run's directory, read at one number of steps.

    Attributes:
      manifest: the run's manifest, whose `steps` is the length at which the run is read.
    """

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory, self.manifest = directory.absolute(), manifest

    @classmethod
    def open(cls, directory: Path, steps: int | None = None) -> Self | None:
        """Returns the run in `directory`, or None if there is none.

        Args:
          directory: the run's directory.
          steps: the length at which to read it. The default is the last length requested of it.
            A sweep passes its own, since it may not have started to extend this run yet.
        """
        manifest = read_manifest(directory)
        if manifest is None:
            return None
        return cls(directory, manifest.with_steps(steps) if steps else manifest)

    @functools.cached_property
    def shards(self) -> list[ShardStore]:
        """All shards, as they were on first use."""
        return [self.open_shard(index) for index in range(len(self.manifest.shards))]

    def open_shard(self, index: int) -> ShardStore:
        """Returns the current state of one shard."""
        table_files = self._table_files[index]  # Listed first, since a status precedes its files.
        store = ShardStore(self.directory, self.manifest, index)
        if table_files and not store.has_status:
            raise RunError(
                f"{store.status_path} is missing, and it determines which rows of the tables are "
                f"valid. Restore it, or delete */{index:05d}-*.parquet to rerun the shard."
            )
        return store

    @property
    def is_finished(self) -> bool:
        return all(shard.is_finished for shard in self.shards)

    @property
    def saved_steps(self) -> int:
        """The largest number of steps after pretraining that any shard has saved."""
        position = max(shard.status.latest.position for shard in self.shards)
        return max(position - self.manifest.get_position(0), 0)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The numbers of steps after pretraining at which all shards have a checkpoint."""
        return sorted(set.intersection(*(set(shard.checkpoint_steps) for shard in self.shards)))

    @property
    def min_steps(self) -> int:
        """The smallest `steps` with which all shards can resume from their latest saves."""
        start, min_steps = self.manifest.get_position(0), 1
        # The default trace covers the last steps, so a shorter run must not have passed them.
        margin = 1 if self.manifest.trace else DEFAULT_TRACE_STEPS
        for save in (shard.status.latest for shard in self.shards):
            if save.position > start:
                length = min(save.length or self.manifest.length, save.position + margin)
                min_steps = max(min_steps, length - start)
        return min_steps

    def check_files_exist(self) -> None:
        """Raises RunError if a table file of any shard is missing."""
        for shard in self.shards:
            shard.check_files_exist()

    def get_finished_run(self) -> Self | None:
        """Returns the run at the last length at which it finished, or None if it never did."""
        if self.is_finished:
            return self
        steps = self.manifest.finished_steps
        return type(self)(self.directory, self.manifest.with_steps(steps)) if steps else None

    def remove_orphans(self, indices: Iterable[int]) -> None:
        """Calls `ShardWriter.remove_orphans` for those of the shards `indices` that need it."""
        for index in indices:
            store, table_files = self.open_shard(index), self._table_files[index]
            store.check_files_exist()
            is_outdated = store.status.finished and not self.manifest.finished_steps
            if is_outdated or find_orphans(store, table_files) or find_renames(store):
                with lock_shard(self.directory, self.manifest, index) as writer:
                    writer.remove_orphans(table_files)

    def finalize(self) -> None:
        """Completes or withdraws an extension, if the run has finished at `manifest.steps`.

        A completed extension deletes the results at the previous length. A withdrawn one keeps
        its progress, from which a later extension resumes. The caller must hold the lock of the
        run or of its sweep.
        """
        manifest = self.manifest
        if manifest.finished_steps is None or not self.is_finished:
            return
        self.check_files_exist()
        if self.saved_steps == manifest.steps:
            manifest = dataclasses.replace(manifest, finished_steps=None)
        with files.report_write_errors(self.directory):
            if manifest != read_manifest(self.directory):
                write_manifest(self.directory, manifest)
            StoredRun(self.directory, manifest).remove_orphans(range(len(manifest.shards)))

    @functools.cached_property
    def _table_files(self) -> dict[int, list[Path]]:
        """The Parquet files on disk by shard, under their visible names, listed or not."""
        paths = collections.defaultdict(list)
        for table in TABLE_SCHEMAS:
            for path in (self.directory / table).glob("*.parquet*"):
                if match := _TABLE_FILE_NAME.fullmatch(path.name):
                    paths[int(match[1])].append(path.with_name(path.name.removeprefix("_")))
        return paths
