"""Records when storages are allocated, resized and freed."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .usage import CATEGORIES, MemoryUsage, TimelinePoint

# A storage that gets several labels keeps the one that comes first here.
_LABEL_PRIORITY = (
    "parameters",
    "buffers",
    "optimizer",
    "gradients",
    "communication",
    "partial gradients",  # not yet added to `.grad` or passed to a collective
    "activations",
    "other",
)


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage. Its final label applies to its whole lifetime."""

    device: torch.device
    label: str = "other"
    module: str = ""
    size: int = 0

    @property
    def category(self) -> str:
        return self.label.removeprefix("partial ")

    def relabel(self, label: str) -> None:
        self.label = min(self.label, label, key=_LABEL_PRIORITY.index)


class _Change(NamedTuple):
    block: Allocation
    size: int
    phase: str


class AllocationLog:
    """Tracks storages through weak references.

    Any thread may free a storage, so changes are only appended to a list, which `usage` sums.
    """

    def __init__(self) -> None:
        self.phase = "outside"
        self._live: dict[int, tuple[Allocation, weakref.ref]] = {}
        self._initial: dict[Allocation, int] = {}
        self._changes: list[_Change] = []

    def find(self, storage: torch.UntypedStorage) -> Allocation | None:
        entry = self._live.get(id(storage))
        return entry[0] if entry else None

    def add(
        self, storage: torch.UntypedStorage, block: Allocation, *, existed: bool = False
    ) -> Allocation:
        """Track a new storage or, if it `existed`, one that is older than the log."""
        key = id(storage)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))
        if existed:
            block.size = self._initial[block] = storage.nbytes()
        self.resize(block, storage.nbytes())
        return block

    def resize(self, block: Allocation, size: int) -> None:
        if size != block.size:
            self._changes.append(_Change(block, size - block.size, self.phase))
            block.size = size

    def _free(self, key: int) -> None:
        if entry := self._live.pop(key, None):
            self.resize(entry[0], 0)

    def restart(self) -> None:
        """Drop the recorded changes, and start from the current allocations."""
        past, self._changes = self._changes, []
        held = Counter(self._initial)
        for block, size, _ in past:
            held[block] += size
        self._initial = dict(+held)

    def close(self) -> None:
        """Stop recording frees."""
        self._live.clear()

    def usage(self) -> dict[torch.device, MemoryUsage]:
        """The usage of each device that held anything."""
        initial = [_Change(block, size, "outside") for block, size in self._initial.items()]
        changes = list(self._changes)
        devices = dict.fromkeys(block.device for block, size, _ in initial + changes if size)
        return {
            device: _sum_changes(
                [change for change in initial if change.block.device == device],
                [change for change in changes if change.block.device == device],
            )
            for device in devices
        }


def _sum_changes(initial: list[_Change], changes: list[_Change]) -> MemoryUsage:
    held = dict.fromkeys(CATEGORIES, 0)
    for block, size, _ in initial:
        held[block.category] += size
    timeline = [TimelinePoint("outside", tuple(held.values()))]
    for block, size, phase in changes:
        held[block.category] += size
        timeline.append(TimelinePoint(phase, tuple(held.values())))

    peak = max(timeline, key=lambda point: sum(point.held))
    series = dict(zip(CATEGORIES, zip(*(m.held for m in timeline), strict=True), strict=True))
    highest = {category: max(sizes) for category, sizes in series.items()}
    by_module: Counter[str] = Counter()
    for block, size, _ in initial + changes[: series["activations"].index(highest["activations"])]:
        if block.category == "activations":
            by_module[block.module] += size
    at_peak = dict(zip(CATEGORIES, peak.held, strict=True))
    return MemoryUsage(at_peak, peak.phase, highest, dict((+by_module).most_common()), timeline)
