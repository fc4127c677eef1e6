"""Reads the runs in some directories, and pools only the seeds that are repeats of each other."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from nsbench.errors import RunError
from nsbench.experiments.baselines.storage import load_baselines, merge_baselines
from nsbench.experiments.formatting import format_seeds
from nsbench.experiments.reports import seed_summary
from nsbench.experiments.reports.curve_scores import rescore_summary
from nsbench.experiments.reports.labels import name_agents, name_scenarios
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults
from nsbench.experiments.reports.options import ReportOptions
from nsbench.experiments.reports.reference import add_reference
from nsbench.experiments.reports.scenario_groups import ScenarioGroup, group_runs
from nsbench.experiments.reports.seed_summary import SeedSummary, summarize_seed_run
from nsbench.experiments.reports.selection import select_and_rename_agents
from nsbench.experiments.scoring.scales import find_scale
from nsbench.experiments.scoring.seed_metrics import read_continual_metrics
from nsbench.experiments.sweeps.job_status import get_run_status, get_sweep_status
from nsbench.storage.compatibility import get_trial_identity, hash_json
from nsbench.storage.discovery import find_results
from nsbench.storage.environment_identity import describe_version_differences
from nsbench.storage.manifest import Manifest
from nsbench.storage.stored_run import StoredRun
from nsbench.storage.stored_sweep import get_reportable_sweep, open_runs
from nsbench.storage.sweep_index import SweepIndex

_THREAD_COUNT = 2  # Reading and sorting release the GIL, and each thread costs memory.


class _Source(NamedTuple):
    """A reported run, its sweep if it has one, and the results that each of its trials joins."""

    stored: StoredRun
    sweep: SweepIndex | None
    results_by_trial: dict[str, AgentResults]


def collect_report_data(
    directories: Sequence[Path], options: ReportOptions, with_reference: bool = False
) -> ReportData:
    """Returns the summaries of all reported seed runs, by scenario and agent.

    Args:
      directories: runs, sweeps, or directories that contain them.
      options: the parameters of the metrics, and the agents to show.
      with_reference: whether to add the reference results. With no directory, all are added.
    """
    report_data = ReportData(options)
    sources = _find_sources(report_data, directories)
    report_data.is_finished = not report_data.notes
    report_data.scenarios = _group_results(sources)
    name_scenarios(report_data.scenarios)
    if with_reference:
        add_reference(report_data, add_scenarios=not directories)
    name_agents(report_data.scenarios)
    select_and_rename_agents(report_data)
    report_data.notes += _set_scales(report_data.scenarios, sources)
    report_data.notes += _read_summaries(report_data, sources)
    report_data.notes += _describe_environments(report_data.scenarios)
    report_data.notes += _describe_evaluation_differences(report_data.scenarios, sources)
    return report_data


def _find_sources(report_data: ReportData, directories: Sequence[Path]) -> list[_Source]:
    """Returns the runs to report. Adds the sweeps and notes on unfinished jobs to `report_data`."""
    requested_sweeps: dict[Path, SweepIndex] = {}
    requested_runs: dict[Path, StoredRun] = {}
    for found_sweeps, found_runs in map(find_results, directories):
        requested_sweeps |= {sweep.directory.resolve(): sweep for sweep in found_sweeps}
        requested_runs |= {run.directory.resolve(): run for run in found_runs}
    sources, standalone_runs, extension_notes = [], [], []
    for requested_sweep in requested_sweeps.values():
        report_data.sweeps.append(sweep := get_reportable_sweep(requested_sweep))
        for run in open_runs(sweep, sweep.list_reported_jobs()):
            # An extension keeps no results at the previous length of a run that had not finished.
            length = run.manifest.length
            if sweep is requested_sweep or all(shard.position == length for shard in run.shards):
                sources.append(_Source(run, sweep, {}))
                requested_runs.pop(run.directory.resolve(), None)
        if sweep is not requested_sweep:
            extension_notes.append(
                f"Unfinished: the extension of {os.path.relpath(sweep.directory)}. This report "
                "shows the sweep as it was before."
            )
    for requested_run in requested_runs.values():
        standalone_runs.append(run := requested_run.get_finished_run() or requested_run)
        if run is not requested_run:
            extension_notes.append(
                f"Unfinished: the extension of {os.path.relpath(run.directory)} to "
                f"{requested_run.manifest.steps:,} steps. This report shows its first "
                f"{run.manifest.steps:,}."
            )
    report_data.notes += _describe_unfinished_jobs(report_data.sweeps, standalone_runs)
    report_data.notes += extension_notes
    return sources + [_Source(run, None, {}) for run in standalone_runs]


def _describe_unfinished_jobs(
    sweeps: Sequence[SweepIndex], runs: Sequence[StoredRun]
) -> Iterator[str]:
    jobs = [job for sweep in sweeps for job in get_sweep_status(sweep, is_active=False)]
    jobs += [get_run_status(run, os.path.relpath(run.directory)) for run in runs]
    unstarted = collections.defaultdict(list)
    for job in jobs:
        seeds = format_seeds(job.seeds)
        label = f"{job.agent} on {job.env}, seeds {seeds} ({job.name})"
        if job.errors:
            yield f"Failed: {label}: {job.errors[0]}"
        elif not job.progress:
            unstarted[job.agent, seeds].append(job.env)
        elif job.state != "done":
            yield f"Unfinished: {label} has {int(100 * job.progress)}% of its steps."
    for (agent, seeds), envs in unstarted.items():
        yield f"Missing: {agent}, seeds {seeds}, on {', '.join(dict.fromkeys(envs))}."
    for tuning in (tuning for sweep in sweeps for tuning in sweep.choices):
        if tuning.has_failed:
            yield f"Failed: every trial of {tuning.agent} on {tuning.env} failed in tuning."
        elif not tuning.trial:
            yield f"Missing: the tuning of {tuning.agent} on {tuning.env} has not finished."


def _group_results(sources: Sequence[_Source]) -> list[ScenarioResults]:
    """Returns the scenarios, with no summaries yet. Fills each source's `results_by_trial`."""
    scenarios: dict[ScenarioGroup, ScenarioResults] = {}
    results_by_key: dict[str, AgentResults] = {}
    groups = group_runs([source.stored for source in sources])
    for (stored, sweep, results_by_trial), group in zip(sources, groups, strict=True):
        run = stored.manifest
        scenario = scenarios.setdefault(group, ScenarioResults(run.env, group, run))
        merge_baselines(scenario.baselines, load_baselines(stored.directory, run, sweep))
        for trial in run.settings:
            key = hash_json(group.key, run.agent, *_get_pooling_identity(run, trial))
            if key not in results_by_key:
                results_by_key[key] = AgentResults(run.agent, key, run, trial)
                scenario.agents.append(results_by_key[key])
            results = results_by_trial[trial] = results_by_key[key]
            results.seeds.update(run.seeds)
            if sweep:
                _add_sweep_details(results, sweep, trial)
    return list(scenarios.values())


