"""The Matplotlib style of reports and videos."""

import contextlib
import warnings
from collections.abc import Iterator

import matplotlib.style

_STYLE = {
    "text.parse_math": False,  # A "$" in a name is literal text.
    "pdf.fonttype": 42,  # Conferences reject the default Type 3 fonts.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Applies the style inside the block, regardless of the user's Matplotlib configuration."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield
