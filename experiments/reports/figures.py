"""Composes the figures of a report from the plotting functions. Use `use_plot_style()`."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nsbench.experiments.reports.comparisons import ComparisonGroup
from nsbench.experiments.reports.model import AgentResults, ReportData, ScenarioResults, Tuning
from nsbench.experiments.reports.plots import aggregates, curves, inputs, traces
from nsbench.experiments.reports.plots.evaluations import plot_evaluation_matrix
from nsbench.experiments.reports.plots.legend import add_legend
from nsbench.experiments.reports.plots.sensitivity import plot_sensitivity
from nsbench.utils.files import make_slug

_MAX_TIMELINES = 3  # Unless the agents are chosen.
_MAX_PANELS = 12  # Further diagnostics continue in another figure.
_PANEL_HEIGHT = 0.55  # Relative to a figure with one panel.
_PANEL_WIDTH = 2.6  # The minimum, in inches.

Size = tuple[float, float]


class RenderedFigure(NamedTuple):
    """A figure, with the stem of its file names."""

    name: str
    caption: str
    figure: Figure
    is_wide: bool = False


def plot_comparison_group(
    data: ReportData, group: ComparisonGroup, size: Size, stem: str
) -> Iterator[RenderedFigure]:
    """Yields the interquartile means and the performance profiles, if the group has a scale."""
    options = {"results": data, "scenario": group.scenarios[0].name}
    scale = "0 is the better of random and zero, and 1 is the suite's expert"
    if group.suite is None:
        scale = "0 is the random agent and 1 is the oracle. Unbounded intervals are clipped at ±2"
    caption = f"Over {group.description}. {scale}."
    yield from _draw_figure(f"{stem}-iqm", caption, size, aggregates.plot_iqm, **options)
    caption = f"Performance profiles over {group.description}, with pointwise 95% intervals."
    yield from _draw_figure(f"{stem}-profiles", caption, size, aggregates.plot_profiles, **options)


def plot_scenario(
    data: ReportData, scenario: ScenarioResults, size: Size
) -> Iterator[RenderedFigure]:
    """Yields each figure for which `scenario` has data."""
    stem, agents = make_slug(scenario.name), inputs.select_agents(data, scenario, None)

    def draw(
        suffix: str, caption: str, plot: Callable[..., Axes], **options: Any
    ) -> Iterator[RenderedFigure]:
        options |= {"results": data, "scenario": scenario.name}
        return _draw_figure(f"{stem}-{suffix}", caption, size, plot, **options)

    caption = "Pretraining, which may use privileged information. The online phase follows it."
    yield from draw("pretraining", caption, curves.plot_pretraining)
    caption = "Learning curves, with 95% intervals over seeds."
    if len(agents) < (count := len(scenario.rank_agents())):
        caption += f" The figures show the best {len(agents)} of {count} agents."
    if periods := curves.find_periods(scenario, agents, None):
        caption += " The shading marks the changes"
        caption += "." if periods[1] is None else ", and the numbers are the regimes."
    yield from draw("curves", caption, curves.plot_learning_curves)
    # Where the seeds have different schedules, regimes can be marked only on a single seed.
    seed = min((seed for results in agents for seed in results.summaries), default=None)
    has_shared_regimes = periods is not None and periods[1] is not None
    if has_shared_regimes or not curves.find_periods(scenario, agents, seed):
        seed = None
    else:
        caption = f"Seed {seed} alone, with its regimes. Other seeds have other schedules."
        yield from draw("regimes", caption, curves.plot_learning_curves, seed=seed)
    caption = "The mean reward just before a change, and by the number of steps since it."
    yield from draw("changes", caption, curves.plot_reward_by_age)
    for results in (x for x in agents if any(s.evaluations for s in x.summaries.values())):
        seeds = "averaged over the seeds that did not fail"
        if shows_seed := any(k == seed and not x.failed for k, x in results.summaries.items()):
            seeds = f"on seed {seed}"
        caption = f"Evaluations of {results.name}, {seeds}."
        if has_shared_regimes or shows_seed:
            caption += " White bars mark the regime in training."
        suffix = f"evaluations-{make_slug(results.name)}"
        options = {"agent": results.name, "seed": seed if shows_seed else None}
        yield from draw(suffix, caption, plot_evaluation_matrix, **options)
    yield from _plot_timelines(data, scenario, agents, size)
    yield from _plot_diagnostics(data, scenario, agents, size)
    tunings = [x for x in data.tunings if x.record.env == scenario.run.env and x.record.scores]
    for index, tuning in enumerate(tunings):
        repeat_count = sum(other.label.name == tuning.label.name for other in tunings[:index])
        name = _number_name(f"{stem}-sensitivity-{make_slug(tuning.label.name)}", repeat_count)
        if tuning.list_varied_settings():
            yield _plot_tuning(data, tuning, size, name)


def _draw_figure(
    name: str, caption: str, size: Size, plot: Callable[..., Axes], **options: Any
) -> Iterator[RenderedFigure]:
    """Yields one figure with one panel, or none if `plot` has no data."""
    figure = Figure(size)
    try:
        plot(ax=figure.subplots(), **options)
    except inputs.NoDataError:
        return
    yield RenderedFigure(name, caption, figure)


def _plot_timelines(
    data: ReportData, scenario: ScenarioResults, agents: list[AgentResults], size: Size
) -> Iterator[RenderedFigure]:
    pairs = [(results, trace) for results in agents if (trace := traces.get_trace(results))]
    pairs = [(a, x) for a, x in pairs if x.belief.size or x.alarms is not None] or pairs[:1]
    for results, trace in pairs[: None if data.options.agents else _MAX_TIMELINES]:
        heights = {name: max(0.25, 0.085 * x) for name, x in traces.count_rows(trace).items()}
        figure = Figure((2 * size[0], 0.9 + size[1] * sum(heights.values())))
        ratios = list(heights.values())
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=ratios)
        options: dict[str, Any] = {"scenario": scenario.name, "agent": results.name}
        for ax, quantity in zip(panels[:, 0], heights, strict=True):
            traces.plot_trace(data, ax, quantity=quantity, legend=False, **options).label_outer()
        figure.align_ylabels()
        figure.suptitle(f"{results.label} on {scenario.name}, seed {trace.seed}", wrap=True)
        add_legend(figure, {results.label: data.styles[results.name]}, only_footnotes=True)
        caption = f"The end of the trace of {results.name}. Brackets give the range of a row."
        if trace.alarms is not None:
            caption += " Triangles mark alarms."
        if trace.candidates.size:
            caption += " The dotted line is the true age, and the dots are the posterior over it."
        name = f"{make_slug(scenario.name)}-timeline-{make_slug(results.name)}"
        yield RenderedFigure(name, caption, figure, is_wide=True)


def _plot_diagnostics(
    data: ReportData, scenario: ScenarioResults, agents: list[AgentResults], size: Size
) -> Iterator[RenderedFigure]:
    all_names = curves.list_diagnostics(agents)
    for index, start in enumerate(range(0, len(all_names), _MAX_PANELS)):
        names = all_names[start : start + _MAX_PANELS]
        figure, panels = _make_panels(len(names), size)
        for ax, name in zip(panels, names, strict=True):
            curves.plot_diagnostic(data, ax, name=name, scenario=scenario.name, legend=False)
        shown = [x for x in agents if not set(names).isdisjoint(curves.list_diagnostics([x]))]
        add_legend(figure, {results.label: data.styles[results.name] for results in shown})
        name = _number_name(f"{make_slug(scenario.name)}-diagnostics", index)
        yield RenderedFigure(name, "The agents' diagnostics.", figure, is_wide=True)


def _plot_tuning(data: ReportData, tuning: Tuning, size: Size, name: str) -> RenderedFigure:
    record, label, _ = tuning
    data = copy.copy(data)
    data.tunings = [tuning]  # Another sweep may tune the same agent.
    caption = (
        f"The trials of {label.name} on the tuning seeds, with 95% intervals. The star is the "
        "chosen trial, a cross has a failed seed, and a line joins the best trial of each value."
    )
    if len(settings := tuning.list_varied_settings()) == 1:
        return next(_draw_figure(name, caption, size, plot_sensitivity, results=data))
    figure, panels = _make_panels(len(settings), size)
    for ax, setting in zip(panels, settings, strict=True):
        plot_sensitivity(data, ax, setting=setting, legend=False)
    figure.suptitle(f"{label} on {record.env}", wrap=True)
    add_legend(figure, {label: data.styles[label.name]}, only_footnotes=True)
    return RenderedFigure(name, caption, figure, is_wide=True)


def _make_panels(count: int, size: Size) -> tuple[Figure, list[Axes]]:
    """Returns a figure of twice the width of `size`, with a grid of `count` panels."""
    row_count = math.ceil(count / max(int(2 * size[0] / _PANEL_WIDTH), 2))
    column_count = max(math.ceil(count / row_count), 2)
    figure = Figure((2 * size[0], 0.6 + _PANEL_HEIGHT * size[1] * row_count))
    return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]


def _number_name(name: str, index: int) -> str:
    return f"{name}-{index + 1}" if index else name
