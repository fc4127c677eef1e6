"""Queries Slurm's queue for the tasks of a sweep."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from nsbench.utils.files import make_slug

SLURM_DIRECTORY = "slurm"
CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_JWT")  # Prefixes. They locate the controller.

_TIMEOUT_SECONDS = 60
# A task that is pending for one of these reasons never starts by itself.
_PERMANENT_REASONS = (
    "DependencyNeverSatisfied",
    "PartitionNodeLimit",
    "PartitionTimeLimit",
    "QOSMaxWallDurationPerJobLimit",
    "AssocMaxWallDurationPerJobLimit",
)


class QueueState(NamedTuple):
    """The tasks of one sweep that are pending or running.

    Attributes:
      hold_message: names the held tasks and the remedy. It is empty if no task is held.
      is_stalled: whether every task is held or depends on another, so that none can start.
    """

    task_ids: tuple[str, ...] = ()
    hold_message: str = ""
    is_stalled: bool = False


def get_job_name(directory: Path) -> str:
    """Returns the Slurm job name of the sweep in `directory`, which is unique to its real path."""
    path = directory.resolve()
    return f"nsbench-{make_slug(path.name)}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:6]}"


def read_queue(directory: Path) -> QueueState | None:
    """Returns the state of the sweep in `directory`, or None if Slurm does not respond."""
    if not (directory / SLURM_DIRECTORY).is_dir() or not shutil.which("squeue"):
        return QueueState()
    name = get_job_name(directory)
    try:
        output = _run_command(
            "squeue", "--noheader", "--all", "--array", "--format=%i|%T|%Q|%r", f"--name={name}"
        )
    except subprocess.SubprocessError:
        return None
    rows = [line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3]
    held = {
        task_id: reason
        for task_id, state, priority, reason in rows
        if (priority == "0" and state not in ("RUNNING", "COMPLETING", "SUSPENDED"))
        or reason in _PERMANENT_REASONS
    }
    task_ids = tuple(row[0] for row in rows)
    if not held:
        return QueueState(task_ids)
    message = (
        f"Slurm holds {len(held)} of {len(rows)} tasks, such as {min(held)} "
        f"({', '.join(sorted(set(held.values())))}). Release them with `scontrol release "
        f"jobname={name}`, or run `scancel --name={name}` and submit the sweep again."
    )
    is_stalled = all(task_id in held or reason == "Dependency" for task_id, *_, reason in rows)
    return QueueState(task_ids, message, is_stalled)


def get_own_task_id() -> str:
    """Returns the ID of the Slurm task in which this process runs."""
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    return os.environ["SLURM_JOB_ID"]


def is_preempted() -> bool:
    """Returns whether this process's task is in the grace time of a preemption."""
    try:
        output = _run_command(
            "squeue", "--noheader", "--Format=State,PreemptTime", f"--jobs={get_own_task_id()}"
        )
    except subprocess.SubprocessError:
        return False
    return output.startswith("RUNNING") and any(map(str.isdigit, output))


def requeue_if_preempted() -> None:
    """Requeues this process's task during a grace time.

    Slurm requeues a task that exits then too, but holds it after `MaxBatchRequeue` such exits.
    """
    if is_preempted():
        _run_command("scontrol", "requeue", get_own_task_id())


def _run_command(*command: str) -> str:
    """Runs a Slurm command without the variables that filter or format its output."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(CONNECTION_VARIABLES)
        or not name.startswith(("SLURM_", "SQUEUE_", "SCONTROL_"))
    }
    return subprocess.run(
        command, capture_output=True, text=True, env=env, check=True, timeout=_TIMEOUT_SECONDS
    ).stdout
