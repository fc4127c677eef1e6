"""Applies the options `agents` and `names`, which change no number but the ranks."""

import collections

from nsbench.errors import UsageError, make_unknown_name_error
from nsbench.experiments.baselines.storage import BASELINE_NAMES
from nsbench.experiments.reports.model import ReportData, ScenarioResults
from nsbench.experiments.reports.options import ReportOptions


def select_and_rename_agents(report_data: ReportData) -> None:
    """Sets the displayed name of each agent and baseline, and whether it is shown.

    Raises:
      UsageError: if an option names no agent, or two agents would get the same name.
    """
    options = report_data.options
    agents = [results for scenario in report_data.scenarios for results in scenario.agents]
    # A tuned agent has no results until its tuning has finished.
    tuned = {record.agent for sweep in report_data.sweeps for record in sweep.choices}
    names = {name for x in agents for name in (x.name, x.agent)} | tuned | set(BASELINE_NAMES)
    for name in options.names:
        if name not in names:
            raise make_unknown_name_error("agent", name, names)
    for scenario in report_data.scenarios:
        _rename_agents(scenario, options)
    names |= {results.name for results in agents} | set(options.names.values())
    requested = [("agent", name) for name in options.agents or ()]
    for kind, value in [*requested, ("oracle", options.oracle), ("baseline", options.baseline)]:
        if value is not None and value not in names:
            raise make_unknown_name_error(kind, value, names)
    if options.agents is not None:
        for scenario in report_data.scenarios:
            shown = {results for name in options.agents for results in scenario.find_agents(name)}
            for results in scenario.agents:
                results.is_shown = results in shown


def _rename_agents(scenario: ScenarioResults, options: ReportOptions) -> None:
    """A name for an agent replaces the start of its rows' names, and keeps their qualifiers."""
    names = options.names
    for results in scenario.agents:
        name = results.default_name = results.name
        qualifiers = name.removeprefix(results.agent)
        results.name = names.get(name) or names.get(results.agent, results.agent) + qualifiers
    owners = collections.defaultdict(set)
    for name in BASELINE_NAMES:
        scenario.baseline_names[name] = names.get(name, name)
        owners[scenario.baseline_names[name]].add(name)
    for results in scenario.agents:
        owners[results.name].add(results.default_name)
    for name, default_names in owners.items():
        if len(default_names) > 1:
            raise UsageError(f"{' and '.join(sorted(default_names))} would both be named {name!r}.")
