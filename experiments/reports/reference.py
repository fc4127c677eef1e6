"""The reference results in the package: one file of seed summaries for each agent."""

import collections
import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nsbench.analysis.scores import get_curve_points
from nsbench.errors import UsageError
from nsbench.experiments import reference_probes
from nsbench.experiments.baselines import storage
from nsbench.experiments.reports.curve_scores import truncate_summary
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults
from nsbench.experiments.reports.options import ReportOptions
from nsbench.experiments.reports.scenario_groups import ScenarioGroup, hash_definition
from nsbench.experiments.reports.seed_summary import SeedSummary
from nsbench.storage.compatibility import hash_json
from nsbench.storage.environment_identity import StoredEnvironment, find_environment_difference
from nsbench.storage.manifest import Manifest
from nsbench.utils import files

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
OPTIONS = ReportOptions()  # The options with which the summaries were computed.

_CURVE_FIELDS = ("curve", "by_age", "pretraining")
_OMITTED_FIELDS: dict[str, Any] = {
    "diagnostics": {},
    "timeline": None,
    "schedule": None,
    "evaluations": None,
}


class ReferenceEntry(NamedTuple):
    """The reference results of one agent on one scenario."""

    run: Manifest
    trial: str
    baselines: storage.Baselines
    summaries: dict[int, SeedSummary]

    def read_environment(self) -> StoredEnvironment:
        return StoredEnvironment(self.run, reference_probes.load_probe(self.run.env))


def load_reference() -> list[ReferenceEntry]:
    """Returns the entries of all agents."""
    paths = sorted(REFERENCE_DIRECTORY.glob("*.jsonl"))
    return [_decode_entry(row) for path in paths for row in path.read_bytes().splitlines()]


def add_reference(report_data: ReportData, add_scenarios: bool) -> None:
    """Adds the reference agents to each scenario that has the reference's environment.

    If the scenario has fewer steps than the reference, they are truncated to its steps.

    Args:
      report_data: receives the agents, and notes on what was added and omitted.
      add_scenarios: whether to add all scenarios of the reference first.

    Raises:
      UsageError: if no scenario matches, or `skip` or `within` differs from the reference's.
    """
    if (report_data.options.skip, report_data.options.within) != (OPTIONS.skip, OPTIONS.within):
        raise UsageError("the reference results are summaries with the default skip and within.")
    entries = collections.defaultdict(list)
    for entry in load_reference():
        entries[hash_definition(entry.run)].append(entry)
    if add_scenarios:
        for key, (entry, *_) in entries.items():
            group = ScenarioGroup(key, key, [entry.read_environment()])
            report_data.scenarios.append(ScenarioResults(entry.run.env, group, entry.run))
    added, replaced, absent, mismatches = [], collections.defaultdict(list), [], []
    for scenario in report_data.scenarios:
        if not (candidates := _find_entries(scenario, entries)):
            absent.append(f"{scenario.name} with this definition and {scenario.steps:,} steps")
        elif reason := _find_mismatch(scenario, candidates[0]):
            mismatches.append(f"{scenario.name} is not compared with the reference's: {reason}")
        else:
            for entry in candidates:
                results = _add_baselines_and_build_results(scenario, entry)
                if any(map(results.has_same_agent, scenario.agents)):
                    replaced[results.agent].append(entry.run.env)
                else:
                    scenario.agents.append(results)
                    added.append(entry.run)
    if not added and not replaced:
        example = "nsbench sweep --suite=core --agents=YOURS"
        if any(scenario.run.external for scenario in report_data.scenarios):
            example = "pass steps=500_000 to to_gymnasium"
        hint = f"They match the unmodified suite core, up to its quick budget: {example}"
        cause = mismatches[0] if mismatches else hint
        raise UsageError(f"no scenario here has reference results. {cause}.")

    notes = report_data.notes
    if added:
        agents = ", ".join(dict.fromkeys(run.agent for run in added))
        versions = ", ".join(sorted({run.versions["jax"] for run in added}))
        notes.append(
            f"From the reference results: {agents}. They ran on another machine, with jax "
            f"{versions}, so their times are not comparable with yours."
        )
    notes += [f"Your {x} replaces the reference's on {', '.join(y)}." for x, y in replaced.items()]
    notes += [f"No reference results for {description}." for description in absent]
    notes += [f"No reference results: {description}." for description in mismatches]


def _find_entries(
    scenario: ScenarioResults, entries: dict[str, list[ReferenceEntry]]
) -> list[ReferenceEntry]:
    """Returns the entries with the definition of `scenario`, and the least sufficient budget."""
    for steps in sorted({x[0].run.steps for x in entries.values()}):
        key = hash_definition(scenario.run.with_steps(steps))
        if steps >= scenario.steps and key in entries:
            return entries[key]
    return []


