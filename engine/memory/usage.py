"""What a device held, and how to write amounts of memory."""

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


class Moment(NamedTuple):
    """The bytes in each of `CATEGORIES`, just after a tensor was made or freed."""

    phase: str
    held: tuple[int, ...]


@dataclass(frozen=True)
class MemoryUsage:
    """One device's tensor memory over a stretch of time, in bytes.

    Attributes:
        at_peak: what the peak consists of, by category.
        phase: where the peak falls: `forward`, `backward`, `optimizer`, or `outside` of these.
        highest: each category's own maximum, whenever that was.
        activations_by_module: who made the activations held at their maximum, largest first.
        timeline: every change, in order.
    """

    at_peak: dict[str, int]
    phase: str
    highest: dict[str, int]
    activations_by_module: dict[str, int]
    timeline: list[Moment] = field(repr=False)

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


def fullest(peaks: Mapping[torch.device, MemoryUsage]) -> torch.device:
    """The device that decides whether a rank fits: its fullest accelerator, or else the CPU."""
    return max(peaks, key=lambda device: (device.type != "cpu", peaks[device].peak_bytes))


def unit_for(size: float) -> tuple[str, int]:
    """The largest binary unit that `size` fills, and its bytes."""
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
        raise InputError(f"{text!r} is no amount of memory. Write it with a unit, as in 24GiB.")
    number, prefix, ending = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return round(float(number) * (1000 if ending == "B" else 1024) ** power)
