"""The data of a report: its scenarios, and the results of each agent on each."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nsbench.analysis import scores
from nsbench.analysis.scores import SCORES, ScoreScale, get_curve_points, impute_failures
from nsbench.experiments.baselines import storage
from nsbench.experiments.baselines.estimation import SeedBaseline
from nsbench.experiments.baselines.storage import (
    BASELINE_NAMES,
    Baselines,
    SeedKey,
    has_random_baseline,
)
from nsbench.experiments.reports.curve_scores import get_final_window, rescore_baseline
from nsbench.experiments.reports.footnotes import AgentLabel, build_label
from nsbench.experiments.reports.options import ReportOptions
from nsbench.experiments.reports.palette import Style, assign_styles
from nsbench.experiments.reports.scenario_groups import ScenarioGroup
from nsbench.experiments.reports.seed_summary import SeedSummary
from nsbench.experiments.sweeps.tuning import score_trials
from nsbench.storage.manifest import Manifest
from nsbench.storage.stored_sweep import open_runs
from nsbench.storage.sweep_index import TUNING, SweepIndex, TuningRecord

ScoresBySeed = Mapping[SeedKey, float]

# A manifest omits each of these settings, with its nested ones, if all have their default values.
LEARNER_PARTS = ("network", "update_rule", "conditioning", "transforms")


def has_context(run: Manifest, trial: str) -> bool:
    """Returns whether the learner of `trial` receives a true or an inferred context."""
    return "context" in run.privileges or "filter" in run.settings[trial]


def _get_settings(run: Manifest, trial: str) -> dict[str, Any]:
    """Returns the stored settings, with AVG's gate, which is omitted although not the default."""
    settings = run.settings[trial]
    is_avg = run.learner in ("avg", "factored_avg") or "conditioning=gate" in trial.split(",")
    if has_context(run, trial) and is_avg and not run.external:
        return {"conditioning": "gate"} | settings
    return settings


@dataclasses.dataclass(eq=False)
class AgentResults:
    """The seed runs of one agent on one scenario that have the same code, settings and engine.

    Attributes:
      name: the displayed name, with qualifiers if the agent has several results. It links
        scenarios.
      key: a hash of all that the seed runs share.
      run: the manifest of one of the runs.
      seeds: the requested seeds.
      summaries: the summary of each seed that has started.
      searched: the names of the settings that tuning has chosen.
      default_name: `name` before the option `names` was applied.
      is_shown: whether the option `agents` selects it. Other results still serve as references.
      is_truncated: whether these are the first steps of longer reference runs.
    """

    name: str
    key: str
    run: Manifest
    trial: str
    seeds: set[int] = dataclasses.field(default_factory=set)
    summaries: dict[int, SeedSummary] = dataclasses.field(default_factory=dict)
    searched: Sequence[str] = ()
    default_name: str = ""
    is_shown: bool = True
    is_truncated: bool = False

    @property
    def agent(self) -> str:
        return self.run.agent

    @property
    def settings(self) -> Mapping[str, object]:
        return _get_settings(self.run, self.trial)

    @property
    def label(self) -> AgentLabel:
        return build_label(self.name, [self.run])

    @property
    def is_oracle(self) -> bool:
        return "context" in self.run.privileges and not self.run.external

    @property
    def is_baseline(self) -> bool:
        """Whether the agent is the built-in `random` or `zero`."""
        return self.agent in BASELINE_NAMES and not self.run.external

    @property
    def failed_count(self) -> int:
        return sum(summary.failed for summary in self.summaries.values())

    @property
    def is_censored(self) -> bool:
        """Whether a seed has failed while others are unfinished, which would bias a mean."""
        ended_count = sum(summary.ended for summary in self.summaries.values())
        return self.failed_count > 0 and ended_count < len(self.seeds)

    @functools.cached_property
    def ended(self) -> dict[int, SeedSummary]:
        """The summaries of the seeds that have finished or failed. It is empty if censored."""
        summaries = [] if self.is_censored else sorted(self.summaries.items())
        return {seed: summary for seed, summary in summaries if summary.ended}

    @functools.cached_property
    def scored(self) -> dict[SeedKey, SeedSummary]:
        """`ended`, by the key with which seeds are paired across agents."""
        return {SeedKey(self.run.draw_index, seed): x for seed, x in self.ended.items()}

    @functools.cached_property
    def finished(self) -> dict[SeedKey, SeedSummary]:
        """`scored`, without the failed seeds."""
        return {key: summary for key, summary in self.scored.items() if not summary.failed}

    @property
    def failed_fraction(self) -> float:
        return self.failed_count / len(self.ended) if self.ended else 0.0

    def has_same_agent(self, other: "AgentResults") -> bool:
        """Returns whether both have the same agent and settings, trained in their own runs."""
        if any(run.origin or run.external for run in (self.run, other.run)):
            return False
        return (self.agent, self.settings) == (other.agent, other.settings)

    def get_metric(self, name: str) -> list[float]:
        """Returns the metric `name` of each seed that has finished without failing."""
        return [summary.numbers.get(name, math.nan) for summary in self.finished.values()]


