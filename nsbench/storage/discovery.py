"""Finds the runs and sweeps below a directory."""

import os
from pathlib import Path

from nsbench.errors import UsageError
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import SweepIndex, read_sweep_index


def find_results(directory: Path) -> tuple[list[SweepIndex], list[StoredRun]]:
    """Returns the sweeps in and below `directory`, and the runs that belong to none of them."""
    if not (directory := directory.expanduser()).is_dir():
        raise UsageError(f"there is no directory {directory}.")
    sweeps, runs = [], []
    for root, subdirectories, _ in os.walk(directory.absolute(), onerror=_raise_unreadable):
        subdirectories.sort()
        if sweep := read_sweep_index(Path(root)):
            sweeps.append(sweep)
            subdirectories.clear()
        elif run := StoredRun.open(Path(root)):
            runs.append(run)
            subdirectories.clear()
    if not sweeps and not runs:
        raise UsageError(f"there is no nsbench run or sweep in {directory}.")
    return sweeps, runs


def _raise_unreadable(error: OSError) -> None:
    """Raises UsageError, since skipping a directory would drop its runs from a report."""
    if Path(error.filename).name != "lost+found" and not isinstance(error, FileNotFoundError):
        raise UsageError(f"cannot list {error.filename}: {error.strerror}.")
