"""Plots of the aggregate over scenarios."""

import math
import textwrap
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from nsbench.analysis.intervals import Estimate, Strata, estimate_profile
from nsbench.errors import UsageError
from nsbench.experiments.reports.comparisons import ComparisonGroup, build_comparison_groups
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.model import ReportData, merge_labels
from nsbench.experiments.reports.palette import GRAY
from nsbench.experiments.reports.plots import drawing, inputs
from nsbench.experiments.reports.plots.inputs import AgentNames, NoDataError, PlotInput
from nsbench.experiments.reports.plots.legend import add_legend

_UNBOUNDED_MARGIN = 2  # The distance at which an unbounded interval is clipped.


class _Aggregate(NamedTuple):
    label: AgentLabel
    iqm: Estimate
    strata: Strata  # The second column is the unit of the first.


def plot_iqm(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agents: AgentNames = None,
    legend: bool = True,
) -> Axes:
    """Plots each agent's interquartile mean score over scenarios, with its 95% interval.

    Scenarios without fixed returns use the oracle-normalized return instead.

    Args:
      results: `Results`, a directory, or the result of `summarize_results`.
      ax: the Matplotlib axes to draw on. The default is a new figure.
      scenario: any scenario of the aggregate to plot, if there are several suites or budgets.
      agents: the agents. The default is the best ten.
      legend: whether to add the agents' footnotes below the axes.

    Returns:
      The axes.
    """
    data = inputs.get_report_data(results)
    group, aggregates = _select_aggregates(data, scenario, agents)
    ax = drawing.prepare_axes(ax, f"IQM of the {_describe_unit(group)}", "")
    for y, (label, (value, low, high), _) in enumerate(aggregates):
        limits = {"neginf": value - _UNBOUNDED_MARGIN, "posinf": value + _UNBOUNDED_MARGIN}
        bounds, color = np.nan_to_num([low, high], nan=value, **limits), data.styles[label.name][0]
        ax.plot(bounds, [y, y], color=color, linewidth=6, alpha=0.4, solid_capstyle="butt")
        ax.plot(value, y, "o", color=color, label=str(label))
    for x in (0, 1):
        ax.axvline(x, color=GRAY, linewidth=0.6, zorder=0)
    width = max(round(drawing.get_size(ax)[0] / 11), 16)
    texts = [textwrap.fill(x.label.name, width) + x.label.marks for x in aggregates]
    ax.set_yticks(range(len(texts)), texts, parse_math=False)
    ax.set_ylim(len(texts) - 0.5, -0.5)
    if legend:
        add_legend(ax, {x.label: data.styles[x.label.name] for x in aggregates}, True)
    return ax


def plot_profiles(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agents: AgentNames = None,
    legend: bool = True,
) -> Axes:
    """Plots the fraction of seed runs above each score. See `plot_iqm` for the arguments."""
    data = inputs.get_report_data(results)
    group, aggregates = _select_aggregates(data, scenario, agents)
    scores = [x[:, 0] / x[:, 1].mean() for aggregate in aggregates for x in aggregate.strata]
    low, high = np.quantile(np.concatenate(scores), [0.02, 0.98])
    thresholds = np.linspace(min(low, 0) - 0.05, max(high, 1) + 0.05, 60)
    ax = drawing.prepare_axes(ax, f"{_describe_unit(group)} τ", "fraction of runs above τ")
    for label, _, strata in aggregates:
        profile = estimate_profile(strata, thresholds)
        drawing.draw_estimate(ax, thresholds, profile, label, data.styles[label.name])
    if legend:
        add_legend(ax, {x.label: data.styles[x.label.name] for x in aggregates})
    return ax


def _select_aggregates(
    data: ReportData, scenario: str | None, agents: AgentNames
) -> tuple[ComparisonGroup, list[_Aggregate]]:
    """Returns a group, and its selected agents from the highest IQM to the lowest."""
    groups = list(build_comparison_groups(data, notes=[]))
    if scenario is not None:
        groups = [x for x in groups if inputs.select_scenario(data, scenario) in x.scenarios]
    if len(groups) > 1:
        examples = " or ".join(group.scenarios[0].name for group in groups)
        raise UsageError(f"there are {len(groups)} aggregates. Pass scenario, such as {examples}.")
    if not groups:
        raise NoDataError("no agent has a final return on all scenarios.")
    group, aggregates = groups[0], []
    names = list(group.results)
    if agents is not None:
        names = [x.name for x in inputs.select_agents(data, group.scenarios[0], agents)]
        if missing := [name for name in names if name not in group.results]:
            raise UsageError(f"{missing[0]} is hidden, or lacks a final return on some scenario.")
    for name in names:
        if group.suite is None:
            iqm, strata = (
                group.estimate_normalized_iqm(name, "final"),
                group.get_strata(name, "final"),
            )
        else:
            iqm = group.estimate_score(name, "final")
            strata = [np.c_[x, np.ones(len(x))] for x in group.get_fixed_scores(name, "final")]
        if not math.isnan(iqm.value):
            aggregates.append(_Aggregate(merge_labels(group.results[name]), iqm, strata))
    if not aggregates:
        raise NoDataError("the scenarios have neither fixed returns nor an oracle's returns.")
    aggregates.sort(key=lambda aggregate: -aggregate.iqm.value)
    return group, aggregates[: None if agents or data.options.agents else inputs.MAX_AGENTS]


def _describe_unit(group: ComparisonGroup) -> str:
    return "oracle-normalized final return" if group.suite is None else "score"