def merge_labels(entries: Sequence[AgentResults]) -> AgentLabel:
    """Returns one agent's label, with the footnotes of its `entries` on several scenarios."""
    return build_label(entries[0].name, [results.run for results in entries])


def pair_seeds(columns: Sequence[ScoresBySeed]) -> np.ndarray:
    """Returns the values of the seeds that all `columns` have, with shape [seeds, columns]."""
    seeds = sorted(set.intersection(*map(set, columns)))
    return np.reshape([[x[seed] for x in columns] for seed in seeds], (len(seeds), len(columns)))


@dataclasses.dataclass(eq=False)
class ScenarioResults:
    """The results on one version of a scenario, with one number of steps.

    Attributes:
      run: the manifest of one of its runs.
      agents: the results of each agent.
      baselines: the baselines that are stored with its runs.
      scale: the fixed returns of its score, if it has any.
      baseline_names: the displayed names of `random` and `zero`.
      reference_points: if it is shorter than the reference that it is compared with, the ends of
        the reference's bins. All its returns are then computed from curves with these bins.
      reference_baselines: in that case, the reference's baselines, for seeds that have no others.
    """

    name: str
    group: ScenarioGroup
    run: Manifest
    agents: list[AgentResults] = dataclasses.field(default_factory=list)
    baselines: Baselines = dataclasses.field(default_factory=dict)
    scale: ScoreScale | None = None
    baseline_names: dict[str, str] = dataclasses.field(default_factory=dict)
    reference_points: np.ndarray | None = None
    reference_baselines: Baselines = dataclasses.field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.run.steps

    @functools.cached_property
    def points(self) -> np.ndarray:
        """The steps at which the curves have a value."""
        if self.reference_points is not None:
            return self.reference_points
        return get_curve_points(self.run, self.steps)

    @property
    def final_window(self) -> tuple[int, int]:
        """The steps (start, stop] of the final return."""
        if self.reference_points is not None:
            return get_final_window(self.reference_points)
        return scores.get_final_start(self.steps), self.steps

    def find_agents(self, name: str) -> list[AgentResults]:
        """Returns the results with this displayed or default name, or else all of that agent."""
        return (
            [results for results in self.agents if results.name == name]
            or [results for results in self.agents if results.default_name == name]
            or [results for results in self.agents if results.agent == name]
        )

    @functools.cached_property
    def scored_baselines(self) -> dict[str, dict[SeedKey, SeedBaseline]]:
        """The baselines of the scored seeds, by name. Runs of `random` and `zero` take precedence.

        The first access computes the missing ones if possible, so all agents must have been added.
        """
        keys = {key for results in self.agents for key in results.scored}
        baselines = {key: x for key, x in self.baselines.items() if key[1] in keys}
        for results in (results for results in self.agents if results.is_baseline):
            for key, summary in results.finished.items():
                points, curve = self.points.tolist(), summary.curve.tolist()
                baselines[results.agent, key] = SeedBaseline(summary.numbers, {}, {}, points, curve)
        attempted = set()
        for results in (results for results in self.agents if not results.is_truncated):
            seeds = [key.seed for key in results.scored if not has_random_baseline(baselines, key)]
            attempt = results.run.env_code, results.run.draw_index, tuple(seeds)
            if seeds and results.run.env_code and attempt not in attempted:
                # This imports JAX, which most reports do not need.
                from nsbench.experiments.baselines.backfill import backfill_baselines

                attempted.add(attempt)
                storage.merge_baselines(baselines, backfill_baselines(results.run, seeds))
        if self.reference_points is not None:
            storage.merge_baselines(baselines, self.reference_baselines)
            baselines = {
                key: rescore_baseline(baseline, self.reference_points)
                for key, baseline in baselines.items()
                if key[1] in keys
            }
        return {name: storage.select_baselines(baselines, name) for name in BASELINE_NAMES}

    def list_baseline_rows(
        self, selected: Sequence[str] | None = None
    ) -> list[tuple[str, dict[SeedKey, SeedBaseline]]]:
        """Returns the displayed name and the seeds of each baseline that is not a scored agent.

        Args:
          selected: the names of the agents and baselines to show. The default is all.
        """
        agents = {x.agent for x in self.agents if x.ended and x.is_baseline}
        return [
            (self.baseline_names[name], baselines)
            for name, baselines in self.scored_baselines.items()
            if baselines and name not in agents
            if selected is None or name in selected or self.baseline_names[name] in selected
        ]

    def get_random_scores(self, score: str) -> ScoresBySeed:
        """Returns the random agent's `score` on each seed for which it is known."""
        values = {key: x.scores[score] for key, x in self.scored_baselines["random"].items()}
        return {key: value for key, value in values.items() if not math.isnan(value)}

    def normalize(self, returns: ArrayLike) -> np.ndarray:
        """Returns the scores of `returns`, which are NaN if the scenario has no fixed returns."""
        return self.scale.normalize(returns) if self.scale else np.full(np.shape(returns), np.nan)

    def has_learned(self, results: AgentResults) -> bool:
        """Returns whether the finished seeds of `results` have anything to retain or recover."""
        keys = list(results.finished)
        if not self.scale:
            keys = [key for key in keys if key in self.scored_baselines["random"]]
        returns = [[results.finished[key].numbers[name] for name in SCORES] for key in keys]
        baselines = [
            [[seeds[key].scores[name] for name in SCORES] for key in keys]
            for seeds in self.scored_baselines.values()
            if all(key in seeds for key in keys)
        ]
        shape = len(baselines), len(keys), len(SCORES)
        return bool(keys) and scores.has_learned(returns, np.reshape(baselines, shape), self.scale)

    def get_scores(
        self, results: AgentResults, score: str, above_random: bool = False
    ) -> ScoresBySeed:
        """Returns a score for each seed of `results` that has ended.

        A failed seed gets the lowest value of any finished seed or baseline on this scenario, or
        NaN if there is no random baseline.

        Args:
          results: the results of one of this scenario's agents.
          score: "final", "lifetime" or "total_reward".
          above_random: whether to subtract the random agent's score on the same seed first. Seeds
            without one are then omitted.
        """
        offsets = self.get_random_scores(score) if above_random else {}
        summaries = {k: x for k, x in results.scored.items() if k in offsets or not above_random}
        values = np.array([x.numbers[score] - offsets.get(k, 0) for k, x in summaries.items()])
        if any(failed := [summary.failed for summary in summaries.values()]):
            default = math.nan if above_random else 0
            others = [x[score] - offsets.get(key, default) for key, x in self._finished_scores]
            values = impute_failures(values, failed, others)
            if not self.get_random_scores(score):
                values[failed] = np.nan
        return dict(zip(summaries, values.tolist(), strict=True))

    def pair_scores(
        self, agents: Sequence[AgentResults], score: str, above_random: bool = False
    ) -> np.ndarray:
        """Returns `get_scores` on the seeds that all `agents` have, with shape [seeds, agents]."""
        return pair_seeds([self.get_scores(results, score, above_random) for results in agents])

    @functools.cached_property
    def _finished_scores(self) -> list[tuple[SeedKey, dict[str, float]]]:
        pairs = [(key, x.numbers) for results in self.agents for key, x in results.finished.items()]
        for baselines in self.scored_baselines.values():
            pairs += [(key, baseline.scores) for key, baseline in baselines.items()]
        return pairs

    def get_curves(self, results: AgentResults) -> np.ndarray:
        """Returns curves with shape [seeds, points]. A seed is imputed after its failure."""
        summaries = results.summaries.values()
        shape = len(summaries), len(self.points)
        curves = np.reshape([summary.curve for summary in summaries], shape)
        after_failure = [summary.failed & (self.points > summary.steps) for summary in summaries]
        failed = np.reshape(after_failure, shape).astype(bool)
        if not self.scored_baselines["random"]:  # The mean of the other seeds would be too high.
            curves = np.where(failed.any(axis=0), np.nan, curves)
        elif failed.any():
            others = [x.curve for other in self.agents for x in other.summaries.values()]
            for baselines in self.scored_baselines.values():
                others += [baseline.get_curve(self.points) for baseline in baselines.values()]
            curves = impute_failures(curves, failed, others)
        if results.is_censored:  # The mean of the failed seeds would be too low.
            min_steps = min((x.steps for x in summaries if not x.failed), default=0)
            curves[:, self.points > min_steps] = np.nan
        return curves

    def get_rank_key(self, results: AgentResults) -> tuple[bool, float, float]:
        """Returns a key that sorts by final return, with agents whose seeds all failed last."""
        values = list(self.get_scores(results, "final").values())
        final = np.nan_to_num(np.mean(values or [math.nan]), nan=-np.inf)
        return results.failed_fraction == 1, -float(final), results.failed_fraction

    def rank_agents(self) -> list[AgentResults]:
        """Returns the results of the shown agents, from the best to the worst."""
        return sorted((x for x in self.agents if x.is_shown), key=self.get_rank_key)


