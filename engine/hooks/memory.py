"""Saying where the memory goes: at chosen steps, and when it has run out."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from tabulate import tabulate

from engine import comm
from engine.loop.hook_base import Priority
from engine.memory import MemoryTracker
from engine.memory.out_of_memory import PostMortem, allocator_error, post_mortem
from engine.memory.usage import MemoryUsage, format_bytes, fullest
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.devices import device_of

from .registry import HOOK_REGISTRY

logger = logging.getLogger(__name__)

_PLACES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "outside": "outside the model and the optimizer",
}


@HOOK_REGISTRY.register()
class MemoryBreakdown(HookBase):
    """Tracks a step's memory, logs its peak, and records it in MiB under `memory/`.

    It tracks each launch's second step, the first with the optimizer's state, and then every
    `period`-th; with 0, no further ones. The other steps pay nothing.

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
            self._tracker = MemoryTracker(*_owners(trainer)).__enter__()

    def after_step(self) -> None:
        if tracker := self._stop_tracking():
            self.peaks = tracker.peaks
            for device, usage in self.peaks.items():
                logger.info(
                    "Peak memory on %s in iteration %d: %s", device, self.trainer.iter, usage
                )
            usage = self.peaks[fullest(self.peaks)]
            for name, size in {"peak": usage.peak_bytes, **usage.at_peak}.items():
                self.trainer.storage.put_scalar(
                    f"memory/{name}", size / 2**20, smoothing_hint=False
                )

    def on_exception(self, error: BaseException) -> None:
        self._stop_tracking()

    def _stop_tracking(self) -> MemoryTracker | None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.__exit__()
        return tracker


@HOOK_REGISTRY.register()
class OutOfMemoryReport(HookBase):
    """Ends an out-of-memory error with what was held and what would help. Steps pay nothing."""

    def on_exception(self, error: BaseException) -> None:
        refusal = allocator_error(error)
        if refusal is None:
            return
        trainer = self.trainer
        on_host = isinstance(refusal, MemoryError) or "CPUAllocator" in str(refusal)
        device = torch.device("cpu") if on_host else device_of(trainer.model)
        found = post_mortem(error, _owners(trainer), device)
        rows = [(name, format_bytes(size)) for name, size in found.held.items()]
        place = _PLACES[found.phase] + (f", in {found.module}" if found.module else "")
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


def _owners(trainer: Any) -> list[Any]:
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
    """The settings that are not yet in use, beginning with those that shrink the larger part."""
    held = found.held
    state = held["parameters"] + held["gradients"] + held["optimizer"]
    groups = [_for_activations(trainer), _for_state(trainer)]
    if found.phase == "optimizer" or state > held["activations"] + held.get("other", 0):
        groups.reverse()
    lines = [line for group in groups for line in group]
    if device.type == "cuda":
        reserved = torch.cuda.memory_reserved(device)
        if reserved - torch.cuda.memory_allocated(device) > reserved / 10:
            lines.append(
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the environment: much of what "
                "torch has reserved is in pieces too small to use."
            )
    if found.phase == "outside":
        lines.insert(0, "A lower TEST.IMS_PER_BATCH, if the traceback shows an evaluation.")
    return lines


def _for_activations(trainer: Any) -> Iterator[str]:
    yield (
        f"SOLVER.ACCUMULATE_STEPS {2 * trainer.accumulate_steps} halves the activations, and makes "
        "the same update."
    )
    if trainer.strategy.name == "pipeline":
        yield "More PARALLEL.PIPELINE.CHUNKS, with SCHEDULE 1f1b, hold fewer activations at once."
    if not _setting(trainer, "ACTIVATION_CHECKPOINTING"):
        yield "MODEL.ACTIVATION_CHECKPOINTING True recomputes most activations, for more time."
    if trainer.precision.dtype == torch.float32:
        yield "SOLVER.AMP.ENABLED True keeps many activations in half precision."


def _for_state(trainer: Any) -> Iterator[str]:
    ranks, name = comm.get_world_size(), trainer.strategy.name
    among = f"the {ranks} ranks" if ranks > 1 else "several ranks (--num-gpus)"
    if name in ("fsdp", "pipeline"):
        yield f"More {'ranks' if name == 'fsdp' else 'stages'} would each hold less of the model."
    else:
        if name != "zero":
            yield f"PARALLEL.STRATEGY zero divides the optimizer's state among {among}."
        yield f"PARALLEL.STRATEGY fsdp divides parameters, gradients and that state among {among}."
    if any(parameter.dtype == torch.float32 for parameter in trainer.model.parameters()):
        yield "MODEL.DTYPE bfloat16 halves the parameters and gradients, at a cost in precision."


def _setting(trainer: Any, key: str) -> Any:
    """A value of `MODEL`, if the trainer has a config."""
    return trainer.cfg.MODEL[key] if hasattr(trainer, "cfg") else None
