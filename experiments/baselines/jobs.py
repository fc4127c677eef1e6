"""Computes baselines as ordinary jobs, for the seeds that no directory or cache has yet."""

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from nsbench.agents.baselines import Random
from nsbench.analysis import scores
from nsbench.analysis.seed_reader import read_seed_runs
from nsbench.environment import Environment
from nsbench.errors import RunError
from nsbench.execution.executor import FailureCallback, run_requests
from nsbench.execution.job_manifest import build_manifest
from nsbench.execution.listeners import RunListener
from nsbench.execution.progress import ProgressDisplay
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.baselines import cache, estimation, storage
from nsbench.experiments.baselines.sampled_env import SampledEnv, choose_design, is_cheap
from nsbench.experiments.baselines.storage import BASELINE_NAMES, Baselines, SeedKey
from nsbench.runtime import hardware
from nsbench.runtime.fingerprint import has_user_callback
from nsbench.runtime.job import BIN_STEPS, Job
from nsbench.runtime.program import Program
from nsbench.settings import Settings
from nsbench.storage.compatibility import get_scenario_identity, hash_json
from nsbench.storage.manifest import Manifest
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.sweep_index import BASELINES
from nsbench.utils import files

# The total steps that a shard takes in a few seconds, which is the time to start a worker.
_SHARD_STEPS, _CHEAP_SHARD_STEPS = 100_000, 10_000_000
_MAX_CPU_BATCH_SIZE = 256


@dataclasses.dataclass(frozen=True)
class _Settings(Settings):
    is_random: float = 1.0  # A float, so that both baselines share one compiled program.


TRIALS = {name: _Settings(float(name == "random")) for name in BASELINE_NAMES}


