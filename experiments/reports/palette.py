"""Assigns each agent a color and a line style that remain distinct with color blindness."""

import itertools
import zlib
from collections.abc import Iterable
from typing import NamedTuple

LineStyle = str | tuple[int, tuple[float, ...]]


class Style(NamedTuple):
    """Keyword arguments of Matplotlib's `plot`."""

    color: str
    linestyle: LineStyle = "-"


GRAY = "#767676"

# The Okabe-Ito palette without yellow, which has too little contrast on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_LINE_STYLES: list[LineStyle] = ["-", (0, (5, 1.5)), (0, (4, 1.2, 1, 1.2)), (0, (1.5, 1.2))]
_FIXED_STYLES = {
    "avg": Style(COLORS[0]),
    "context_avg": Style(COLORS[1]),
    "oracle_avg": Style("#000000"),
    "random": Style(GRAY, ":"),
    "zero": Style(GRAY, "--"),
}


def assign_styles(names: Iterable[str]) -> dict[str, Style]:
    """Returns a style for each name. It depends only on the name, unless two names collide."""
    styles, names = dict(_FIXED_STYLES), set(names)
    for name in ("context_avg", "oracle_avg"):  # The reference results have the gate.
        if name not in names and (gated_name := f"{name} (conditioning=gate)") in names:
            styles[gated_name] = styles[name]
    for name in sorted(names - styles.keys()):
        offset = zlib.crc32(name.encode(errors="replace")) % len(COLORS)
        pairs = itertools.product(_LINE_STYLES, COLORS[offset:] + COLORS[:offset])
        candidates = [Style(color, linestyle) for linestyle, color in pairs]
        styles[name] = next((x for x in candidates if x not in styles.values()), candidates[0])
    return styles
