"""Compares agents with each other, always on the seeds that they share."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.stats

from nsbench.analysis import intervals
from nsbench.analysis.intervals import Estimate
from nsbench.analysis.scores import SCORES
from nsbench.experiments.baselines.storage import SeedKey
from nsbench.experiments.formatting import format_count
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.labels import find_custom_settings
from nsbench.experiments.reports.model import (
    LEARNER_PARTS,
    AgentResults,
    ReportData,
    ScenarioResults,
    has_context,
    pair_seeds,
)
from nsbench.experiments.suite import get_suite_settings


def find_oracle(scenario: ScenarioResults, name: str | None) -> AgentResults | None:
    """Returns the agent whose normalized return is 1: `name`, or else the unique oracle."""
    if name is not None:
        return _get_unique(scenario.find_agents(name))
    oracles = [results for results in scenario.agents if results.is_oracle]
    standard = [results for results in oracles if results.agent == "oracle_avg"]
    default = list(filter(_has_default_conditioning, standard))
    return _get_unique(oracles) or _get_unique(standard) or _get_unique(default)


def find_references(
    scenario: ScenarioResults, results: AgentResults
) -> tuple[AgentResults | None, AgentResults | None]:
    """Returns the context-free learner of `results` and its oracle, with matching settings.

    The conditioning has no effect without a context, and the default oracle also bounds an
    ablation of it. Equal conditioning is therefore only preferred.
    """

    def is_match(other: AgentResults) -> bool:
        tuned = _list_tuned_settings(results) | _list_tuned_settings(other)
        shared = {*(results.settings.keys() & other.settings.keys()), *LEARNER_PARTS} - tuned
        shared -= {"conditioning", *_get_conditioning(results)}
        has_same_settings = all(results.settings.get(x) == other.settings.get(x) for x in shared)
        return has_same_settings and _get_learner_key(other) == _get_learner_key(results)

    def select_closest(candidates: list[AgentResults]) -> AgentResults | None:
        equal = [x for x in candidates if _get_conditioning(x) == _get_conditioning(results)]
        default = list(filter(_has_default_conditioning, candidates))
        fallback = [] if has_context(results.run, results.trial) else candidates
        candidates = equal or default or fallback
        candidates = [x for x in candidates if x.run.engine == results.run.engine] or candidates
        equally_tuned = [x for x in candidates if bool(x.searched) == bool(results.searched)]
        return _get_unique(candidates) or _get_unique(equally_tuned)

    matches = list(filter(is_match, scenario.agents))
    context_free = select_closest([x for x in matches if x.agent == results.run.learner])
    return context_free, select_closest([x for x in matches if x.is_oracle])


def estimate_normalized(
    scenario: ScenarioResults, results: AgentResults, oracle: AgentResults | None, score: str
) -> Estimate:
    """Returns (agent - random) / (oracle - random) for `score`."""
    if not oracle:
        return Estimate()
    pairs = scenario.pair_scores((results, oracle), score, above_random=True)
    return intervals.estimate_ratio([pairs])


def estimate_difference(
    scenario: ScenarioResults, first: AgentResults, second: AgentResults, score: str
) -> Estimate:
    """Returns the mean of `score` of `first` minus that of `second`, paired by seed."""
    pairs = scenario.pair_scores((first, second), score)
    return intervals.estimate_mean(pairs[:, 0] - pairs[:, 1])


def pair_with_baseline(
    scenario: ScenarioResults, results: AgentResults, baseline: str | None
) -> tuple[AgentLabel, list[np.ndarray]] | None:
    """Returns the label of the agent `baseline`, and the differences of `results` from it.

    There is one [seeds] array for each of `SCORES`. The result is None if `baseline` is `results`,
    or does not identify one agent of `scenario`.
    """
    if baseline is None:
        return None
    if matches := scenario.find_agents(baseline):
        if len(matches) > 1 or matches[0] is results:
            return None
        label, columns = matches[0].label, [scenario.get_scores(matches[0], x) for x in SCORES]
    elif names := [k for k, x in scenario.baseline_names.items() if baseline in (k, x)]:
        label = AgentLabel(scenario.baseline_names[names[0]])
        seeds = scenario.scored_baselines[names[0]]
        columns = [{key: x.scores[score] for key, x in seeds.items()} for score in SCORES]
    else:
        return None
    pairs = [
        pair_seeds([scenario.get_scores(results, score), column])
        for score, column in zip(SCORES, columns, strict=True)
    ]
    return label, [x[:, 0] - x[:, 1] for x in pairs]


def estimate_gap_closed(
    entries: Sequence[tuple[ScenarioResults, AgentResults]], score: str
) -> Estimate:
    """Returns (agent - context-free) / (oracle - context-free) for one agent's `entries`.

    Over several scenarios, both differences are normalized and averaged before the division.
    """
    strata = []
    for scenario, results in entries:
        context_free, oracle = find_references(scenario, results)
        if not context_free or not oracle or results in (context_free, oracle):
            return Estimate()
        agents = results, oracle, context_free
        scale = 1.0  # It cancels on a single scenario.
        if len(entries) > 1:
            margins = scenario.pair_scores(agents, score, above_random=True)
            scale = margins[:, 1].mean() if len(margins) else math.nan
        rows = scenario.pair_scores(agents, score)
        if not (len(rows) and scale > 0):
            return Estimate()
        strata.append((rows[:, :2] - rows[:, 2:]) / scale)
    return intervals.estimate_ratio(strata)


@dataclasses.dataclass
class ComparisonGroup:
    """The scenarios of one suite and budget, and the agents with a final return on all of them.

    Scenarios without fixed returns form groups of their own, so no aggregate mixes two scales.

    Attributes:
      steps: the largest number of steps among the scenarios.
      results: by agent name, the results on each of `scenarios`.
      oracles: the oracle of each scenario whose returns can be normalized.
    """

    steps: int
    scenarios: Sequence[ScenarioResults]
    results: dict[str, list[AgentResults]]
    oracles: dict[ScenarioResults, AgentResults]
    is_finished: bool

    @property
    def suite(self) -> str | None:
        """The suite whose fixed returns apply, or None if the scenarios have none."""
        return _get_suite(self.scenarios[0])

    @property
    def description(self) -> str:
        """The suite, the number of scenarios and the budget."""
        text = f"{format_count(len(self.scenarios), 'scenario')} of {self.steps:,} steps"
        if self.suite is None and 0 < len(self.oracles) < len(self.scenarios):
            text += f", IQM on {len(self.oracles)}"
        if not self.is_finished:
            text += ", unfinished"
        return f"{text} ({self.suite})" if self.suite else text

    def list_entries(self, name: str) -> list[tuple[ScenarioResults, AgentResults]]:
        """Returns the (scenario, results) pairs of the agent `name`."""
        return list(zip(self.scenarios, self.results[name], strict=True))

    def compute_ranks(self) -> dict[str, float]:
        """Returns each agent's mean rank by final return, from the best to the worst."""
        keys = [[s.get_rank_key(x) for s, x in self.list_entries(name)] for name in self.results]
        columns = [(column, sorted(column)) for column in zip(*keys, strict=True)]
        indices = [[ordered.index(key) for key in column] for column, ordered in columns]
        ranks = scipy.stats.rankdata(indices, axis=1).mean(axis=0).tolist()
        return dict(sorted(zip(self.results, ranks, strict=True), key=lambda pair: pair[1]))

    def get_fixed_scores(self, name: str, score: str) -> list[np.ndarray]:
        """Returns [seeds] scores on the fixed returns for each scenario that has them."""
        return [
            scenario.scale.normalize(list(scenario.get_scores(results, score).values()))
            for scenario, results in self.list_entries(name)
            if scenario.scale
        ]

    def estimate_score(self, name: str, score: str) -> Estimate:
        """Returns the IQM of the return `score`, on the scale of the fixed returns."""
        strata = self.get_fixed_scores(name, score)
        return intervals.estimate_score_iqm(strata) if strata else Estimate()

    def estimate_normalized_iqm(self, name: str, score: str) -> Estimate:
        """Returns the IQM of the return `score`, on the scale from `random` to the oracle."""
        strata = self.get_strata(name, score)
        return intervals.estimate_interquartile_mean(strata) if strata else Estimate()

    def get_strata(self, name: str, score: str) -> intervals.Strata:
        """Returns the agent's and the oracle's scores above random, as [seeds, 2] per scenario.

        The result is empty if any scenario with an oracle cannot be normalized.
        """
        strata = [
            scenario.pair_scores((results, self.oracles[scenario]), score, above_random=True)
            for scenario, results in self.list_entries(name)
            if scenario in self.oracles
        ]
        is_valid = all(len(x) and x[:, 1].mean() > 0 and not np.isnan(x).any() for x in strata)
        return strata if is_valid else []

    def estimate_improvement(self, name: str, other: str) -> Estimate:
        """Returns the probability that a seed of `name` has a higher final return than `other`."""
        pairs = zip(self.results[name], self.results[other], strict=True)
        strata = [pair_seeds([_get_ordinal_finals(x) for x in pair]) for pair in pairs]
        if not all(map(len, strata)):
            return Estimate()
        return intervals.estimate_improvement_probability(strata)


