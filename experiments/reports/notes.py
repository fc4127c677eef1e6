"""The notes of a report, which explain its empty cells and the limits of its numbers."""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from nsbench.analysis.scores import MIN_LEARNED_SCORE, get_final_start
from nsbench.experiments.baselines.estimation import combine_errors
from nsbench.experiments.formatting import format_count, format_seeds
from nsbench.experiments.reports.comparisons import ComparisonGroup, find_oracle, find_references
from nsbench.experiments.reports.labels import find_custom_settings
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults
from nsbench.experiments.suite import SUITES, load_suite


def build_notes(report_data: ReportData, groups: Sequence[ComparisonGroup]) -> Iterator[str]:
    """Yields the notes on the scenarios, the agents, the tuning and the aggregates."""
    for scenario in report_data.scenarios:
        yield from _describe_scenario(scenario)
    entries = report_data.list_results()
    for scenario, results in entries:
        yield from _describe_agent(scenario, results, report_data.options.oracle)
    yield from _describe_missing_references(entries)
    yield from _describe_non_learners(entries)
    yield from _describe_truncation(report_data.scenarios)
    if (baseline := report_data.options.baseline) is not None:
        yield from _describe_baseline(report_data.scenarios, baseline)
    summaries = [summary for _, results in entries for summary in results.ended.values()]
    if count := sum(summary.steps > 0 and not summary.has_stays for summary in summaries):
        runs = format_count(count, "seed run")
        yield f"No dip, recovery or retention for {runs} with no recorded dwell periods."
    yield from _describe_tuning(report_data)
    for group in groups:
        yield from _describe_group(group)


def _describe_scenario(scenario: ScenarioResults) -> Iterator[str]:
    name, run = scenario.name, scenario.run
    if len(engines := sorted({results.run.engine for results in scenario.agents})) > 1:
        yield f"{name} compares agents across engines: {' and '.join(engines)}."
    has_coarse_bins = 100 * run.bin_steps > run.steps
    if not run.horizon and has_coarse_bins and get_final_start(run.steps) % run.bin_steps:
        yield f"On {name}, the final window starts inside a bin. Use a smaller bin_steps."
    random = scenario.scored_baselines["random"]
    keys = {key for results in scenario.agents for key in results.scored}
    if missing := {key.seed for key in keys if key not in random or not random[key].curve}:
        yield (
            f"No random baseline covers all steps of seeds {format_seeds(missing)} on {name}, so "
            "oracle-normalized returns and retention omit those seeds. Run the agent random on "
            "them, with the same scenario, steps and version of nsbench, and report both runs."
        )
    has_baseline_row = scenario.baseline_names["random"] in dict(scenario.list_baseline_rows())
    if (
        not has_baseline_row
        and random
        and (error := combine_errors([*random.values()], "final")) > 0
    ):
        yield (
            f"On {name}, the random baseline of some seeds is a sample. The error of its mean "
            f"final return is up to {error:,.3g}."
        )


def _describe_agent(
    scenario: ScenarioResults, results: AgentResults, oracle: str | None
) -> Iterator[str]:
    label, keys = f"{results.name} on {scenario.name}", results.scored.keys()
    if results.is_censored:
        yield f"No score yet for {label}: a seed has failed, and the others have not all ended."
    if np.isnan(results.get_metric("final")).any():
        yield f"No final return for {label}: no episode ended in the last fifth of a seed run."
    if failed := keys - results.finished.keys():
        if np.isnan(value := scenario.get_scores(results, "final")[min(failed)]):
            yield f"No score for {label}: a seed failed, and there is no random baseline."
        else:
            yield (
                f"{label} has {format_count(len(failed), 'failed seed')}. Each counts with the "
                f"lowest return of any finished seed on that scenario: {value:,.4g} (final)."
            )
    evaluated_count = sum(x.evaluations is not None for x in results.finished.values())
    if 0 < evaluated_count < len(results.finished):
        yield f"{label} has evaluations on {evaluated_count} of {len(results.finished)} seeds."
    references = [*find_references(scenario, results), find_oracle(scenario, oracle)]
    for other in dict.fromkeys(references):
        if other and other.ended and keys - other.scored.keys():
            shared = format_count(len(keys & other.scored.keys()), "seed")
            yield f"{label} shares {shared} with {other.name}, and is compared only on those."


def _describe_missing_references(
    entries: Sequence[tuple[ScenarioResults, AgentResults]],
) -> Iterator[str]:
    scenario_names = collections.defaultdict(list)
    for scenario, results in entries:
        references, learner = find_references(scenario, results), results.run.learner
        is_variant = results.ended and results.agent != learner and results not in references
        if is_variant and not all(references) and not scenario.run.spec.get("states"):
            missing = f"{learner}'s oracle" if references[0] else learner
            scenario_names[results.name, missing].append(scenario.name)
    for (name, missing), names in scenario_names.items():
        label = f"{name} on {', '.join(names)}"
        yield f"No gap closed for {label}: it needs one run of {missing} with the same settings."


def _describe_non_learners(
    entries: Sequence[tuple[ScenarioResults, AgentResults]],
) -> Iterator[str]:
    names: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for scenario, results in entries:
        is_scored = results.finished and not (results.is_baseline or results.is_truncated)
        if is_scored and not scenario.has_learned(results):
            reason = "it does not clearly outperform random and zero"
            if scenario.scale:
                reason = (
                    f"its final and lifetime scores are below {MIN_LEARNED_SCORE}, or within "
                    f"{MIN_LEARNED_SCORE} of random or zero on its seeds"
                )
            elif results.finished.keys().isdisjoint(scenario.scored_baselines["random"]):
                reason = "there is no baseline to compare it with"
            names[reason].setdefault(results.name, []).append(scenario.name)
    for reason, scenario_names in names.items():
        cases = "; ".join(f"{name} on {', '.join(x)}" for name, x in scenario_names.items())
        yield f"An agent has no adaptation, forgetting or transfer metrics if {reason}: {cases}."


def _describe_truncation(scenarios: Sequence[ScenarioResults]) -> Iterator[str]:
    names = collections.defaultdict(list)
    for scenario in scenarios:
        if scenario.reference_points is not None:
            names[scenario.reference_points[0], *scenario.final_window].append(scenario.name)
    for (size, start, stop), scenario_names in names.items():
        yield (
            f"On {', '.join(scenario_names)}, the reference is truncated to {stop:,} steps, and "
            f"has only returns. For all agents, they are means over bins of {size:,} steps: from "
            f"step {start:,} (final) or 0 (lifetime) to step {stop:,}."
        )


def _describe_baseline(scenarios: Sequence[ScenarioResults], baseline: str) -> Iterator[str]:
    names_by_reason = collections.defaultdict(list)
    for scenario in scenarios:
        is_built_in = any(baseline in pair for pair in scenario.baseline_names.items())
        if len(matches := scenario.find_agents(baseline)) > 1:
            reason = f"{baseline} may be {' or '.join(results.name for results in matches)}"
            names_by_reason[reason].append(scenario.name)
        elif not matches and not is_built_in:
            names_by_reason[f"there is no run of {baseline}"].append(scenario.name)
    for reason, names in names_by_reason.items():
        yield f"No paired differences on {', '.join(names)}: {reason}."


def _describe_tuning(report_data: ReportData) -> Iterator[str]:
    for sweep in report_data.sweeps:
        for record in sweep.choices:
            if (count := sweep.count_trials(record)) > len(record.trials):
                yield (
                    f"{record.agent} on {record.env} was chosen among {len(record.trials):,} "
                    f"trials. Including earlier searches, {count:,} were run."
                )
    for record, *_ in report_data.tunings:
        if count := record.failure_counts.get(record.trial or "", 0):
            yield (
                f"Tuning chose {record.trial} for {record.agent} on {record.env}, although "
                f"{count:,} of its {len(record.seeds):,} tuning seeds failed."
            )


def _list_missing_scenarios(group: ComparisonGroup) -> list[str]:
    """Returns the scenarios that `group` lacks, if its suite is a built-in one."""
    name = str(group.suite).partition(",")[0]
    present = {scenario.run.env for scenario in group.scenarios}
    return [x for x in load_suite(name).scenarios if x not in present] if name in SUITES else []


def _describe_group(group: ComparisonGroup) -> Iterator[str]:
    if group.suite and (missing := _list_missing_scenarios(group)):
        yield f"Not the whole suite ({group.suite}): the aggregate lacks {', '.join(missing)}."
    if len(oracles := sorted({oracle.name for oracle in group.oracles.values()})) > 1:
        yield f"In the aggregate, the oracle differs between scenarios: {', '.join(oracles)}."
    for name, entries in group.results.items():
        custom = sorted({key for results in entries for key in find_custom_settings(results)})
        first, *others = (results.settings for results in entries)
        if varying := [key for key in custom if any(x.get(key) != first.get(key) for x in others)]:
            yield f"In the aggregate, {name} differs between scenarios in {', '.join(varying)}."
    min_seed_count = min(len(x.ended) for entries in group.results.values() for x in entries)
    if len(group.scenarios) > 1 and min_seed_count < 3:
        yield "In the aggregate, an interval needs three seeds on every scenario."
