"""Chooses the best trial on the tuning seeds."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.stats

from nsbench.analysis.scores import RETURN_TABLES, Returns, impute_failures
from nsbench.analysis.seed_reader import read_sweep_seed_runs
from nsbench.errors import UsageError
from nsbench.storage.sweep_index import REPORTED, TUNING, SweepIndex, TuningRecord


def choose_trials(sweep: SweepIndex, records: Sequence[TuningRecord]) -> None:
    """Sets the scores and the trial of one agent's `records`, if all their seeds have ended.

    All records get the same trial: among those with the fewest failed seeds, the one with the best
    mean rank over the scenarios. A trial is never chosen for a scenario on which all its seeds
    failed.
    """
    scored_records = [score_trials(sweep, record) for record in records]
    if not all(scored.scores for scored in scored_records):
        return
    for record, scored in zip(records, scored_records, strict=True):
        record.scores, record.failure_counts = scored.scores, scored.failure_counts
    records = [x for x in records if min(x.failure_counts.values()) < len(x.seeds)]
    if not records:
        return
    # Both have the shape [scenarios, trials].
    failure_counts = np.array([list(record.failure_counts.values()) for record in records])
    means = np.array([list(record.scores.values()) for record in records], float).mean(axis=2)
    for record, row in zip(records, means, strict=True):
        if np.isnan(row).all():
            raise UsageError(
                f"{record.agent} on {record.env} has no {record.score} return to tune by, since no "
                f"episode ended in its window. Tune for more than {record.steps:,} steps."
            )
    ranks = scipy.stats.rankdata(-np.nan_to_num(means, nan=-np.inf), axis=1).mean(axis=0)
    (eligible,) = np.nonzero((failure_counts < len(records[0].seeds)).all(axis=0))
    if len(eligible):
        best = min(eligible, key=lambda index: (failure_counts[:, index].sum(), ranks[index]))
        for record in records:
            record.trial = record.trials[best]


def score_trials(sweep: SweepIndex, record: TuningRecord) -> TuningRecord:
    """Returns a copy of `record` with scores and failure counts, or `record` if unfinished."""
    results = {}
    for seed_run in read_sweep_seed_runs(sweep, TUNING, record.env, RETURN_TABLES, record.agent):
        value = Returns.from_seed_run(seed_run).compute_scores(seed_run.budget)[record.score]
        results[seed_run.trial, seed_run.seed] = value, bool(seed_run.failure)
    keys = [(trial, seed) for trial in record.trials for seed in record.seeds]
    if any(key not in results for key in keys):
        return record
    values, failed = zip(*(results[key] for key in keys), strict=True)
    shape = len(record.trials), len(record.seeds)
    table = impute_failures(values, failed).reshape(shape).tolist()
    rows = [[None if np.isnan(x) else x for x in row] for row in table]
    counts = np.reshape(failed, shape).sum(axis=1).tolist()
    return dataclasses.replace(
        record,
        scores=dict(zip(record.trials, rows, strict=True)),
        failure_counts=dict(zip(record.trials, counts, strict=True)),
    )


def check_disjoint_seeds(
    sweep: SweepIndex, record: TuningRecord, reported_seeds: Sequence[int] = ()
) -> None:
    """Raises UsageError if a tuning seed is in `reported_seeds`, or a job already reports it."""
    seeds, key = set(reported_seeds), (REPORTED, record.env, record.agent)
    for job in sweep.entries:
        if (job.stage, job.env, job.agent) == key and job.trials.keys() & record.trials:
            seeds.update(job.seeds)
    if overlap := seeds.intersection(record.seeds):
        raise UsageError(
            f"seed {min(overlap)} would both choose a setting of {record.agent} and report it. "
            "Change first_seed or tuning.first_seed."
        )
