"""Adds jobs to a sweep's index for the (trial, seed) pairs that it lacks."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from nsbench.agent import Agent
from nsbench.environment import Environment
from nsbench.errors import UsageError
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.sweeps.evaluation import EvaluationOptions
from nsbench.experiments.sweeps.trial_groups import TrialGroup
from nsbench.runtime import hardware
from nsbench.runtime.job import MAX_SEEDS, Job
from nsbench.settings import flatten_settings, override_settings
from nsbench.storage.manifest import read_manifest
from nsbench.storage.sweep_index import REPORTED, JobRecord, SweepIndex
from nsbench.utils.files import make_slug


@dataclasses.dataclass(frozen=True)
class JobRequest:
    """A request to run each trial of `group` on each of `seeds`.

    Attributes:
      tuned: whether tuning chose the trial.
      separate_trials: the labels of the agent's trials that need another program than `group`.
      evaluation: the evaluations and checkpoints of the jobs. By default they have none.
      parent_env: for a from-scratch job, the name of the scenario of which `env` is one regime.
    """

    stage: str
    env: Environment
    group: TrialGroup
    seeds: Sequence[int]
    steps: int
    tuned: bool = False
    separate_trials: Collection[str] = ()
    evaluation: EvaluationOptions = EvaluationOptions()
    parent_env: str | None = None

    @property
    def agent(self) -> Agent:
        """The agent from which the program is traced."""
        return next(iter(self.group.trials.values()))


def plan_jobs(
    sweep: SweepIndex, request: JobRequest, max_batch_size: int | None
) -> list[ShardRequest]:
    """Appends jobs to `sweep` for the (trial, seed) pairs of `request` that it lacks.

    Args:
      sweep: the index, which is modified in memory. No file is written.
      request: the trials, seeds and steps. Existing jobs of these trials also get its `steps`.
      max_batch_size: the maximum number of seed runs in a new shard, or None for the default.

    Returns:
      One request for each new or existing job of these trials.
    """
    trials, key = request.group.trials, (request.stage, request.env.name, request.agent.name)
    records = [x for x in sweep.entries if (x.stage, x.env, x.agent) == key]
    _remove_separate_trials(sweep, records, request)
    records = _select_related_jobs(records, set(trials))
    planned_seeds: dict[str, set[int]] = collections.defaultdict(set)
    for record in records:
        record.steps, record.tuned = request.steps, record.tuned and request.tuned
        for label, floats in record.trials.items():
            planned_seeds[label].update(record.seeds)
            if label in trials and floats != _get_float_settings(trials[label]):
                raise UsageError(
                    f"{sweep.directory} contains the trial {label} of {record.agent} with other "
                    "settings: the agent's defaults have changed since. Choose another directory."
                )
    labels_by_seeds = collections.defaultdict(list)
    for label in trials:
        if seeds := tuple(seed for seed in request.seeds if seed not in planned_seeds[label]):
            labels_by_seeds[seeds].append(label)
    for seeds, labels in labels_by_seeds.items():
        records.append(_make_job_record(sweep, request, labels, seeds, max_batch_size))
        sweep.entries.append(records[-1])
    return [_make_shard_request(sweep, record, records, request) for record in records]


def get_gpu_count(sweep: SweepIndex, env: Environment) -> int:
    """Returns the number of GPUs for jobs in `env`. Pure JAX tasks follow the sweep's engine."""
    return sweep.gpus if "mjx" in (env.engine, sweep.engine) else 0


def make_job_name(sweep: SweepIndex, stage: str, env: Environment, suffix: str) -> str:
    """Returns the directory of the next job of `sweep`, relative to the sweep's directory."""
    return f"{stage}/{len(sweep.entries):03d}-{make_slug(env.name)}-{make_slug(suffix)}"


def _remove_separate_trials(
    sweep: SweepIndex, records: Sequence[JobRecord], request: JobRequest
) -> None:
    """Splits a job that an earlier command planned for trials which now need several programs."""
    for record in records:
        shared = record.trials.keys() & request.group.trials.keys()
        if shared and (separate := record.trials.keys() & request.separate_trials):
            if read_manifest(path := sweep.directory / record.path):
                raise UsageError(
                    f"{path} runs the trials {min(shared)} and {min(separate)} in one program, but "
                    f"{record.agent} now traces different code for them. Choose another directory."
                )
            record.trials = {k: x for k, x in record.trials.items() if k not in separate}


def _select_related_jobs(records: Sequence[JobRecord], labels: set[str]) -> list[JobRecord]:
    """Returns the jobs of `labels`, and transitively of the trials that share a job with them."""
    related = [record for record in records if not labels.isdisjoint(record.trials)]
    all_labels = labels.union(*(record.trials for record in related))
    return related if all_labels == labels else _select_related_jobs(records, all_labels)


def _make_job_record(
    sweep: SweepIndex,
    request: JobRequest,
    labels: Sequence[str],
    seeds: Sequence[int],
    max_batch_size: int | None,
) -> JobRecord:
    env, agent, group = request.env, request.agent.name, request.group
    if (run_count := len(labels) * len(seeds)) > MAX_SEEDS:
        raise UsageError(
            f"{agent} on {env.name} has {run_count:,} seed runs. The limit is {MAX_SEEDS:,}."
        )
    gpu_count = get_gpu_count(sweep, env)
    if max_batch_size:
        batch_size = hardware.balance_batch_size(run_count, max_batch_size)
    else:
        batch_size = hardware.choose_shard_width(run_count, gpu_count, lambda: group.state_bytes)
    return JobRecord(
        path=make_job_name(sweep, request.stage, env, agent),
        env=env.name,
        agent=agent,
        trials={label: _get_float_settings(group.trials[label]) for label in labels},
        seeds=list(seeds),
        steps=request.steps,
        platform="gpu" if gpu_count else "cpu",
        width=batch_size,
        tuned=request.tuned,
        parent_env=request.parent_env,
    )


def _get_float_settings(agent: Agent) -> dict[str, float]:
    return {name: x for name, x in flatten_settings(agent.settings).items() if isinstance(x, float)}


def _make_shard_request(
    sweep: SweepIndex, record: JobRecord, related: Sequence[JobRecord], request: JobRequest
) -> ShardRequest:
    agent, agents = request.agent, request.group.trials
    trials = {
        label: agents[label].settings if label in agents else override_settings(agent.settings, x)
        for label, x in record.trials.items()
    }
    trace = None if record.stage == REPORTED else (0, 0)
    job = Job(request.env, agent, trials, record.seeds, record.steps, sweep.bin_steps, trace)
    siblings = [sweep.directory / other.path for other in related if other is not record]
    path, shards = sweep.directory / record.path, range(record.shard_count)
    if request.group.error:
        return ShardRequest(job, path, record.width, record.platform, (), siblings)
    job, needs_probe = request.evaluation.apply_to(job, read_manifest(path)), not record.parent_env
    shard_request = ShardRequest(
        job, path, record.width, record.platform, shards, siblings, needs_probe=needs_probe
    )
    shard_request.check_stored_runs(shard_request.build_manifest()[0])
    return shard_request.without_finished_shards()
