"""Claims a directory for a run or a sweep without overwriting anything in it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

from nsbench.errors import UsageError
from nsbench.storage.compatibility import find_resume_conflict
from nsbench.storage.manifest import MANIFEST_NAME, Manifest, write_manifest
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import files, locks

_IGNORED_NAMES = (locks.LOCK_NAME, ".DS_Store")  # The Finder of macOS adds the second.


def open_output_directory(directory: Path) -> StoredRun | None:
    """Returns the run in `directory`, or None if it is empty or absent. See `check_available`."""
    with _report_read_errors(directory):
        stored = StoredRun.open(directory)
    check_available(directory, "run", stored is not None)
    return stored


def check_available(directory: Path, kind: str, has_index: bool) -> None:
    """Raises UsageError if `directory` is locked, or has files but no index.

    Args:
      directory: the output directory.
      kind: "run" or "sweep", for the error message.
      has_index: whether it has a valid `manifest.json` or `sweep.json`, respectively.
    """
    with _report_read_errors(directory):
        if not directory.exists():
            return
        if not directory.is_dir():
            raise UsageError(f"{directory} is a file, not a directory.")
        if locks.is_locked(directory):
            raise _make_in_use_error(directory, kind)
        names = (path.name for path in directory.iterdir())
        unknown = [x for x in names if x not in _IGNORED_NAMES and not files.is_temporary(x)]
        if unknown and not has_index:
            example = MANIFEST_NAME if MANIFEST_NAME in unknown else min(unknown)
            raise UsageError(
                f"{directory} is not an nsbench {kind}, and has other files such as {example}. "
                "Choose a new or empty directory."
            )


def check_resumable(stored: StoredRun | None, requested: Manifest) -> None:
    """Raises UsageError unless `requested` starts, resumes or extends the run `stored`."""
    if stored and (reason := find_resume_conflict(stored.manifest, requested, stored.min_steps)):
        raise UsageError(f"cannot resume {stored.directory}: {reason}. Choose another directory.")
    new_steps = stored and set(requested.checkpoints) - set(stored.manifest.checkpoints)
    if stored and new_steps and min(new_steps) < stored.saved_steps:
        raise UsageError(
            f"cannot add a checkpoint at step {min(new_steps):,} to {stored.directory}: the run is "
            f"saved at step {stored.saved_steps:,} already."
        )


@contextlib.contextmanager
def lock_output_directory(directory: Path, kind: str, timeout_seconds: float = 1) -> Iterator[None]:
    """Creates and locks `directory`. Raises UsageError if it is locked for `timeout_seconds`."""
    with contextlib.ExitStack() as stack:
        with files.report_write_errors(directory):
            files.make_directory(directory)
            try:
                stack.enter_context(locks.lock_directory(directory, timeout_seconds))
            except locks.LockTimeoutError:
                raise _make_in_use_error(directory, kind) from None
        yield


def claim_directory(
    directory: Path, requested: Manifest, sources: Mapping[str, bytes]
) -> StoredRun:
    """Records that `requested` starts, resumes or extends the run in the locked `directory`."""
    stored = StoredRun.open(directory)
    check_resumable(stored, requested)
    manifest = stored.manifest if stored else requested
    if stored and manifest.steps != requested.steps:
        stored.check_files_exist()
        if manifest.finished_steps is None and stored.is_finished:
            manifest = dataclasses.replace(manifest, finished_steps=manifest.steps)
        manifest = manifest.with_steps(requested.steps)
    if (
        checkpoints := sorted({*manifest.checkpoints, *requested.checkpoints})
    ) != manifest.checkpoints:
        manifest = dataclasses.replace(manifest, checkpoints=checkpoints)
    with files.report_write_errors(directory):
        if not stored or manifest is not stored.manifest:
            write_manifest(directory, manifest)
        for name, data in sources.items():
            if not (path := directory / "sources" / name).exists():
                with files.open_atomic(path) as file:
                    file.write(data)
    return StoredRun(directory, manifest)


@contextlib.contextmanager
def _report_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot use {directory}: {error.strerror}.") from None


def _make_in_use_error(directory: Path, kind: str) -> UsageError:
    return UsageError(f"{directory} is in use by a {kind} that is still running.")
