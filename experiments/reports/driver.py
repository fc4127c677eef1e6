"""The function `report`, which reads runs and writes a page with its tables and figures."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from nsbench.errors import UsageError
from nsbench.experiments.reports import comparisons, page, tables
from nsbench.experiments.reports.collection import collect_report_data
from nsbench.experiments.reports.formats import format_csv
from nsbench.experiments.reports.notes import build_notes
from nsbench.experiments.reports.options import (
    DEFAULT_FIGURE_SIZE,
    DEFAULT_SKIP,
    check_figure_size,
    make_options,
)

_REFERENCE_OUTPUT_DIRECTORY = Path("runs/reference-report")


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `report`.

    Attributes:
      path: the path of the HTML page.
      tables: the tables at full precision, by the names of their files.
      notes: one sentence for each result that is missing or omitted.
      text: the main tables and the notes, formatted for a terminal.
    """

    path: Path
    tables: dict[str, pd.DataFrame] = dataclasses.field(repr=False)
    notes: Sequence[str]
    text: str = dataclasses.field(repr=False)


def report(
    *directories: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    agents: str | Iterable[str] | None = None,
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
    figure_size: tuple[float, float] = DEFAULT_FIGURE_SIZE,
    oracle: str | None = None,
    skip: float = DEFAULT_SKIP,
    within: int | None = None,
    reference: bool = False,
) -> Report:
    """Writes report.html, and its tables and figures into report/.

    Args:
      *directories: runs, sweeps, or directories that contain them. They may be unfinished.
      out: the output directory. The default is the first of `directories`.
      agents: the agents to show, which may include "random" and "zero". The default is all. The
        others still serve as references, so the selection changes only the ranks.
      names: the displayed names, such as {"context_avg": "Ours"}.
      baseline: the agent from which the table `differences` has the paired differences.
      figure_size: the width and height of a figure with one panel, in inches. A figure with
        several panels is twice as wide.
      oracle: the agent whose oracle-normalized return is 1. The default is the one that receives
        the true context.
      skip: the initial fraction of each seed run that the adaptation and detection metrics omit.
      within: the maximum number of steps from a change to its alarm. The default accepts an alarm
        until the next change.
      reference: whether to add the results of the built-in agents on the suite `core`, at the
        runs' number of steps. With no directory, the report has only those.

    Returns:
      The path of the page, the tables and the notes.

    Raises:
      UsageError: if an argument is invalid, or a directory has no results.
      RunError: if a stored file is damaged, or the report cannot be written.
    """
    paths = [Path(directory).expanduser() for directory in directories]
    if not paths and not reference:
        raise UsageError("name the directory of a run or a sweep.")
    if out is None:
        out = paths[0] if paths else _REFERENCE_OUTPUT_DIRECTORY
    options = make_options(skip, within, oracle, baseline, agents, names)
    figure_size = check_figure_size(figure_size)
    report_data = collect_report_data(paths, options, reference)
    groups = list(comparisons.build_comparison_groups(report_data, report_data.notes))
    report_data.notes += build_notes(report_data, groups)

    main_tables, detail_tables = tables.build_tables(report_data, groups)
    frames = {table.name: table.to_dataframe() for table in main_tables + detail_tables}
    frames["lives"] = tables.build_seed_table(report_data)
    contents = {f"{name}.csv": format_csv(frame) for name, frame in frames.items()}
    for table in main_tables + detail_tables:
        contents[f"{table.name}.tex"] = table.format_latex().encode(errors="replace")
    title = ", ".join(path.resolve().name for path in paths) or "Reference results"
    images = page.save_figures(report_data, groups, figure_size, contents)
    html = page.render_page(title, report_data, main_tables, detail_tables, images)
    page_path = page.write_files(Path(out).expanduser(), html, contents)

    texts = [table.format_text() for table in reversed(main_tables)]
    if report_data.notes:
        texts.append("\n".join(report_data.notes))
    return Report(page_path, frames, report_data.notes, "\n\n".join(texts))
