"""Formats a table as plain text, a DataFrame, CSV and LaTeX, and escapes users' text in each."""

import dataclasses
import itertools
import math
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from nsbench.analysis.intervals import Estimate
from nsbench.experiments.formatting import format_columns
from nsbench.experiments.reports.footnotes import AgentLabel, format_footnotes

Row = dict[str, Any]
"""The cells by column name. A cell is a string, an AgentLabel, a number or an Estimate."""

HIGHEST, LOWEST = 1, -1  # The values of `Table.best`.

_FOOTNOTE_WIDTH = 80  # In characters. A longer row would widen a LaTeX table.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")
_LATEX_ESCAPES = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # Otherwise `\\` takes them as arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "±": r"$\pm$",
    "−": "$-$",
    "∞": r"$\infty$",
    "²": "$^2$",
    "µ": r"$\mu$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"$\mathsection$",  # The text forms of the marks need a bitmap font.
}
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


@dataclasses.dataclass(frozen=True)
class Table:
    """One table of a report.

    Attributes:
      name: the stem of its file names.
      headings: the displayed headings, by the column names of the DataFrame and the CSV file.
      hidden_columns: additional columns that only the DataFrame and the CSV file have.
      best: for each column whose best value is bold in LaTeX, `HIGHEST` or `LOWEST`. Rows are
        compared if they have the same first cell.
      digits: the decimal places of some columns. Those of other cells suit their intervals.
    """

    name: str
    title: str
    caption: str
    headings: Mapping[str, str]
    rows: Sequence[Row]
    hidden_columns: Sequence[str] = ()
    best: Mapping[str, int] = dataclasses.field(default_factory=dict)
    digits: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def visible_columns(self) -> list[str]:
        """The names of the columns that have a heading and are not empty."""
        return [key for key in self.headings if any(_format_cell(x.get(key)) for x in self.rows)]

    @property
    def footnotes(self) -> list[str]:
        """The footnotes of the agents in the visible columns."""
        cells = (row.get(key) for row in self.rows for key in self.headings)
        return format_footnotes(cell for cell in cells if isinstance(cell, AgentLabel))

    def is_text(self, key: str) -> bool:
        """Returns whether no cell of the column `key` is a number or an Estimate."""
        return all(isinstance(row.get(key), str | AgentLabel | None) for row in self.rows)

    def format_cells(self, digits: Mapping[str, int] | None = None) -> list[list[str]]:
        """Returns the headings and then the rows. A scenario is named only in its first row.

        Args:
          digits: the number of decimal places, by column. The default is `self.digits`.
        """
        keys, digits = self.visible_columns, digits or self.digits
        rows = [[_format_cell(row.get(key), digits.get(key)) for key in keys] for row in self.rows]
        if keys[0] in ("scenario", "over"):
            for row, previous in itertools.pairwise(reversed(rows)):
                if row[0] == previous[0]:
                    row[0] = ""
        return [[self.headings[key] for key in keys], *rows]

    def format_text(self) -> str:
        """Returns the title, the aligned columns and the footnotes, for a terminal."""
        right = [i for i, key in enumerate(self.visible_columns) if not self.is_text(key)]
        return "\n".join([self.title, format_columns(self.format_cells(), right), *self.footnotes])

    def to_dataframe(self) -> pd.DataFrame:
        """Returns all columns at full precision. An Estimate `x` adds `x_low` and `x_high`.

        An agent's name is followed by its footnotes in brackets, unless the table has the column
        `privileges`.
        """
        keys = dict.fromkeys([*self.headings, *self.hidden_columns])
        columns: dict[str, object] = {}
        for key in keys:
            cells = [row.get(key) for row in self.rows]
            if any(isinstance(cell, Estimate) for cell in cells):
                for i, suffix in enumerate(("", "_low", "_high")):
                    columns[key + suffix] = [float((cell or Estimate())[i]) for cell in cells]
            elif any(isinstance(cell, AgentLabel) for cell in cells):
                is_bare = key not in ("agent", "other", "baseline") or "privileges" in keys
                columns[key] = [x and (x.name if is_bare else x.expand()) for x in cells]
            elif all(isinstance(cell, int | None) for cell in cells):
                columns[key] = pd.array(cells, "Int64")
            else:
                columns[key] = cells
        return pd.DataFrame(columns)

    def format_latex(self) -> str:
        """Returns a `tabular` environment, which needs the package booktabs."""
        keys = self.visible_columns
        digits = {key: _get_column_digits([row.get(key) for row in self.rows]) for key in keys}
        digits |= self.digits
        head, *rows = ([_escape_latex(x) for x in row] for row in self.format_cells(digits))
        for column, key in enumerate(keys):
            for index in self._find_best_rows(key, digits[key]):
                rows[index][column] = rf"{{\bfseries\boldmath {rows[index][column]}}}"
            for cells, row in zip(rows, self.rows, strict=True):
                if isinstance(label := row.get(key), AgentLabel) and label.marks:
                    name, marks = _escape_latex(label.name), _escape_latex(label.marks)
                    cells[column] = rf"{name}\textsuperscript{{{marks}}}"
        align = "".join("l" if self.is_text(key) else "r" for key in keys)
        lines = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", " & ".join(head) + r" \\"]
        for index, cells in enumerate(rows):
            if index == 0 or (cells[0] and not all(x[0] for x in rows)):
                lines.append(r"\midrule")
            lines.append(" & ".join(cells) + r" \\")
        lines.append(r"\bottomrule")
        for line in (line for x in self.footnotes for line in textwrap.wrap(x, _FOOTNOTE_WIDTH)):
            text = _escape_latex(line)
            lines.append(rf"\multicolumn{{{len(keys)}}}{{l}}{{\footnotesize {text}}} \\")
        return "\n".join([*lines, r"\end{tabular}", ""])

    def _find_best_rows(self, key: str, digits: int) -> list[int]:
        """Returns the indices of the best rows in the column `key`, with ties after rounding."""
        if key not in self.best:
            return []
        group_key = self.visible_columns[0]
        groups: dict[object, dict[int, float]] = {}
        for index, row in enumerate(self.rows):
            if row.get(key) is not None and math.isfinite(value := _to_estimate(row[key]).value):
                groups.setdefault(row[group_key], {})[index] = self.best[key] * round(value, digits)
        return [
            index
            for values in groups.values()
            for index, value in values.items()
            if min(values.values()) < value == max(values.values())
        ]


