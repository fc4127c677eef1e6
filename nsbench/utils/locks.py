"""Locks on directories, which the kernel releases when the process ends.

They are POSIX record locks, which cluster file systems share among nodes; `flock` is local to a
node on GPFS. A record lock belongs to the whole process, and closing any descriptor of its file
releases it. So this module tracks the locks of its process, and never opens a locked file again.
"""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

LOCK_NAME = ".lock"

_POLL_SECONDS = 0.05
_held_files: dict[tuple[int, int], IO[bytes]] = {}  # By the directory's device and inode.
_mutex = threading.Lock()


class LockTimeoutError(Exception):
    """Another process or thread holds the lock."""


@contextlib.contextmanager
def lock_directory(directory: Path, timeout_seconds: float = 1.0) -> Iterator[None]:
    """Holds the lock of `directory`.

    Raises:
      LockTimeoutError: if it is still locked after `timeout_seconds`.
    """
    deadline, key = time.monotonic() + timeout_seconds, _get_key(directory)
    while not _try_acquire(directory, key):
        if time.monotonic() > deadline:
            raise LockTimeoutError
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        with _mutex:
            _held_files.pop(key).close()


def is_locked(directory: Path) -> bool:
    """Returns whether any process, including this one, holds the lock of `directory`."""
    if not (directory / LOCK_NAME).exists():
        return False
    with _mutex:
        if _get_key(directory) in _held_files:
            return True
        with (directory / LOCK_NAME).open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)


def _get_key(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino


def _try_acquire(directory: Path, key: tuple[int, int]) -> bool:
    with _mutex, contextlib.ExitStack() as stack:
        if key in _held_files:
            return False
        file = stack.enter_context((directory / LOCK_NAME).open("ab"))
        if is_acquired := _try_lock(file, fcntl.LOCK_EX):
            _held_files[key] = file
            stack.pop_all()
        return is_acquired


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.lockf(file, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # POSIX allows EAGAIN or EACCES.
        return False
    return True
