"""Writes one shard's files.

A save writes and syncs new files, reads the checkpoint back, and then replaces `status.json`.
Older files are deleted only after that, so a kill or a full disk leaves the last save intact.
"""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nsbench.errors import RunError
from nsbench.storage.checkpoint import Checkpoint, write_checkpoint
from nsbench.storage.manifest import Manifest
from nsbench.storage.shard_status import STATUS_NAME, Save, ShardStatus, write_status
from nsbench.storage.shard_store import (
    ShardStore,
    get_hidden_path,
    get_shard_directory,
    locate_table_file,
)
from nsbench.utils import files, locks

_MAX_MERGED_TRACE_BYTES = 2**26  # Rewriting a larger trace would delay the end of a run.
_LOCK_TIMEOUT_SECONDS = 10  # A worker that is exiting releases its shard within this time.
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d+(\.orbax-checkpoint-tmp.*)?")


class ShardWriter(ShardStore):
    """A shard whose lock is held. Use `lock_shard` to create one."""

    def __init__(self, directory: Path, manifest: Manifest, index: int) -> None:
        super().__init__(directory, manifest, index)
        self._uncommitted: dict[Path, str] = {}  # The checksums of files that no status lists.

    def stage_rows(self, table: str, position: int, rows: pa.Table) -> None:
        """Writes the rows up to `position` to a file that the next save commits."""
        try:
            self._write_table_file(table, position, rows.schema, [rows])
        except OSError as error:
            self._delete_unlisted(self._uncommitted)
            raise _make_save_error(self.directory, error) from None

    def write_save(
        self, progress: Mapping[str, Any], rows: Mapping[str, pa.Table], arrays: Checkpoint
    ) -> None:
        """Commits the staged files, `rows` and a checkpoint.

        Args:
          progress: the fields "position", "lives" and "timed" of the new `Save`.
          rows: the new rows of each table. The final save merges them with the earlier files.
          arrays: the contents of the checkpoint. If it is empty, none is written.
        """
        position, previous_files = progress["position"], _list_committed_files(self)
        try:
            names = self.save.frames | {x: self._append_rows(x, position, rows[x]) for x in rows}
            checkpoint_path = self.get_checkpoint_path(position)
            checkpoint_files = write_checkpoint(checkpoint_path, arrays) if arrays else []
            kept = self._list_kept_positions()
            save = Save(**progress, length=self.manifest.length, frames=names, kept_positions=kept)
            kept_paths = set(map(self.get_checkpoint_path, kept))
            for name, stored_checksum in self.save.checksums.items():
                if kept_paths.intersection((self.directory / name).parents):
                    save.checksums[name] = stored_checksum
            for path in [*self.list_table_files(save=save), *checkpoint_files]:
                name = path.relative_to(self.directory).as_posix()
                checksum = self._uncommitted.get(path) or self.save.checksums.get(name)
                save.checksums[name] = checksum or _hash_path(path)
            self._commit_save(save)
        except OSError as error:
            raise _make_save_error(self.directory, error) from None
        finally:
            self.reload_status()  # An error may have come before or after the commit.
            self._delete_unlisted([*previous_files, *self._uncommitted])
            self._uncommitted = {}
        self._update_visibility()

    def remove_orphans(self, table_files: Iterable[Path]) -> None:
        """Deletes the files of interrupted saves, and those that a completed extension replaced.

        Nothing is deleted unless the files that replace it are intact.

        Args:
          table_files: this shard's files in the table directories.
        """
        status = self._make_status(self.status.latest)
        is_outdated = status != self.status
        self.status = status
        orphans = find_orphans(self, table_files)
        self.verify_tables()
        if self.position and any(path.is_dir() for path in orphans):
            self.read_checkpoint()
        if is_outdated:
            self._commit_save(status.latest)
        self._delete_unlisted(orphans)
        self._update_visibility()

    def _list_kept_positions(self) -> list[int]:
        """Returns the positions of the checkpoints that the next save must not delete."""
        is_requested = self.position in self.manifest.checkpoint_positions
        return [*self.save.kept_positions, *([self.position] if is_requested else [])]

    def _make_status(self, latest: Save) -> ShardStatus:
        steps = self.manifest.finished_steps
        finished = self.status.find_save(self.manifest.get_position(steps)) if steps else None
        return ShardStatus(latest, None if finished == latest else finished)

    def _commit_save(self, latest: Save) -> None:
        write_status(self.status_path, self._make_status(latest))
        self.reload_status()

    def _append_rows(self, table: str, position: int, rows: pa.Table) -> list[str]:
        """Writes `rows`, and returns the names of all the files of `table` in the new save."""
        staged = [path for path in self._uncommitted if path.parent.name == table]
        kept = [*self.list_table_files([table]), *staged]
        merged: list[Path] = []
        if is_final := position >= self.manifest.length:
            reusable = self._find_reusable_trace(kept) if table == "trace" else []
            kept, merged = reusable, [] if reusable else kept
        if (path := self._get_table_path(table, position)) in kept:  # Staged at this position.
            merged = [kept.pop()]
        # A run may still be shortened, so only its final save selects the rows for its length.
        parts = self._read_parts(table, [*merged, rows]) if merged or is_final else [rows]
        self._write_table_file(table, position, rows.schema, parts)
        return [x.name for x in [*kept, path]]

    def _find_reusable_trace(self, paths: Sequence[Path]) -> list[Path]:
        """Returns the files with rows in the trace window, or [] if they must be merged.

        They are merged if they are small, or if one also has rows outside the window.
        """
        start, stop = self.manifest.trace_window
        reusable = []
        for path in paths:
            steps = (rows["step"].to_numpy() for rows in self._read_file(path, ["step"]))
            in_window = np.concatenate([(x >= start) & (x < stop) for x in steps])
            if in_window.any():
                if not in_window.all():
                    return []
                reusable.append(path)
        size = sum(locate_table_file(path).stat().st_size for path in reusable)
        return reusable if size > _MAX_MERGED_TRACE_BYTES else []

    def _get_table_path(self, table: str, position: int) -> Path:
        return self.directory / table / f"{self.index:05d}-{position:010d}.parquet"

    def _write_table_file(
        self, table: str, position: int, schema: pa.Schema, parts: Iterable[pa.Table]
    ) -> None:
        path = self._get_table_path(table, position)
        options = {"use_dictionary": ["env", "agent", "trial"], "write_page_checksum": True}
        with files.open_atomic(path) as file, pq.ParquetWriter(file, schema, **options) as writer:
            for rows in filter(len, parts):
                writer.write_table(rows)
        self._uncommitted[path] = _hash_path(path)

    def _delete_unlisted(self, paths: Iterable[Path]) -> None:
        for path in find_orphans(self, paths):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                locate_table_file(path).unlink(missing_ok=True)

    def _update_visibility(self) -> None:
        for source, destination in find_renames(self):
            source.replace(destination)


