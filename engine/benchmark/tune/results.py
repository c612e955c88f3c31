"""The result of a search, as a table and as JSON."""

from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from engine.memory.usage import format_bytes

from .peaks import Changes
from .rounds import Speedup

TOO_LARGE, DIFFERS, ALTERS = "does not fit", "another update", "alters results"
FITS, FASTER, SLOWER, NO_GAIN, UNFINISHED = "fits", "faster", "slower", "no gain", "out of time"


def describe(changes: Changes) -> str:
    """Return `changes` as overrides for the command line."""
    return " ".join(f"{key} {value}" for key, value in changes.items()) or "the starting config"


@dataclass
class Row:
    """One candidate.

    Attributes:
        changes: to the starting config.
        measured_bytes: on the largest batch; `cuda_bytes` is the allocator's, on the first ones.
        speed: over the whole run, relative to the reference.
        difference: the relative difference of its first gradients from the reference's.
        tolerance: how large that may be.
    """

    changes: Changes
    outcome: str = UNFINISHED
    cause: str = ""
    predicted_bytes: int | None = None
    measured_bytes: int | None = None
    cuda_bytes: int | None = None
    speed: Speedup | None = None
    compile_seconds: float = 0.0
    difference: float | None = None
    tolerance: float | None = None

    @property
    def peak_bytes(self) -> int:
        return max(self.measured_bytes or self.predicted_bytes or 0, self.cuda_bytes or 0)


@dataclass
class Tuning:
    """The candidates in the order in which they were tried, and the choice.

    Attributes:
        hardware: what the candidates ran on; empty if they were only predicted.
        reference: the row whose update and speed the others were compared with.
        warnings: how the choice alters the results.
    """

    world_size: int
    memory_limit: int
    hardware: str
    rows: list[Row] = field(default_factory=list)
    reference: Row | None = None
    chosen: Row | None = None
    is_confirmed: bool = False
    is_cut_short: bool = False
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def has_tried(self, changes: Changes) -> bool:
        return any(row.changes == changes for row in self.rows)

    def set_reference(self, reference: Row) -> None:
        for row in self.rows:
            row.speed = None
        self.reference, reference.speed = reference, Speedup()

    def summary(self) -> str:
        """Return what the choice rests on."""
        chosen, reference = self.chosen, self.reference
        job = f"{self.world_size:,} rank{'s' * (self.world_size > 1)}"
        job += f" with up to {format_bytes(self.memory_limit)} each"
        if not self.hardware:
            return (
                f"Chosen from predictions for {job}. No speed was measured, and no update checked."
            )
        text = f"Tuned for {job}, on {self.hardware}."
        if chosen and reference and chosen is not reference:
            text += f" Relative to {describe(reference.changes)}, its speed is {chosen.speed}."
        elif reference:
            text += f" Nothing was measurably faster than {describe(reference.changes)}."
        if reference and reference.changes:
            text += " Updates were compared with that of those settings, not the starting config's."
        if self.is_cut_short:
            text += " The search ended at --time-limit, with more to try."
        return text

    def as_dict(self) -> dict[str, Any]:
        return {
            "task": "tune",
            "predicted": not self.hardware,
            "hardware": self.hardware,
            "is_cut_short": self.is_cut_short,
            "world_size": self.world_size,
            "memory_limit_bytes": self.memory_limit,
            "chosen": _row_dict(self.chosen) if self.chosen else None,
            "candidates": [_row_dict(row) for row in self.rows],
            "warnings": self.warnings,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        cells = [_cells(number, row, row is self.chosen) for number, row in enumerate(self.rows, 1)]
        columns = [key for key in cells[0] if any(each[key] for each in cells)] if cells else []
        table = tabulate(
            [[each[key] for key in columns] for each in cells], columns, disable_numparse=True
        )
        causes = [f"{number}: {row.cause}" for number, row in enumerate(self.rows, 1) if row.cause]
        remarks = [f"Warning: {line}" for line in self.warnings]
        remarks += [f"Note: {line}" for line in self.notes]
        return "\n\n".join(filter(None, [table, "\n".join(causes), "\n".join(remarks)]))


def _row_dict(row: Row) -> dict[str, Any]:
    speed, noise = row.speed or (None, None)
    return vars(row) | {"speed": speed, "noise": noise}


def _cells(number: int, row: Row, is_chosen: bool) -> dict[str, str]:
    return {
        "": f"{number}{'*' * is_chosen}",
        "settings": "\n".join(describe({k: v}) for k, v in row.changes.items()) or describe({}),
        "predicted": format_bytes(row.predicted_bytes) if row.predicted_bytes else "",
        "measured": format_bytes(row.measured_bytes) if row.measured_bytes else "",
        "CUDA": format_bytes(row.cuda_bytes) if row.cuda_bytes else "",
        "compile": f"{row.compile_seconds:.0f} s" if row.compile_seconds else "",
        "difference": ""
        if row.difference is None
        else f"{row.difference:.0e}".replace("0e+00", "0"),
        "speed": str(row.speed or ""),
        "outcome": row.outcome,
    }
