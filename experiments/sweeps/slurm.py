"""Submits the shards of a sweep as a Slurm array, whose tasks outlive the submitting process."""

import contextlib
import dataclasses
import io
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle

from nsbench.errors import RunError, UsageError, describe_error
from nsbench.execution.shard_request import ShardRequest
from nsbench.execution.workers import WorkerStoppedError
from nsbench.experiments.sweeps import sbatch_variables, slurm_queue
from nsbench.experiments.sweeps.local import LogOptions, run_locally
from nsbench.experiments.sweeps.plan import SlurmOptions
from nsbench.experiments.sweeps.planner import SweepPlanner
from nsbench.storage import run_directory
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import record_failure
from nsbench.utils import user_modules

T = TypeVar("T")

_MAX_IDLE_ATTEMPTS = 5  # A task fails after this many consecutive time limits with no save.
_LOCK_TIMEOUT_SECONDS = 600  # The submitting command may still hold the lock.
_DEFAULT_MINUTES = 240
_SELECTION_MINUTES = 30  # For the task that chooses and submits the tuned trials.
_REQUEUE_CODE = f"import {slurm_queue.__name__} as queue; queue.requeue_if_preempted()"


def check_slurm(directory: Path) -> None:
    """Raises UsageError if submitit or Slurm is missing, or Slurm would misread `directory`."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UsageError("submitit is missing. Install nsbench[slurm].") from None
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise UsageError("Slurm is not available: sbatch, squeue or srun is not on the PATH.")
    if match := re.search(r"%[A-Za-z0-9%]|[\\\r\n]", path := str(directory.absolute())):
        raise UsageError(f"Slurm misreads {match[0]!r} in {path}. Choose another directory.")


def submit_requests(
    planner: SweepPlanner, requests: Sequence[ShardRequest], log: LogOptions, is_last: bool = False
) -> list[str]:
    """Submits `requests` as an array, and returns the IDs of the submitted Slurm jobs.

    If the planner awaits tuning, a dependent job submits the chosen trials, unless `is_last`.
    """
    import submitit

    directory, cluster = planner.sweep_index.directory, planner.plan.cluster
    log_directory = directory / slurm_queue.SLURM_DIRECTORY
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=sys.maxsize)
    parameters = _make_parameters(cluster, directory)
    executor.update_parameters(**parameters)
    tasks = []
    for task_requests in assign_shards(requests, cluster):
        shards = [(request.path, shard) for request in task_requests for shard in request.shards]
        tasks.append(_ShardTask(directory, shards, _Payload((task_requests, cluster, log))))
    if not tasks:
        return []
    with _prepare_sbatch(cluster):
        job_ids = [executor.submit_array(tasks)[0].job_id.partition("_")[0]]
        if planner.awaits_tuning and not is_last:
            # This job keeps the array's GPUs, since a partition may reject a job without any.
            options = parameters["additional_parameters"] | {
                "dependency": f"afterany:{job_ids[0]}",  # The array has the user's dependency.
                "time": min(parameters["time"], _SELECTION_MINUTES),
            }
            executor.update_parameters(additional_parameters=options)
            payload = _Payload((planner, [request.path for request in requests], log))
            job_ids.append(executor.submit(_submit_tuned_trials, directory, payload).job_id)
    return job_ids


def assign_shards(
    requests: Sequence[ShardRequest], cluster: SlurmOptions
) -> list[list[ShardRequest]]:
    """Returns the requests of each Slurm task.

    A task gets one shard for each of its GPUs or cores, or more if `cluster.tasks` requires it.
    If any shard needs a GPU, the CPU shards are added to those tasks, so that no GPU is idle.
    """
    shards = [(i, shard) for i, request in enumerate(requests) for shard in request.shards]
    gpu_shards = [(i, shard) for i, shard in shards if requests[i].platform != "cpu"]
    primary = gpu_shards or shards
    device_count = cluster.gpus if gpu_shards else cluster.cpus
    size = max(device_count, math.ceil(len(primary) / cluster.tasks))
    tasks = [primary[i : i + size] for i in range(0, len(primary), size)]
    for index, cpu_shard in enumerate(sorted(set(shards) - set(primary))):
        tasks[index % len(tasks)].append(cpu_shard)
    grouped = [{i: [shard for j, shard in task if j == i] for i, _ in task} for task in tasks]
    return [[dataclasses.replace(requests[i], shards=x[i]) for i in x] for x in grouped]


@contextlib.contextmanager
def _prepare_sbatch(cluster: SlurmOptions) -> Iterator[None]:
    """Hides the Slurm variables that must not reach sbatch, and converts its errors to RunError."""
    from submitit.core.utils import FailedJobError
    from submitit.helpers import clean_env

    variables = sbatch_variables.select_variables(os.environ, cluster)
    with clean_env(), contextlib.redirect_stderr(io.StringIO()):  # submitit repeats the errors.
        os.environ.update(variables)
        try:
            yield
        except FailedJobError as error:
            raise RunError(f"Slurm rejected the job: {' '.join(str(error).split())}") from None


def _make_parameters(cluster: SlurmOptions, directory: Path) -> dict[str, Any]:
    """Returns the parameters of submitit's executor."""
    options = [option.removeprefix("--").partition("=") for option in cluster.sbatch]
    minutes = cluster.time or _DEFAULT_MINUTES
    requeue_command = shlex.join([sys.executable, "-P", "-c", _REQUEUE_CODE])
    return {
        "job_name": slurm_queue.get_job_name(directory),
        "partition": cluster.partition or None,
        "account": cluster.account or None,
        "gpus_per_node": cluster.gpus or None,
        "cpus_per_task": cluster.cpus,
        "srun_args": [f"--cpus-per-task={cluster.cpus}"],  # Slurm 22.05 does not forward it.
        "time": minutes,
        "signal_delay_s": min(15 * minutes, 90),
        "mem": cluster.memory or None,
        "setup": [*cluster.setup, "set +e"],
        # In the batch script, since a preemption can kill the task before it handles signals.
        "teardown": ["status=$?", f'[ "$status" = 0 ] || {requeue_command}', 'exit "$status"'],
        "stderr_to_stdout": True,
        "array_parallelism": cluster.tasks,
        "wckey": None,  # Clusters that enforce keys reject submitit's default.
        "additional_parameters": {"requeue": True}
        | {name: value if separator else True for name, separator, value in options},
    }


