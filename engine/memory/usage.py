"""The memory usage of a device, and the formatting and parsing of sizes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from engine.utils import InputError

CATEGORIES = (
    "parameters",
    "buffers",
    "gradients",
    "optimizer",
    "activations",
    "communication",
    "other",
)
_PREFIXES = "KMGT"


class TimelinePoint(NamedTuple):
    """The bytes in each of `CATEGORIES`, just after an allocation or a free."""

    phase: str
    held: tuple[int, ...]


@dataclass(frozen=True)
class MemoryUsage:
    """One device's tensor memory during tracking, in bytes.

    Attributes:
        at_peak: the size of each category at the peak.
        phase: the phase of the peak: `forward`, `backward`, `optimizer`, or `outside` of these.
        highest: the maximum of each category, which need not fall on the peak.
        activations_by_module: the activations at their maximum, by module, largest first.
        timeline: every change, in order.
    """

    at_peak: dict[str, int]
    phase: str
    highest: dict[str, int]
    activations_by_module: dict[str, int]
    timeline: list[TimelinePoint] = field(repr=False)

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())

    def as_dict(self) -> dict[str, Any]:
        """Everything but the timeline, as plain values."""
        figures = {name: value for name, value in vars(self).items() if name != "timeline"}
        return {"peak_bytes": self.peak_bytes, **figures}

    def __str__(self) -> str:
        parts = [f"{name} {format_bytes(size)}" for name, size in self.at_peak.items() if size]
        return f"{format_bytes(self.peak_bytes)} ({self.phase}): {', '.join(parts)}"


def fullest_device(peaks: Mapping[torch.device, MemoryUsage]) -> torch.device:
    """The accelerator with the highest peak, or the CPU if there is no accelerator."""
    return max(peaks, key=lambda device: (device.type != "cpu", peaks[device].peak_bytes))


def unit_for(size: float) -> tuple[str, int]:
    """The largest binary unit that is at most `size`, as its name and its bytes."""
    power = max((n for n in range(len(_PREFIXES) + 1) if size >= 1024**n), default=0)
    return (f"{_PREFIXES[power - 1]}iB" if power else "B"), 1024**power


def format_bytes(size: float) -> str:
    name, unit = unit_for(size)
    return f"{size / unit:.{0 if unit == 1 else 1}f} {name}"


def parse_bytes(text: str) -> int:
    """The bytes in `24GiB`, `24 GB` or `1.5g`. `GB` is decimal, and a bare `G` binary."""
    if text.isdecimal() and int(text) >= 2**20:  # a smaller bare number is a forgotten unit
        return int(text)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?B?)|B)\s*", text.upper())
    if not match or not float(match[1]):
        raise InputError(f"{text!r} is not a memory size. Write it with a unit, as in 24GiB.")
    number, prefix, ending = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return round(float(number) * (1000 if ending == "B" else 1024) ** power)
