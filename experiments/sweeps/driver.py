"""The function `sweep`, which runs a plan locally or submits it to Slurm."""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nsbench.analysis.results import Results, load
from nsbench.errors import RunError, UsageError, make_unknown_name_error
from nsbench.execution.loggers import Chunk
from nsbench.execution.progress import describe_engine_choice
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.formatting import format_count, format_seeds
from nsbench.experiments.sweeps import job_status, slurm, slurm_queue
from nsbench.experiments.sweeps.local import LogOptions, run_locally
from nsbench.experiments.sweeps.plan import read_plan
from nsbench.experiments.sweeps.planner import SweepPlanner
from nsbench.runtime import hardware
from nsbench.storage import run_directory
from nsbench.storage.stored_sweep import finalize_sweep
from nsbench.storage.sweep_index import read_sweep_index
from nsbench.utils.validation import require_integer

_BACKENDS = ("local", "slurm")
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 3, 60


def sweep(
    plan: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    on: str = "local",
    workers: int | None = None,
    wait: bool = False,
    dry_run: bool = False,
    progress: bool = True,
    callback: Callable[[Chunk], Any] | None = None,
    tensorboard: bool = False,
    **keys: Any,
) -> Results | None:
    """Runs scenarios × agents × settings × seeds. A repeated call runs only what is missing.

    Args:
      plan: the path of a TOML file.
      out: the sweep's directory.
      on: "local" or "slurm".
      workers: the maximum number of local cores or GPUs. The default is as many as fit in memory,
        and 0 starts no worker process.
      wait: on Slurm, whether to block until the queue has no task of this sweep.
      dry_run: whether to print the jobs, without running or writing anything.
      progress: whether to show progress on standard error.
      callback: is called after each chunk of steps. On Slurm it runs in that chunk's task.
      tensorboard: whether to write curves for TensorBoard into `out`.
      **keys: keys of a plan that override the file's, such as suite="core", agents=["avg"].

    Returns:
      The reported runs, or None for a dry run and for Slurm without `wait`.

    Raises:
      UsageError: if an argument is invalid, or `out` contains incompatible results.
      RunError: if a job has failed, after the other jobs have finished.
      KeyboardInterrupt: on Ctrl-C, after saving. SIGTERM raises SystemExit.
    """
    directory = Path(out).expanduser()
    if on not in _BACKENDS:
        raise make_unknown_name_error("backend", on, _BACKENDS)
    on_slurm = on == "slurm"
    if on_slurm and workers is not None:
        raise UsageError("workers applies only to a local sweep. On Slurm, set cpus or gpus.")
    workers = None if workers is None else require_integer("workers", workers, 0)
    tensorboard_directory = directory.absolute() / "tensorboard" if tensorboard else None
    log = LogOptions(bool(progress), callback, tensorboard_directory)
    log.make_listeners("")  # Raises UsageError for an unusable logger.
    if on_slurm and not dry_run:
        slurm.check_slurm(directory)
    has_index = read_sweep_index(directory) is not None
    if not (dry_run and has_index):
        run_directory.check_available(directory, "sweep", has_index)
    planner = SweepPlanner(read_plan(plan, keys), directory, on_slurm)
    for note in dict.fromkeys(planner.notes):
        log.log_message(note)
        if not progress:
            warnings.warn(note, stacklevel=2)
    requests = planner.plan_next_round()
    if dry_run:
        _print_dry_run(planner, requests, on_slurm)
        return None
    needs_gpu = any(request.shards and request.platform != "cpu" for request in requests)
    if needs_gpu and not on_slurm and not hardware.list_gpus():
        raise UsageError(f"the sweep in {directory} was started on GPUs, but JAX finds none.")

    with run_directory.lock_output_directory(directory, "sweep"):
        if planner.is_stale:  # Another command wrote the index before this one took the lock.
            requests = planner.plan_next_round()
        engine_message = describe_engine_choice(planner.sweep_index.engine, planner.engine_reason)
        if task_count := _check_queue(directory, on_slurm and not planner.has_changes, log):
            log.log_message(f"Slurm already has {format_count(task_count, 'task')} of this sweep.")
        elif on_slurm:
            planner.commit_round(requests)
            if job_ids := " and ".join(slurm.submit_requests(planner, requests, log)):
                log.log_message(f"Submitted to Slurm as job {job_ids}. You can close this shell.")
            log.log_message(engine_message)
        else:
            log.log_message(engine_message)
            requests = _run_rounds(planner, requests, workers, log)
            finalize_sweep(planner.sweep_index)
    if on_slurm:
        if not wait:
            return None
        _wait_for_queue(directory, log)
        with run_directory.lock_output_directory(directory, "sweep"):
            requests = planner.plan_next_round()
            if not planner.has_changes:
                finalize_sweep(planner.sweep_index)
    return _load_results(planner, requests, log)