class BaselineAgent(Random):
    """Takes the actions of `random` or of `zero`, and carries the request that its job serves."""

    def __init__(self, request: "BaselineRequest") -> None:
        super().__init__(request.env.spec, TRIALS["random"])
        self.name, self.request = BASELINES, request

    def init(self, key: jax.Array, settings: _Settings) -> Any:
        return settings

    def act(self, state: Any, obs: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        _, action = super().act(state, obs, key)
        return state, jnp.where(state.is_random > 0, action, 0)


class BaselineRequest:
    """The baselines for runs of `steps` steps in `env`, which are stored in `directory`.

    Attributes:
      design: the sample, or None if the baselines run at full length.
      manifest: the manifest of a full-length job for one seed. It identifies the environment.
      env_hash: a hash of the environment's definition, files, code and compiled model.
    """

    def __init__(
        self,
        directory: Path,
        env: Environment,
        steps: int,
        bin_steps: int,
        platform: str,
        draw_index: int = 0,
    ) -> None:
        self.directory, self.env, self.steps = directory.absolute(), env, steps
        self._platform, self._draw_index = platform, draw_index
        # The returns of episodes do not depend on the bins, so any `bin_steps` can share them.
        has_episodes = env.spec.horizon and env.spec.horizon <= steps
        self._bin_steps = BIN_STEPS if has_episodes else bin_steps
        self.design = choose_design(env, steps)

        job = Job(env, BaselineAgent(self), TRIALS, [0], steps)
        program = Program(job, 1, platform)
        manifest = build_manifest(job, 1, platform, None, env.sources)
        self._env_code = program.env_code
        self.manifest = dataclasses.replace(manifest, env_code=self._env_code)
        definition = manifest.spec, get_scenario_identity(manifest), env.engine
        self.env_hash = hash_json(definition, self._env_code, manifest.physics_code)
        # No hash covers all inputs of a user's callback, or a C model outside the task's wrappers.
        has_unhashed_model = env.engine == "mujoco" and not manifest.physics_code
        self._cache_key = None
        if not (has_unhashed_model or calls_user_python(program)):
            software = manifest.versions, cache.hash_package_source(), program.code
            self._cache_key = hash_json(self.env_hash, steps, self._bin_steps, platform, software)

    @classmethod
    def from_manifest(cls, directory: Path, env: Environment, run: Manifest) -> Self:
        """Returns the request for the baselines of `run`, whose environment is `env`."""
        return cls(directory, env, run.steps, run.bin_steps, run.platform, run.draw_index)

    @property
    def job_steps(self) -> int:
        """The number of steps that a job simulates for each seed."""
        return self.design.sample_steps if self.design else self.steps

    def read_stored(self) -> Baselines:
        """Returns the baselines in `directory` that match the environment and `steps`."""
        return {
            key: baseline
            for file in storage.read_baseline_files(self.directory, self.env.name)
            if (file.env_hash, file.steps) == (self.env_hash, self.steps)
            for key, baseline in file.baselines.items()
        }

    def read_cached(self, seeds: Iterable[int]) -> Baselines:
        """Returns the cached baselines of each of `seeds` that has both `random` and `zero`."""
        cached, seeds = cache.read_cached_baselines(self._cache_key), set(seeds)
        complete = seeds.difference(self.find_missing_seeds(cached, seeds))
        return {key: cached[key] for seed in complete for key in self._list_keys(seed)}

    def find_missing_seeds(self, baselines: Baselines, seeds: Iterable[int]) -> list[int]:
        """Returns each of `seeds` for which `baselines` lacks `random` or `zero`."""
        return [seed for seed in seeds if any(k not in baselines for k in self._list_keys(seed))]

    def store_baselines(self, baselines: Baselines) -> None:
        """Writes `baselines` to a new file in `directory`, unless they are empty."""
        if baselines:
            storage.BaselineFile(
                self.env.name, self.steps, self._env_code, self.env_hash, baselines
            ).write_to(self.directory)

    def estimate_cost(self, seed_count: int) -> float:
        """Returns the work for `seed_count` seeds, in units of a few seconds on one core."""
        unit_steps = _CHEAP_SHARD_STEPS if is_cheap(self.env) else _SHARD_STEPS
        return len(TRIALS) * seed_count * self.job_steps / unit_steps

    def choose_batch_size(self, seed_count: int, gpu_count: int) -> int:
        """Returns a batch size with which a small job does not start a worker for each seed."""
        run_count = len(TRIALS) * seed_count
        default_size = hardware.choose_shard_width(run_count, gpu_count, lambda: 0)
        min_size = min(int(len(TRIALS) / self.estimate_cost(1)), _MAX_CPU_BATCH_SIZE)
        return hardware.balance_batch_size(run_count, max(default_size, min_size, len(TRIALS)))

    def make_shard_request(self, path: Path, seeds: Sequence[int], batch_size: int) -> ShardRequest:
        """Returns a request for all shards of a job in `path` that computes `seeds`."""
        env = SampledEnv(self.env, self.design) if self.design else self.env
        agent, steps = BaselineAgent(self), self.job_steps
        job = Job(env, agent, TRIALS, seeds, steps, self._bin_steps, (0, 0), self._draw_index)
        shards = range(math.ceil(len(job.seed_keys) / batch_size))
        return ShardRequest(job, path, batch_size, self._platform, shards, needs_probe=False)

    def collect_results(self, path: Path, shards: Iterable[int] | None = None) -> None:
        """Stores and caches the finished seeds of the job in `path`, or of its `shards`."""
        if not (run := StoredRun.open(path)):
            return
        points, baselines = scores.get_curve_points(run.manifest, self.steps), {}
        for shard in range(len(run.manifest.shards)) if shards is None else shards:
            for seed_run in read_seed_runs(run, shard, scores.RETURN_TABLES):
                key = seed_run.trial, SeedKey(self._draw_index, seed_run.seed)
                if seed_run.ended and self.design:
                    baselines[key] = estimation.summarize_sample(seed_run, self.design, points)
                elif seed_run.ended:
                    baselines[key] = estimation.summarize_full_run(seed_run, points)
        self.store_baselines(baselines)
        cache.add_cached_baselines(self._cache_key, baselines)

    def _list_keys(self, seed: int) -> list[tuple[str, SeedKey]]:
        return [(name, SeedKey(self._draw_index, seed)) for name in BASELINE_NAMES]


def calls_user_python(program: Program) -> bool:
    """Returns whether any function of `program` has a host callback that a user defines."""
    functions = [program.init_agents, *(f for x in program.stages for f in (x.init, x.chunk))]
    return any(has_user_callback(function.jaxpr) for function in functions)


def run_baseline_requests(
    requests: Sequence[ShardRequest],
    worker_limit: int | None,
    listeners: Sequence[RunListener],
    on_failure: FailureCallback,
    is_stopping: Callable[[], bool] = lambda: False,
) -> None:
    """Calls `run_requests`, and then stores the results of each request's shards."""
    run_requests(requests, worker_limit, listeners, on_failure, is_stopping)
    for request in requests:
        assert isinstance(request.job.agent, BaselineAgent)
        request.job.agent.request.collect_results(request.path, request.shards)


def compute_run_baselines(run: StoredRun, env: Environment, worker_limit: int | None) -> Baselines:
    """Returns the baselines for all seeds of `run`, and stores them in its directory."""
    request = BaselineRequest.from_manifest(run.directory, env, run.manifest)
    listeners = [ProgressDisplay(BASELINES)]
    return compute_baselines(request, run.manifest.seeds, worker_limit, listeners)


def compute_baselines(
    request: BaselineRequest,
    seeds: Sequence[int],
    worker_limit: int | None,
    listeners: Sequence[RunListener],
) -> Baselines:
    """Adds the missing baselines of `seeds` to the request's directory.

    Args:
      request: the environment, the length and the directory.
      seeds: the seeds that need baselines. The cache supplies them where it can.
      worker_limit: the maximum number of worker processes, or None for the default.
      listeners: receive the progress of the job.

    Returns:
      All baselines that the directory has for `request`.

    Raises:
      RunError: if the job fails.
    """
    missing = request.find_missing_seeds(request.read_stored(), seeds)
    request.store_baselines(request.read_cached(missing))
    jobs_directory = request.directory / BASELINES / "jobs"
    if missing := request.find_missing_seeds(request.read_stored(), seeds):
        gpu_count = 0 if request.manifest.platform == "cpu" else len(hardware.list_gpus())
        batch_size = request.choose_batch_size(len(missing), gpu_count)
        # An interrupted job is resumed only by a command that would start the same one.
        software = request.manifest.versions, cache.hash_package_source()
        name = hash_json(request.env_hash, request.steps, missing, batch_size, software)[:12]
        shard_request = request.make_shard_request(jobs_directory / name, missing, batch_size)
        if len(shard_request.shards) == 1:
            worker_limit = 0
        errors = []
        run_baseline_requests(
            [shard_request], worker_limit, listeners, lambda _, __, error: errors.append(error)
        )
        if errors:
            raise RunError(f"the baselines of {request.env.name} failed: {errors[0]}")
    if jobs_directory.exists():
        with files.report_write_errors(request.directory):
            shutil.rmtree(jobs_directory)
    return request.read_stored()
