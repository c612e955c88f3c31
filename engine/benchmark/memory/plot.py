"""Plots the memory of one step."""

import itertools
import os
from typing import Any

from engine.memory.usage import CATEGORIES, MemoryUsage, format_bytes, unit_for
from engine.utils import InputError, atomic_write, import_extra

from .results import MemoryReport

# Stacked from the bottom, long-lived categories first. The palette is colour-blind safe.
_COLOURS = {
    "parameters": "#0072b2",
    "buffers": "#000000",
    "optimizer": "#56b4e9",
    "gradients": "#009e73",
    "communication": "#cc79a7",
    "activations": "#e69f00",
    "other": "#999999",
}
_FORMATS = ("png", "svg", "pdf")


def check_plot_path(path: str) -> None:
    """Check before the benchmark that `save_plot` can write this format."""
    import_extra("matplotlib", "plot")
    if _format(path) not in _FORMATS:
        raise InputError(f"--plot is {path}. End the name in .{', .'.join(_FORMATS)}.")


def save_plot(report: MemoryReport, path: str) -> None:
    """Draw a step of each stage's fullest rank."""
    ranks = report.one_for_each_stage()
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(9, 1.2 + 2.8 * len(ranks)), layout="constrained"
    )
    top = max(rank.usage.peak_bytes for rank in ranks)
    panels = figure.subplots(len(ranks), squeeze=False)[:, 0]
    for panel, rank in zip(panels, ranks, strict=True):
        _draw(panel, rank.usage, top)
        stage = f"stage {rank.stage}, " if len(ranks) > 1 else ""
        panel.set_title(f"{stage}rank {rank.rank}, {rank.device}", loc="left", fontsize=10)
    panels[-1].set_xlabel("allocations and frees in one step")
    figure.suptitle(report.title)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside right center", frameon=False)
    try:
        with atomic_write(path) as file:
            figure.savefig(file, format=_format(path), dpi=110)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}. Give --plot another path.") from error


def _draw(panel: Any, usage: MemoryUsage, top: int) -> None:
    name, unit = unit_for(top)
    timeline = usage.timeline
    layers = [
        [m.held[CATEGORIES.index(category)] / unit for m in timeline] for category in _COLOURS
    ]
    panel.stackplot(
        range(len(timeline)), layers, labels=_COLOURS, colors=_COLOURS.values(), step="post", lw=0
    )
    panel.set(xlim=(0, len(timeline)), ylim=(0, 1.25 * top / unit), ylabel=name)
    panel.spines[["top", "right"]].set_visible(False)
    _mark_phases(panel, usage, 1.2 * top / unit)
    at = [sum(point.held) for point in timeline].index(usage.peak_bytes)
    panel.plot(at, usage.peak_bytes / unit, "o", color="black", markersize=4)
    panel.annotate(
        f"peak {format_bytes(usage.peak_bytes)}",
        (at, usage.peak_bytes / unit),
        (0, 5),
        textcoords="offset points",
        ha="left" if at < len(timeline) / 2 else "right",
    )


def _mark_phases(panel: Any, usage: MemoryUsage, height: float) -> None:
    start = 0
    for phase, points in itertools.groupby(point.phase for point in usage.timeline):
        length = len(list(points))
        if phase == "backward":
            panel.axvspan(start, start + length, color="#f0f0f0", lw=0, zorder=0)
        if phase != "outside" and length > len(usage.timeline) / 12:  # or the word would not fit
            panel.text(start + length / 2, height, phase, ha="center", va="center", color="#555555")
        start += length


def _format(path: str) -> str:
    """matplotlib infers a format only from a path, and `atomic_write` gives it an open file."""
    return os.path.splitext(path)[1][1:].lower()
