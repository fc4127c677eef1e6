"""The executor: runs the shards of one or more jobs on one set of workers."""

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

from nsbench.errors import RunError, describe_error
from nsbench.execution.job_manifest import add_program_fields
from nsbench.execution.listeners import InitialProgress, RunListener, ShardProgress
from nsbench.execution.shard_request import ShardRequest
from nsbench.execution.workers import ProcessWorker, Worker, WorkerStoppedError, supervise_workers
from nsbench.probe.writer import ProbeWriter
from nsbench.runtime import hardware
from nsbench.runtime.program import Program
from nsbench.runtime.stream import get_state_bytes
from nsbench.storage import run_directory
from nsbench.storage.stored_run import StoredRun
from nsbench.utils import pytrees

_LOCK_TIMEOUT_SECONDS = 120  # Hundreds of a cluster's tasks may claim one directory at once.

FailureCallback = Callable[[ShardRequest, int, str], None]


def run_requests(
    requests: Sequence[ShardRequest],
    max_workers: int | None,
    listeners: Sequence[RunListener],
    on_failure: FailureCallback | None = None,
    is_stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Runs the shards of `requests` until all have finished, failed or been stopped.

    Args:
      requests: the shards to run. A standalone request must be the only one.
      max_workers: the maximum number of CPU workers, and of GPUs. 0 starts no worker process.
      listeners: receive the progress.
      on_failure: receives the request, the shard index and the message of each shard that fails,
        while the others continue. Without it, the first error stops all shards and is raised.
      is_stopping: is polled. When it returns True, all shards are saved and stopped.
    """
    executor = _Executor(requests, listeners, on_failure)
    standalone = next((request for request in requests if request.standalone), None)
    with executor.resources as resources:
        resources.enter_context(executor.probes)
        workers = _create_workers(requests, max_workers)
        for worker in workers:
            resources.callback(worker.close)
        if standalone:
            workers = executor.preload_program(workers)
        if workers:
            progress = _get_initial_progress(requests, workers)
            for listener in listeners:
                listener.on_start(progress)
                resources.callback(listener.on_end)
            supervise_workers(
                workers,
                executor.run_shards,
                executor.cancelled.set,
                lambda: is_stopping() or executor.error is not None,
            )
        if executor.error:
            raise executor.error
        if standalone and (run := StoredRun.open(standalone.path)):
            run.finalize()
            executor.probes.submit(standalone.job, standalone.path)  # Shard 0 may not have run.
        if is_stopping():
            executor.probes.cancel()


def _create_workers(requests: Sequence[ShardRequest], max_workers: int | None) -> list[Worker]:
    cpu_requests = [request for request in requests if request.platform == "cpu"]
    cpu_shards = sum(len(request.shards) for request in cpu_requests)
    gpu_shards = sum(len(request.shards) for request in requests) - cpu_shards
    workers = [Worker(gpu) for gpu in hardware.list_gpus()[: max_workers or None][:gpu_shards]]
    if gpu_shards and not workers:
        raise RunError("these jobs require a GPU, and JAX finds none. Install nsbench[cuda].")
    sizes = (x.width * get_state_bytes(x.job.env, x.job.agent) for x in cpu_requests)
    if process_count := hardware.choose_process_count(cpu_shards, max_workers, lambda: max(sizes)):
        return workers + [ProcessWorker(hardware.get_cpu()) for _ in range(process_count)]
    return workers + [Worker(cpu) for cpu in hardware.select_devices("mujoco", None)[:cpu_shards]]


def _get_initial_progress(
    requests: Sequence[ShardRequest], workers: Sequence[Worker]
) -> InitialProgress:
    """Lists the requested shards, and the finished shards of a standalone run."""
    seed_counts, positions, lengths = [], [], []
    for request in requests:
        job, width = request.job, request.width
        run = StoredRun.open(request.path, job.steps)
        for shard in range(len(run.shards)) if run and request.standalone else request.shards:
            seed_counts.append(min(width, len(job.seed_keys) - shard * width))
            positions.append(run.open_shard(shard).position if run else 0)
            lengths.append(run.manifest.length if run else job.length)
    platform = workers[0].device.platform if requests[0].standalone else "any"
    return InitialProgress(seed_counts, positions, lengths, len(workers), platform)


class _ActiveRequest:
    """The state of a request during `run_requests`.

    Attributes:
      queue: the shards that no worker has taken.
      indices: each shard's index among the shards of all requests.
      is_rejected: whether tracing the job or claiming its directory has failed.
      program: the traced job, from when the directory is claimed until the last shard ends.
    """

    def __init__(self, request: ShardRequest, indices: Iterator[int]) -> None:
        self.request, self.has_started, self.is_rejected = request, False, False
        self.queue = collections.deque(request.shards)
        self.indices = {x: x if request.standalone else next(indices) for x in request.shards}
        self.unfinished_count = len(self.queue)
        self.program: Program | None = None


class _Executor:
    """Assigns shards to workers.

    Attributes:
      error: the error that stops all shards, such as that of a listener or of a stopped worker.
      cancelled: once it is set, no further shard starts.
      probes: writes a run's probe once its shard 0 has taken a step.
      resources: releases the workers and the locks.
    """

    def __init__(
        self,
        requests: Sequence[ShardRequest],
        listeners: Sequence[RunListener],
        on_failure: FailureCallback | None,
    ) -> None:
        indices = itertools.count()
        self._requests = [_ActiveRequest(request, indices) for request in requests]
        self._listeners, self._on_failure = listeners, on_failure
        self.error: Exception | None = None
        self.cancelled = threading.Event()
        self.probes = ProbeWriter()
        self.resources = contextlib.ExitStack()
        self._lock, self._listener_lock = threading.Lock(), threading.Lock()
        self._tracing_lock = threading.Lock()  # Traces one job at a time, and each only once.

    def preload_program(self, workers: list[Worker]) -> list[Worker]:
        """Traces the only request in the calling thread. Returns the workers that can run it."""
        (active,) = self._requests
        for worker in workers:  # They import the job's modules while this process traces it.
            worker.load_job(active.request.job)
        program = self._prepare_program(active, workers[0].device.device_kind if workers else None)
        assert program
        if all(worker.load_program(program) for worker in workers):
            return workers
        for worker in workers:
            worker.close()
        return _create_workers([active.request], 0)

    def run_shards(self, worker: Worker) -> None:
        """Runs shards on `worker` until none remains for its platform."""
        loaded = next((active for active in self._requests if active.request.standalone), None)
        while assignment := self._take_shard(worker.device.platform, loaded):
            active, shard = assignment
            try:
                loaded = self._run_shard(worker, active, shard, is_loaded=active is loaded)
            except Exception as error:
                loaded = None
                worker.close()
                self._handle_error(active.request, shard, error)
            with self._lock:
                active.unfinished_count -= 1
                if not active.unfinished_count:
                    active.program = None

    def _handle_error(self, request: ShardRequest, shard: int, error: Exception) -> None:
        with self._lock:
            if isinstance(error, WorkerStoppedError) or not self._on_failure:
                self.error = self.error or error
            elif not self.cancelled.is_set():
                self._on_failure(request, shard, describe_error(error))

    def _take_shard(
        self, platform: str, loaded: _ActiveRequest | None
    ) -> tuple[_ActiveRequest, int] | None:
        """Returns the next shard. To limit compilations, it prefers `loaded`, then a new job."""
        with self._lock:
            candidates = [x for x in self._requests if x.queue and x.request.platform == platform]
            if self.cancelled.is_set() or self.error or not candidates:
                return None
            if loaded in candidates:
                active = loaded
            else:
                active = max(candidates, key=lambda x: len(x.queue) if x.has_started else math.inf)
            active.has_started = True
            return active, active.queue.popleft()

    def _run_shard(
        self, worker: Worker, active: _ActiveRequest, shard: int, is_loaded: bool
    ) -> _ActiveRequest | None:
        """Runs one shard. Returns the request whose program `worker` has loaded afterward."""
        request = active.request
        if not is_loaded:
            worker.load_job(request.job)
        program = active.program or self._prepare_program(active, worker.device.device_kind)
        if not program:
            worker.close()
            return None
        if not is_loaded:
            worker.load_program(program)

        def publish_progress(progress: ShardProgress) -> None:
            if shard == 0 and request.needs_probe:
                self.probes.submit(request.job, request.path)
            try:
                with self._listener_lock:
                    for listener in self._listeners:
                        listener.on_progress(progress._replace(shard=active.indices[shard]))
            except Exception as error:
                self.error = self.error or error

        worker.run_shard(program, request.path, shard, publish_progress)
        return active

    def _prepare_program(self, active: _ActiveRequest, device: str | None) -> Program | None:
        """Traces the job once, and claims its directory. Returns None if that has failed before."""
        with self._tracing_lock:
            if active.program or active.is_rejected or self.cancelled.is_set():
                return active.program
            try:
                program = active.request.pop_program()
                if active.request.shards:
                    shard_bytes = max(pytrees.count_bytes(x.init.shapes) for x in program.stages)
                    hardware.check_memory(shard_bytes, program.platform)
                self._claim_directory(active.request, program, device)
            except Exception:
                with self._lock:
                    active.is_rejected = True
                    active.queue.clear()
                raise
            active.program = program
            return program

    def _claim_directory(self, request: ShardRequest, program: Program, device: str | None) -> None:
        with contextlib.ExitStack() as stack:
            timeout_seconds = 1 if request.standalone else _LOCK_TIMEOUT_SECONDS
            lock = run_directory.lock_output_directory(request.path, "run", timeout_seconds)
            (self.resources if request.standalone else stack).enter_context(lock)
            manifest, sources = request.build_manifest(device)
            manifest = add_program_fields(manifest, program)
            request.check_stored_runs(manifest)
            run = StoredRun.open(request.path)
            if request.standalone and run and manifest.steps != run.manifest.finished_steps:
                run.finalize()  # A kill may have interrupted this at the end of an extension.
            run = run_directory.claim_directory(request.path, manifest, sources)
        run.remove_orphans(range(len(run.shards)) if request.standalone else request.shards)
