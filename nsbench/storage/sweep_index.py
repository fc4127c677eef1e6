"""`sweep.json`: the jobs of a sweep, and the trials that its tuning has chosen."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from nsbench.storage.manifest import MANIFEST_NAME
from nsbench.storage.schema import FORMAT_VERSION
from nsbench.utils import files
from nsbench.utils.locks import LOCK_NAME

SWEEP_INDEX_NAME = "sweep.json"
FAILURE_DIRECTORY = "failures"
_KIND = "nsbench sweep"

REPORTED, TUNING, BASELINES = "runs", "tuning", "baselines"  # The stages, and their directories.
SCRATCH = "scratch"  # The stage that learns each regime from scratch, for forward transfer.
FORMAT_1_BASELINES = "yardsticks"  # The baseline stage of format 1, which is only read.
FIRST_REPORTED_SEED = 100  # By default, lower seeds are reserved for tuning.


@dataclasses.dataclass
class JobRecord:
    """One job, which runs each of its trials on each of its seeds.

    Attributes:
      path: the directory of its run, relative to that of the sweep.
      trials: the float settings of each trial, by label. All other settings are shared.
      steps: the requested steps per seed. An extension changes it.
      width: the number of seed runs in a shard.
      tuned: whether the job exists only because tuning chose its trial.
      budget: for baselines, the steps of the runs that they serve. A sample has fewer `steps`.
      parent_env: for a from-scratch job, the scenario that has the regime on which it trains.
    """

    path: str
    env: str
    agent: str
    trials: dict[str, dict[str, float]]
    seeds: list[int]
    steps: int
    platform: str
    width: int
    tuned: bool = False
    budget: int | None = None
    parent_env: str | None = None

    @property
    def stage(self) -> str:
        return self.path.partition("/")[0]

    @property
    def seed_run_count(self) -> int:
        return len(self.trials) * len(self.seeds)

    @property
    def shard_count(self) -> int:
        return math.ceil(self.seed_run_count / self.width)


@dataclasses.dataclass
class TuningRecord:
    """The tuning of one agent on one scenario.

    Attributes:
      trials: the labels of the candidate trials.
      searched: the names of the settings that differ among the trials.
      seeds: the seeds on which the trials are scored.
      shared: whether the agent gets the same trial on all scenarios.
      scores: by trial, one score for each of `seeds`. It is empty until all have finished.
      failure_counts: by trial, the number of its seeds that failed. Format 1 has none.
      trial: the label of the chosen trial.
    """

    env: str
    agent: str
    trials: list[str]
    searched: list[str]
    seeds: list[int]
    steps: int
    score: str
    shared: bool
    scores: dict[str, list[float | None]] = dataclasses.field(default_factory=dict)
    trial: str | None = None
    failure_counts: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        """Whether all seeds have run, and their failures leave no trial to choose."""
        return bool(self.scores) and self.trial is None


@dataclasses.dataclass
class SweepIndex:
    """The requested jobs of a sweep. Their progress is stored in their run directories.

    Attributes:
      engine: "mujoco" or "mjx", for the tasks that support both.
      gpus: the number of GPUs among which the shards of a job are divided.
      entries: the jobs, in the order in which they were added.
      choices: the tuning of each agent on each scenario.
      previous: the index that reports use until an extension has finished.
    """

    directory: Path
    engine: str
    gpus: int
    bin_steps: int
    entries: list[JobRecord] = dataclasses.field(default_factory=list)
    choices: list[TuningRecord] = dataclasses.field(default_factory=list)
    previous: "SweepIndex | None" = None

    def list_current_jobs(self) -> list[JobRecord]:
        """Returns all jobs except those of trials and baselines that are no longer used."""
        chosen = {(choice.env, choice.agent, choice.trial) for choice in self.choices}
        envs_in_tuning = {choice.env for choice in self.choices if not choice.scores}
        budgets = {(job.env, job.steps) for job in self.entries if job.stage == REPORTED}

        def is_current(job: JobRecord) -> bool:
            if job.stage == BASELINES:
                return (job.env, job.budget) in budgets or job.env in envs_in_tuning
            if job.tuned:
                env = job.parent_env or job.env
                return any((env, job.agent, trial) in chosen for trial in job.trials)
            return job.stage != FORMAT_1_BASELINES

        return list(filter(is_current, self.entries))

    def list_reported_jobs(self) -> list[JobRecord]:
        """Returns the current jobs whose results `load` and `report` show."""
        return [job for job in self.list_current_jobs() if job.stage == REPORTED]

    def count_trials(self, choice: TuningRecord) -> int:
        """Returns the number of trials tuned for `choice`, including those of earlier searches."""
        key = TUNING, choice.env, choice.agent
        jobs = [job for job in self.entries if (job.stage, job.env, job.agent) == key]
        return len({trial for job in jobs for trial in job.trials})

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"previous": self.previous and self.previous.to_json()}
        del fields["directory"]
        return {"kind": _KIND, "format_version": FORMAT_VERSION, **fields}

    def write_json(self) -> None:
        """Atomically replaces `sweep.json`."""
        files.write_json(self.directory / SWEEP_INDEX_NAME, self.to_json())


def list_failure_files(sweep: Path, run: Path) -> list[Path]:
    """Returns the files with the error messages of the last attempt, one per failed shard.

    Args:
      sweep: the directory of the sweep.
      run: the directory of one of its runs, or `sweep` for the task that chooses the trials.
    """
    return sorted((sweep / FAILURE_DIRECTORY / run.relative_to(sweep)).glob("*.txt"))


def record_failure(sweep: Path, run: Path, shard: int, message: str) -> None:
    """Stores the error `message` of a shard, for `list_failure_files`."""
    with files.open_atomic(
        sweep / FAILURE_DIRECTORY / run.relative_to(sweep) / f"{shard:05d}.txt"
    ) as file:
        file.write(message.encode(errors="replace") + b"\n")


def read_sweep_index(directory: Path) -> SweepIndex | None:
    """Returns the index in `directory`, or None if it is not the directory of a sweep.

    Raises:
      RunError: if the index is damaged, or is missing although jobs of a sweep exist. Without
        it, tuning runs would be mistaken for reported runs.
    """
    path = directory / SWEEP_INDEX_NAME
    stages = [TUNING, BASELINES, SCRATCH, FORMAT_1_BASELINES]
    if (directory / LOCK_NAME).exists():
        stages.append(REPORTED)
    # The index is written before any job starts, so this order is safe while a sweep starts.
    has_jobs = any(any(directory.glob(f"{x}/[0-9][0-9][0-9]*-*/{MANIFEST_NAME}")) for x in stages)
    data = files.read_index(path, _KIND, FORMAT_VERSION, required=has_jobs)
    with files.report_parse_errors(path):
        return _from_json(directory.absolute(), data) if data else None


def _from_json(directory: Path, data: dict[str, Any]) -> SweepIndex:
    # Format 1 has another key for the first field.
    jobs = [JobRecord(x.pop("path", None) or x.pop("folder"), **x) for x in data["entries"]]
    choices = [TuningRecord(**choice) for choice in data["choices"]]
    previous = _from_json(directory, data["previous"]) if data.get("previous") else None
    engine, gpus, bin_steps = data["engine"], data["gpus"], data["bin_steps"]
    return SweepIndex(directory, engine, gpus, bin_steps, jobs, choices, previous)
