"""Resolves the arguments that all plotting functions share."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

from nsbench.analysis.results import Results
from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults
from nsbench.experiments.reports.options import DEFAULT_SKIP, make_options, parse_agents
from nsbench.experiments.reports.seed_summary import SeedSummary
from nsbench.experiments.scoring.scales import find_sweep_directory
from nsbench.storage.stored_sweep import open_runs
from nsbench.storage.sweep_index import read_sweep_index

MAX_AGENTS = 10  # Unless its agents are chosen, a figure shows the best ones by final return.

Source = Results | str | os.PathLike[str]
PlotInput = ReportData | Source
AgentNames = str | Iterable[str] | None

_summaries: weakref.WeakKeyDictionary[Results, ReportData] = weakref.WeakKeyDictionary()


class NoDataError(UsageError):
    """The results have nothing for the requested figure, which a report then omits."""


def summarize_results(
    *sources: Source,
    reference: bool = False,
    agents: AgentNames = None,
    names: Mapping[str, str] | None = None,
    oracle: str | None = None,
    skip: float = DEFAULT_SKIP,
) -> ReportData:
    """Reads results once for several plots. The keywords are those of `nsbench.report`.

    Args:
      *sources: `Results`, or directories of runs and sweeps.

    Returns:
      An object that every plotting function accepts as `results`.
    """
    if not sources and not reference:
        raise UsageError("pass results or a directory, or reference=True.")
    directories = [directory for source in sources for directory in _list_directories(source)]
    options = make_options(skip, oracle=oracle, agents=agents, names=names)
    return collect_report_data(directories, options, reference)


def get_report_data(results: PlotInput) -> ReportData:
    """Returns the summaries of `results`. Those of a `Results` object are cached."""
    if isinstance(results, ReportData):
        return results
    if not isinstance(results, Results):
        return summarize_results(results)
    if results not in _summaries:
        _summaries[results] = summarize_results(results)
    return _summaries[results]


def select_scenario(data: ReportData, name: str | None) -> ScenarioResults:
    """Returns the scenario `name`, or the only one if `name` is None."""
    scenarios = {scenario.name: scenario for scenario in data.scenarios}
    return scenarios[select_name("scenario", name, scenarios)]


def select_name(parameter: str, name: str | None, valid: Iterable[str]) -> str:
    """Returns `name` if it is one of `valid`, or the only valid name if it is None."""
    if not (names := list(valid)):
        raise NoDataError(f"the results have no {parameter} with data for this plot.")
    if name is None and len(names) > 1:
        raise UsageError(f"pass {parameter}, which must be one of: {', '.join(names)}.")
    if name is not None and name not in names:
        raise make_unknown_name_error(parameter, name, names)
    return name or names[0]


def select_agents(
    data: ReportData, scenario: ScenarioResults, agents: AgentNames
) -> list[AgentResults]:
    """Returns the results of `agents` in that order, or else the shown ones by final return."""
    if (names := parse_agents(agents)) is None:
        return scenario.rank_agents()[: None if data.options.agents else MAX_AGENTS]
    valid = {x.name for x in scenario.agents} | set(scenario.baseline_names.values())
    for name in names:
        if not scenario.find_agents(name) and name not in {*valid, *scenario.baseline_names}:
            raise make_unknown_name_error("agent", name, valid)
    return list(dict.fromkeys(x for name in names for x in scenario.find_agents(name)))


def select_agent(
    scenario: ScenarioResults, name: str | None, candidates: Iterable[AgentResults]
) -> AgentResults:
    """Returns the one of `candidates` that `name` identifies, or the only one that is shown."""
    matches = scenario.rank_agents() if name is None else scenario.find_agents(name)
    if name is not None and not matches:
        raise make_unknown_name_error("agent", name, (x.name for x in scenario.agents))
    by_name = {results.name: results for results in candidates if results in matches}
    return by_name[select_name("agent", None, by_name)]


def select_summaries(results: AgentResults, seed: int | None) -> dict[int, SeedSummary]:
    """Returns the summaries of all seeds that have taken steps, or only that of `seed`."""
    return {k: x for k, x in results.summaries.items() if x.steps and seed in (None, k)}


def _list_directories(source: Source) -> list[Path]:
    """Returns a sweep's directory instead of its runs, since it has their baselines and tuning."""
    if isinstance(source, str | os.PathLike):
        return [Path(source).expanduser()]
    if not isinstance(source, Results):
        raise UsageError(f"results must be Results or a directory, not {type(source).__name__}.")
    directories = dict.fromkeys(directory.resolve() for directory in source.manifests)
    for parent in dict.fromkeys(map(find_sweep_directory, source.manifests)):
        if parent and (sweep := read_sweep_index(parent)):
            runs = open_runs(sweep, sweep.list_reported_jobs())
            if {run.directory.resolve() for run in runs} <= directories.keys():
                directories[parent] = None
    return list(directories)
