"""The tables of a report on returns and scores."""

import itertools
from collections.abc import Sequence

import numpy as np

from nsbench.analysis import intervals
from nsbench.analysis.intervals import Estimate, estimate_mean
from nsbench.analysis.scores import SCORES
from nsbench.experiments.baselines.estimation import combine_errors
from nsbench.experiments.formatting import format_seeds
from nsbench.experiments.reports import comparisons
from nsbench.experiments.reports.comparisons import ComparisonGroup, estimate_difference
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.formats import HIGHEST, LOWEST, Row, Table
from nsbench.experiments.reports.model import (
    AgentResults,
    ReportData,
    ScenarioResults,
    merge_labels,
)

KEY_HEADINGS = {"scenario": "Scenario", "agent": "Agent"}
PRIVILEGE_COLUMNS = ("privileges", "pretraining_steps", "external")

_MAX_PAIRED_AGENTS = 10  # In the table `improvement`.
_HIDDEN_SUITE_COLUMNS = ["final_iqm", "lifetime_iqm", "suite", "steps", "scenarios"]
_HIDDEN_SUITE_COLUMNS += ["normalised_on", "given", *PRIVILEGE_COLUMNS]
_HIDDEN_LEADERBOARD_COLUMNS = ["normalised", "final_error", "lifetime_error", "trial", "steps"]
_HIDDEN_LEADERBOARD_COLUMNS += ["final_start", "final_stop", "seeds", "failed", "oracle", "given"]


def build_suite_table(report_data: ReportData, groups: Sequence[ComparisonGroup]) -> Table:
    rows = []
    for group in groups:
        group_rows = []
        for name, rank in group.compute_ranks().items():
            row = _get_group_cells(group) | _get_agent_cells(group.results[name])
            row |= {"normalised_on": len(group.oracles), "rank": rank}
            row["score"] = group.estimate_score(name, "final")
            row["lifetime_score"] = group.estimate_score(name, "lifetime")
            for score in SCORES:
                entries = group.list_entries(name)
                row[f"{score}_iqm"] = group.estimate_normalized_iqm(name, score)
                row[f"{score}_gap_closed"] = comparisons.estimate_gap_closed(entries, score)
            group_rows.append(row)
        # The rows remain sorted by mean rank unless all agents have an IQM.
        iqms = [row["final_iqm" if group.suite is None else "score"].value for row in group_rows]
        if not np.isnan(iqms).any():
            group_rows = [group_rows[i] for i in np.argsort(-np.round(iqms, 12), kind="stable")]
        rows += group_rows
    headings = {"over": "Scenarios", "agent": "Agent", "score": "Score (IQM)"}
    headings["lifetime_score"] = "Lifetime score"
    caption = "An interquartile mean (IQM) has a stratified bootstrap interval. "
    if any(group.suite is not None for group in groups):
        caption += (
            "The score is the IQM of the final returns on a fixed scale, on which 0 is the better "
            "of random and zero, and 1 is the suite's expert. "
        )
    if _shows_normalized(report_data, [group.scenarios[0] for group in groups]):
        headings["final_iqm"] = "Oracle-normalized IQM"
        headings["lifetime_iqm"] = "Oracle-normalized, lifetime"
        caption += (
            "An oracle-normalized IQM is 0 for the random agent and 1 for this report's oracle, so "
            "it is not comparable between reports. "
        )
    headings |= {"final_gap_closed": "Gap closed", "lifetime_gap_closed": "Gap closed, lifetime"}
    return Table(
        "suite",
        "Aggregate over scenarios",
        f"{caption}The gap closed, (agent − context-free) / (oracle − context-free), is a "
        "diagnostic of inference. Ranks are by final return.",
        headings | {"rank": "Mean rank"},
        rows,
        _HIDDEN_SUITE_COLUMNS,
        best=dict.fromkeys(list(headings)[2:], HIGHEST) | {"rank": LOWEST},
        digits=dict.fromkeys([*headings, "rank"], 2),
    )


def build_improvement_table(groups: Sequence[ComparisonGroup]) -> Table:
    rows = []
    for group in groups:
        names = list(group.compute_ranks())[:_MAX_PAIRED_AGENTS]
        labels = {name: merge_labels(group.results[name]) for name in names}
        for name, other in itertools.combinations(names, 2):
            row = _get_group_cells(group) | {"agent": labels[name], "other": labels[other]}
            rows.append(row | {"probability": group.estimate_improvement(name, other)})
    return Table(
        "improvement",
        "Probability of improvement",
        "The probability that a seed run of the agent has a higher final return than a seed run of "
        f"the other, on a random scenario. The table has the best {_MAX_PAIRED_AGENTS} agents.",
        {"over": "Scenarios", "agent": "Agent", "other": "Other", "probability": "Probability"},
        rows,
        ("steps", "scenarios"),
    )


def build_leaderboard(report_data: ReportData) -> Table:
    rows = []
    for scenario in report_data.scenarios:
        oracle = comparisons.find_oracle(scenario, report_data.options.oracle)
        ranked = [(x, _build_agent_row(scenario, x, oracle)) for x in scenario.rank_agents()]
        rows += [row for results, row in ranked if results.failed_fraction < 1]
        rows += _build_baseline_rows(scenario, report_data.options.agents)
        rows += [row for results, row in ranked if results.failed_fraction == 1]
    headings = {"score": "Score", "final": "Final", "lifetime": "Lifetime"}
    caption = (
        "Mean returns over the last fifth of the steps (final) and over all steps (lifetime), with "
        "95% intervals over seeds. "
    )
    if any(scenario.reference_points is not None for scenario in report_data.scenarios):
        caption += "The notes give the windows of the runs that are shorter than the reference. "
    if any(scenario.scale for scenario in report_data.scenarios):
        caption += "The score is the final return on the scale of the scenario's fixed returns. "
    if _shows_normalized(report_data, report_data.scenarios):
        headings["normalised"] = "Oracle-normalized"
        caption += "An oracle-normalized return is 0 for random and 1 for this report's oracle. "
    headings["gap_closed"] = "Gap closed"
    return Table(
        "leaderboard",
        "Leaderboard",
        f"{caption}Unfinished seeds are omitted. A failed seed counts with the lowest return of "
        "any finished seed on its scenario.",
        KEY_HEADINGS | {"lives": "Seeds"} | headings,
        rows,
        [*_HIDDEN_LEADERBOARD_COLUMNS, *PRIVILEGE_COLUMNS],
        best=dict.fromkeys(headings, HIGHEST),
        digits=dict.fromkeys(("score", "normalised", "gap_closed"), 2),
    )


def build_difference_table(report_data: ReportData, groups: Sequence[ComparisonGroup]) -> Table:
    """Returns each agent's paired differences from the option `baseline`, if it is set."""
    rows, score_differences = [], {}
    for scenario, results in report_data.list_results():
        paired = comparisons.pair_with_baseline(scenario, results, report_data.options.baseline)
        if not paired:
            continue
        label, (final, lifetime) = paired
        scores = scenario.normalize(final) - scenario.normalize(0)
        score_differences[results] = label, scores
        row = get_key_cells(scenario, results) | {"baseline": label, "seeds": len(final)}
        row |= {"score": estimate_mean(scores), "final": estimate_mean(final)}
        rows.append(row | {"lifetime": estimate_mean(lifetime)})
    for group in (x for x in groups if x.suite is not None and len(x.scenarios) > 1):
        for entries in map(group.results.__getitem__, group.compute_ranks()):
            if score_differences.keys() >= set(entries):
                labels, strata = zip(*map(score_differences.__getitem__, entries), strict=True)
                # With denominators of 1, the ratio is the mean over scenarios.
                mean = intervals.estimate_ratio([np.c_[x, np.ones(len(x))] for x in strata])
                scenarios = group.description if len(groups) > 1 else len(group.scenarios)
                row = {"scenario": f"Mean of {scenarios}", "score": mean}
                label = max(labels, key=lambda label: len(label.footnotes))
                rows.append(row | {"agent": merge_labels(entries), "baseline": label})
    return Table(
        "differences",
        "Paired differences from the baseline",
        "The agent's mean minus the baseline's, with 95% intervals over the seeds that they share.",
        KEY_HEADINGS
        | {"baseline": "Baseline", "seeds": "Seeds", "score": "Score"}
        | {"final": "Final", "lifetime": "Lifetime"},
        rows,
        best=dict.fromkeys(("score", *SCORES), HIGHEST),
    )


def build_scale_table(report_data: ReportData) -> Table:
    rows = [{"scenario": x.name, **vars(x.scale)} for x in report_data.scenarios if x.scale]
    returns = [row[key] for row in rows for key in ("baseline", "expert")]
    digits = next((n for n in range(6) if all(round(x, n) == x for x in returns)), 6)
    return Table(
        "scales",
        "Fixed returns",
        "The final returns that have the scores 0 and 1. They do not depend on the reported runs.",
        {"scenario": "Scenario", "suite": "Suite", "baseline": "Score 0", "expert": "Score 1"}
        | {"method": "Method"},
        rows,
        digits={"baseline": digits, "expert": digits},
    )


def build_regret_table(report_data: ReportData) -> Table:
    rows = []
    for scenario, results in report_data.list_results():
        context_free, oracle = comparisons.find_references(scenario, results)
        if report_data.options.oracle or not oracle:
            oracle = comparisons.find_oracle(scenario, report_data.options.oracle)
        cells: Row = {}
        if context_free and context_free is not results:
            cells["blind"] = context_free.label
            cells["gain"] = estimate_difference(scenario, results, context_free, "final")
        if oracle and oracle is not results:
            cells["oracle"] = oracle.label
            cells["regret"] = estimate_difference(scenario, oracle, results, "total_reward")
            cells |= {x: estimate_difference(scenario, oracle, results, x) for x in SCORES}
        if cells:
            rows.append(get_key_cells(scenario, results) | cells)
    return Table(
        "regret",
        "Differences from the context-free learner and the oracle",
        "All are paired by seed. The regret is the oracle's total reward minus the agent's.",
        KEY_HEADINGS
        | {"blind": "Context-free", "gain": "Final − context-free", "oracle": "Oracle"}
        | {"regret": "Regret", "final": "Oracle − final", "lifetime": "Oracle − lifetime"},
        rows,
        best={"gain": HIGHEST} | dict.fromkeys(("regret", *SCORES), LOWEST),
    )