def format_csv(frame: pd.DataFrame) -> bytes:
    """Returns CSV in UTF-8 with a BOM. Text that looks like a formula gets an apostrophe."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES)
        return f"'{cell}" if is_formula else cell

    return str(frame.map(escape_formula).to_csv(index=False)).encode("utf-8-sig", errors="replace")


def _to_estimate(cell: float | Estimate) -> Estimate:
    return Estimate(*map(float, cell if isinstance(cell, Estimate) else Estimate(cell)))


def _get_digits(estimate: Estimate) -> int | None:
    """Returns the decimal places that suit `estimate`, or None if any number of them does."""
    value, low, high = estimate
    # Show two digits of the distance to the nearer bound, and at most four digits of the value.
    margin = min(high - value, value - low) or high - low
    scale = max(margin, abs(value) / 100) if 0 < margin < math.inf else abs(value) / 10
    return min(max(1 - math.floor(math.log10(scale)), 0), 8) if 0 < scale < math.inf else None


def _get_column_digits(cells: Sequence[Any]) -> int:
    """Returns the upper quartile of the decimal places that suit the cells of one column."""
    numbers = [_to_estimate(cell) for cell in cells if isinstance(cell, float | Estimate)]
    digits = sorted(count for count in map(_get_digits, numbers) if count is not None)
    return digits[3 * len(digits) // 4] if digits else 0


def _format_cell(
    cell: str | AgentLabel | float | Estimate | None, digits: int | None = None
) -> str:
    if cell is None or isinstance(cell, str | AgentLabel):
        return str(cell or "")
    if isinstance(cell, int):
        return f"{cell:,}"
    value, low, high = estimate = _to_estimate(cell)
    if math.isnan(value):
        return ""
    margin = high - value
    if digits is None:
        digits = _get_digits(estimate) or 0

    def format_number(x: float) -> str:
        return f"{x:z,.{digits}f}".replace("inf", "∞").replace("-", "−")

    if math.isnan(low) or low == high:
        return format_number(value)
    if math.isfinite(margin) and math.isclose(value - low, high - value, rel_tol=1e-6):
        return f"{format_number(value)} ± {format_number(margin)}"
    return f"{format_number(value)} [{format_number(low)}, {format_number(high)}]"


def _escape_latex(text: str) -> str:
    def escape_character(char: str) -> str:
        if char in _GREEK_LETTERS:
            *_, case, _, name = unicodedata.name(char).replace("LAMDA", "LAMBDA").split()
            return f"$\\{name.lower() if case == 'SMALL' else name.title()}$"
        return _LATEX_ESCAPES.get(char, char if char.isprintable() else " ")

    return "".join(map(escape_character, text)).replace("--", "-{}-").replace("--", "-{}-")
