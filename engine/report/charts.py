"""Sorts metrics into sections, and downsamples their curves to fit the page."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from .history import Series, numbers_in
from .run_folder import Run

# A point takes at most about 45 bytes, and plotly.js 5 MB: this keeps a page under 10 MB.
POINTS_PER_PAGE = 80_000
POINTS_PER_CURVE = 600
NON_FINITE_MARKS = 50

EVALUATION = "Evaluation"
SECTIONS = ("Losses", EVALUATION, "Learning rate", "Throughput", "Memory", "Gradients", "Other")
_SECTION_BY_FIRST_WORD = {
    "validation": "Losses",
    "lr": "Learning rate",
    "samples_per_second": "Throughput",
    "time": "Throughput",
    "data_time": "Throughput",
    "rank_data_time": "Throughput",
    "memory": "Memory",
    "max_mem": "Memory",
    "grad_norm": "Gradients",
}
_HEADLINES = (
    "total_loss",
    "total_loss_max",
    "validation/total_loss",
    "samples_per_second",
    "time",
    "grad_norm/total",
)


def result_values(run: Run) -> dict[str, float]:
    """The numbers of `results.json`, under the names that they have in `metrics.json`."""
    only = next(iter(run.results.values())) if len(run.results) == 1 else None
    return dict(numbers_in(only if isinstance(only, dict) else run.results))


def sections_of(run: Run) -> dict[str, str]:
    """The section of each of the run's metrics.

    `metrics.json` does not mark evaluation results. A `task/metric` key counts as one if it is in
    `results.json`, or if it is logged at most half as often as the most frequent key.
    """
    results = result_values(run)
    series = run.history.series
    most = max((len(each.values) for each in series.values()), default=0)

    def section(name: str) -> str:
        if name in results:
            return EVALUATION
        if known := _SECTION_BY_FIRST_WORD.get(name.partition("/")[0]):
            return known
        if "/" in name and len(series[name].values) <= max(1, most / 2):
            return EVALUATION
        return "Losses" if "loss" in name.lower() else "Other"

    return {name: section(name) for name in series}


def logged_once(runs: Sequence[Run]) -> set[str]:
    """The metrics of which no run has more than one value."""
    series = [pair for run in runs for pair in run.history.series.items()]
    return {name for name, _ in series} - {name for name, each in series if len(each.values) > 1}


def build_charts(runs: Sequence[Run], without: Container[str]) -> dict[str, list[dict[str, Any]]]:
    """The charts of each section: one per metric, with a curve for each run that has it.

    Metrics in `without`, and those that were logged only once, get no chart.
    """
    sections = {name: section for run in runs[::-1] for name, section in sections_of(run).items()}
    series = {
        name: {i: found for i, run in enumerate(runs) if (found := run.history.series.get(name))}
        for name in sorted(sections.keys() - logged_once(runs), key=reading_order)
        if name not in without
    }
    limit = _points_per_curve([each for by_run in series.values() for each in by_run.values()])
    charts = defaultdict(list)
    for name, by_run in series.items():
        curves = [{"run": index, **_curve(each, limit)} for index, each in by_run.items()]
        charts[sections[name]].append({"name": name, "curves": curves})
    return {section: charts[section] for section in SECTIONS if section in charts}


def reading_order(name: str) -> tuple[int, str]:
    """A sort key that puts the headline metrics first."""
    return _HEADLINES.index(name) if name in _HEADLINES else len(_HEADLINES), name


def _points_per_curve(series: list[Series]) -> int:
    """The highest number of points per curve at which all curves together fit the page."""
    lengths = np.array([(s.abandoned.sum(), (~s.abandoned).sum()) for s in series])
    limit = POINTS_PER_CURVE
    while limit > 2 and np.minimum(lengths, limit).sum() > POINTS_PER_PAGE:
        limit = limit * 9 // 10
    return limit


def _curve(series: Series, limit: int) -> dict[str, Any]:
    kept = ~series.abandoned
    curve = downsample(series.iterations[kept], series.values[kept], limit)
    non_finite = series.iterations[~np.isfinite(series.values)]
    if len(non_finite):
        curve["non_finite"] = _evenly_chosen(non_finite, min(limit, NON_FINITE_MARKS))
    if series.abandoned.any():
        curve["abandoned"] = _abandoned_stretches(series, limit)
    return curve


def _abandoned_stretches(series: Series, limit: int) -> list[dict[str, Any]]:
    """Each launch's abandoned values. If there are too many launches, the newest are kept."""
    positions = np.flatnonzero(series.abandoned)
    ends = np.flatnonzero(np.diff(series.launches[positions])) + 1
    stretches = np.split(positions, ends)[-max(1, limit // 4) :]
    share = limit // len(stretches)
    return [downsample(series.iterations[each], series.values[each], share) for each in stretches]


def downsample(iterations: np.ndarray, values: np.ndarray, limit: int) -> dict[str, Any]:
    """At most `limit` points as `x` and `y`, with None for a value that is not finite.

    If there are more, each point is the mean of a bin of values, placed at the bin's end. `low`
    and `high` then give the bin's range, so that spikes stay visible.
    """
    finite = np.isfinite(values)
    if len(values) <= limit:
        return {"x": iterations.astype(int).tolist(), "y": _rounded(values)}
    edges = np.linspace(0, len(values), limit + 1).astype(int)
    starts, known = edges[:-1], np.where(finite, values, np.nan)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(finite, values, 0), starts)
        means = sums / np.add.reduceat(finite.astype(int), starts)
    return {
        "x": iterations[edges[1:] - 1].astype(int).tolist(),
        "y": _rounded(means),
        "low": _rounded(np.fmin.reduceat(known, starts)),
        "high": _rounded(np.fmax.reduceat(known, starts)),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]


def _evenly_chosen(iterations: np.ndarray, count: int) -> list[int]:
    chosen = np.linspace(0, len(iterations) - 1, min(count, len(iterations))).astype(int)
    return iterations[chosen].astype(int).tolist()