def build_tuning_table(report_data: ReportData) -> Table:
    rows = []
    for record, label, _ in report_data.tunings:
        shared: Row = {"scenario": record.env, "agent": label, "steps": record.steps}
        shared |= {"seeds": format_seeds(record.seeds), "by": record.score}
        shared["privileges"] = "; ".join(text for _, text in label.footnotes)
        marks = {record.trial: "for all" if record.shared else "yes"}
        trial_rows: list[Row] = [
            shared
            | {"trial": trial, "score": estimate_mean(np.array(values, float))}
            | {"failed": record.failure_counts.get(trial, 0), "chosen": marks.get(trial, "")}
            for trial, values in record.scores.items()
        ]
        trial_rows.sort(key=lambda x: (x["failed"], -np.nan_to_num(x["score"].value, nan=-np.inf)))
        rows += trial_rows
    return Table(
        "tuning",
        "Tuning",
        "The score of every trial on the tuning seeds. The best score is biased upward, so the "
        "other tables use different seeds. Trials with fewer failed seeds rank first.",
        KEY_HEADINGS
        | {"trial": "Settings", "seeds": "Seeds", "steps": "Steps", "by": "Criterion"}
        | {"failed": "Failed seeds", "score": "Return", "chosen": "Chosen"},
        rows,
        ["privileges"],
    )


def get_key_cells(scenario: ScenarioResults, results: AgentResults) -> Row:
    return {"scenario": scenario.name, "agent": results.label}


def get_privilege_cells(entries: Sequence[AgentResults]) -> Row:
    """Returns the `PRIVILEGE_COLUMNS` of one agent, from its results on several scenarios."""
    runs = [results.run for results in entries]
    return {
        "privileges": ", ".join(sorted({name for run in runs for name in run.privileges})),
        "pretraining_steps": max(run.pretraining_steps for run in runs),
        "external": int(any(run.external for run in runs)),
    }


def _build_agent_row(
    scenario: ScenarioResults, results: AgentResults, oracle: AgentResults | None
) -> Row:
    seed_count, failed_count = len(results.ended), results.failed_count
    row = _get_scenario_cells(scenario) | _get_agent_cells([results])
    row |= {"seeds": seed_count, "failed": failed_count, "lives": f"{seed_count:,}"}
    if seed_count < len(results.seeds):
        row["lives"] += f" of {len(results.seeds):,}"
    if failed_count:
        row["lives"] += f" ({failed_count:,} failed)"
    for score in SCORES:
        row[score] = estimate_mean(list(scenario.get_scores(results, score).values()))
    row["score"] = Estimate(*scenario.normalize(row["final"]))
    row["normalised"] = comparisons.estimate_normalized(scenario, results, oracle, "final")
    row["gap_closed"] = comparisons.estimate_gap_closed([(scenario, results)], "final")
    return row | {"trial": results.trial, "oracle": oracle and oracle.name}


def _build_baseline_rows(scenario: ScenarioResults, selected: Sequence[str] | None) -> list[Row]:
    rows = []
    for name, seeds in scenario.list_baseline_rows(selected):
        baselines = list(seeds.values())
        suffix = " (sampled)" if any(baseline.errors for baseline in baselines) else ""
        row = _get_scenario_cells(scenario) | {"agent": AgentLabel(name)}
        row |= {"seeds": len(baselines), "lives": f"{len(baselines):,}{suffix}"}
        for score in SCORES:
            row[score] = estimate_mean([baseline.scores[score] for baseline in baselines])
            row[f"{score}_error"] = combine_errors(baselines, score)
        rows.append(row | {"score": Estimate(*scenario.normalize(row["final"]))})
    return rows


def _get_scenario_cells(scenario: ScenarioResults) -> Row:
    start, stop = scenario.final_window
    row: Row = {"scenario": scenario.name, "steps": scenario.steps}
    return row | {"final_start": start, "final_stop": stop}


def _get_agent_cells(entries: Sequence[AgentResults]) -> Row:
    label = merge_labels(entries)
    given = "; ".join(text for _, text in label.footnotes)
    return {"agent": label, "given": given} | get_privilege_cells(entries)


def _get_group_cells(group: ComparisonGroup) -> Row:
    row: Row = {"over": group.description, "suite": group.suite or ""}
    return row | {"steps": group.steps, "scenarios": len(group.scenarios)}


def _shows_normalized(report_data: ReportData, scenarios: Sequence[ScenarioResults]) -> bool:
    """Returns whether the oracle's scale is displayed. The DataFrames always have it."""
    return bool(report_data.options.oracle) or not all(scenario.scale for scenario in scenarios)
