"""Plans a sweep in two rounds: the jobs that can start now, then the trials that tuning chose."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from nsbench.environment import unwrap_env
from nsbench.envs.engine_choice import choose_engine
from nsbench.errors import UsageError
from nsbench.execution.shard_request import ShardRequest
from nsbench.experiments.baselines.jobs import BaselineRequest
from nsbench.experiments.scoring.scales import store_suite_scale
from nsbench.experiments.sweeps import baseline_planning, tuning
from nsbench.experiments.sweeps.job_planning import JobRequest, plan_jobs
from nsbench.experiments.sweeps.plan import Plan
from nsbench.experiments.sweeps.scratch import build_scratch_envs
from nsbench.experiments.sweeps.trial_groups import TrialGroup
from nsbench.experiments.sweeps.trials import TrialSet, build_trial_sets, rebuild_on_mjx
from nsbench.runtime import hardware
from nsbench.storage import sweep_index
from nsbench.storage.stored_sweep import finalize_sweep, keep_previous_results
from nsbench.storage.sweep_index import (
    REPORTED,
    SCRATCH,
    TUNING,
    SweepIndex,
    TuningRecord,
    read_sweep_index,
)
from nsbench.utils.files import report_write_errors


class SweepPlanner:
    """Determines the jobs of a plan that a sweep's directory lacks.

    Attributes:
      trial_sets: one for each scenario and agent.
      sweep_index: the result of `plan_next_round`, which `commit_round` writes.
      engine_reason: why "auto" chose the engine, or "" if the plan names one.
      awaits_tuning: whether another round will follow the last planned one.
      notes: one message for each evaluation or from-scratch job that is omitted.
    """

    def __init__(self, plan: Plan, directory: Path, on_slurm: bool) -> None:
        self.plan, self.awaits_tuning, self._on_slurm = plan, False, on_slurm
        self.notes: list[str] = []
        self.trial_sets = build_trial_sets(plan, self.notes)
        self._baseline_requests: dict[str, BaselineRequest] = {}
        build_on_mjx = functools.cache(functools.partial(rebuild_on_mjx, plan, self.trial_sets))
        gpu_count = plan.cluster.gpus if on_slurm else len(hardware.list_gpus())
        stored, engine, self.engine_reason = read_sweep_index(directory), plan.engine, ""
        if engine == "auto" and stored:
            self.engine_reason = f"the sweep in {directory} was started with it"
        elif engine == "auto":
            engine, self.engine_reason = self._choose_engine(build_on_mjx)
        new_index = SweepIndex(directory.absolute(), engine, gpu_count, plan.bin_steps)
        self.sweep_index = stored or new_index
        self._check_compatible()
        if self.sweep_index.engine == "mjx":
            self.trial_sets = build_on_mjx()
        self._scratch_envs = build_scratch_envs(plan, self.trial_sets, self.notes)

    @property
    def has_changes(self) -> bool:
        """Whether the last planned round differs from the stored index."""
        return self.sweep_index != self._stored_index

    @property
    def is_stale(self) -> bool:
        """Whether the stored index has changed since the last round was planned."""
        return read_sweep_index(self.sweep_index.directory) != self._stored_index

    def plan_next_round(self, excluded_paths: Collection[Path] = ()) -> list[ShardRequest]:
        """Adds the jobs that can start now to `sweep_index`, and writes no file.

        Returns:
          One request for each job of the plan whose directory is not in `excluded_paths`.
        """
        self._stored_index = read_sweep_index(self.sweep_index.directory)
        self.sweep_index = copy.deepcopy(self._stored_index) or self.sweep_index
        self._trace_errors: dict[Path, str] = {}
        requests = []
        for trial_set in self.trial_sets:
            for group in trial_set.groups:
                if trial_set.searched:
                    requests += self._plan_tuning_jobs(trial_set, group)
                else:
                    requests += self._plan_reported_jobs(trial_set, group)
        tuned_sets = [trial_set for trial_set in self.trial_sets if trial_set.searched]
        records = self._update_tuning(tuned_sets)
        self.awaits_tuning = not all(record.scores for record in records)
        for trial_set, record in zip(tuned_sets, records, strict=True):
            if record.trial is not None:
                group = trial_set.select_trial(record.trial)
                requests += self._plan_reported_jobs(trial_set, group)
        self._baseline_plans = self._plan_baselines()
        baselines = [request for x in self._baseline_plans for request in x.shard_requests]
        return [request for request in baselines + requests if request.path not in excluded_paths]

    def commit_round(self, requests: Sequence[ShardRequest]) -> None:
        """Writes the index, and deletes the failure files of `requests`, which are retried.

        Raises:
          UsageError: if the code of a started job has changed. Nothing is written then.
        """
        for request in requests:
            request.check_code()
        directory = self.sweep_index.directory
        with report_write_errors(directory):
            if self._stored_index:  # A sweep on Slurm can finish with no command waiting for it.
                finalize_sweep(self._stored_index, self.sweep_index)
            keep_previous_results(self.sweep_index, self._stored_index)
            self.sweep_index.write_json()
            for path in (directory, *(request.path for request in requests)):
                for file in sweep_index.list_failure_files(directory, path):
                    file.unlink()
            for path, message in self._trace_errors.items():
                sweep_index.record_failure(directory, path, 0, message)
        for baseline_plan in self._baseline_plans:
            baseline_plan.store_available()
        if suite := self.plan.suite:
            for trial_set in {x.env.name: x for x in self.trial_sets}.values():
                store_suite_scale(directory, suite, trial_set.scenario, trial_set.env)

    def _choose_engine(self, build_on_mjx: Callable[[], object]) -> tuple[str, str]:
        if self._on_slurm:
            gpu_count = self.plan.cluster.gpus
            return "mjx" if gpu_count else "mujoco", f"each Slurm task has {gpu_count} GPU(s)"
        tasks = [unwrap_env(x.env).task for x in self.trial_sets]
        run_count = len(self.plan.seeds) * min(x.min_group_size for x in self.trial_sets)
        has_pixels = any(x.env.spec.pixels for x in self.trial_sets)
        return choose_engine(tasks, run_count, has_pixels, build_on_mjx)

    def _check_compatible(self) -> None:
        index, plan = self.sweep_index, self.plan
        has_gpu_jobs = any(record.platform != "cpu" for record in index.entries)
        uses_gpus = index.gpus and (index.engine == "mjx" or has_gpu_jobs)
        if plan.engine not in ("auto", index.engine):
            setup = f"on the engine {index.engine}"
        elif plan.bin_steps != index.bin_steps:
            setup = f"with bin_steps = {index.bin_steps}"
        elif self._on_slurm and uses_gpus and not plan.cluster.gpus:
            setup = "on GPUs"
        elif self._on_slurm and plan.cluster.gpus and not uses_gpus and plan.engine != "mujoco":
            setup = "with no GPU"
        else:
            return
        raise UsageError(
            f"the sweep in {index.directory} was started {setup}. Choose another directory."
        )

    def _plan_baselines(self) -> list[baseline_planning.BaselinePlan]:
        index, requests, plans = self.sweep_index, self._baseline_requests, []
        for name, env in {x.env.name: x.env for x in self.trial_sets}.items():
            steps = self.plan.get_steps(env)
            if seeds := baseline_planning.find_uncovered_seeds(index, name, steps, self.plan.seeds):
                if name not in requests:  # One trace serves all rounds.
                    requests[name] = baseline_planning.make_request(index, env, steps)
                plans.append(baseline_planning.plan_baseline_jobs(index, requests[name], seeds))
        return plans

    def _plan_tuning_jobs(self, trial_set: TrialSet, group: TrialGroup) -> list[ShardRequest]:
        plan, env = self.plan, trial_set.env
        steps = plan.tuning.steps or plan.get_steps(env)
        others = trial_set.trials.keys() - group.trials.keys()
        return self._plan_jobs(
            JobRequest(TUNING, env, group, plan.tuning_seeds, steps, separate_trials=others)
        )

    def _plan_reported_jobs(self, trial_set: TrialSet, group: TrialGroup) -> list[ShardRequest]:
        """Plans the jobs on the reported seeds, followed by their from-scratch jobs."""
        plan, env, is_tuned = self.plan, trial_set.env, bool(trial_set.searched)
        others = () if is_tuned else trial_set.trials.keys() - group.trials.keys()
        base = JobRequest(REPORTED, env, group, plan.seeds, plan.get_steps(env), is_tuned, others)
        requests = self._plan_jobs(dataclasses.replace(base, evaluation=trial_set.evaluation))
        scratch_envs = self._scratch_envs.get((env.name, trial_set.agent), [])
        for scratch_env in scratch_envs:
            steps = plan.get_scratch_steps(trial_set.scenario, env, len(scratch_envs))
            requests += self._plan_jobs(
                dataclasses.replace(
                    base, stage=SCRATCH, env=scratch_env, steps=steps, parent_env=env.name
                )
            )
        return requests

    def _plan_jobs(self, request: JobRequest) -> list[ShardRequest]:
        shard_requests = plan_jobs(self.sweep_index, request, self.plan.shard_width)
        if error := request.group.error:
            self._trace_errors |= {x.path: error for x in shard_requests}
        return shard_requests

    def _update_tuning(self, trial_sets: Sequence[TrialSet]) -> list[TuningRecord]:
        """Replaces the index's tuning record of each of `trial_sets`, and returns the new ones."""
        index, plan = self.sweep_index, self.plan
        records = [trial_set.make_tuning_record(plan) for trial_set in trial_sets]
        keys = {(record.env, record.agent) for record in records}
        others = [other for other in index.choices if (other.env, other.agent) not in keys]
        for other in others:
            tuning.check_disjoint_seeds(index, other)
            if other.shared and any(record.agent == other.agent for record in records):
                raise UsageError(
                    f"the tuning of {other.agent} in {index.directory} is shared with {other.env}. "
                    "Include that scenario, or choose another directory."
                )
        index.choices = sorted(others + records, key=lambda record: (record.env, record.agent))
        groups = collections.defaultdict(list)
        for record in records:
            tuning.check_disjoint_seeds(index, record, plan.seeds)
            groups[record.agent, None if record.shared else record.env].append(record)
        for group in groups.values():
            tuning.choose_trials(index, group)
        return records
