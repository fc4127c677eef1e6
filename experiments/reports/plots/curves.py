"""Plots that have one line for each agent on a scenario."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from nsbench.analysis.intervals import Estimate, estimate_mean
from nsbench.analysis.scores import get_return_unit
from nsbench.experiments.baselines.storage import SeedKey
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults
from nsbench.experiments.reports.options import parse_agents
from nsbench.experiments.reports.palette import GRAY
from nsbench.experiments.reports.plots import drawing, inputs
from nsbench.experiments.reports.plots.inputs import AgentNames, NoDataError, PlotInput
from nsbench.experiments.reports.plots.legend import add_legend
from nsbench.experiments.reports.regime_summary import RegimeSchedule, find_shared_periods
from nsbench.experiments.reports.seed_summary import SeedSummary, get_pretraining_points
from nsbench.recording.dwell_periods import AGE_BINS

# Paul Tol's pale scheme, which is meant for backgrounds and is distinct with color blindness.
_REGIME_COLORS = ("#BBCCEE", "#EEEEBB", "#FFCCCC", "#CCDDAA", "#CCEEFF", "#DDDDDD")
_MIN_POINTS_PER_PERIOD = 4
_DIGIT_WIDTH = 4.5  # Of a regime's number, in points.


class _Line(NamedTuple):
    label: AgentLabel
    x: np.ndarray
    estimate: Estimate


def plot_learning_curves(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agents: AgentNames = None,
    seed: int | None = None,
    shade_regimes: bool = True,
    legend: bool = True,
) -> Axes:
    """Plots the mean return over seeds, with its 95% interval, against the step.

    Args:
      results: `Results`, a directory, or the result of `summarize_results`.
      ax: the Matplotlib axes to draw on. The default is a new figure.
      scenario: the scenario's name, if there are several.
      agents: the agents, which may include "random" and "zero". The default is the best ten.
      seed: the only seed to plot.
      shade_regimes: whether to shade the dwell periods, if all plotted seeds have the same ones,
        and these are long enough to see. Regimes that the seeds share are colored and numbered.
      legend: whether to add a legend, with the agents' footnotes, below the axes.

    Returns:
      The axes.
    """
    data = inputs.get_report_data(results)
    selected = inputs.select_scenario(data, scenario)
    entries = inputs.select_agents(data, selected, agents)
    entries = [entry for entry in entries if inputs.select_summaries(entry, seed)]
    periods = find_periods(selected, entries, seed) if shade_regimes else None
    period_count = 0 if periods is None else len(periods[0]) - 1
    is_fine = period_count * _MIN_POINTS_PER_PERIOD > len(selected.points)
    lines = [_get_learning_curve(selected, entry, seed, is_fine) for entry in entries]
    for name, baselines in selected.list_baseline_rows(parse_agents(agents) or data.options.agents):
        curves = [
            x.get_curve(selected.points) for k, x in baselines.items() if seed in (None, k.seed)
        ]
        if curves and entries:
            lines.append(_Line(AgentLabel(name), selected.points, _average_curves(curves)))
    title = selected.name if seed is None else f"{selected.name}, seed {seed}"
    ax = _draw_lines(data, ax, lines, ("steps", get_return_unit(selected.run), title), legend)
    drawing.format_step_axis(ax, selected.steps)
    if periods is not None:
        _shade_periods(ax, *periods)
    return ax


def plot_pretraining(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agents: AgentNames = None,
    legend: bool = True,
) -> Axes:
    """Plots the learning curves of pretraining. See `plot_learning_curves` for the arguments."""
    data = inputs.get_report_data(results)
    selected, lines = inputs.select_scenario(data, scenario), []
    for entry in inputs.select_agents(data, selected, agents):
        if curves := [summary.pretraining for summary in entry.summaries.values()]:
            mean = estimate_mean(curves, skip_missing=not entry.failed_count)
            lines.append(_Line(entry.label, get_pretraining_points(entry.run), mean))
    unit = "return" if selected.run.horizon else "reward per step"
    ax = _draw_lines(data, ax, lines, ("steps of pretraining", unit, selected.name), legend)
    drawing.format_step_axis(ax, max(line.x[-1] for line in lines))
    return ax


def plot_reward_by_age(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agents: AgentNames = None,
    legend: bool = True,
) -> Axes:
    """Plots the reward aligned on changes. See `plot_learning_curves` for the arguments."""
    data = inputs.get_report_data(results)
    selected, lines, rewards_before = inputs.select_scenario(data, scenario), [], []
    for entry in inputs.select_agents(data, selected, agents):
        summaries = [x for x in entry.summaries.values() if not x.failed]
        summaries = [x for x in summaries if np.isfinite(x.by_age).any()]
        rewards = np.reshape([summary.by_age for summary in summaries], (-1, len(AGE_BINS)))
        # Only the ages that most seeds reach are shown.
        if (is_shown := 2 * np.isfinite(rewards).sum(axis=0) > len(rewards)).any():
            mean = _average_curves(rewards[:, is_shown])
            lines.append(_Line(entry.label, AGE_BINS[is_shown], mean))
            before = estimate_mean([x.numbers["before"] for x in summaries], skip_missing=True)
            rewards_before.append(before.value)
    labels = "steps since the change", "reward per step", selected.name
    ax = _draw_lines(data, ax, lines, labels, legend)
    for line, reward in zip(lines, rewards_before, strict=True):
        ax.plot(0.4, reward, "o", color=data.styles[line.label.name].color, markersize=4)
    max_age = max(line.x[-1] for line in lines)
    ticks = [10**power for power in range(int(math.log10(max_age)) + 1)]
    ax.set(xscale="log", xlim=(0.3, max(max_age, 2)))
    ax.set_xticks([0.4, *ticks], ["before", *(f"{tick:,}" for tick in ticks)])
    ax.get_xticklabels()[0].set_horizontalalignment("right")
    ax.minorticks_off()
    ax.axvline(0.7, color=GRAY, linewidth=0.6)
    return ax


def plot_diagnostic(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    name: str | None = None,
    scenario: str | None = None,
    agents: AgentNames = None,
    legend: bool = True,
) -> Axes:
    """Plots one diagnostic against the step. See `plot_learning_curves` for the other arguments.

    Args:
      name: a diagnostic of the table `curves`, or a network diagnostic of `evaluations`.
    """
    data = inputs.get_report_data(results)
    selected, lines = inputs.select_scenario(data, scenario), []
    entries = inputs.select_agents(data, selected, agents)
    name = inputs.select_name("name", name, list_diagnostics(entries))
    for entry in entries:
        summaries = entry.summaries.values()
        if curves := [x.diagnostics[name] for x in summaries if name in x.diagnostics]:
            lines.append(_Line(entry.label, selected.points, _average_curves(curves)))
        elif series := [x for x in (_get_network_series(x, name) for x in summaries) if x]:
            steps = sorted({step for values in series for step in values})
            curves = [np.array([x.get(step, math.nan) for step in steps]) for x in series]
            lines.append(_Line(entry.label, np.array(steps), _average_curves(curves)))
    ax = _draw_lines(data, ax, lines, ("steps", "", name), legend)
    drawing.format_step_axis(ax, selected.steps)
    return ax


def list_diagnostics(entries: Sequence[AgentResults]) -> list[str]:
    """Returns the sorted names of the diagnostics that have a value for any of `entries`."""
    names = set()
    for summary in (summary for entry in entries for summary in entry.summaries.values()):
        curves = summary.diagnostics | (summary.evaluations.networks if summary.evaluations else {})
        names |= {name for name, curve in curves.items() if np.isfinite(curve).any()}
    return sorted(names)


def find_periods(
    scenario: ScenarioResults, entries: Sequence[AgentResults], seed: int | None
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Returns `find_shared_periods` for the plotted seeds, or None if they have only one period."""
    # The reference has no schedules, but another agent on the same seed has the same one.
    known: dict[SeedKey, RegimeSchedule] = {}
    for entry in scenario.agents:
        schedules = {k: x.schedule for k, x in entry.summaries.items() if x.schedule}
        known |= {SeedKey(entry.run.draw_index, k): x for k, x in schedules.items()}
    periods = find_shared_periods(
        [
            summary.schedule or known.get(SeedKey(entry.run.draw_index, number))
            for entry in entries
            for number, summary in inputs.select_summaries(entry, seed).items()
        ]
    )
    return periods if periods and len(periods[0]) > 2 else None


