"""Times a real run from the progress reports of its workers."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from nsbench.agent import Agent
from nsbench.environment import MAX_STEPS, Environment
from nsbench.errors import RunError
from nsbench.execution import runner
from nsbench.execution.listeners import InitialProgress, RunListener, ShardProgress
from nsbench.runtime import hardware, profiling
from nsbench.runtime.job import make_job

_WARM_UP_SECONDS = 2.0  # From the last worker's first step until chunks have their full length.
_MEMORY_POLL_SECONDS = 0.1


class Timing(NamedTuple):
    platform: str
    phase: str  # The phase that was timed.
    worker_count: int
    batch_size: int  # Seeds per shard.
    steps_per_second: float  # Summed over seeds.
    physics_fraction: float  # The fraction of the time spent in the C engine.
    compile_seconds: float
    is_cached: bool  # Whether every executable was loaded from the compilation cache.
    first_step_seconds: float  # Includes the workers' imports and compilation.
    peak_bytes: int  # For the largest worker, or for the device on a GPU.

    @property
    def microseconds(self) -> float:
        """The time that one worker takes for one step of one seed."""
        return 1e6 * self.worker_count / self.steps_per_second


def time_run(env: Environment, agent: Agent, seeds: int, workers: int, seconds: float) -> Timing:
    """Starts a run of `MAX_STEPS` steps, and times each worker's first shard for `seconds`.

    The timing includes recording, but no trace rows. On a CPU it excludes saves. On a GPU saves
    run in the background, and any delay that they cause within `seconds` is included.
    """
    timer, profiling.TIMINGS = _Timer(seconds), profiling.Timings()
    with tempfile.TemporaryDirectory() as path, _sample_memory() as sizes, suppress(_TimerDone):
        runner.execute_job(make_job(env, agent, seeds, MAX_STEPS), Path(path), workers, [timer])
    initial, steps_per_second, physics_fraction = timer.initial, 0.0, 0.0
    for shard, ((start, first), *_, (stop, last)) in timer.samples.items():
        duration = stop - start
        steps_per_second += initial.seed_counts[shard] * (last.position - first.position) / duration
        physics_fraction += (
            (last.timings.physics - first.timings.physics) / duration / initial.worker_count
        )
    if initial.platform != "cpu":
        sizes = [gpu.memory_stats()["peak_bytes_in_use"] for gpu in hardware.list_gpus()]
    totals = [samples[-1][1].timings for samples in timer.samples.values()]
    return Timing(
        platform=initial.platform,
        phase=timer.phase,
        worker_count=initial.worker_count,
        batch_size=max(initial.seed_counts),
        steps_per_second=steps_per_second,
        physics_fraction=physics_fraction,
        compile_seconds=max(total.compiling for total in totals),
        is_cached=not any(total.compilation_count for total in totals),
        first_step_seconds=timer.first_step_seconds,
        peak_bytes=max(sizes, default=psutil.Process().memory_info().rss),
    )


@contextmanager
def _sample_memory() -> Iterator[list[int]]:
    """Yields a list that receives the resident sizes of the workers."""
    process, stop_event = psutil.Process(), threading.Event()
    samples: list[int] = []

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                samples.extend(child.memory_info().rss for child in process.children())

    (thread := threading.Thread(target=poll_memory)).start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


class _TimerDone(Exception):
    """Stops the run once the timer has enough samples."""


class _Timer(RunListener):
    """Collects reports while all workers are in the same phase and past their warm-up.

    Attributes:
      samples: by shard, each report with its time.
      phases: by shard, the name and the start time of its current phase.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start_time = seconds, time.monotonic()
        self.samples: dict[int, list[tuple[float, ShardProgress]]] = {}
        self.phases: dict[int, tuple[str, float]] = {}
        self.phase, self.first_step_seconds, self.is_complete = "", 0.0, False

    def on_start(self, progress: InitialProgress) -> None:
        self.initial = progress

    def on_progress(self, progress: ShardProgress) -> None:
        if self.is_complete:
            return
        if progress.failures:
            raise RunError(progress.failures[0])
        now = time.monotonic()
        self.first_step_seconds = self.first_step_seconds or now - self.start_time
        if self.phases.get(progress.shard, [None])[0] != progress.phase:
            self.phases[progress.shard] = progress.phase, now
            self.phase, self.samples = progress.phase, {}
        start_times = [start for phase, start in self.phases.values() if phase == self.phase]
        if (
            len(start_times) < self.initial.worker_count
            or now <= max(start_times) + _WARM_UP_SECONDS
        ):
            return
        # Saves are excluded, since one would weigh far more in a few seconds than in a whole run.
        sample = now - progress.save_seconds, progress._replace(rows={})
        self.samples.setdefault(progress.shard, []).append(sample)
        durations = [samples[-1][0] - samples[0][0] for samples in self.samples.values()]
        if len(durations) == self.initial.worker_count and min(durations) >= self.seconds:
            self.is_complete = True
            raise _TimerDone
