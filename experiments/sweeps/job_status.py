"""Reads the status of jobs from their files. It does not import JAX."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from nsbench.errors import RunError, describe_failure
from nsbench.experiments.formatting import format_columns, format_count, format_seeds
from nsbench.experiments.sweeps import slurm_queue
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import BASELINES, FAILURE_DIRECTORY, SweepIndex, list_failure_files
from nsbench.utils import locks

_MAX_FAILURES_PER_JOB = 5  # In a summary.


@dataclasses.dataclass
class JobStatus:
    """The status of one job.

    Attributes:
      state: "done", "running", "queued", "held", "failed", "to do" if no process will run it, or
        "unknown" if Slurm does not respond.
      progress: the fraction of its steps that are saved.
      errors: the first line of each error that stopped it.
      failed_seeds: one message for each seed that has failed.
    """

    path: Path
    name: str
    env: str
    agent: str
    trials: Sequence[str]
    seeds: Sequence[int]
    steps: int
    state: str = "to do"
    progress: float = 0.0
    errors: list[str] = dataclasses.field(default_factory=list)
    failed_seeds: list[str] = dataclasses.field(default_factory=list)


def get_sweep_status(sweep: SweepIndex, is_active: bool | None = None) -> list[JobStatus]:
    """Returns the status of each current job of `sweep`.

    Args:
      sweep: the sweep's index.
      is_active: whether a command or Slurm is running it. None checks its lock and the queue.
    """
    pending_state = "queued" if is_active else "to do"
    if is_active is None:
        pending_state = _get_pending_state(sweep.directory)
    jobs = []
    for record in sweep.list_current_jobs():
        name, path, trials = record.path, sweep.directory / record.path, list(record.trials)
        agent = "random, zero" if record.stage == BASELINES else record.agent
        job = JobStatus(path, name, record.env, agent, trials, record.seeds, record.steps)
        job.errors = _read_errors(sweep, path)
        jobs.append(_read_progress(job, pending_state))
    return jobs


def get_run_status(stored: StoredRun, name: str) -> JobStatus:
    """Returns the status of a run outside any sweep, under the job name `name`."""
    path, run = stored.directory, stored.manifest
    job = JobStatus(path, name, run.env, run.agent, list(run.settings), run.seeds, run.steps)
    return _read_progress(job, "queued" if locks.is_locked(path) else "to do")


def format_table(jobs: Sequence[JobStatus]) -> str:
    """Returns a plain-text table with one row for each job."""
    rows = [["state", "saved", "job", "scenario", "agent", "seeds", "steps", "settings"]]
    for job in jobs:
        saved, steps = f"{int(100 * job.progress)}%", f"{job.steps:,}"
        seeds = format_seeds(job.seeds)
        trials = job.trials[0] if len(job.trials) == 1 else f"{len(job.trials)} trials"
        rows.append([job.state, saved, job.name, job.env, job.agent, seeds, steps, trials])
    return format_columns(rows, {1, 6})


def summarize_jobs(jobs: Sequence[JobStatus], sweep: SweepIndex | None) -> list[str]:
    """Returns lines on the tuning and the failures. The last line counts the jobs by state."""
    lines, tunings = [], sweep.choices if sweep else []
    for tuning in tunings:
        outcome = f"chose {tuning.trial}" if tuning.trial else "will choose a trial to report"
        if tuning.has_failed:
            outcome = "chose none, since every trial FAILED"
        label, trials = f"{tuning.agent} on {tuning.env}", format_count(len(tuning.trials), "trial")
        seeds = format_seeds(tuning.seeds)
        lines.append(f"{label}: tuning of {trials} on seeds {seeds} {outcome}.")
    errors = _read_errors(sweep, sweep.directory) if sweep else []
    lines += [f"The selection of trials FAILED: {error}" for error in errors]
    for job in jobs:
        failures = [f"FAILED: {error}" for error in job.errors] + job.failed_seeds
        if (omitted_count := len(failures) - _MAX_FAILURES_PER_JOB) > 0:
            failures[_MAX_FAILURES_PER_JOB:] = [f"and {omitted_count} more."]
        lines += [f"{job.agent} on {job.env} ({job.name}): {failure}" for failure in failures]
    if sweep and (errors or any(job.errors for job in jobs)):
        lines.append(f"The full messages are in {sweep.directory / FAILURE_DIRECTORY}.")
    counts = collections.Counter(job.state for job in jobs)
    if sweep and counts["to do"] and (sweep.directory / slurm_queue.SLURM_DIRECTORY).is_dir():
        lines.append(f"Slurm's logs are in {sweep.directory / slurm_queue.SLURM_DIRECTORY}.")
    by_state = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
    suffix = "" if all(x.scores for x in tunings) else " The chosen trials run after tuning."
    return [*lines, f"{format_count(len(jobs), 'job')}: {by_state}.{suffix}"]


def _get_pending_state(directory: Path) -> str:
    if locks.is_locked(directory):
        return "queued"
    if (state := slurm_queue.read_queue(directory)) is None:
        return "unknown"
    if state.is_stalled:
        return "held"
    return "queued" if state.task_ids else "to do"


def _read_errors(sweep: SweepIndex, path: Path) -> list[str]:
    texts = (x.read_text(encoding="utf-8") for x in list_failure_files(sweep.directory, path))
    return list(dict.fromkeys(text.splitlines()[0] for text in texts))


def _read_progress(job: JobStatus, pending_state: str) -> JobStatus:
    """Updates and returns `job`. It gets `pending_state` unless it is running, done or failed."""
    job.state = pending_state
    try:
        if run := StoredRun.open(job.path, job.steps):
            length, saved_steps = run.manifest.length, 0
            for shard in run.shards:
                if shard.is_finished:  # Otherwise a worker may be replacing its files.
                    shard.check_files_exist()
                elif shard.is_locked:
                    job.state = "running"
                for trial, seed, status in shard.list_seeds():
                    saved_steps += min(shard.position, length)
                    if failure := status["failure"]:
                        prefix = f"{trial}, " if len(job.trials) > 1 else ""
                        job.failed_seeds.append(prefix + describe_failure(seed, **failure))
            job.progress = saved_steps / (length * len(job.trials) * len(job.seeds))
    except RunError as error:
        job.errors.insert(0, str(error))
    if job.errors or job.progress == 1:
        job.state = "failed" if job.errors else "done"
    return job
