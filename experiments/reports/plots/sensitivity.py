"""The plot of the tuning score against one setting."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nsbench.analysis.intervals import estimate_mean
from nsbench.errors import UsageError
from nsbench.experiments.reports.model import ReportData, Tuning
from nsbench.experiments.reports.plots import drawing, inputs
from nsbench.experiments.reports.plots.inputs import NoDataError, PlotInput
from nsbench.experiments.reports.plots.legend import add_legend

_MIN_LOG_RATIO = 8  # Positive values that span this factor get a logarithmic axis.
_MAX_GRID_TICKS = 6


def plot_sensitivity(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    setting: str | None = None,
    scenario: str | None = None,
    agent: str | None = None,
    legend: bool = True,
) -> Axes:
    """Plots each trial's mean return on the tuning seeds against one of its settings.

    Bars are 95% intervals. A star marks the chosen trial, and a cross one with a failed seed. In a
    grid, a line joins the best trials of the setting's values.

    Args:
      results: a sweep with tuning, as `Results`, a directory or the result of `summarize_results`.
      ax: the Matplotlib axes to draw on. The default is a new figure.
      setting: the name of the setting, if several were searched.
      scenario: the scenario's name, if there are several.
      agent: the agent's name, if several were tuned.
      legend: whether to add the title and the agent's footnotes.

    Returns:
      The axes.
    """
    data = inputs.get_report_data(results)
    record, label, _ = tuning = _select_tuning(data, scenario, agent)
    setting = inputs.select_name("setting", setting, varied := tuning.list_varied_settings())
    trials = tuning.get_values(setting)
    mean, low, high = estimate_mean(np.array([record.scores[trial] for trial in trials], float).T)
    failed = np.array([record.failure_counts.get(trial, 0) > 0 for trial in trials])
    chosen = np.array([trial == record.trial for trial in trials])

    title = f"{label} on {record.env}" if legend else ""
    ax = drawing.prepare_axes(ax, setting, f"{record.score} return", title)
    x, style = _format_setting_axis(ax, list(trials.values())), data.styles[label.name]
    ax.vlines(x, low, high, color=style.color, alpha=0.3, linewidth=1)
    ax.plot(x[~failed], mean[~failed], "o", color=style.color, markersize=3.5, label="trial")
    ax.plot(x[failed], mean[failed], "x", color=style.color, markersize=5, label="failed trial")
    ax.plot(x[chosen], mean[chosen], "*", color="gold", mec="0.1", mew=0.6, ms=11, label="chosen")
    if len(distinct := np.unique(x[~failed])) < (~failed).sum() or len(varied) == 1:
        best = [np.fmax.reduce(mean[~failed & (x == value)]) for value in distinct]
        ax.plot(distinct, best, color=style.color, linewidth=1, zorder=1, label="best trial")
    if legend:
        add_legend(ax, {label: style}, only_footnotes=True)
    return ax


def _select_tuning(data: ReportData, scenario: str | None, agent: str | None) -> Tuning:
    if not (tunings := [x for x in data.tunings if x.list_varied_settings()]):
        raise NoDataError("the results have no finished tuning. Pass a sweep with a search.")
    scenario = inputs.select_name("scenario", scenario, {x.record.env: 0 for x in tunings})
    tunings = [tuning for tuning in tunings if tuning.record.env == scenario]
    name = data.options.names.get(agent, agent) if agent else None
    name = inputs.select_name("agent", name, {tuning.label.name: 0 for tuning in tunings})
    if len(tunings := [tuning for tuning in tunings if tuning.label.name == name]) > 1:
        raise UsageError(f"{len(tunings)} sweeps tune {name} on {scenario}. Pass only one of them.")
    return tunings[0]


def _format_setting_axis(ax: Axes, values: list[Any]) -> np.ndarray:
    """Returns the position of each of `values`. Values that are not numbers are categories."""
    if not all(type(value) in (int, float) for value in values):
        categories, x = np.unique(list(map(str, values)), return_inverse=True)
        ax.set_xticks(range(len(categories)), categories, parse_math=False)
        ax.set_xlim(-0.5, len(categories) - 0.5)
        return x
    x = np.array(values, float)
    if 0 < _MIN_LOG_RATIO * x.min() <= x.max():
        ax.set_xscale("log")
        ax.minorticks_off()
    if len(distinct := np.unique(x)) <= _MAX_GRID_TICKS:
        ax.set_xticks(distinct)
    ax.xaxis.set_major_formatter("{x:.3g}")
    return x
