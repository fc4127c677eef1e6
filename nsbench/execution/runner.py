"""`run`: trains one agent on one environment for several seeds, and stores the results."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nsbench.agent import Agent
from nsbench.environment import Environment
from nsbench.execution.executor import run_requests
from nsbench.execution.listeners import RunListener
from nsbench.execution.progress import ProgressDisplay, describe_engine_choice
from nsbench.execution.shard_request import ShardRequest
from nsbench.runtime import hardware
from nsbench.runtime.job import BIN_STEPS, Job, make_job
from nsbench.runtime.stream import get_state_bytes
from nsbench.storage import run_directory
from nsbench.storage.stored_run import StoredRun
from nsbench.utils.validation import require_integer

if TYPE_CHECKING:  # These import pandas, which the first step does not need.
    from nsbench.analysis.results import Results
    from nsbench.execution.loggers import Chunk


def run(
    env: Environment,
    agent: Agent,
    *,
    seeds: int | Iterable[int],
    steps: int,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    bin_steps: int = BIN_STEPS,
    trace: tuple[int, int] | None = None,
    eval_every: int | None = None,
    eval_action: str = "sample",
    eval_steps: int | None = None,
    checkpoints: Iterable[int] = (),
    progress: bool = True,
    callback: Callable[[Chunk], Any] | None = None,
    tensorboard: bool = False,
) -> Results:
    """Runs `agent` in `env`, once for each seed.

    Args:
      env: an environment from `make_env`, with or without wrappers.
      agent: an agent from `make_agent`, or an instance of a subclass of `Agent`.
      seeds: the seeds, or a count n for the seeds 0 to n - 1.
      steps: the number of steps per seed.
      out: the output directory. The same call resumes the run in it, and a call with more `steps`
        extends it. The default is a temporary directory that is deleted with the results.
      workers: the maximum number of cores or GPUs. The default is all that memory allows. 0 runs
        everything in this process, for debugging. It never changes a result.
      bin_steps: the number of steps in one row of `curves`.
      trace: the steps [start, stop) to record individually. The default is the last 5,000.
      eval_every: evaluates a frozen copy of the agent in each evaluation context at step 0, at
        multiples of this number and at the last step. None or 0 evaluates nothing.
      eval_action: whether that copy takes its policy's "sample" or its "mean".
      eval_steps: the scored steps per context and evaluation. The default is the smallest multiple
        of the horizon that is at least 1,000.
      checkpoints: up to 100 steps at which to keep the agents' states, in addition to the last.
      progress: whether to show progress on standard error.
      callback: is called in this process after each chunk of steps, one call at a time.
      tensorboard: whether to write TensorBoard logs into `out`.

    Returns:
      The result tables and the final agent states.

    Raises:
      UsageError: if an argument is invalid, or `out` contains anything other than this run.
      RunError: if the run cannot continue, such as on a full disk.
      KeyboardInterrupt: on Ctrl-C, after saving. SIGTERM raises SystemExit.
    """
    job = make_job(
        env,
        agent,
        seeds,
        steps,
        bin_steps,
        trace,
        eval_every=eval_every,
        eval_action=eval_action,
        eval_steps=eval_steps,
        checkpoints=checkpoints,
    )
    workers = None if workers is None else require_integer("workers", workers, 0)
    temporary_directory = None
    if out is None:
        temporary_directory = tempfile.TemporaryDirectory(prefix="nsbench-")
        out = temporary_directory.name
    path = Path(out).expanduser()
    listeners: list[RunListener] = []
    if progress:
        first_line = describe_engine_choice(env.engine, env.engine_reason)
        listeners.append(ProgressDisplay(first_line=first_line))
    if callback is not None or tensorboard:
        from nsbench.execution.loggers import make_loggers

        listeners += make_loggers(callback, path / "tensorboard" if tensorboard else None)
    stored = execute_job(job, path, workers, listeners)

    from nsbench.analysis.results import Results

    results = Results([stored], agent, temporary_directory)
    if not progress and (failed := results.lives.query("failed").seed.tolist()):
        warnings.warn(f"seeds {failed} failed: see results.lives.", stacklevel=2)
    return results


def execute_job(
    job: Job, path: Path, max_workers: int | None, listeners: Sequence[RunListener]
) -> StoredRun:
    """Runs or resumes `job` in the directory `path`, and returns the stored run."""
    stored = run_directory.open_output_directory(path)
    seed_count = len(job.seed_keys)
    devices = hardware.select_devices(job.env.engine, None if job.env.spec.pixels else seed_count)
    platform = devices[0].platform
    if stored:
        width = stored.manifest.shard_width
        # A trial's label depends on the agent's defaults, which may have changed.
        trials = zip(stored.manifest.settings, job.trials.values(), strict=False)
        job = dataclasses.replace(job, trials=dict(trials))
    else:
        gpu_count = 0 if platform == "cpu" else len(devices)
        get_size = functools.partial(get_state_bytes, job.env, job.agent)
        width = hardware.choose_shard_width(seed_count, gpu_count, get_size)
    shards = range(math.ceil(seed_count / width))
    request = ShardRequest(job, path.absolute(), width, platform, shards, standalone=True)
    request.check_stored_runs(request.build_manifest()[0])  # It is repeated after tracing.
    run_requests([request.without_finished_shards()], max_workers, listeners)
    stored = StoredRun.open(path)
    assert stored
    return stored