def _get_learning_curve(
    scenario: ScenarioResults, entry: AgentResults, seed: int | None, is_fine: bool
) -> _Line:
    """`is_fine` selects the finer curves of the schedules, in which no failure is imputed."""
    summaries = inputs.select_summaries(entry, seed)
    schedules = [x.schedule for x in summaries.values() if x.schedule and not x.failed]
    has_same_bins = len({schedule.points.tobytes() for schedule in schedules}) == 1
    if is_fine and has_same_bins and len(schedules) == len(summaries) and not entry.failed_count:
        points, curves = schedules[0].points, [schedule.curve for schedule in schedules]
    elif seed is None:
        points, curves = scenario.points, list(scenario.get_curves(entry))
    else:
        points, curves = scenario.points, [summaries[seed].curve]
    return _Line(entry.label, points, _average_curves(curves))


def _get_network_series(summary: SeedSummary, name: str) -> dict[int, float]:
    """Returns the network diagnostic `name` by step."""
    if not summary.evaluations or name not in summary.evaluations.networks:
        return {}
    matrix, networks = summary.evaluations
    return dict(zip(matrix.steps.tolist(), networks[name].tolist(), strict=True))


def _average_curves(curves: Sequence[np.ndarray] | np.ndarray) -> Estimate:
    return estimate_mean(curves, skip_missing=True)


