"""Writes and reads orbax checkpoints of plain arrays."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nsbench.errors import RunError
from nsbench.utils import files

Checkpoint = dict[str, dict[str, np.ndarray]]
"""The arrays of the groups "state" and "host", by dotted name."""


def write_checkpoint(path: Path, arrays: Checkpoint) -> list[Path]:
    """Writes the directory `path`, syncs it and reads it back. Returns its files."""
    with _open_checkpointer(path) as (checkpointer, alias):
        try:
            checkpointer.save(alias, arrays, force=True)
        except ValueError as error:  # TensorStore reports every failed write as a ValueError.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            raise OSError(os.strerror(int(code[1])) if code else str(error)) from None
    entries = sorted(path.rglob("*"))
    for entry in [*entries, path, path.parent]:  # orbax syncs neither its metadata nor its rename.
        files.sync_path(entry)
    read_checkpoint(path)
    return [entry for entry in entries if entry.is_file()]


def read_checkpoint(path: Path) -> Checkpoint:
    """Returns the arrays that `write_checkpoint` received."""
    with _open_checkpointer(path) as (checkpointer, alias):
        try:
            return dict(checkpointer.restore(alias))
        except (OSError, ValueError, KeyError, TypeError) as error:
            reason = str(error).partition("\n")[0].replace(str(alias), str(path))[:200]
            raise RunError(f"the checkpoint {path} is missing or damaged: {reason}") from None


@contextlib.contextmanager
def _open_checkpointer(path: Path) -> Iterator[tuple[Any, Path]]:
    """Yields a checkpointer, and an alias of `path` through a temporary symbolic link.

    orbax reads a path as a glob pattern and as a URL, so it misreads characters such as [ % # ?.
    """
    import orbax.checkpoint as ocp  # Reading tables needs neither orbax nor JAX.

    for name in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(name).addFilter(_is_not_orbax_traceback)
    with tempfile.TemporaryDirectory(prefix="nsbench-") as directory:
        link = Path(directory) / "shard"
        link.symlink_to(path.parent.absolute())
        yield ocp.PyTreeCheckpointer(), link / path.name


def _is_not_orbax_traceback(record: logging.LogRecord) -> bool:
    """Filters out the tracebacks that orbax logs, one per array, in addition to its error."""
    text = logging.Formatter().format(record) if record.levelno >= logging.ERROR else ""
    return not re.search("orbax|tensorstore|Event loop is closed", text)
