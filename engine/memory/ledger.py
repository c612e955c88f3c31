"""A record of storages as they come and go."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .usage import CATEGORIES, MemoryUsage, Moment

# Later evidence may say what a storage is for. It replaces a label further down this list.
_CERTAINTY = (
    "parameters",
    "buffers",
    "optimizer",
    "gradients",
    "communication",
    "partial gradients",  # on their way into `.grad`, or into a collective
    "activations",
    "other",
)


@dataclass(eq=False, slots=True)
class Block:
    """One storage. Its label holds for its whole life, however late it is learnt."""

    device: torch.device
    label: str = "other"
    module: str = ""
    size: int = 0

    @property
    def category(self) -> str:
        return self.label.removeprefix("partial ")

    def relabel(self, label: str) -> None:
        self.label = min(self.label, label, key=_CERTAINTY.index)


class _Change(NamedTuple):
    block: Block
    size: int
    phase: str


class Ledger:
    """Follows storages without keeping them alive.

    Any thread may free one, so changes are only appended here, and added up when asked for.
    """

    def __init__(self) -> None:
        self.phase = "outside"
        self._live: dict[int, tuple[Block, weakref.ref]] = {}
        self._opening: dict[Block, int] = {}
        self._changes: list[_Change] = []

    def find(self, storage: torch.UntypedStorage) -> Block | None:
        entry = self._live.get(id(storage))
        return entry[0] if entry else None

    def add(self, storage: torch.UntypedStorage, block: Block, *, existed: bool = False) -> Block:
        """Follow a storage that was made just now or, if it `existed`, before the record began."""
        key = id(storage)
        self._live[key] = block, weakref.ref(storage, lambda _: self._free(key))
        if existed:
            block.size = self._opening[block] = storage.nbytes()
        self.resize(block, storage.nbytes())
        return block

    def resize(self, block: Block, size: int) -> None:
        if size != block.size:
            self._changes.append(_Change(block, size - block.size, self.phase))
            block.size = size

    def _free(self, key: int) -> None:
        if entry := self._live.pop(key, None):
            self.resize(entry[0], 0)

    def restart(self) -> None:
        """Forget the past, and begin with what is held now."""
        past, self._changes = self._changes, []
        held = Counter(self._opening)
        for block, size, _ in past:
            held[block] += size
        self._opening = dict(+held)

    def close(self) -> None:
        """Take no more notice of what is freed."""
        self._live.clear()

    def usage(self) -> dict[torch.device, MemoryUsage]:
        """The usage of each device that held anything."""
        opening = [_Change(block, size, "outside") for block, size in self._opening.items()]
        changes = list(self._changes)
        devices = dict.fromkeys(block.device for block, size, _ in opening + changes if size)
        return {
            device: _add_up(
                [change for change in opening if change.block.device == device],
                [change for change in changes if change.block.device == device],
            )
            for device in devices
        }


def _add_up(opening: list[_Change], changes: list[_Change]) -> MemoryUsage:
    held = dict.fromkeys(CATEGORIES, 0)
    for block, size, _ in opening:
        held[block.category] += size
    timeline = [Moment("outside", tuple(held.values()))]
    for block, size, phase in changes:
        held[block.category] += size
        timeline.append(Moment(phase, tuple(held.values())))

    peak = max(timeline, key=lambda moment: sum(moment.held))
    series = dict(zip(CATEGORIES, zip(*(m.held for m in timeline), strict=True), strict=True))
    highest = {category: max(sizes) for category, sizes in series.items()}
    by_module: Counter[str] = Counter()
    for block, size, _ in opening + changes[: series["activations"].index(highest["activations"])]:
        if block.category == "activations":
            by_module[block.module] += size
    at_peak = dict(zip(CATEGORIES, peak.held, strict=True))
    return MemoryUsage(at_peak, peak.phase, highest, dict((+by_module).most_common()), timeline)