def _get_pooling_identity(run: Manifest, trial: str) -> list[object]:
    """An external agent's code is unknown, so its declarations must be equal instead."""
    declarations = [run.privileges, run.pretraining_steps] if run.external else []
    return [get_trial_identity(run, trial), *declarations]


def _add_sweep_details(results: AgentResults, sweep: SweepIndex, trial: str) -> None:
    """Adds the tuned settings, and the seeds of the jobs that have not started."""
    key = results.run.env, results.agent
    for tuning in sweep.choices:
        if (tuning.env, tuning.agent) == key and tuning.trial == trial:
            results.searched = tuning.searched
    for job in sweep.list_reported_jobs():
        if (job.env, job.agent) == key and trial in job.trials:
            results.seeds.update(job.seeds)


def _set_scales(scenarios: Sequence[ScenarioResults], sources: Sequence[_Source]) -> Iterator[str]:
    """Sets the fixed returns of each scenario. Yields a note on those that have none."""
    directories = collections.defaultdict(list)
    for source in sources:
        for results in source.results_by_trial.values():
            directories[results].append(source.stored.directory)
    names_by_reason = collections.defaultdict(list)
    for scenario in scenarios:
        paths = dict.fromkeys(path for results in scenario.agents for path in directories[results])
        if isinstance(scale := find_scale(scenario.group.environments, paths), str):
            names_by_reason[scale].append(scenario.name)
        else:
            scenario.scale = scale
    for reason, names in names_by_reason.items():
        yield f"No score on {', '.join(names)}: {reason}."