def _find_mismatch(scenario: ScenarioResults, entry: ReferenceEntry) -> str | None:
    """Returns why `scenario` cannot be compared with `entry`, which has its definition."""
    if scenario.steps < entry.run.steps:
        size = get_curve_points(entry.run, entry.run.steps)[0]
        if scenario.steps < size:
            return f"it has {scenario.steps:,} steps, and the reference's bins have {size:,}"
        if not entry.run.horizon and any(size % x.run.bin_steps for x in scenario.agents):
            return f"its bin_steps must divide the reference's bins of {size:,} steps"
    return scenario.group.find_difference([entry.read_environment()])


def _add_baselines_and_build_results(
    scenario: ScenarioResults, entry: ReferenceEntry
) -> AgentResults:
    """Adds the baselines of `entry` to `scenario`, and returns its results at those steps."""
    run, trial, baselines, summaries = entry
    key = hash_json(scenario.group.key, run.agent)
    if scenario.steps == run.steps:
        storage.merge_baselines(scenario.baselines, baselines)
        return AgentResults(run.agent, key, run, trial, set(summaries), summaries)
    points = get_curve_points(run, run.steps)
    points = scenario.reference_points = points[points <= scenario.steps]
    for baseline_key, baseline in baselines.items():
        scores = dict.fromkeys(baseline.scores, math.nan)  # They cover the reference's budget.
        scenario.reference_baselines[baseline_key] = baseline._replace(scores=scores)
    summaries = {seed: truncate_summary(x, points, scenario.steps) for seed, x in summaries.items()}
    run = run.with_steps(scenario.steps)
    return AgentResults(run.agent, key, run, trial, set(summaries), summaries, is_truncated=True)


def save_reference(report_data: ReportData) -> list[Path]:
    """Replaces the reference files of the agents in `report_data`, and returns their paths."""
    if not report_data.is_finished:
        raise UsageError(f"only finished runs can be a reference. {report_data.notes[0]}")
    rows = collections.defaultdict(list)
    for scenario in sorted(report_data.scenarios, key=lambda scenario: scenario.name):
        agents = [results.agent for results in scenario.agents]
        for results in scenario.agents:
            if scenario.name != scenario.run.env or agents.count(results.agent) > 1:
                raise UsageError(f"{results.name} on {scenario.name} is one of several versions.")
            path = REFERENCE_DIRECTORY / f"{files.make_slug(results.agent)}.jsonl"
            rows[path].append(_encode_entry(scenario, results))
    _update_probes(report_data.scenarios)
    for path, agent_rows in rows.items():
        with files.open_atomic(path) as file:
            file.writelines(agent_rows)
    return list(rows)


def _update_probes(scenarios: list[ScenarioResults]) -> None:
    """Stores the probes of new environments. All agents of a scenario must share its probe."""
    entries, changed = load_reference(), []
    agents = {results.agent for scenario in scenarios for results in scenario.agents}
    for scenario in scenarios:
        environment = StoredEnvironment(scenario.run, scenario.group.environments[0].probe)
        if previous := [entry for entry in entries if entry.run.env == scenario.run.env]:
            reason = find_environment_difference(previous[0].read_environment(), environment)
            if not reason:
                continue
            if other_agents := sorted({entry.run.agent for entry in previous} - agents):
                raise UsageError(
                    f"{scenario.name} cannot be compared with the reference's: {reason}. Publish "
                    f"{', '.join(other_agents)} again with it."
                )
        changed.append(environment)
    for environment in changed:
        reference_probes.replace_probe(environment.run.env, environment.probe)


def _encode_entry(scenario: ScenarioResults, results: AgentResults) -> bytes:
    row = {
        "run": {k: x for k, x in results.run.to_json().items() if k not in ("shards", "machine")},
        "trial": results.trial,
        "steps": scenario.steps,
        "baselines": storage.encode_baselines(scenario.baselines),
        "lives": {seed: _encode_summary(summary) for seed, summary in results.ended.items()},
    }
    return json.dumps(row).encode() + b"\n"


def _decode_entry(text: bytes) -> ReferenceEntry:
    row, summaries = json.loads(text), {}
    for seed, fields in row["lives"].items():
        curves = {name: np.array(fields[name]) for name in _CURVE_FIELDS}
        summaries[int(seed)] = SeedSummary(**fields | _OMITTED_FIELDS | curves)
    baselines = storage.decode_baselines(row["baselines"])
    return ReferenceEntry(Manifest.from_json(row["run"]), row["trial"], baselines, summaries)


def _encode_summary(summary: SeedSummary) -> dict[str, Any]:
    """Returns JSON fields. The curves are rounded to four significant digits."""
    fields = {k: x for k, x in dataclasses.asdict(summary).items() if k not in _OMITTED_FIELDS}
    fields["numbers"] = {name: float(x) for name, x in summary.numbers.items()}
    return fields | {name: [float(f"{x:.4g}") for x in fields[name]] for name in _CURVE_FIELDS}