def _draw_lines(
    data: ReportData,
    ax: Axes | None,
    lines: Sequence[_Line],
    labels: tuple[str, str, str],
    legend: bool,
) -> Axes:
    """Draws the `lines` that have a value. `labels` are those of the two axes, and the title."""
    if not (lines := [line for line in lines if np.isfinite(line.estimate.value).any()]):
        raise NoDataError(f"no selected agent has data for this plot of {labels[2]}.")
    ax = drawing.prepare_axes(ax, *labels)
    for label, x, estimate in lines:
        drawing.draw_estimate(ax, x, estimate, label, data.styles[label.name])
    if legend:
        add_legend(ax, {line.label: data.styles[line.label.name] for line in lines})
    return ax


def _shade_periods(ax: Axes, edges: np.ndarray, regimes: np.ndarray | None) -> None:
    """Gives each regime a color if there are enough colors, and else alternates with gray."""
    indices = np.arange(len(edges) - 1)
    colors = np.array(["none", "#DDDDDD"])[indices % 2]
    if regimes is not None and len(distinct := np.unique(regimes)) <= len(_REGIME_COLORS):
        colors = np.array(_REGIME_COLORS)[np.searchsorted(distinct, regimes)]
    transform, lengths = ax.get_xaxis_transform(), np.diff(edges)
    spans = list(zip(edges[:-1], lengths, strict=True))
    options: dict[str, Any] = {"alpha": 0.45, "linewidth": 0, "zorder": 0, "transform": transform}
    limits = ax.get_ylim()  # The spans' heights are not data, but they would rescale the axis.
    ax.broken_barh(spans, (0, 1), facecolors=colors, label="_regimes", **options)
    ax.set_ylim(limits[0], limits[1] + 0.05 * (limits[1] - limits[0]))
    widths = lengths * drawing.get_size(ax)[0] / ax.get_xlim()[1]
    for index, text in enumerate([] if regimes is None else map(str, regimes)):
        if widths[index] >= _DIGIT_WIDTH * len(text):
            x = edges[index] + lengths[index] / 2
            ax.text(x, 0.995, text, transform=transform, ha="center", va="top", size=6, c="0.3")