def _print_dry_run(planner: SweepPlanner, requests: Sequence[ShardRequest], on_slurm: bool) -> None:
    jobs = _list_jobs(planner, requests, is_active=None)
    print(job_status.format_table(jobs))
    print("\n".join(job_status.summarize_jobs(jobs, planner.sweep_index)))
    lengths = {request.path: request.job.length if request.shards else 0 for request in requests}
    steps = sum((1 - x.progress) * len(x.trials) * len(x.seeds) * lengths[x.path] for x in jobs)
    message = f"To run: {steps:,.0f} steps on {planner.sweep_index.engine}"
    if on_slurm:
        task_count = len(slurm.assign_shards(requests, planner.plan.cluster))
        message += f", as {format_count(task_count, 'Slurm task')}"
    if planner.awaits_tuning:
        message += f", and then the chosen trials on seeds {format_seeds(planner.plan.seeds)}"
    print(f"{message}.")


def _check_queue(directory: Path, allow_tasks: bool, log: LogOptions) -> int:
    """Returns the number of the sweep's Slurm tasks, which must be 0 unless `allow_tasks`."""
    if (state := slurm_queue.read_queue(directory)) is None:
        raise RunError(f"squeue failed, so it is unknown whether Slurm has tasks of {directory}.")
    if state.task_ids and not allow_tasks:
        raise UsageError(
            f"Slurm still has {format_count(len(state.task_ids), 'task')} of {directory}. Wait, or "
            f"cancel them with: scancel --name={slurm_queue.get_job_name(directory)}"
        )
    if state.is_stalled:
        raise RunError(state.hold_message)
    log.log_message(state.hold_message)
    return len(state.task_ids)


def _run_rounds(
    planner: SweepPlanner, requests: list[ShardRequest], worker_limit: int | None, log: LogOptions
) -> list[ShardRequest]:
    """Runs `requests` and then the trials that tuning chooses. Returns the requests of both."""
    planner.commit_round(requests)
    run_locally(planner.sweep_index.directory, requests, worker_limit, log)
    if not planner.awaits_tuning:
        return requests
    tuned_requests = planner.plan_next_round({request.path for request in requests})
    planner.commit_round(tuned_requests)
    run_locally(planner.sweep_index.directory, tuned_requests, worker_limit, log)
    return requests + tuned_requests


def _wait_for_queue(directory: Path, log: LogOptions) -> None:
    last_summary, hold_message, start_time = "", "", time.monotonic()
    # The state is None while the controller does not respond, which can be temporary.
    while (state := slurm_queue.read_queue(directory)) is None or state.task_ids:
        if state and state.is_stalled:
            raise RunError(state.hold_message)
        if state and state.hold_message != hold_message:
            log.log_message(hold_message := state.hold_message)
        if sweep_index := read_sweep_index(directory):
            jobs = job_status.get_sweep_status(sweep_index, is_active=True)
            if (summary := job_status.summarize_jobs(jobs, sweep_index)[-1]) != last_summary:
                log.log_message(last_summary := summary)
        elapsed_seconds = time.monotonic() - start_time
        time.sleep(min(max(elapsed_seconds / 20, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))


def _load_results(
    planner: SweepPlanner, requests: Sequence[ShardRequest], log: LogOptions
) -> Results:
    """Logs a summary and returns the results. Raises RunError if a job or a tuning has failed."""
    jobs = _list_jobs(planner, requests, is_active=False)
    log.log_message("\n".join(job_status.summarize_jobs(jobs, planner.sweep_index)))
    if unfinished := [job for job in jobs if job.state != "done"]:
        names = "; ".join(f"{job.agent} on {job.env}" for job in unfinished)
        errors = [error for job in unfinished for error in job.errors]
        cause = f" The first error: {errors[0]}" if errors and not log.progress else ""
        raise RunError(f"{len(unfinished)} of {len(jobs)} jobs did not finish: {names}.{cause}")
    planned = {(trial_set.env.name, trial_set.agent) for trial_set in planner.trial_sets}
    tunings = [x for x in planner.sweep_index.choices if (x.env, x.agent) in planned]
    if names := "; ".join(f"{x.agent} on {x.env}" for x in tunings if x.has_failed):
        raise RunError(f"tuning chose no trial, since all failed: {names}.")
    results = load(planner.sweep_index.directory)
    if not log.progress and (failed_count := int(results.lives.failed.sum())):
        warnings.warn(f"{failed_count} seed runs failed. See results.lives.", stacklevel=3)
    return results


def _list_jobs(
    planner: SweepPlanner, requests: Sequence[ShardRequest], is_active: bool | None
) -> list[job_status.JobStatus]:
    paths = {request.path for request in requests}
    jobs = job_status.get_sweep_status(planner.sweep_index, is_active)
    return [job for job in jobs if job.path in paths]
