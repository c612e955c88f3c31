"""Times repeated rounds, and summarizes and saves the results."""

import argparse
import json
import math
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from engine import comm
from engine.utils import InputError
from engine.utils.devices import available_cores
from engine.utils.file_io import write_text
from engine.utils.urls import redact_urls


@dataclass(frozen=True)
class TimingOptions:
    """How long to measure: `rounds` rounds of `iterations` steps, after `warmup` untimed ones."""

    warmup: int = 5
    rounds: int = 5
    iterations: int | None = None  # None: as many as take about a second
    baseline: bool = True

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "TimingOptions":
        return cls(args.warmup, args.rounds, args.iterations, not args.no_baseline)

    def steps_per_round(self, seconds_per_step: float) -> int:
        return self.iterations or max(2, round(1 / seconds_per_step))

    def repeat(self, run: Callable[[int], float]) -> list[float]:
        """Each round's result of `run(steps)`, which returns the seconds per step."""
        run(self.warmup)
        steps = self.steps_per_round(run(self.warmup))
        return [run(steps) for _ in range(self.rounds)]


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type for a finite number above 0."""

    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range. Use a number above 0.")
        return kind(text)

    return number


def clock() -> float:
    """The time in seconds, read after synchronizing the accelerator."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()


def time_steps(step: Callable[[], object], steps: int) -> float:
    """The slowest rank's seconds per call over `steps` calls. Every rank must call this."""
    comm.synchronize()
    start = clock()
    for _ in range(steps):
        step()
    return max(comm.all_gather(clock() - start)) / steps


def summarize(values: Sequence[float]) -> dict[str, float]:
    """The median, minimum and maximum of `values`."""
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def speed_ratio(seconds: Sequence[float], baseline: Sequence[float]) -> dict[str, float]:
    """The speedup over the baseline, computed per round so that drift cancels."""
    return summarize([theirs / ours for ours, theirs in zip(seconds, baseline, strict=True)])


def show(summary: Mapping[str, float], scale: float = 1, digits: int = 2) -> str:
    """A summary as `median (min to max)`."""
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(
        *(summary[key] * scale for key in ("median", "min", "max")), d=digits
    )


def describe_hardware(device: str) -> str:
    """The processor, the accelerator and torch's version, as text."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    accelerator = "CPU only" if device == "cpu" else device
    if device.startswith("cuda"):
        accelerator = torch.cuda.get_device_name(torch.device(device))
    return f"{available_cores()} cores of {processor}, {accelerator}, torch {torch.__version__}"


def save_json(results: Mapping[str, Any], path: str) -> None:
    try:
        write_text(path, json.dumps(redact_urls(results), indent=2) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error}. Give --json another path.") from error