def build_comparison_groups(report_data: ReportData, notes: list[str]) -> Iterator[ComparisonGroup]:
    """Yields one group for each suite and budget, and appends each omission to `notes`."""
    scored = [
        scenario
        for scenario in report_data.scenarios
        if any(_has_final_return(scenario, results) for results in scenario.rank_agents())
    ]
    partition = []
    for members in _partition_by(scored, lambda s: (not s.scale, _get_suite(s))):
        # The suites of finite tasks have equal numbers of episodes, and not of steps.
        by_steps = _partition_by(members, lambda scenario: scenario.steps)
        by_budget = _partition_by(members, _get_budget)
        partition += by_budget if len(by_budget) < len(by_steps) else by_steps
    for scenarios in partition:
        steps = max(scenario.steps for scenario in scenarios)
        counts = collections.Counter(scenario.run.env for scenario in scenarios)
        for env in (env for env, count in counts.items() if count > 1):
            notes.append(f"Not in the aggregate: {env}, since it has several versions.")
        scenarios = [scenario for scenario in scenarios if counts[scenario.run.env] == 1]
        by_name: dict[str, list[AgentResults]] = {}
        for scenario in scenarios:
            for results in scenario.rank_agents():
                by_name.setdefault(results.name, [])
                if _has_final_return(scenario, results):
                    by_name[results.name].append(results)
        for name, entries in by_name.items():
            if missing := [s.name for s in scenarios if set(entries).isdisjoint(s.agents)]:
                notes.append(f"Not in the aggregate: {name} lacks {', '.join(missing)}.")
        if complete := {name: x for name, x in by_name.items() if len(x) == len(scenarios)}:
            oracles = _find_oracles(scenarios, report_data.options.oracle, notes)
            yield ComparisonGroup(steps, scenarios, complete, oracles, report_data.is_finished)


def _find_oracles(
    scenarios: Sequence[ScenarioResults], name: str | None, notes: list[str]
) -> dict[ScenarioResults, AgentResults]:
    """Returns each scenario's usable oracle, and appends to `notes` where one is needed."""
    oracles, names_by_reason = {}, collections.defaultdict(list)
    for scenario in scenarios:
        oracle = find_oracle(scenario, name)
        if not oracle and sum(results.is_oracle for results in scenario.agents) > 1:
            reason = "there are several oracles. Name one with --oracle"
        elif not oracle or not _has_final_return(scenario, oracle):
            reason = "no oracle has a final return. Run one, such as oracle_avg"
            if scenario.run.spec.get("states"):
                reason = "name an upper reference, as in --oracle=oracle_restart_ucbmq"
        elif not (margins := scenario.get_scores(oracle, "final", above_random=True)):
            reason = "the random agent has no final return on the oracle's seeds"
        elif not np.mean(list(margins.values())) > 0:
            reason = "the oracle does not outperform the random agent"
        else:
            oracles[scenario] = oracle
            continue
        if name or not scenario.scale:
            names_by_reason[reason].append(scenario.name)
    for reason, names in names_by_reason.items():
        notes.append(f"No oracle-normalized returns on {', '.join(names)}: {reason}.")
    return oracles


def _list_tuned_settings(results: AgentResults) -> set[str]:
    """Returns the settings that tuning chose, or that a suite sets for this learner's variant."""
    run = results.run
    suite = get_suite_settings(run.env, run.agent) if run.agent != run.learner else {}
    return {*results.searched, *(k for k, x in suite.items() if results.settings.get(k) == x)}


def _get_conditioning(results: AgentResults) -> dict[str, object]:
    """Returns the settings of the part `conditioning`, which a manifest may omit."""
    return {k: x for k, x in results.settings.items() if k.partition(".")[0] == "conditioning"}


def _has_default_conditioning(results: AgentResults) -> bool:
    changed_names = {*find_custom_settings(results), *results.searched}
    return changed_names.isdisjoint(_get_conditioning(results))


def _get_learner_key(results: AgentResults) -> object:
    """Returns a key that is equal for one learner, if also deployed from equivalent runs."""
    run, source = results.run, results.run.origin
    return run.learner, run.external, source and (source["env"], source["steps"], source["frozen"])


def _get_ordinal_finals(results: AgentResults) -> dict[SeedKey, float]:
    """Returns the final returns, with a failed seed strictly below every finished one."""
    return {k: -math.inf if x.failed else x.numbers["final"] for k, x in results.scored.items()}


def _get_suite(scenario: ScenarioResults) -> str | None:
    return scenario.scale.suite if scenario.scale else None


def _get_budget(scenario: ScenarioResults) -> tuple[bool, float]:
    """Returns (True, episodes) for an episodic finite task, and otherwise (False, steps)."""
    if scenario.run.spec.get("states") and scenario.run.horizon:
        return True, scenario.steps / scenario.run.horizon
    return False, scenario.steps


def _partition_by(
    scenarios: Sequence[ScenarioResults], key: Callable[[ScenarioResults], Any]
) -> list[list[ScenarioResults]]:
    return [list(group) for _, group in itertools.groupby(sorted(scenarios, key=key), key)]


def _has_final_return(scenario: ScenarioResults, results: AgentResults) -> bool:
    values = list(scenario.get_scores(results, "final").values())
    return bool(values) and not np.isnan(values).any()


def _get_unique(candidates: Sequence[AgentResults]) -> AgentResults | None:
    return candidates[0] if len(candidates) == 1 else None
