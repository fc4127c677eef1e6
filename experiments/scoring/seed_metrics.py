"""Reads the continual-learning metrics of stored seed runs."""

import collections
from collections.abc import Iterator
from pathlib import Path

from nsbench.analysis import continual
from nsbench.analysis.continual import ContinualMetrics, EvaluationMatrix, TrainingHistory
from nsbench.analysis.scores import RETURN_TABLES, Returns, ScoreScale
from nsbench.analysis.seed_reader import SeedRun, read_seed_runs
from nsbench.context_encoding import drop_state_entries
from nsbench.experiments.scoring.scales import find_sweep_directory
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import SCRATCH, SweepIndex, read_sweep_index

_TABLES = (*RETURN_TABLES, "segments")

_ScratchRuns = dict[tuple[str, int], list[TrainingHistory | None]]


def read_continual_metrics(
    stored: StoredRun, shard: int, scale: ScoreScale | None
) -> dict[tuple[str, int], ContinualMetrics]:
    """Returns the metrics of the seed runs of one shard that have finished without failing.

    Args:
      stored: the run. The result is empty if it has neither evaluations nor from-scratch runs.
      shard: the index of the shard.
      scale: the fixed returns of its scenario, if it has any.

    Returns:
      The metrics by (trial, seed).
    """
    scratch_runs = _read_scratch_runs(stored, shard) if scale else {}
    if not scratch_runs and not stored.manifest.eval_every:
        return {}
    metrics = {}
    for seed_run in read_seed_runs(stored, shard, (*_TABLES, "evaluations"), with_contexts=True):
        if history := _get_history(seed_run):
            key, rows = (seed_run.trial, seed_run.seed), seed_run.rows["evaluations"]
            factors = list_regime_factors(seed_run)
            matrix = EvaluationMatrix.from_rows(rows, factors) if len(rows) else None
            # A mean over only some of the regimes would be another metric.
            histories = scratch_runs.get(key, [])
            complete = [x for x in histories if x] if all(histories) else []
            metrics[key] = continual.compute_metrics(history, matrix, complete, scale)
    return metrics


def read_parent_sweep(run_directory: Path) -> SweepIndex | None:
    """Returns the index of the sweep that has a job in `run_directory`, if there is one."""
    directory = find_sweep_directory(run_directory)
    return read_sweep_index(directory) if directory else None


def _read_scratch_runs(stored: StoredRun, shard: int) -> _ScratchRuns:
    """Returns the from-scratch runs of each seed run. One that has not finished is None."""
    run, scratch_runs = stored.manifest, collections.defaultdict(list)
    if not (sweep := read_parent_sweep(stored.directory)):
        return {}
    keys = {(trial, seed) for trial, seed in run.shards[shard]}
    for job in sweep.entries:
        if (job.stage, job.parent_env, job.agent) != (SCRATCH, run.env, run.agent):
            continue
        shared = {(trial, seed) for trial in job.trials for seed in job.seeds} & keys
        scratch = StoredRun.open(sweep.directory / job.path, job.steps) if shared else None
        histories = dict(_read_histories(scratch, shared)) if scratch else {}
        for key in shared:
            scratch_runs[key].append(histories.get(key))
    return scratch_runs


def _read_histories(
    stored: StoredRun, keys: set[tuple[str, int]]
) -> Iterator[tuple[tuple[str, int], TrainingHistory | None]]:
    for index, shard_keys in enumerate(stored.manifest.shards):
        if not keys.isdisjoint(map(tuple, shard_keys)):
            for seed_run in read_seed_runs(stored, index, _TABLES, with_contexts=True):
                yield (seed_run.trial, seed_run.seed), _get_history(seed_run)


def _get_history(seed_run: SeedRun) -> TrainingHistory | None:
    if not seed_run.ended or seed_run.failure:
        return None
    returns = Returns.from_seed_run(seed_run)
    return TrainingHistory.from_rows(
        seed_run.rows["segments"], list_regime_factors(seed_run), returns
    )


def list_regime_factors(seed_run: SeedRun) -> list[str]:
    """Returns the context columns that identify a regime."""
    return sorted(drop_state_entries(dict.fromkeys(seed_run.factors)))
