"""Drawing operations that several plots share."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from nsbench.analysis.intervals import Estimate
from nsbench.errors import UsageError
from nsbench.experiments.reports.footnotes import AgentLabel
from nsbench.experiments.reports.palette import Style

_POINTS_PER_CHARACTER = 5.2  # Of a title.


def prepare_axes(ax: Axes | None, xlabel: str, ylabel: str, title: str = "") -> Axes:
    """Returns `ax`, or the axes of a new pyplot figure, with these labels as literal text."""
    if ax is None:
        from matplotlib import pyplot  # This selects a backend, which a report does not need.

        ax = pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise UsageError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    width = max(round(get_size(ax)[0] / _POINTS_PER_CHARACTER), 20)
    ax.set_title(textwrap.fill(title, width, max_lines=3, placeholder="…"), parse_math=False)
    return ax


def get_size(ax: Axes) -> np.ndarray:
    """Returns the width and the height of `ax` in points."""
    return np.array(ax.bbox.size) * 72 / ax.figure.dpi


def format_step_axis(ax: Axes, stop: float, start: float = 0) -> None:
    ax.set_xlim(start, stop)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.locator_params(axis="x", nbins="auto", steps=[1, 2, 5, 10])


def draw_estimate(
    ax: Axes, x: np.ndarray, estimate: Estimate, label: AgentLabel, style: Style
) -> None:
    """Draws a line, with its interval as a band."""
    is_known = np.isfinite(estimate.value)  # A short run has fewer bins than points.
    x, value, low, high = (array[is_known] for array in (x, *estimate))
    ax.plot(x, value, **style._asdict(), marker="." if len(x) < 5 else "", label=str(label))
    ax.fill_between(x, low, high, color=style.color, alpha=0.15, linewidth=0)
