"""Who is compared with whom, and in what. Each comparison gives rows of figures."""

import importlib.util
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.utils.errors import RunError

from ..timing import speed_ratio, summarize
from .arena import Contender, peak_memory, race, startup_seconds
from .workloads import Workload

Row = dict[str, Any]

HAND_WRITTEN = "hand-written loop"
LIMIT = "no communication"
_EXPANDABLE_SEGMENTS = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "2000000000"}
_SAME_UPDATE = 0.02  # the relative difference in the weights' change that rounding may explain


@dataclass(frozen=True)
class Settings:
    """What the command line chose."""

    rounds: int = 5
    lap_seconds: float = 1.0
    overrides: Sequence[str] = ()
    detectron2_python: str | None = None

    @contextmanager
    def workload(self, name: str, ranks: int) -> Iterator[Workload]:
        with tempfile.TemporaryDirectory(prefix="hookline-") as folder:
            yield Workload(name, ranks, self.overrides, Path(folder))


def missing_peers(settings: Settings) -> list[str]:
    """The peers that cannot take part."""
    missing = [name for name in ("Lightning", "Accelerate") if not _installed(name.lower())]
    return missing + ["Detectron2"] * (
        not settings.detectron2_python and not _installed("detectron2")
    )


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _field(work: Workload, settings: Settings) -> list[Contender]:
    field = [work.peer(HAND_WRITTEN, "hand_written", spawn=True), work.hookline()]
    missing = missing_peers(settings)
    if not work.shares_gpus:  # they insist on a GPU for each rank
        field += [work.peer(n, n.lower()) for n in ("Lightning", "Accelerate") if n not in missing]
    if "Detectron2" not in missing:
        python = settings.detectron2_python or sys.executable
        own_loop = None if python == sys.executable else f"{HAND_WRITTEN}, Detectron2's torch"
        field.append(
            work.peer("Detectron2", "detectron2", python=python, spawn=True, baseline=own_loop)
        )
        field += (
            [work.peer(own_loop, "hand_written", python=python, spawn=True)] if own_loop else []
        )
    return field


def compare_speed(work: Workload, settings: Settings) -> list[Row]:
    """Every contender on the same cached batches."""
    field, fused = _field(work, settings), f"loop with fused {work.cfg.SOLVER.OPTIMIZER}"
    if work.ranks > 1:
        field.append(work.peer(f"{fused} and bucket views", "tuned"))
        field.append(work.peer(LIMIT, "no_communication"))
    else:
        field.append(work.peer(fused, "tuned"))
    results = race(field, settings.rounds, settings.lap_seconds)
    require_same_update({n: result["distance"] for n, result in results.items() if n != LIMIT})
    return speed_rows(field, {name: result["seconds"] for name, result in results.items()})


def require_same_update(distances: dict[str, float]) -> None:
    """Refuse a comparison in which a contender's weights moved otherwise than the first one's."""
    expected = next(iter(distances.values()))
    if not all(math.isclose(each, expected, rel_tol=_SAME_UPDATE) for each in distances.values()):
        raise RunError(
            f"The contenders did not do the same work. Their weights moved by {distances}."
        )


def compare_memory(work: Workload, settings: Settings) -> list[Row]:
    """The peak of each whole job."""
    field = _field(work, settings)
    peaks = {each.name: peak_memory(each) for each in field}
    return [
        {
            "name": each.name,
            "peak_bytes": peaks[each.name],
            "ratio": peaks[each.name] / peaks[each.baseline or HAND_WRITTEN],
            "baseline": each.baseline or HAND_WRITTEN,
        }
        for each in field
    ]


def compare_loading(work: Workload, settings: Settings) -> list[Row]:
    """Whole epochs, against torchvision's data set and transforms with each number of workers."""
    work.unpack_for_torchvision()
    field = [
        work.peer(f"DataLoader, workers: {workers}", "torchvision_loader", f"--workers={workers}")
        for workers in (0, 1, 2)
    ]
    field.append(work.hookline(cached=False))
    steps = 60_000 // work.cfg.SOLVER.IMS_PER_BATCH
    results = race(field, settings.rounds, settings.lap_seconds, steps)
    return speed_rows(
        field, {name: [s * steps for s in r["seconds"]] for name, r in results.items()}
    )


def compare_startup(work: Workload, settings: Settings) -> list[Row]:
    """From the command to the end of the first step."""
    field = [work.peer("torch.multiprocessing.spawn", "hand_written", spawn=True), work.hookline()]
    seconds: dict[str, list[float]] = {each.name: [] for each in field}
    for _ in range(settings.rounds):
        for each in field:
            seconds[each.name].append(startup_seconds(each))
    return speed_rows(field, seconds)


def compare_switches(work: Workload, settings: Settings) -> list[Row]:
    """Hookline with one setting changed at a time."""
    cuda = work.cfg.MODEL.DEVICE.startswith("cuda")
    field = [work.hookline("defaults")]
    for name, overrides, applies in [
        ("gloo in place of shared memory", "PARALLEL.DDP.SHARED_MEMORY False", not cuda),
        ("channels-last", "MODEL.CHANNELS_LAST True", "resnet" in work.title),
        ("bfloat16", "SOLVER.AMP.ENABLED True SOLVER.AMP.DTYPE bfloat16", True),
        ("TF32", "FLOAT32_PRECISION high", cuda),
        ("torch.compile", "MODEL.COMPILE.ENABLED True", True),
        ("CUDA graphs", "MODEL.COMPILE.ENABLED True MODEL.COMPILE.MODE reduce-overhead", cuda),
    ]:
        field += [work.hookline(name, *overrides.split())] if applies else []
    if cuda:
        field.append(work.hookline("expandable segments", environment=_EXPANDABLE_SEGMENTS))
    else:
        field.append(work.hookline("malloc keeps freed memory", environment=_KEEP_FREED_MEMORY))
    results = race(field, settings.rounds, settings.lap_seconds)
    return speed_rows(field, {name: result["seconds"] for name, result in results.items()})


def speed_rows(field: Sequence[Contender], seconds: dict[str, list[float]]) -> list[Row]:
    """Each contender's times, and its speed relative to its baseline."""
    return [
        {
            "name": each.name,
            "seconds": summarize(seconds[each.name]),
            "speed": speed_ratio(seconds[each.name], seconds[each.baseline or field[0].name]),
            "baseline": each.baseline or field[0].name,
        }
        for each in field
    ]


_TRAINING = ["deep_mlp:2", "resnet18:2", "tiny_mlp:2", "tiny_mlp:1"]
# Each comparison, and its workloads as CONFIG:RANKS.
COMPARISONS = {
    "speed": (compare_speed, _TRAINING),
    "memory": (compare_memory, ["deep_mlp:2"]),
    "loading": (compare_loading, ["fashion_mlp:1"]),
    "startup": (compare_startup, ["tiny_mlp:8"]),
    "switches": (compare_switches, ["deep_mlp:2", "resnet18:2"]),
}


def default_workloads(comparison: str, gpus: int) -> list[str]:
    """What `comparison` runs on unless it is told. GPUs also get models that can keep them busy."""
    is_timed = comparison in ("speed", "switches")
    large = [f"{name}:{min(gpus, 2)}" for name in ("resnet50", "gpt") if gpus and is_timed]
    return [*large, *COMPARISONS[comparison][1]]