class _Payload(Generic[T]):
    """A pickled object, with the user's files that a node must import before unpickling it."""

    def __init__(self, content: T) -> None:
        self._sys_path, self._imported = list(sys.path), dict(user_modules.IMPORTED)
        try:
            self._pickled = cloudpickle.dumps(content)
        except Exception as error:
            raise UsageError(
                f"a job or the callback cannot be sent to a node: {error}. Define your classes in "
                "a module that can be imported."
            ) from None

    def load(self) -> T:
        user_modules.restore_imports(self._sys_path, self._imported)
        return cloudpickle.loads(self._pickled)


@dataclasses.dataclass(eq=False)
class _ShardTask:
    """Runs shards in a Slurm task. Before the time limit it saves them, and submitit requeues it.

    Attributes:
      shards: (run directory, shard index) pairs.
      idle_attempts: the number of consecutive earlier attempts that timed out with no save.
    """

    directory: Path
    shards: Sequence[tuple[Path, int]]
    payload: _Payload[tuple[list[ShardRequest], SlurmOptions, LogOptions]]
    idle_attempts: int = 0
    _future: Future[int] | None = None

    def __call__(self) -> None:
        self._stop, self._initial_steps = threading.Event(), self._count_saved_steps()
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())
        # `checkpoint` interrupts this thread, so it must hold no lock that the shards need.
        with ThreadPoolExecutor(1) as thread:
            self._future = thread.submit(self._run_shards)
            while not self._future.done():
                time.sleep(0.2)
        if self._future.result() or self._stop.is_set():
            raise RunError("a job has failed or was stopped. See nsbench status.")

    def checkpoint(self) -> object:
        """Saves the shards, and returns the task to requeue, or None. submitit calls it by name."""
        from submitit.helpers import DelayedSubmission

        # A preemption sends the same signal as the time limit.
        attempts = self.idle_attempts if slurm_queue.is_preempted() else self.idle_attempts + 1
        if self._future:
            self._stop.set()
            self._future.exception()
            if self._count_saved_steps() != self._initial_steps:
                attempts = 0
        if attempts < _MAX_IDLE_ATTEMPTS:
            task = _ShardTask(self.directory, self.shards, self.payload, attempts)
            return DelayedSubmission(task)
        message = f"the time limit expired {attempts} times in a row before a save. Increase it."
        for path, shard in self.shards:
            record_failure(self.directory, path, shard, message)
        return None

    def _run_shards(self) -> int:
        with _record_errors(self.directory, self.shards):
            requests, cluster, log = self.payload.load()
            requests = [request.without_finished_shards() for request in requests]
            log = dataclasses.replace(log, progress=True)
            worker_limit = max(cluster.cpus, cluster.gpus)
            return run_locally(self.directory, requests, worker_limit, log, self._stop.is_set)

    def _count_saved_steps(self) -> int:
        runs = {path: StoredRun.open(path) for path in dict(self.shards)}
        return sum(run.open_shard(i).position for path, i in self.shards if (run := runs[path]))


def _submit_tuned_trials(
    directory: Path, payload: _Payload[tuple[SweepPlanner, list[Path], LogOptions]]
) -> None:
    """Chooses and submits the tuned trials. It runs on a node, after the tuning jobs."""
    with (
        _record_errors(directory, [(directory, 0)]),
        run_directory.lock_output_directory(directory, "sweep", _LOCK_TIMEOUT_SECONDS),
    ):
        state = slurm_queue.read_queue(directory)
        if state and set(state.task_ids) - {slurm_queue.get_own_task_id()}:
            return  # This task has submitted them already, and was then preempted and requeued.
        planner, submitted_paths, log = payload.load()
        requests = planner.plan_next_round(submitted_paths)
        planner.commit_round(requests)
        submit_requests(planner, requests, log, is_last=True)


@contextlib.contextmanager
def _record_errors(directory: Path, shards: Sequence[tuple[Path, int]]) -> Iterator[None]:
    """Records an exception as the failure of `shards`, so that `nsbench status` shows it."""
    try:
        yield
    except WorkerStoppedError:
        raise
    except Exception as error:
        for path, shard in shards:
            record_failure(directory, path, shard, describe_error(error))
        raise
