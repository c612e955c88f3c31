"""The page's tables. Each maps the label of a row to its cells, one for each run."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..config.differences import differences
from .charts import EVALUATION, logged_once, reading_order, result_values, sections_of
from .run_folder import Run

Table = dict[str, list[str]]
MISSING = "\N{EN DASH}"


def overview_table(runs: Sequence[Run]) -> Table:
    """Each run's progress, speed and memory. Rows that no run can fill are left out."""
    rows: dict[str, Callable[[Run], str]] = {
        "Path": lambda run: run.path,
        "Test sets": _test_sets,
        "Iterations": _progress,
        "Restarts": lambda run: str(len(run.restarts)),
        "Incidents": _incident_counts,
        "Last total loss": lambda run: _last(run, "total_loss"),
        "Largest total loss": lambda run: _summary(run, "total_loss_max", np.max),
        "Last validation loss": lambda run: _last(run, "validation/total_loss"),
        "Samples per second, median": lambda run: _summary(run, "samples_per_second", np.median),
        "Seconds per iteration, median": lambda run: _summary(run, "time", np.median),
        "Peak process memory, MB": lambda run: _summary(run, "memory/rss_mb", np.max),
        "Peak GPU memory, MB": lambda run: _summary(run, "memory/max_allocated_mb", np.max),
    }
    table = {label: [cell(run) for run in runs] for label, cell in rows.items()}
    return {label: cells for label, cells in table.items() if set(cells) != {MISSING}}


def results_table(runs: Sequence[Run]) -> Table:
    """Each run's latest evaluation, without the per-class scores."""
    columns = [_results(run) for run in runs]
    names = {name for column in columns for name in column} - per_class_scores(runs).keys()
    return {name: _cells(name, columns) for name in sorted(names, key=reading_order)}


def per_class_scores(runs: Sequence[Run]) -> dict[str, tuple[str, str]]:
    """The metric and the class of each result with a name like `bbox/AP-person`.

    Names of classes and test sets may contain hyphens too, so the metric's mean over the classes
    must also be a result: `bbox/AP`, or `sem_seg/mIoU` for `sem_seg/IoU-road`.
    """
    names = dict.fromkeys(name for run in runs for name in _results(run))
    means = {*names, *(re.sub(r"/m(?=[^/]+$)", "/", name) for name in names)}
    return {
        name: (name[:at], name[at + 1 :])
        for name in names
        for at in reversed(range(len(name)))
        if name[at] == "-" and name[:at] in means
    }


def per_class_table(runs: Sequence[Run]) -> tuple[list[str], Table]:
    """The metrics that have per-class scores, and for each class a cell per metric and run."""
    columns, scores = [_results(run) for run in runs], per_class_scores(runs).values()
    metrics = sorted({metric for metric, _ in scores})
    return metrics, {
        label: [cell for metric in metrics for cell in _cells(f"{metric}-{label}", columns)]
        for _, label in scores
    }


def logged_once_table(runs: Sequence[Run]) -> Table:
    """The metrics that have a single value, and so no chart, unless the results show it."""
    once, results = logged_once(runs), [_results(run) for run in runs]
    columns = [{n: s.values[0] for n, s in run.history.series.items() if n in once} for run in runs]
    return {
        name: _cells(name, columns)
        for name in sorted(once, key=reading_order)
        if any(
            cell not in (MISSING, result)
            for cell, result in zip(_cells(name, columns), _cells(name, results), strict=True)
        )
    }


def config_table(runs: Sequence[Run]) -> Table:
    """The settings on which the runs differ. Runs without a config are not compared."""
    configs = [run.config for run in runs if run.config]
    keys = {key for other in configs[1:] for key, _, _ in differences(configs[0], other)}
    return {key: [_setting(run.config, key) for run in runs] for key in sorted(keys)}


def settings_table(run: Run) -> Table:
    """All of one run's settings."""
    return {key: [_setting(run.config, key)] for key in sorted(run.config)}


def _cells(name: str, columns: list[dict[str, float]]) -> list[str]:
    return [_number(column[name]) if name in column else MISSING for column in columns]


def _setting(config: dict[str, Any], key: str) -> str:
    return (str(config[key]) or '""') if key in config else MISSING


def _number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.6g}"


def _last(run: Run, name: str) -> str:
    last = name in run.history.series and run.history.series[name].last()
    return _number(last[1]) if last else MISSING


def _summary(run: Run, name: str, statistic: Callable[[np.ndarray], Any]) -> str:
    values = run.history.series[name].values if name in run.history.series else np.empty(0)
    finite = values[np.isfinite(values)]
    return _number(float(f"{statistic(finite):.4g}")) if len(finite) else MISSING


def _incident_counts(run: Run) -> str:
    counts = Counter(str(incident.get("kind", "")) for incident in run.incidents)
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common()) or MISSING


def _test_sets(run: Run) -> str:
    names = list(run.results) or run.config.get("DATASETS.TEST")
    return ", ".join(map(str, names)) if names and isinstance(names, list | tuple) else MISSING


def _progress(run: Run) -> str:
    series = run.history.series
    steps = [series["total_loss"]] if "total_loss" in series else series.values()
    done = max((last[0] + 1 for each in steps if (last := each.last())), default=0)
    planned = run.config.get("SOLVER.MAX_ITER", run.config.get("train.max_iter"))
    if not isinstance(planned, int) or run.config.get("SOLVER.MAX_EPOCHS"):
        return f"{done:,}"
    return f"{done:,} of {planned:,}"


def _results(run: Run) -> dict[str, float]:
    """The values of `results.json`, or else those of the last evaluation in `metrics.json`."""
    if values := result_values(run):
        return values
    names = [name for name, section in sections_of(run).items() if section == EVALUATION]
    return {name: last[1] for name in names if (last := run.history.series[name].last())}
