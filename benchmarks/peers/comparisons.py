"""The comparisons. Each one chooses its jobs, runs them and returns a row of figures for each."""

import importlib.util
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.benchmark.timing import speed_ratio, summarize
from engine.utils.errors import RunError

from .interleaved_runs import JobSpec, peak_memory, startup_seconds, time_interleaved
from .workloads import Workload

Row = dict[str, Any]

HAND_WRITTEN = "hand-written loop"
IN_FLOAT32 = f"{HAND_WRITTEN}, float32"
NO_COMMUNICATION = "no communication"
# As on several machines, the gradients, the stop flags and the losses all go over gloo.
_NO_SHARED_MEMORY = {"HOOKLINE_SHARED_MEMORY": "0"}
_DEALT = "fit, dealing one loader's batches"
_CHANNELS_LAST = "MODEL.CHANNELS_LAST True"
_AUTOTUNER = "CUDNN_BENCHMARK True"
_CUDA_GRAPHS = "MODEL.COMPILE.ENABLED True MODEL.COMPILE.MODE reduce-overhead"
_EXPANDABLE_SEGMENTS = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
_UPDATE_TOLERANCE = 0.02  # the relative difference in weight change that rounding can cause


@dataclass(frozen=True)
class Settings:
    """The command line's options. Without `peers`, only the hand-written loop and Hookline run."""

    rounds: int = 5
    turn_seconds: float = 1.0
    overrides: Sequence[str] = ()
    detectron2_python: str | None = None
    peers: bool = True

    @contextmanager
    def workload(self, name: str, ranks: int) -> Iterator[Workload]:
        with tempfile.TemporaryDirectory(prefix="hookline-") as folder:
            yield Workload(name, ranks, self.overrides, Path(folder))


def missing_peers(settings: Settings) -> list[str]:
    """Return the names of the peers that are not installed."""
    missing = [name for name in ("Lightning", "Accelerate") if not _installed(name.lower())]
    return missing + ["Detectron2"] * (
        not settings.detectron2_python and not _installed("detectron2")
    )


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _peer_jobs(work: Workload, settings: Settings) -> list[JobSpec]:
    specs = [work.peer(HAND_WRITTEN, "hand_written", spawn=True), work.hookline()]
    if not settings.peers:
        return specs
    missing = missing_peers(settings)
    if not work.shares_gpus:  # they require one GPU per rank
        specs += [work.peer(n, n.lower()) for n in ("Lightning", "Accelerate") if n not in missing]
    python = settings.detectron2_python or sys.executable
    if not work.loads_in(python):
        print(f"\nLeft out of {work.title}: Detectron2, which is on another version of Python.")
    elif "Detectron2" not in missing:
        own_loop = None if python == sys.executable else f"{HAND_WRITTEN}, Detectron2's torch"
        specs.append(
            work.peer("Detectron2", "detectron2", python=python, spawn=True, baseline=own_loop)
        )
        specs += (
            [work.peer(own_loop, "hand_written", python=python, spawn=True)] if own_loop else []
        )
    return specs


def compare_speed(work: Workload, settings: Settings) -> list[Row]:
    """Compare the step times of Hookline and the peers on the same cached batches.

    In mixed precision, each row also has its speed relative to the hand-written loop in float32.
    """
    specs, fused = _peer_jobs(work, settings), f"loop with fused {work.cfg.SOLVER.OPTIMIZER}"
    if work.has_cpu_ranks:
        specs.insert(2, work.hookline("Hookline over gloo", environment=_NO_SHARED_MEMORY))
    if settings.peers and work.ranks > 1:
        specs.append(work.peer(f"{fused} and bucket views", "tuned"))
        specs.append(work.peer(NO_COMMUNICATION, "no_communication"))
    elif settings.peers:
        specs.append(work.peer(fused, "tuned"))
    if work.cfg.SOLVER.AMP.ENABLED:
        specs.append(work.peer(IN_FLOAT32, "hand_written", "--float32", spawn=True))
    timings = time_interleaved(specs, settings.rounds, settings.turn_seconds)
    other_work = (NO_COMMUNICATION, IN_FLOAT32)
    require_same_update({n: t.weight_change for n, t in timings.items() if n not in other_work})
    seconds = {name: timing.seconds for name, timing in timings.items()}
    rows = speed_rows(specs, seconds)
    for row in rows if IN_FLOAT32 in seconds else ():
        row["speed_to_float32"] = speed_ratio(seconds[row["name"]], seconds[IN_FLOAT32])
    return rows


def compare_fit(work: Workload, settings: Settings) -> list[Row]:
    """Compare `fit` with the hand-written loop, both on an ordinary `DataLoader`."""
    specs = [work.peer(HAND_WRITTEN, "on_data_loader", spawn=True), work.fit("fit")]
    specs += [work.fit(_DEALT, "--dealt")] * (work.ranks > 1)
    specs += [work.fit("fit over gloo", environment=_NO_SHARED_MEMORY)] * work.has_cpu_ranks
    timings = time_interleaved(specs, settings.rounds, settings.turn_seconds)
    # The dealt loader has the samples in another order.
    require_same_update({n: t.weight_change for n, t in timings.items() if n != _DEALT})
    return speed_rows(specs, {name: timing.seconds for name, timing in timings.items()})


