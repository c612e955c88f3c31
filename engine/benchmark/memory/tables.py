"""Formats the memory report as text."""

from typing import Any

from tabulate import tabulate

from engine.memory.usage import format_bytes, unit_for

from .results import MemoryReport, RankMemory

_TOP_MODULES = 5


def render(report: MemoryReport) -> str:
    parts = [report.title, *_rank_tables(report.ranks)]
    parts += filter(None, map(_module_table, report.one_for_each_stage()))
    if report.memory_limit:
        parts.append(_fit_table(report, report.memory_limit))
    remarks = [f"Warning: {line}" for line in report.warnings()]
    remarks += [f"Note: {line}" for line in report.notes]
    remarks += [report.data] if report.data and report.data not in report.notes else []
    return "\n\n".join(filter(None, [*parts, "\n".join(remarks)]))


def _rank_tables(ranks: list[RankMemory]) -> list[str]:
    highest = max(rank.usage.peak_bytes for rank in ranks)
    name, unit = unit_for(min(highest / 10, 2**20))  # in GiB, a shard would round to nothing
    staged = any(rank.stage for rank in ranks)
    peaks, context = [], []
    for rank in ranks:
        who = {"rank": rank.rank, "stage": rank.stage if staged else None}
        for device, usage in rank.devices.items():
            sizes = _scaled({"peak": usage.peak_bytes, **usage.at_peak}, unit)
            peaks.append({**who, "device": str(device), **sizes, "phase": usage.phase})
        others = {
            "most activations": rank.usage.highest["activations"],
            "start-up peak": rank.startup_bytes,
            "save peak": rank.save_bytes,
            **{key.replace("_bytes", " (CUDA)"): size for key, size in rank.cuda.items()},
            "process RSS": rank.rss_bytes,
        }
        milliseconds = rank.step_seconds and rank.step_seconds * 1000
        context.append({**who, **_scaled(others, unit), "step (ms)": milliseconds})
    return [
        f"At the peak of a step, in {name}:\n{_table(peaks)}",
        f"Other figures, in {name}:\n{_table(context)}",
    ]


def _module_table(rank: RankMemory) -> str:
    by_module, total = rank.usage.activations_by_module, rank.usage.highest["activations"]
    rows = [
        {"module": name, "activations": format_bytes(size), "share": f"{size / total:.0%}"}
        for name, size in list(by_module.items())[:_TOP_MODULES]
    ]
    heading = f"The modules that hold the most activations on rank {rank.rank}:"
    return f"{heading}\n{_table(rows)}" if rows else ""


def _fit_table(report: MemoryReport, limit: int) -> str:
    rows = [
        {
            "strategy": fit.strategy,
            "batch": fit.batch,
            "peak": fit.peak_bytes and format_bytes(fit.peak_bytes),
            "largest batch": (fit.largest_batch or "none") if fit.peak_bytes else None,
            "its peak": fit.peak_bytes_at_largest and format_bytes(fit.peak_bytes_at_largest),
        }
        for fit in report.fits
    ]
    remarks = [f"{fit.strategy}: {fit.remark}" for fit in report.fits if fit.remark]
    heading = f"The largest SOLVER.IMS_PER_BATCH within {format_bytes(limit)} on each rank:"
    return "\n".join([heading, _table(rows), *remarks])


def _scaled(sizes: dict[str, Any], unit: int) -> dict[str, float | None]:
    return {name: None if size is None else size / unit for name, size in sizes.items()}


def _table(rows: list[dict[str, Any]]) -> str:
    """A table without the columns that no row fills."""
    columns = [key for key in rows[0] if any(row.get(key) is not None for row in rows)]
    cells = [[row.get(key) for key in columns] for row in rows]
    return tabulate(cells, columns, floatfmt=".1f", missingval="-")
