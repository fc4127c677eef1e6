"""Plans the baseline jobs of a sweep."""

import collections
import dataclasses
from collections.abc import Collection

from nsbench.environment import Environment
from nsbench.errors import UsageError, describe_error
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.baselines.jobs import TRIALS, BaselineRequest
from nsbench.experiments.baselines.storage import BASELINE_NAMES, Baselines, read_baseline_files
from nsbench.experiments.sweeps.job_planning import get_gpu_count, make_job_name
from nsbench.settings import flatten_settings
from nsbench.storage.sweep_index import BASELINES, JobRecord, SweepIndex


@dataclasses.dataclass(frozen=True)
class BaselinePlan:
    """The sources of the baselines that a sweep's directory lacks for one scenario.

    Attributes:
      cached: the baselines to copy from the cache.
      shard_requests: the jobs that compute the others.
    """

    request: BaselineRequest
    cached: Baselines
    shard_requests: list[ShardRequest]

    def store_available(self) -> None:
        """Stores the cached baselines, and those that an interrupted command did not collect."""
        self.request.store_baselines(self.cached)
        for shard_request in self.shard_requests:
            self.request.collect_results(shard_request.path)


def find_uncovered_seeds(
    sweep: SweepIndex, env: str, steps: int, planned_seeds: Collection[int]
) -> list[int]:
    """Returns the reported seeds on which `random` and `zero` are not both among the agents."""
    seeds: dict[str, set[int]] = collections.defaultdict(set)
    for record in sweep.list_reported_jobs():
        if (record.env, record.steps) == (env, steps):
            seeds[record.agent].update(record.seeds)
    covered = set.intersection(*(seeds[name] for name in BASELINE_NAMES))
    return sorted(set(planned_seeds).union(*seeds.values()) - covered)


def make_request(sweep: SweepIndex, env: Environment, steps: int) -> BaselineRequest:
    """Returns the request for the baselines of runs of `steps` steps in `env`.

    Raises:
      UsageError: if `env` does not trace, or `sweep` has another environment with its name.
    """
    platform = "gpu" if get_gpu_count(sweep, env) else "cpu"
    try:
        request = BaselineRequest(sweep.directory, env, steps, sweep.bin_steps, platform)
    except Exception as error:
        cause = describe_error(error).splitlines()[0]
        raise UsageError(f"the scenario {env.name} does not trace: {cause}") from error
    if any(x.env_hash != request.env_hash for x in read_baseline_files(sweep.directory, env.name)):
        raise UsageError(
            f"{sweep.directory} contains results of {env.name}, whose code or definition has "
            "changed since. Choose another directory."
        )
    return request


def plan_baseline_jobs(
    sweep: SweepIndex, request: BaselineRequest, seeds: Collection[int]
) -> BaselinePlan:
    """Appends a job to `sweep` for each of `seeds` that no file, cache entry or job covers."""
    env, stored = request.env, request.read_stored()
    key = BASELINES, env.name, request.steps
    records = [x for x in sweep.entries if (x.stage, x.env, x.budget) == key]
    planned = {seed for record in records for seed in record.seeds}
    unplanned = [seed for seed in request.find_missing_seeds(stored, seeds) if seed not in planned]
    cached = request.read_cached(unplanned)
    if missing := request.find_missing_seeds(cached, unplanned):
        gpu_count = get_gpu_count(sweep, env)
        record = JobRecord(
            path=make_job_name(sweep, BASELINES, env, str(request.steps)),
            env=env.name,
            agent=BASELINES,
            trials={name: flatten_settings(settings) for name, settings in TRIALS.items()},
            seeds=missing,
            steps=request.job_steps,
            platform="gpu" if gpu_count else "cpu",
            width=request.choose_batch_size(len(missing), gpu_count),
            budget=request.steps,
        )
        records.append(record)
        sweep.entries.append(record)
    shard_requests = []
    for record in records:
        path = sweep.directory / record.path
        if request.find_missing_seeds(stored, record.seeds) or not path.exists():
            shard_request = request.make_shard_request(path, record.seeds, record.width)
            shard_requests.append(shard_request.without_finished_shards())
    return BaselinePlan(request, cached, shard_requests)
