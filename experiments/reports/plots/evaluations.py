"""The heat map of an agent's evaluations."""

import numpy as np
import pandas as pd
from matplotlib import patheffects
from matplotlib.axes import Axes

from nsbench.analysis.scores import get_return_unit
from nsbench.experiments.reports.model import AgentResults
from nsbench.experiments.reports.plots import drawing, inputs
from nsbench.experiments.reports.plots.curves import find_periods
from nsbench.experiments.reports.plots.inputs import PlotInput
from nsbench.experiments.reports.plots.legend import add_legend


def plot_evaluation_matrix(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    scenario: str | None = None,
    agent: str | None = None,
    seed: int | None = None,
    legend: bool = True,
) -> Axes:
    """Plots the mean score of an agent's frozen copies, by regime and step, as a heat map.

    A column covers the training steps before its evaluation. White bars mark the regime in training
    if all plotted seeds have the same schedule. Failed seeds are omitted, and all agents of a
    scenario share one color scale. Without fixed returns, the unit is the return.

    Args:
      results: `Results`, a directory, or the result of `summarize_results`.
      ax: the Matplotlib axes to draw on. The default is a new figure.
      scenario: the scenario's name, if there are several.
      agent: the agent's name, if several have evaluations.
      seed: the only seed to plot.
      legend: whether to add the color bar and the agent's footnotes.

    Returns:
      The axes.
    """
    data = inputs.get_report_data(results)
    selected = inputs.select_scenario(data, scenario)
    means = {x: mean for x in selected.agents if (mean := _average_matrices(x, seed)) is not None}
    entry = inputs.select_agent(selected, agent, means)
    convert = selected.scale.normalize if selected.scale else np.asarray
    all_values = np.concatenate(
        [convert(x).ravel() for k, x in means.items() if k.is_shown or k is entry]
    )
    mean, steps = means[entry], means[entry].columns.to_numpy()
    regimes, held_out = (mean.index.get_level_values(level).to_numpy() for level in (0, 1))

    title = f"{entry.label} on {selected.name}" + ("" if seed is None else f", seed {seed}")
    ax = drawing.prepare_axes(ax, "steps", "evaluated regime", title)
    edges = np.append(steps[0] - (np.diff(steps)[0] if len(steps) > 1 else selected.steps), steps)
    limits = {"vmin": np.nanmin(all_values), "vmax": np.nanmax(all_values)}
    rows = np.arange(len(regimes) + 1) - 0.5
    mesh = ax.pcolormesh(edges, rows, convert(mean), cmap="viridis", rasterized=True, **limits)
    drawing.format_step_axis(ax, edges[-1], edges[0])
    ax.set_xticks([tick for tick in ax.get_xticks() if 0 <= tick <= edges[-1]])
    texts = [
        f"{x}, held out" if flag else str(x) for x, flag in zip(regimes, held_out, strict=True)
    ]
    stride = len(texts) // 16 + 1
    ax.set_yticks(range(0, len(texts), stride), texts[::stride])
    ax.set_ylim(rows[-1], rows[0])
    periods = find_periods(selected, [entry], seed)
    if periods and periods[1] is not None:
        (period, row), bounds = np.nonzero(periods[1][:, None] == regimes), periods[0]
        outline = [patheffects.withStroke(linewidth=3, foreground="black")]
        ax.hlines(row, bounds[period], bounds[period + 1], "white", lw=1.8, path_effects=outline)
    if legend:
        unit = "score" if selected.scale else get_return_unit(selected.run)
        ax.figure.colorbar(mesh, cax=ax.inset_axes((1.02, 0, 0.03, 1)), label=unit)
        add_legend(ax, {entry.label: data.styles[entry.name]}, only_footnotes=True)
    return ax


def _average_matrices(results: AgentResults, seed: int | None) -> pd.DataFrame | None:
    """Returns the mean returns, with a row per (regime, held out) and a column per step."""
    summaries = inputs.select_summaries(results, seed).values()
    matrices = [x.evaluations.matrix for x in summaries if x.evaluations and not x.failed]
    frames = [pd.DataFrame(x.returns, [x.regimes, x.held_out], x.steps) for x in matrices]
    if not any(frame.notna().any(axis=None) for frame in frames):
        return None
    return pd.concat(frames).groupby(level=[0, 1]).mean().sort_index(axis=1)
