"""Plots of the traced steps of one seed run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nsbench.errors import make_unknown_name_error
from nsbench.experiments.reports.model import AgentResults
from nsbench.experiments.reports.palette import COLORS
from nsbench.experiments.reports.plots import drawing, inputs
from nsbench.experiments.reports.plots.inputs import NoDataError, PlotInput
from nsbench.experiments.reports.plots.legend import add_legend
from nsbench.experiments.reports.seed_summary import TracedSteps

MAX_ROWS = 12  # A vector with more components is drawn as a heat map.

_QUANTITIES = ("age", "context", "belief", "reward")
_MAX_STEPS = 5000
_MAX_SEGMENTS = 12  # If the agent has a posterior over the age.
_MAX_ALARM_LINES = 100  # More lines would hide the data.


def plot_trace(
    results: PlotInput,
    ax: Axes | None = None,
    *,
    quantity: str = "belief",
    scenario: str | None = None,
    agent: str | None = None,
    legend: bool = True,
) -> Axes:
    """Plots one quantity over the last traced steps of an agent's first seed, with its alarms.

    Each component of the belief or the context has its own row, which is labeled with its range.
    The rows of the belief share one scale. More than twelve components are drawn as a heat map.

    Args:
      results: `Results`, a directory, or the result of `summarize_results`.
      ax: the Matplotlib axes to draw on. The default is a new figure.
      quantity: "belief", "context", "reward", or "age" for a posterior over the segment's age.
      scenario: the scenario's name, if there are several.
      agent: the agent's name, if several have a trace.
      legend: whether to add the title and the agent's footnotes.

    Returns:
      The axes.
    """
    if quantity not in _QUANTITIES:
        raise make_unknown_name_error("quantity", quantity, _QUANTITIES)
    data = inputs.get_report_data(results)
    selected = inputs.select_scenario(data, scenario)
    traces = {entry: trace for entry in selected.agents if (trace := get_trace(entry))}
    entry = inputs.select_agent(selected, agent, traces)
    trace, style = traces[entry], data.styles[entry.name]
    if quantity not in count_rows(trace):
        raise NoDataError(f"the trace of {entry.name} has no {quantity}.")
    title = f"{entry.label} on {selected.name}, seed {trace.seed}"
    ax = drawing.prepare_axes(ax, "step", quantity, title if legend else "")
    if quantity == "age":
        _draw_age_posterior(ax, trace, style.color)
    elif quantity == "context":  # The factors are black, and the components of the belief colored.
        _draw_components(ax, trace.step, trace.context, ["0.1"], has_one_scale=False)
    elif quantity == "belief":
        components = {f"z{index}": values for index, values in enumerate(trace.belief.T)}
        _draw_components(ax, trace.step, components, COLORS, has_one_scale=True)
    else:
        ax.plot(trace.step, trace.reward, color=style.color, linewidth=0.5)
    if trace.alarms is not None:
        options: dict[str, Any] = {"color": "0.55", "clip_on": False}
        options["transform"] = ax.get_xaxis_transform()
        ax.plot(trace.alarms, np.ones(len(trace.alarms)), "v", ms=3, label="alarm", **options)
        if len(trace.alarms) <= _MAX_ALARM_LINES:
            ax.vlines(trace.alarms, 0, 1, linewidth=0.4, zorder=0, **options)
    ax.set_xlim(trace.step[0], trace.step[-1] + 1)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    if legend:
        add_legend(ax, {entry.label: style}, only_footnotes=True)
    return ax


def get_trace(results: AgentResults) -> TracedSteps | None:
    """Returns the plotted steps of the first seed's trace, with only the factors that vary."""
    if not (trace := next((x.timeline for x in results.summaries.values() if x.timeline), None)):
        return None
    starts = np.flatnonzero(trace.age[-_MAX_STEPS:][::-1] == 1)
    count = starts[_MAX_SEGMENTS - 1] + 1 if len(starts) >= _MAX_SEGMENTS else _MAX_STEPS
    step, context = trace.step[-count:], {name: x[-count:] for name, x in trace.context.items()}
    return trace._replace(
        step=step,
        reward=trace.reward[-count:],
        context={name: x for name, x in context.items() if (x != x[0]).any()} or context,
        belief=trace.belief[-count:],
        alarms=None if trace.alarms is None else trace.alarms[trace.alarms >= step[0]],
        age=trace.age[-count:],
        candidates=trace.candidates[:, -count:],
    )


def count_rows(trace: TracedSteps) -> dict[str, int]:
    """Returns the number of rows that each quantity of `trace` needs, without the absent ones."""
    counts = min(trace.candidates.size, 1), len(trace.context), trace.belief.shape[1], 1
    return {name: min(x, MAX_ROWS) for name, x in zip(_QUANTITIES, counts, strict=True) if x}


def _draw_components(
    ax: Axes,
    step: np.ndarray,
    components: Mapping[str, np.ndarray],
    colors: Sequence[str],
    has_one_scale: bool,
) -> None:
    """Draws each of `components` [steps] in its own row, centered on its range."""
    values = np.ma.masked_invalid(np.array(list(components.values()), float))
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    scale = np.ma.maximum((high - low).max() if has_one_scale else high - low, 1e-30)
    offsets = (values - (low + high) / 2) / scale  # From -0.5 to 0.5.
    bounds = zip(components, low.filled(np.nan)[:, 0], high.filled(np.nan)[:, 0], strict=True)
    texts = [
        f"{name} [{a:z.3g}, {b:z.3g}]".replace("[-", "[−").replace(", -", ", −")
        for name, a, b in bounds
    ]
    if len(texts) > MAX_ROWS:
        extent = step[0], step[-1] + 1, 0.5 - len(texts), 0.5
        ax.imshow(
            offsets,
            "RdBu_r",
            aspect="auto",
            interpolation="none",
            extent=extent,
            vmin=-0.5,
            vmax=0.5,
        )
    else:
        for index, (name, offset) in enumerate(zip(components, offsets, strict=True)):
            color = colors[index % len(colors)]
            ax.step(step, 0.8 * offset - index, where="post", c=color, lw=0.8, label=name)
    stride = (len(texts) - 1) // MAX_ROWS + 1
    ax.set_yticks(-np.arange(0, len(texts), stride), texts[::stride], size=7, parse_math=False)
    ax.set_ylim(0.5 - len(texts), 0.5)


def _draw_age_posterior(ax: Axes, trace: TracedSteps, color: str) -> None:
    """Draws the true age, and a dot for each candidate whose opacity is its probability."""
    ages, weights = trace.candidates
    ax.plot(trace.step, trace.age, color="0.1", linewidth=0.6, linestyle=":", label="true age")
    if (mask := weights > 0.01).any():
        steps, alpha = trace.step[np.nonzero(mask)[0]], np.minimum(weights[mask], 1)
        ax.scatter(steps, ages[mask], 5, alpha=alpha, color=color, linewidths=0, rasterized=True)