class Tuning(NamedTuple):
    """The tuning of one agent on one scenario, with the settings of each trial."""

    record: TuningRecord
    label: AgentLabel
    settings: dict[str, dict[str, Any]]

    def get_values(self, setting: str) -> dict[str, Any]:
        """Returns the value of `setting` in each scored trial to which it applies."""
        component, is_nested, _ = setting.partition(".")
        always_applies = not is_nested or component not in self.record.searched
        return {
            trial: self.settings[trial].get(setting, "default")
            for trial in self.record.scores
            if always_applies or setting in self.settings[trial]
        }

    def list_varied_settings(self) -> list[str]:
        """Returns the searched settings that have several values."""
        values = {name: self.get_values(name).values() for name in self.record.searched}
        return [name for name in values if len(set(map(str, values[name]))) > 1]


@dataclasses.dataclass
class ReportData:
    """All results in a report.

    Attributes:
      is_finished: whether all jobs have finished.
      notes: one sentence for each result that is missing or omitted.
    """

    options: ReportOptions
    scenarios: list[ScenarioResults] = dataclasses.field(default_factory=list)
    sweeps: list[SweepIndex] = dataclasses.field(default_factory=list)
    is_finished: bool = True
    notes: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def tunings(self) -> list[Tuning]:
        """The tuning of the shown agents in all sweeps."""
        tunings, options = [], self.options
        shown = {results.agent for _, results in self.list_results()}
        for sweep, record in [(x, record) for x in self.sweeps for record in x.choices]:
            name = options.names.get(record.agent, record.agent)
            if options.agents and not {record.agent, name} & {*options.agents, *shown}:
                continue
            if record.scores and not record.failure_counts:  # Format 1 imputed differently.
                record = score_trials(sweep, record)
            key = TUNING, record.env, record.agent
            jobs = [job for job in sweep.entries if (job.stage, job.env, job.agent) == key]
            runs = [run.manifest for run in open_runs(sweep, jobs)]
            settings = {trial: _get_settings(run, trial) for run in runs for trial in run.settings}
            for trial, floats in (item for job in jobs for item in job.trials.items()):
                settings[trial] = floats | settings.get(trial, {})
            tunings.append(Tuning(record, build_label(name, runs), settings))
        return tunings

    @functools.cached_property
    def styles(self) -> dict[str, Style]:
        """The style of each agent and baseline, by its displayed name."""
        names = {name: self.options.names.get(name, name) for name in BASELINE_NAMES}
        names |= {x.record.agent: x.label.name for x in self.tunings}
        names |= {x.default_name: x.name for scenario in self.scenarios for x in scenario.agents}
        styles = assign_styles(names)
        return {name: styles[default_name] for default_name, name in names.items()}

    def list_results(self) -> list[tuple[ScenarioResults, AgentResults]]:
        """Returns the shown (scenario, agent results) pairs, ranked within each scenario."""
        return [(scenario, x) for scenario in self.scenarios for x in scenario.rank_agents()]