def require_same_update(weight_changes: dict[str, float]) -> None:
    """Raise `RunError` unless every job's weights changed by as much as the first job's."""
    expected, *others = weight_changes.values()
    if not all(math.isclose(other, expected, rel_tol=_UPDATE_TOLERANCE) for other in others):
        raise RunError(
            f"The jobs did not do the same work. Their weights changed by {weight_changes}."
        )


def compare_memory(work: Workload, settings: Settings) -> list[Row]:
    """Compare the peak host memory of whole jobs."""
    specs = _peer_jobs(work, settings)
    peaks = {each.name: peak_memory(each) for each in specs}
    return [
        {
            "name": each.name,
            "peak_bytes": peaks[each.name],
            "ratio": peaks[each.name] / peaks[each.baseline or HAND_WRITTEN],
            "baseline": each.baseline or HAND_WRITTEN,
        }
        for each in specs
    ]


def compare_loading(work: Workload, settings: Settings) -> list[Row]:
    """Compare the time of an epoch with that of torchvision's data set and transforms."""
    work.unpack_for_torchvision()
    specs = [
        work.peer(f"DataLoader, workers: {workers}", "torchvision_loader", f"--workers={workers}")
        for workers in (0, 1, 2)
    ]
    specs.append(work.hookline(cached=False))
    steps = 60_000 // work.cfg.SOLVER.IMS_PER_BATCH
    timings = time_interleaved(specs, settings.rounds, settings.turn_seconds, steps)
    return speed_rows(specs, {name: [s * steps for s in t.seconds] for name, t in timings.items()})


def compare_startup(work: Workload, settings: Settings) -> list[Row]:
    """Compare the time from the command to the end of the first step."""
    specs = [work.peer("torch.multiprocessing.spawn", "hand_written", spawn=True), work.hookline()]
    seconds: dict[str, list[float]] = {each.name: [] for each in specs}
    for _ in range(settings.rounds):
        for each in specs:
            seconds[each.name].append(startup_seconds(each))
    return speed_rows(specs, seconds)


def compare_switches(work: Workload, settings: Settings) -> list[Row]:
    """Compare Hookline's defaults with one setting changed at a time.

    On CUDA the baseline is the hand-written loop, and both also run with all switches together.
    """
    cuda = work.cfg.MODEL.DEVICE.startswith("cuda")
    float32, convolutions = not work.cfg.SOLVER.AMP.ENABLED, "resnet" in work.title
    specs = [work.peer(HAND_WRITTEN, "hand_written")] if cuda else []
    specs.append(work.hookline("defaults"))
    for name, overrides, applies in [
        ("gloo in place of shared memory", "PARALLEL.DDP.SHARED_MEMORY False", not cuda),
        ("channels-last", _CHANNELS_LAST, convolutions),
        ("cuDNN autotuner", _AUTOTUNER, cuda and convolutions),
        ("bfloat16", "SOLVER.AMP.ENABLED True SOLVER.AMP.DTYPE bfloat16", float32),
        ("TF32", "FLOAT32_PRECISION high", cuda and float32),
        ("torch.compile", "MODEL.COMPILE.ENABLED True", True),
        ("malloc keeps freed memory", "KEEP_FREED_MEMORY True", not cuda),
        ("CUDA graphs", _CUDA_GRAPHS, cuda and not convolutions),
        ("all switches", f"{_CHANNELS_LAST} {_AUTOTUNER} {_CUDA_GRAPHS}", cuda and convolutions),
    ]:
        specs += [work.hookline(name, *overrides.split())] if applies else []
    if cuda:
        specs.append(work.hookline("expandable segments", environment=_EXPANDABLE_SEGMENTS))
        specs.append(work.peer(f"{HAND_WRITTEN}, all switches", "all_switches"))
    timings = time_interleaved(specs, settings.rounds, settings.turn_seconds)
    return speed_rows(specs, {name: timing.seconds for name, timing in timings.items()})


def speed_rows(specs: Sequence[JobSpec], seconds: dict[str, list[float]]) -> list[Row]:
    """Return each job's times, and its speed relative to its baseline."""
    return [
        {
            "name": each.name,
            "seconds": summarize(seconds[each.name]),
            "speed": speed_ratio(seconds[each.name], seconds[each.baseline or specs[0].name]),
            "baseline": each.baseline or specs[0].name,
        }
        for each in specs
    ]


_MODELS = ("deep_mlp", "resnet18", "small_gpt", "tiny_mlp")
_TRAINING = [f"{name}:{ranks}" for ranks in (2, 1) for name in _MODELS]
# Each comparison, and its workloads as CONFIG:RANKS.
COMPARISONS = {
    "speed": (compare_speed, _TRAINING),
    "fit": (compare_fit, _TRAINING),
    "memory": (compare_memory, ["deep_mlp:2"]),
    "loading": (compare_loading, ["fashion_mlp:1"]),
    "startup": (compare_startup, ["tiny_mlp:8"]),
    "switches": (compare_switches, ["deep_mlp:2", "resnet18:2"]),
}


def default_workloads(comparison: str, gpus: int) -> list[str]:
    """Return the default workloads of `comparison`. With GPUs, two large models are added."""
    is_timed = comparison in ("speed", "switches")
    large = [f"{name}:{min(gpus, 2)}" for name in ("resnet50", "gpt") if gpus and is_timed]
    return [*large, *COMPARISONS[comparison][1]]
