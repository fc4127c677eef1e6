"""Workers run shards. Each CPU core gets a process, and each GPU a thread of this process."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import cloudpickle

from nsbench.errors import RunError
from nsbench.execution.shard_loop import ProgressCallback, run_shard
from nsbench.runtime.compilation_cache import get_cache_environment
from nsbench.runtime.job import Job
from nsbench.runtime.program import Program
from nsbench.runtime.program_serialization import serialize_program
from nsbench.utils.signals import defer_signals
from nsbench.utils.user_modules import IMPORTED

_SINGLE_THREAD_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "PJRT_NPROC": "1",  # The size of XLA's thread pool.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# A step reads all weights several times, and transparent huge pages reduce its TLB misses.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The workers also receive Ctrl-C from a terminal, and the time limit warning from Slurm.
_BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
_STOP_TIMEOUT_SECONDS = 20  # A worker that has not saved and stopped by then is killed.


class WorkerStoppedError(RunError):
    """A worker process has received an external SIGTERM, as when Slurm cancels a job."""


class Worker:
    """Runs shards on one JAX device, in the calling thread."""

    def __init__(self, device: Any) -> None:
        self.device, self._stopped = device, threading.Event()

    def load_job(self, job: Job) -> None:
        """Starts to import the modules of `job`, and returns without waiting."""

    def load_program(self, program: Program) -> bool:
        """Loads the traced job. Warns and returns False if it must run in the calling thread."""
        return True

    def run_shard(
        self, program: Program, directory: Path, shard: int, on_progress: ProgressCallback
    ) -> None:
        """Returns when the shard has finished, or has been saved after `request_stop`."""
        run_shard(program, directory, shard, self.device, on_progress, self._stopped.is_set)

    def request_stop(self, force: bool = False) -> None:
        """Makes `run_shard` save and return. With `force`, a process is killed without saving."""
        self._stopped.set()

    def close(self) -> None:
        """Releases the worker's resources."""


class ProcessWorker(Worker):
    """Runs shards in a single-threaded process, which is faster than sharing XLA's thread pool.

    The process exits after an error, and the next `load_job` starts another. A job that the
    process cannot load runs in the calling thread. `worker_main` lists the messages.
    """

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stepping = False
        self._load_error: str | None = None

    def load_job(self, job: Job) -> None:
        self._load_error = None
        if pickled := self._try_serialize(cloudpickle.dumps, job):
            if not self._process:
                self._start_process()
            self._send_message("import", pickled)

    def load_program(self, program: Program) -> bool:
        is_usable = not (self._load_error or self._stopped.is_set())
        if is_usable and (serialized := self._try_serialize(serialize_program, program)):
            self._send_message("load", serialized)
            kind, value = self._receive_message()
            if kind == "error":
                self._load_error = value.splitlines()[0].removeprefix("a worker failed with ")
        if self._load_error:
            warnings.warn(
                "running in this process alone, since a worker cannot load the job: "
                f"{self._load_error}. To use all cores, define classes in an importable module.",
                stacklevel=1,
            )
        return not self._load_error

    def run_shard(
        self, program: Program, directory: Path, shard: int, on_progress: ProgressCallback
    ) -> None:
        if self._stopped.is_set():
            return
        if self._load_error:
            super().run_shard(program, directory, shard, on_progress)
            return
        self._send_message("run", (directory, shard))
        try:
            while (message := self._receive_message())[0] == "progress":
                self._is_stepping = True
                on_progress(message[1])
        except RunError:
            if self._stopped.is_set():
                return
            raise
        self._is_stepping = False
        kind, value = message
        if kind == "error":
            raise RunError(value)
        if kind == "stopped" and not self._stopped.is_set():
            raise WorkerStoppedError("a worker received SIGTERM. Run the same command to resume.")

    def request_stop(self, force: bool = False) -> None:
        super().request_stop()
        # Before its first step it has nothing to save, and may be in a long compilation.
        should_save = self._is_stepping and not force
        if process := self._process:
            process.send_signal(signal.SIGTERM if should_save else signal.SIGKILL)

    def close(self) -> None:
        process, self._process, self._is_stepping = self._process, None, False
        if process:
            with process, self._connection:  # Closes both pipes, and waits for the exit.
                process.kill()

    def _try_serialize(self, serialize: Callable[[Any], bytes], value: object) -> bytes | None:
        try:
            return serialize(value)
        except Exception as error:
            self._load_error = str(error) or repr(error)
            return None

    def _start_process(self) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        script = Path(__file__).with_name("worker_main.py")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)  # The child inherits it.
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(script), str(child_connection.fileno())],
                stdin=subprocess.PIPE,  # The worker exits when this process closes it or dies.
                pass_fds=[child_connection.fileno()],
                env=_HUGE_PAGES | os.environ | get_cache_environment() | _SINGLE_THREAD_ENVIRONMENT,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        child_connection.close()
        self._send_message(sys.path, IMPORTED)

    def _send_message(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # `_receive_message` reports a dead process.
            self._connection.send(message)

    def _receive_message(self) -> tuple[str, Any]:
        try:
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            assert self._process
            code = self._process.wait()
            self.close()
            cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"status {code}"
            hint = " If memory ran out, use fewer workers." if code == -signal.SIGKILL else ""
            message = f"a worker died with {cause}. Run the same command to resume.{hint}"
            raise (WorkerStoppedError if code == -signal.SIGTERM else RunError)(message) from None
        if kind == "error":
            self.close()
        return kind, value


def supervise_workers(
    workers: Sequence[Worker],
    run_worker: Callable[[Worker], None],
    cancel: Callable[[], None],
    is_stopping: Callable[[], bool],
) -> None:
    """Calls `run_worker` for each worker on a separate thread, and waits for all of them.

    After an error, a signal or `is_stopping()`, it calls `cancel`, and all workers save and stop.
    """
    with defer_signals() as signals, ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(run_worker, worker) for worker in workers]
        try:
            while not (signals or is_stopping()):
                done, pending = wait(futures, timeout=0.1, return_when=FIRST_EXCEPTION)
                if not pending or any(future.exception() for future in done):
                    break
        finally:
            cancel()
            for worker in workers:
                worker.request_stop()
            pending = wait(futures, _STOP_TIMEOUT_SECONDS).not_done
            for future, worker in zip(futures, workers, strict=True):
                if future in pending:
                    worker.request_stop(force=True)
    for future in futures:
        future.result()
