"""A size-limited directory of checksummed entries that only its owner can write."""

import contextlib
import hashlib
import os
import re
import stat
import zlib
from pathlib import Path

from nsbench.utils import files

_SUFFIX = ".executable"
# Matches entries and the temporary files of killed writers. No other file is ever deleted.
_FILE_NAME = re.compile(rf"\.?[0-9a-f]{{64}}{re.escape(_SUFFIX)}(\.\w+\.draft)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheDirectory:
    """Maps SHA-256 hex digests to bytes. Concurrent processes need no lock.

    Raises:
      OSError: if `path` cannot be created, or if another user owns it or can write to it.
    """

    def __init__(self, path: Path, max_bytes: int) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.stat()):
            raise PermissionError(f"another user owns {path} or can write to it")
        self.path, self._max_bytes = path, max_bytes

    def read_entry(self, key: str) -> bytes | None:
        """Returns None if the entry is missing, corrupt or writable by another user."""
        path = self.path / f"{key}{_SUFFIX}"
        try:
            with path.open("rb") as file:
                # Checks the open file, because the directory can be replaced after `__init__`.
                if not _is_private(os.fstat(file.fileno())):
                    return None
                checksum, compressed = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _compute_checksum(key, compressed):
            return None
        with contextlib.suppress(OSError):  # A read-only cache is still usable.
            os.utime(path)
        return zlib.decompress(compressed)

    def write_entry(self, key: str, value: bytes) -> None:
        """Replaces the entry atomically. Raises OSError if the disk is full or read-only."""
        compressed = zlib.compress(value, level=1)
        entry_bytes = _CHECKSUM_BYTES + len(compressed)
        if entry_bytes > self._max_bytes:
            return
        self._evict_entries(self._max_bytes - entry_bytes)
        with files.open_atomic(self.path / f"{key}{_SUFFIX}") as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(_compute_checksum(key, compressed) + compressed)

    def _evict_entries(self, max_bytes: int) -> None:
        """Deletes the least recently used files until the others fit into `max_bytes`."""
        statuses = {}
        for path in self.path.iterdir():
            if _FILE_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # Deleted by another process.
                    statuses[path] = path.stat()
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            total_bytes += statuses[path].st_size
            if total_bytes > max_bytes:
                path.unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_checksum(key: str, data: bytes) -> bytes:
    """Includes `key`, so that an entry under another entry's name is rejected."""
    return hashlib.sha256(key.encode() + data).digest()