def _read_summaries(report_data: ReportData, sources: Sequence[_Source]) -> Iterator[str]:
    """Adds the summary of each seed run to its results. Yields a note on duplicate seeds."""
    scenarios = {x: scenario for scenario in report_data.scenarios for x in scenario.agents}
    options, first_seeds = report_data.options, {x: min(x.seeds) for x in scenarios}

    def read_shard(source: _Source, shard: int) -> Iterator[tuple[AgentResults, int, SeedSummary]]:
        scenario = scenarios[next(iter(source.results_by_trial.values()))]
        continual_metrics = read_continual_metrics(source.stored, shard, scenario.scale)
        for seed_run in seed_summary.read_report_rows(source.stored, shard):
            results, seed = source.results_by_trial[seed_run.trial], seed_run.seed
            is_first = seed == first_seeds[results]
            summary = summarize_seed_run(seed_run, scenario.points, options, is_first)
            if metrics := continual_metrics.get((seed_run.trial, seed)):
                summary.numbers.update(metrics._asdict())
            if scenario.reference_points is not None:
                summary = rescore_summary(summary, scenario.reference_points)
            yield results, seed, summary

    def read_with_retry(task: tuple[_Source, int]) -> list[tuple[AgentResults, int, SeedSummary]]:
        try:
            return list(read_shard(*task))
        except RunError:  # A shard replaces its files when it finishes.
            return list(read_shard(*task))

    tasks = [(source, i) for source in sources for i in range(len(source.stored.manifest.shards))]
    duplicates = collections.defaultdict(set)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for results, seed, summary in itertools.chain(*pool.map(read_with_retry, tasks)):
            if other := results.summaries.get(seed):
                duplicates[f"{results.agent} on {results.run.env}"].add(seed)
                summary = max(other, summary, key=lambda x: (x.ended, x.steps, bool(x.evaluations)))
            results.summaries[seed] = summary
    for label, seeds in duplicates.items():
        yield f"Counted once: {label} has seeds {format_seeds(seeds)} twice."


def _describe_environments(scenarios: Sequence[ScenarioResults]) -> Iterator[str]:
    """Yields a note for each pair of scenarios with one definition, and one on library versions."""
    for first, second in itertools.combinations(scenarios, 2):
        if first.group.definition_key == second.group.definition_key:
            reason = first.group.find_difference(second.group.environments) or "their probes differ"
            yield f"Not compared: {first.name} and {second.name}, because {reason}."
    runs = (results.run for scenario in scenarios for results in scenario.agents)
    if versions := describe_version_differences(runs):
        yield (
            f"These runs were made with {versions}. They share a scenario only where their probes "
            "agree, and they never share a row."
        )


def _describe_evaluation_differences(
    scenarios: Sequence[ScenarioResults], sources: Sequence[_Source]
) -> Iterator[str]:
    """Yields a note for each evaluation option that differs among a scenario's shown runs."""
    for scenario in scenarios:
        names: dict[str, dict[str, dict[str, None]]] = collections.defaultdict(dict)
        for stored, _, results_by_trial in sources:
            run = stored.manifest
            shown = [
                x.name for x in results_by_trial.values() if x.is_shown and x in scenario.agents
            ]
            options = {x: getattr(run, x) for x in ("eval_every", "eval_action", "eval_steps")}
            options |= {x: run.scenario.get(x, "unset") for x in ("eval_contexts", "held_out")}
            for option, value in options.items() if run.eval_every and shown else ():
                names[option].setdefault(str(value), {}).update(dict.fromkeys(shown))
        for option, by_value in names.items():
            if len(by_value) > 1:
                cases = "; ".join(f"{value} for {', '.join(x)}" for value, x in by_value.items())
                yield f"The evaluations on {scenario.name} differ in {option}: {cases}."