@contextlib.contextmanager
def lock_shard(directory: Path, manifest: Manifest, index: int) -> Iterator[ShardWriter]:
    """Yields the shard while no other worker, on any machine, can write it."""
    shard_directory = get_shard_directory(directory, index)
    with contextlib.ExitStack() as stack:
        try:
            files.make_directory(shard_directory)
            stack.enter_context(locks.lock_directory(shard_directory, _LOCK_TIMEOUT_SECONDS))
            # The status precedes all other files, so files without one always indicate damage.
            if not (shard_directory / STATUS_NAME).exists():
                write_status(shard_directory / STATUS_NAME, ShardStatus())
        except locks.LockTimeoutError:
            raise RunError(f"{shard_directory} is in use by another worker.") from None
        except OSError as error:
            raise _make_save_error(directory, error) from None
        yield ShardWriter(directory, manifest, index)


def _list_committed_files(store: ShardStore) -> set[Path]:
    """Returns the table files and checkpoints of all the saves in the shard's status."""
    positions = (x for save in store.status.saves for x in [save.position, *save.kept_positions])
    paths = set(map(store.get_checkpoint_path, positions))
    return paths.union(*(store.list_table_files(save=save) for save in store.status.saves))


def find_orphans(store: ShardStore, table_files: Iterable[Path]) -> set[Path]:
    """Returns the `table_files`, checkpoints and temporary files that the status does not list."""
    paths = store.shard_directory.glob("*")
    written = [x for x in paths if _CHECKPOINT_NAME.fullmatch(x.name) or files.is_temporary(x.name)]
    return {*table_files, *written} - _list_committed_files(store)


def find_renames(store: ShardStore) -> list[tuple[Path, Path]]:
    """Returns the (source, destination) pairs that leave only the files of `store.save` visible."""
    visible = set(store.list_table_files())
    hidden = {x for save in store.status.saves for x in store.list_table_files(save=save)} - visible
    renames = [(get_hidden_path(x), x) for x in visible] + [(x, get_hidden_path(x)) for x in hidden]
    return [(source, destination) for source, destination in renames if source.exists()]


def _hash_path(path: Path) -> str:
    with locate_table_file(path).open("rb") as file:
        return files.hash_file(file)


def _make_save_error(directory: Path, error: OSError) -> RunError:
    return RunError(
        f"could not save to {directory}: {error.strerror or error}. "
        "The last save is intact, and the same command resumes from it."
    )
