"""Safe file names, atomic and durable writes, and JSON files with a checksum."""

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from nsbench.errors import RunError, UsageError

_MAX_SLUG_LENGTH = 100
_TEMPORARY_SUFFIX = ".draft"
_CHECKSUM_KEY = "checksum"


def make_slug(name: str, extra_characters: str = "") -> str:
    """Returns `name` as a file name. A hash is appended if it changes, to keep names distinct."""
    slug = re.sub(rf"[^\w.{extra_characters}-]+", "_", name, flags=re.ASCII)
    slug = slug.strip("._-")[:_MAX_SLUG_LENGTH]
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return slug if slug == name else f"{slug}_{digest}".lstrip("_")


def is_temporary(name: str) -> bool:
    """Returns whether `name` is that of a file that `open_atomic` has not committed."""
    return name.startswith(".") and name.endswith(_TEMPORARY_SUFFIX)


def sync_path(path: Path) -> None:
    """Flushes a file, or the entries of a directory, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Creates `path` and its parents, and syncs each new entry."""
    missing = [x for x in (path, *path.parents) if not x.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for directory in missing:
        sync_path(directory.parent)


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` once all of it is on the disk."""
    make_directory(path.parent)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}{_TEMPORARY_SUFFIX}")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_path(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    """Converts an OSError into a RunError that names `directory`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {directory}: {error.strerror}.") from None


@contextlib.contextmanager
def report_parse_errors(path: Path) -> Iterator[None]:
    """Converts an error from malformed contents into a RunError that names `path`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def hash_file(file: Any) -> str:
    """Returns the SHA-256 digest of an open binary file."""
    return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, data: Mapping[str, Any], unchecked: Collection[str] = ()) -> None:
    """Writes `data` atomically, with a checksum of all its keys except `unchecked`."""
    data = {**data, _CHECKSUM_KEY: _hash_json(data, unchecked)}
    with open_atomic(path) as file:
        file.write(json.dumps(data, indent=1).encode() + b"\n")


def read_json(path: Path, require_checksum: bool = True) -> dict[str, Any]:
    """Returns the data that `write_json` received.

    Args:
      path: an existing file.
      require_checksum: False for a file of format 1, which has none.

    Raises:
      RunError: if the file is damaged.
    """
    with report_parse_errors(path):
        return _verify_json(json.loads(path.read_bytes()), require_checksum, ())


def read_index(
    path: Path, kind: str, max_version: int, required: bool, unchecked: Collection[str] = ()
) -> dict[str, Any] | None:
    """Returns the JSON file that identifies a directory, or None if it has none of this `kind`.

    Args:
      path: the file, which need not exist.
      kind: the expected value of its key "kind".
      max_version: the newest "format_version" that can be read.
      required: whether the directory's other files show that it must have this file.
      unchecked: the keys that its checksum does not cover.

    Raises:
      RunError: if the file is damaged, or is `required` and missing.
      UsageError: if its format is newer than `max_version`.
    """
    if not path.is_file():
        if required:
            raise RunError(f"{path} is missing, and the {kind} beside it cannot be read.")
        return None
    with report_parse_errors(path):
        index = json.loads(path.read_bytes())
        if not required and not (isinstance(index, dict) and index.get("kind") == kind):
            return None
        if (version := index["format_version"]) <= max_version:
            return _verify_json(index, version != 1, unchecked)
    raise UsageError(
        f"{path} has format {version}, and this nsbench reads up to {max_version}. Upgrade nsbench."
    )


def _verify_json(
    data: dict[str, Any], require_checksum: bool, unchecked: Collection[str]
) -> dict[str, Any]:
    checksum = data.pop(_CHECKSUM_KEY, None)
    if (checksum or require_checksum) and checksum != _hash_json(data, unchecked):
        raise ValueError("its contents do not match its checksum.")
    return data


def _hash_json(data: Mapping[str, Any], unchecked: Collection[str]) -> str:
    checked = {key: value for key, value in data.items() if key not in unchecked}
    return hashlib.sha256(json.dumps(checked).encode()).hexdigest()
