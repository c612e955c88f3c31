"""Hooks that report memory use: at chosen steps, and after an out-of-memory error."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from tabulate import tabulate

from engine import comm
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.memory import MemoryTracker
from engine.memory.out_of_memory import PostMortem, allocator_error, post_mortem
from engine.memory.usage import MemoryUsage, format_bytes, fullest_device
from engine.parallel.recomputing import Recomputed, RecomputedInRuns
from engine.utils import InputError
from engine.utils.devices import device_of

logger = logging.getLogger(__name__)

_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "outside": "outside the model and the optimizer",
}


@HOOK_REGISTRY.register()
class MemoryBreakdown(HookBase):
    """Tracks a step's memory, logs its peak, and records it in MiB under `memory/`.

    It tracks each launch's second step, which is the first that has optimizer state, and then one
    step in every `period`, unless that is 0. The other steps have no overhead.

    Attributes:
        peaks: each device's usage in the step that was tracked last.
    """

    priority = Priority.TIMER  # so that no evaluation or save after the step is counted

    def __init__(self, period: int = 0) -> None:
        if type(period) is not int or period < 0:
            raise InputError(
                f"MemoryBreakdown's period is {period!r}. Use a number of steps, or 0."
            )
        self.peaks: dict[torch.device, MemoryUsage] = {}
        self._period = period
        self._tracker: MemoryTracker | None = None

    def before_step(self) -> None:
        trainer = self.trainer
        second = min(trainer.start_iter + 1, trainer.max_iter - 1)
        if trainer.iter == second or (self._period and (trainer.iter + 1) % self._period == 0):
            self._tracker = MemoryTracker(*_tracked_objects(trainer)).__enter__()

    def after_step(self) -> None:
        if tracker := self._stop_tracking():
            self.peaks = tracker.peaks
            for device, usage in self.peaks.items():
                logger.info(
                    "Peak memory on %s in iteration %d: %s", device, self.trainer.iter, usage
                )
            usage = self.peaks[fullest_device(self.peaks)]
            for name, size in {"peak": usage.peak_bytes, **usage.at_peak}.items():
                self.trainer.storage.put_scalar(
                    f"memory/{name}", size / 2**20, smoothing_hint=False
                )

    def after_rollback(self) -> None:
        self._stop_tracking()

    def on_exception(self, error: BaseException) -> None:
        self._stop_tracking()

    def _stop_tracking(self) -> MemoryTracker | None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.__exit__()
        return tracker


@HOOK_REGISTRY.register()
class OutOfMemoryReport(HookBase):
    """Adds the memory in use, and settings that would reduce it, to an out-of-memory error."""

    def on_exception(self, error: BaseException) -> None:
        cause = allocator_error(error)
        if cause is None:
            return
        trainer = self.trainer
        on_host = isinstance(cause, MemoryError) or "CPUAllocator" in str(cause)
        device = torch.device("cpu") if on_host else device_of(trainer.model)
        found = post_mortem(error, _tracked_objects(trainer), device)
        rows = [(name, format_bytes(size)) for name, size in found.held.items()]
        place = _PHASES[found.phase] + (f", in {found.module}" if found.module else "")
        report = "\n".join(
            [
                f"\nRank {comm.get_rank()} ran out of memory on {device} at iteration "
                f"{trainer.iter}, {place}. As far as is known, it held:\n",
                tabulate(rows + _totals(device), colalign=("left", "right"), tablefmt="plain"),
                "\nWhat would help:",
                *(f"- {line}" for line in _advice(trainer, found, device)),
                "\n`hookline-benchmark --task memory --memory-limit SIZE`, with this job's config "
                "and flags, finds the largest batch that fits under each strategy.",
            ]
        )
        error.__notes__ = [*getattr(error, "__notes__", ()), report]
        if sys.version_info < (3, 11) and comm.get_world_size() == 1:  # nothing shows the note
            logger.error("%s", report)


def _tracked_objects(trainer: Any) -> list[Any]:
    return [trainer.model, *(objective.optimizer for objective in trainer.objectives)]


def _totals(device: torch.device) -> list[tuple[str, str]]:
    if device.type == "cuda":
        sizes = {
            "allocated by torch": torch.cuda.memory_allocated(device),
            "reserved by torch": torch.cuda.memory_reserved(device),
            "the GPU's memory": torch.cuda.get_device_properties(device).total_memory,
        }
    else:
        sizes = {
            "the whole process (RSS)": psutil.Process().memory_info().rss,
            "the machine's memory": psutil.virtual_memory().total,
        }
    return [(name, format_bytes(size)) for name, size in sizes.items()]


def _advice(trainer: Any, found: PostMortem, device: torch.device) -> list[str]:
    """Return the unused settings that save memory, those for the larger category first."""
    held = found.held
    state = held["parameters"] + held["gradients"] + held["optimizer"]
    groups = [_activation_advice(trainer), _state_advice(trainer)]
    if found.phase == "optimizer" or state > held["activations"] + held.get("other", 0):
        groups.reverse()
    lines = [line for group in groups for line in group]
    if device.type == "cuda":
        reserved = torch.cuda.memory_reserved(device)
        if reserved - torch.cuda.memory_allocated(device) > reserved / 10:
            lines.append(
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the environment: much of what "
                "torch has reserved is too fragmented to use."
            )
    if found.phase == "outside":
        lines.insert(0, "A lower TEST.IMS_PER_BATCH, if the traceback shows an evaluation.")
    return lines


def _activation_advice(trainer: Any) -> Iterator[str]:
    yield (
        f"SOLVER.ACCUMULATE_STEPS {2 * trainer.accumulate_steps} halves the activations, and makes "
        "the same update."
    )
    yield from trainer.strategy.activation_advice()
    if not any(isinstance(m, Recomputed | RecomputedInRuns) for m in trainer.model.modules()):
        yield "MODEL.ACTIVATION_CHECKPOINTING True recomputes most activations, at a cost in time."
    if trainer.precision.dtype == torch.float32:
        yield "SOLVER.AMP.ENABLED True keeps many activations in half precision."


def _state_advice(trainer: Any) -> Iterator[str]:
    yield from trainer.strategy.state_advice()
    if any(parameter.dtype == torch.float32 for parameter in trainer.model.parameters()):
        yield "MODEL.DTYPE bfloat16 halves the parameters and gradients, at a cost in precision."
