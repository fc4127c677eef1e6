"""Renders the HTML page of a report, and writes it with the files to which it links."""

import base64
import datetime
import io
import json
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jinja2

from nsbench.experiments.reports import figures
from nsbench.experiments.reports.comparisons import ComparisonGroup
from nsbench.experiments.reports.formats import Table
from nsbench.experiments.reports.model import ReportData
from nsbench.experiments.reports.plot_style import use_plot_style
from nsbench.utils import files

_PAGE_NAME, _FILES_DIRECTORY = "report.html", "report"
_INDEX_NAME = ".written.json"  # Lists the files of the last report, so that stale ones are deleted.
_DPI = 160


class PageImages(NamedTuple):
    """The template's images of the aggregates, and those of each scenario."""

    suite: list[dict[str, object]]
    scenarios: list[list[dict[str, object]]]


def save_figures(
    report_data: ReportData,
    groups: Sequence[ComparisonGroup],
    size: figures.Size,
    contents: dict[str, bytes],
) -> PageImages:
    """Draws all figures, and adds their files to `contents`, by name."""
    images = PageImages([], [])
    with use_plot_style():
        for group in groups:
            stem = f"suite-{group.steps}" if len(groups) > 1 else "suite"
            if sum(other.steps == group.steps for other in groups) > 1:
                stem += f"-{files.make_slug(group.suite or 'other')}"
            plots = figures.plot_comparison_group(report_data, group, size, stem)
            images.suite.extend(_encode_figures(plots, contents))
        for scenario in report_data.scenarios:
            plots = figures.plot_scenario(report_data, scenario, size)
            images.scenarios.append(_encode_figures(plots, contents))
    return images


def render_page(
    title: str,
    report_data: ReportData,
    main_tables: list[Table],
    detail_tables: list[Table],
    images: PageImages,
) -> str:
    """Returns the HTML of the page."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        title=title,
        run_count=sum(len(results.ended) for _, results in report_data.list_results()),
        credit=f"nsbench {metadata.version('nsbench')} on {datetime.date.today()}",
        notes=report_data.notes,
        main_tables=main_tables,
        detail_tables=detail_tables,
        suite_images=images.suite,
        scenarios=list(zip(report_data.scenarios, images.scenarios, strict=True)),
        styles=report_data.styles,
        files_directory=_FILES_DIRECTORY,
    )


def write_files(output_directory: Path, html: str, contents: dict[str, bytes]) -> Path:
    """Replaces the last report's files with `html` and `contents`. Returns the page's path."""
    directory = output_directory / _FILES_DIRECTORY
    index_path, page_path = directory / _INDEX_NAME, output_directory / _PAGE_NAME
    with files.report_write_errors(output_directory):
        previous_names = json.loads(index_path.read_bytes()) if index_path.exists() else []
        for name, content in contents.items():
            _write_atomically(directory / name, content)
        for path in directory.iterdir():
            if path.name in previous_names and path.name not in contents:
                path.unlink()
        _write_atomically(index_path, json.dumps(list(contents)).encode())
        _write_atomically(page_path, html.encode(errors="replace"))
    return page_path


def _encode_figures(
    plots: Iterable[figures.RenderedFigure], contents: dict[str, bytes]
) -> list[dict[str, object]]:
    """Adds the PNG and the PDF of each figure to `contents`, and returns the template's images."""
    images: list[dict[str, object]] = []
    for name, caption, figure, is_wide in plots:
        figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI)
        figure.set_layout_engine(None)  # A second layout would cost as much as drawing.
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        contents |= {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}
        encoded = base64.b64encode(png.getvalue()).decode()
        images.append({"name": name, "caption": caption, "is_wide": is_wide, "png": encoded})
    return images


def _write_atomically(path: Path, content: bytes) -> None:
    with files.open_atomic(path) as file:
        file.write(content)
