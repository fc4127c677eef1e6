"""The runs of a sweep on disk, and the results that it keeps while it is being extended."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import JobRecord, SweepIndex
from nsbench.utils import locks


def open_runs(sweep: SweepIndex, jobs: Iterable[JobRecord]) -> Iterator[StoredRun]:
    """Yields the runs of the `jobs` that have started, at the lengths that `sweep` requests."""
    for job in jobs:
        if run := StoredRun.open(sweep.directory / job.path, job.steps):
            yield run


def get_reportable_sweep(sweep: SweepIndex) -> SweepIndex:
    """Returns `sweep.previous` until the extension has replaced all its results, then `sweep`."""
    if sweep.previous and not _covers_results(sweep, sweep.previous):
        return sweep.previous
    return sweep


def keep_previous_results(requested: SweepIndex, stored: SweepIndex | None) -> None:
    """Sets `requested.previous` if replacing `stored` would withdraw any finished result."""
    requested.previous = None
    if stored and not _covers_results(requested, reportable := get_reportable_sweep(stored)):
        requested.previous = dataclasses.replace(reportable, previous=None)


def finalize_sweep(sweep: SweepIndex, requested: SweepIndex | None = None) -> None:
    """Deletes the results that a completed extension has replaced. The sweep must be locked.

    Args:
      sweep: the stored index.
      requested: the index that is about to replace it. The results that it requests are kept.
    """
    if get_reportable_sweep(sweep) is not sweep:
        return
    if sweep.previous:
        sweep.previous = None
        sweep.write_json()
    kept = {(sweep.directory / job.path, job.steps) for job in (requested or sweep).entries}
    for run in open_runs(sweep, sweep.entries):
        steps = run.manifest.finished_steps
        is_withdrawn = steps != run.manifest.steps and (run.directory, steps) in kept
        if steps and not is_withdrawn and not locks.is_locked(run.directory):
            run.finalize()


def _covers_results(new: SweepIndex, old: SweepIndex) -> bool:
    """Returns whether `new` reports at least as many finished seeds as `old`, for every agent."""
    has_same_jobs = new.list_reported_jobs() == old.list_reported_jobs()
    return has_same_jobs or _count_finished(new) >= _count_finished(old)


def _count_finished(sweep: SweepIndex) -> collections.Counter[tuple[str, str]]:
    """Returns the number of reported seeds that have finished, by scenario and agent."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for run in open_runs(sweep, sweep.list_reported_jobs()):
        for shard in run.shards:
            if shard.position == run.manifest.length:
                counts[run.manifest.env, run.manifest.agent] += len(shard.list_seeds())
    return counts
