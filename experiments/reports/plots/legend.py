"""Fits a legend, with the agents' footnotes, into a bounded area below a plot."""

import functools
import itertools
import math
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.transforms import ScaledTranslation

from nsbench.experiments.reports.footnotes import AgentLabel, format_footnotes
from nsbench.experiments.reports.palette import Style
from nsbench.experiments.reports.plots.drawing import get_size

MAX_HEIGHT_FRACTION = 0.25  # Of a figure with one panel.

_AXES_HEIGHT_FRACTION = 0.77  # That of Matplotlib's default subplot in its figure.
_FONT_SIZES = (8, 7, 6)
_NAME_LENGTHS = (sys.maxsize, 60, 44, 32, 24)
# In units of the font size.
_SPACING: dict[str, Any] = {
    "handlelength": 2.0,
    "handletextpad": 0.5,
    "columnspacing": 1.2,
    "labelspacing": 0.3,
}
_ENTRY_PADDING, _LINE_HEIGHT = 3.7, 1.35


class _Layout(NamedTuple):
    height: float
    font_size: int
    column_count: int
    texts: list[str]
    footnote: str


def add_legend(
    parent: Axes | Figure, entries: Mapping[AgentLabel, Style], only_footnotes: bool = False
) -> None:
    """Adds a legend below an axes, or below a figure with constrained layout.

    If it would exceed `MAX_HEIGHT_FRACTION`, its font shrinks, and then long names are abbreviated
    as far as they remain distinct.
    """
    position: dict[str, Any]
    if isinstance(parent, Axes):
        width, height = get_size(parent) * (0.8 if only_footnotes else 1.05, 1)
        max_height = MAX_HEIGHT_FRACTION * height / _AXES_HEIGHT_FRACTION
        label_height = 2.6 * parent.xaxis.label.get_fontproperties().get_size_in_points() + 10
        offset = ScaledTranslation(0, -label_height / 72, parent.figure.dpi_scale_trans)
        position = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        position["bbox_transform"] = parent.transAxes + offset
    else:
        width, height = parent.get_size_inches() * 72 * (0.95, 1)
        max_height, position = MAX_HEIGHT_FRACTION * height, {"loc": "outside lower center"}
    layouts = []
    for length, font_size in itertools.product(_NAME_LENGTHS, _FONT_SIZES):
        labels = [label._replace(name=_abbreviate(label.name, length)) for label in entries]
        if len(set(labels)) == len(labels):
            texts = [] if only_footnotes else list(map(str, labels))
            layouts.append(_arrange(texts, format_footnotes(labels), font_size, width))
            if layouts[-1].height <= max_height:
                break
    layout = min(layouts, key=lambda layout: layout.height)
    if not layout.height:
        return
    handles = [Line2D([], [], **style._asdict()) for style in entries.values()]
    legend = parent.legend(
        handles[: len(layout.texts)],
        [" "] * len(layout.texts),
        ncols=layout.column_count,
        fontsize=layout.font_size,
        title=layout.footnote,
        title_fontsize=layout.font_size - 0.5,
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        **_SPACING,
        **position,
    )
    # Matplotlib before 3.10 drops a label that starts with "_", unless it is set afterwards.
    for text, content in zip(legend.get_texts(), layout.texts, strict=True):
        text.set(text=content, parse_math=False)
    legend.get_title().set(parse_math=False, color="0.3", multialignment="center")
    legend.get_children()[0].get_children().reverse()  # Moves the title below the entries.


def _arrange(texts: list[str], footnotes: Sequence[str], font_size: int, width: float) -> _Layout:
    """Returns the layout with the fewest rows that fits `width`. Wider texts are wrapped."""
    max_width = width / font_size - _ENTRY_PADDING
    texts = [_wrap_text(text, max_width) for text in texts]
    widths = np.array([_measure_text(text) + _ENTRY_PADDING for text in texts]) * font_size
    line_counts = np.array([text.count("\n") + 1 for text in texts])
    column_count, row_count = 1, line_counts.sum()
    for count in range(2, len(texts) + 1):
        fits = sum(column.max() for column in np.array_split(widths, count)) <= width
        if fits and (rows := max(map(sum, np.array_split(line_counts, count)))) < row_count:
            column_count, row_count = count, rows
    lines: list[str] = []
    for footnote in footnotes:
        if lines and _measure_text(joined := f"{lines[-1]}   {footnote}") * font_size <= width:
            lines[-1] = joined
        else:
            lines += _wrap_text(footnote, width / font_size).splitlines()
    height = (row_count + len(lines)) * _LINE_HEIGHT * font_size
    return _Layout(height, font_size, column_count, texts, "\n".join(lines))


def _wrap_text(text: str, width: float) -> str:
    """Breaks `text` into lines of about `width` times the font size."""
    if (ratio := _measure_text(text) / max(width, 1)) <= 1:
        return text
    return textwrap.fill(text, math.ceil(len(text) / ratio))


@functools.lru_cache(maxsize=1024)
def _measure_text(text: str) -> float:
    """Returns the width of `text` in units of the font size."""
    measure, font = text_to_path.get_text_width_height_descent, FontProperties(size=1)
    return max((measure(line, font, False)[0] for line in text.splitlines()), default=0)


def _abbreviate(name: str, length: int) -> str:
    """Replaces the middle of a name of more than `length` characters."""
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"
