"""Formats the comparisons as tables and as a chart."""

import math
from typing import Any

from tabulate import tabulate

from engine.benchmark.timing import show
from engine.utils import PathManager, import_extra

from .comparisons import HAND_WRITTEN, NO_COMMUNICATION

_COLOURS = {
    HAND_WRITTEN: "#9aa0a6",
    "Detectron2": "#e69f00",
    "Lightning": "#cc79a7",
    "Accelerate": "#009e73",
    "Hookline": "#0072b2",
    "Hookline over gloo": "#56b4e9",
}
_COLUMNS = 4
_UNITS = {"loading": ("seconds an epoch", 1), "startup": ("seconds to the first step", 1)}


def format_comparison(result: dict[str, Any]) -> str:
    """Format one comparison on one workload, with each figure's median and range."""
    rows = result["rows"]
    if result["comparison"] == "memory":
        headers = ["peak PSS, MB", "ratio", "relative to"]
        cells = [
            [row["name"], f"{row['peak_bytes'] / 1e6:,.0f}", f"{row['ratio']:.2f}", row["baseline"]]
            for row in rows
        ]
    else:
        unit, scale = _UNITS.get(result["comparison"], ("ms a step", 1000))
        headers = [unit, "speed", "relative to"]
        cells = [
            [row["name"], show(row["seconds"], scale, 3), show(row["speed"]), row["baseline"]]
            for row in rows
        ]
    if "speed_to_float32" in rows[0]:
        headers.append("speed relative to float32")
        cells = [
            [*own, show(row["speed_to_float32"])] for own, row in zip(cells, rows, strict=True)
        ]
    title = f"{result['comparison']}: {result['workload']}"
    return tabulate(cells, [title, *headers], disable_numparse=True)


def draw_chart(results: list[dict[str, Any]], hardware: str, path: str) -> None:
    """Draw a bar chart of each speed comparison into `path`."""
    results = [result for result in results if result["comparison"] == "speed"]
    columns = min(len(results), _COLUMNS)
    lines = math.ceil(len(results) / columns)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(1.4 + 2.4 * columns, 2.7 * lines), layout="constrained"
    )
    panels = figure.subplots(lines, columns, sharey="row", squeeze=False)
    for unused in panels.flat[len(results) :]:
        unused.set_visible(False)
    for panel, result in zip(panels.flat, results, strict=False):
        speeds = {row["name"]: row["speed"] for row in result["rows"]}
        for name in [name for name in _COLOURS if name in speeds]:
            median, low, high = (speeds[name][key] for key in ("median", "min", "max"))
            panel.barh(name, median, xerr=[[median - low], [high - median]], color=_COLOURS[name])
            panel.annotate(f" {median:.2f}", (high, name), va="center")
        note = (
            f"\n{NO_COMMUNICATION}: {speeds[NO_COMMUNICATION]['median']:.2f}"
            if NO_COMMUNICATION in speeds
            else "\n"
        )
        panel.set_title(result["workload"] + note, fontsize=10)
        panel.margins(x=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for first in panels[:, 0]:
        first.invert_yaxis()
    figure.supxlabel(f"Speed relative to the {HAND_WRITTEN}, on {hardware}", fontsize=9)
    with PathManager.open(path, "wb") as file:
        figure.savefig(file, format=path.rpartition(".")[2], dpi=130)
