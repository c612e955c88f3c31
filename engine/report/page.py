"""Renders the charts, the tables and plotly.js into one HTML file."""

import colorsys
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2

from ..utils import InputError, atomic_write, import_extra
from . import tables
from .charts import build_charts
from .incidents import incident_rows
from .run_folder import READERS, Run, read_runs

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666")


def write_report(runs: Sequence[str], output: str = "report.html") -> list[str]:
    """Write a self-contained HTML report on one or more runs.

    Args:
        runs: run folders or metrics files. They are only read.
        output: the path of the page.

    Returns:
        Notes on whatever could not be read. The page shows them too.
    """
    output = os.fspath(output)
    _check_output(output)
    plotly_js = import_extra("plotly.offline", "plot").get_plotlyjs()
    read = read_runs([runs] if isinstance(runs, str | os.PathLike) else runs)
    notes = [f"{run.name}: {note}" for run in read for note in run.notes]
    page = _render(read, notes, plotly_js)
    try:
        with atomic_write(output) as file:
            file.write(page.encode(errors="backslashreplace"))
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write {output}: {cause}. Choose another output file.") from error
    return notes


def _check_output(output: str) -> None:
    if output.endswith("/") or (os.path.exists(output) and not os.path.isfile(output)):
        raise InputError(f"The output {output} is not a file. Name one, such as report.html.")
    if os.path.basename(output) in READERS or output.endswith((".pth", ".json", ".jsonl")):
        raise InputError(f"The output {output} is named like a run's own file. End it in .html.")


def _render(runs: list[Run], notes: list[str], plotly_js: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    sections = build_charts(runs, without=tables.per_class_scores(runs))
    legend = [
        {"name": run.name, "colour": _colour(index), "restarts": run.restarts}
        | {"incidents": incident_rows(run.incidents)}
        for index, run in enumerate(runs)
    ]
    return templates.get_template("page.html").render(
        runs=legend,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        notes=notes,
        overview=tables.overview_table(runs),
        results=tables.results_table(runs),
        per_class=tables.per_class_table(runs),
        logged_once=tables.logged_once_table(runs),
        configs=sum(bool(run.config) for run in runs),
        config=tables.config_table(runs) if len(runs) > 1 else tables.settings_table(runs[0]),
        sections=sections,
        charts=[chart for charts in sections.values() for chart in charts],
        plotly_js=plotly_js,
    )


def _colour(index: int) -> str:
    """Beyond the palette, steps of the golden angle keep neighbouring hues far apart."""
    if index < len(COLOURS):
        return COLOURS[index]
    channels = colorsys.hls_to_rgb(index * 0.382 % 1, 0.45, 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
