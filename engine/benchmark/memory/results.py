"""The results of the memory benchmark, and their JSON form."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from engine.memory.usage import MemoryUsage, format_bytes, fullest_device

from .data_scan import DataScan

Peaks = dict[torch.device, MemoryUsage]

HOST = torch.device("cpu")
_WARNING_RATIO = 1.01  # times the step's peak


@dataclass
class RankMemory:
    """One rank's memory. A prediction has no timing, RSS or CUDA allocator figures.

    Attributes:
        devices: the usage in a step; `startup` and `saving` are the peaks before and after.
        cuda: the allocator's peaks on the rank's fullest GPU, by their JSON names.
        foreign_gpus: the bytes that it has reserved on GPUs of other ranks; 0 is a bare context.
    """

    rank: int
    stage: int
    devices: Peaks
    startup: dict[torch.device, int]
    saving: dict[torch.device, int]
    step_seconds: float | None = None
    rss_bytes: int | None = None
    cuda: dict[str, int] = field(default_factory=dict)
    foreign_gpus: dict[int, int] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return fullest_device(self.devices)

    @property
    def usage(self) -> MemoryUsage:
        return self.devices[self.device]

    @property
    def startup_bytes(self) -> int:
        return self.startup.get(self.device, 0)

    @property
    def save_bytes(self) -> int | None:
        return self.saving.get(self.device)

    @property
    def needed_bytes(self) -> int:
        """What a memory limit applies to: the peak of start-up and of a step."""
        return max(self.usage.peak_bytes, self.startup_bytes)

    def warnings(self) -> list[str]:
        step = self.usage.peak_bytes
        lines = [
            f"On rank {self.rank}, {name} peaks at {format_bytes(size)}"
            f"{'' if device == self.device else f' on {device}'}, above the {format_bytes(step)} "
            f"of a step{'' if device == self.device else f' on {self.device}'}."
            for name, peaks in {"start-up": self.startup, "a save": self.saving}.items()
            for device, size in peaks.items()
            if size > step * _WARNING_RATIO
        ]
        return lines + [
            f"Rank {self.rank} holds {f'{format_bytes(size)} and ' if size else ''}a CUDA context "
            f"on cuda:{index}, another rank's GPU. Look for a fixed device, such as 'cuda:0', and "
            "for torch.load without map_location."
            for index, size in self.foreign_gpus.items()
        ]

    def as_dict(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "stage": self.stage,
            "device": str(self.device),
            **self.usage.as_dict(),
            "startup_peak_bytes": self.startup_bytes,
            "save_peak_bytes": self.save_bytes,
            "step_seconds": self.step_seconds,
            "rss_bytes": self.rss_bytes,
            **self.cuda,
            "devices": {str(device): usage.as_dict() for device, usage in self.devices.items()},
        }


@dataclass(frozen=True)
class Fit:
    """The result of the batch size search for one strategy.

    Attributes:
        peak_bytes: the fullest rank's, at `batch`; None if the strategy refuses the job.
        largest_batch: the largest `SOLVER.IMS_PER_BATCH` that fits; 0 if none does.
    """

    strategy: str
    batch: int
    peak_bytes: int | None = None
    largest_batch: int = 0
    peak_bytes_at_largest: int | None = None
    remark: str = ""


@dataclass
class MemoryReport:
    """The memory of a job's ranks, and the result of any batch size search.

    Attributes:
        data: how much of the data was looked at, for the largest batch.
    """

    strategy: str
    world_size: int
    batch: int
    predicted: bool
    ranks: list[RankMemory]
    notes: list[str] = field(default_factory=list)
    memory_limit: int | None = None
    fits: list[Fit] = field(default_factory=list)
    data: str = ""

    def with_scan(self, scan: DataScan) -> "MemoryReport":
        """Record what `scan` has seen. It is a note too, unless any batch would give this peak."""
        self.data = str(scan) if scan.batches else ""
        if self.data and not scan.is_conclusive:
            self.notes = [*self.notes, self.data]
        return self

    @property
    def title(self) -> str:
        ranks = f"{self.world_size:,} rank{'s' * (self.world_size > 1)}"
        how = "Predicted" if self.predicted else "Measured"
        return f"{how} memory: {self.strategy} on {ranks}, batch {self.batch:,}"

    def one_for_each_stage(self) -> list[RankMemory]:
        """The fullest rank of each stage."""
        rising = sorted(self.ranks, key=lambda rank: (rank.usage.peak_bytes, -rank.rank))
        return [rank for _, rank in sorted({rank.stage: rank for rank in rising}.items())]

    def warnings(self) -> list[str]:
        """The warnings of each stage's first rank, and of ranks that use another rank's GPU."""
        first = {rank.stage: rank.rank for rank in reversed(self.ranks)}.values()
        shown = [rank for rank in self.ranks if rank.rank in first or rank.foreign_gpus]
        return [line for rank in shown for line in rank.warnings()]

    def as_dict(self) -> dict[str, Any]:
        limited = {"memory_limit_bytes": self.memory_limit, "fits": [*map(asdict, self.fits)]}
        return {
            "task": "memory",
            "predicted": self.predicted,
            "strategy": self.strategy,
            "world_size": self.world_size,
            "batch": self.batch,
            "ranks": [rank.as_dict() for rank in self.ranks],
            **(limited if self.memory_limit else {}),
            "data": self.data,
            "warnings": self.warnings(),
            "notes": self.notes,
        }
