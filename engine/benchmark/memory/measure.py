"""Measures the memory of a running job."""

import statistics

import psutil
import torch

from engine import comm
from engine.benchmark.timing import time_steps
from engine.config import CfgNode

from .batches import CachedBatches, SampleSpec
from .data_scan import DEFAULT_SECONDS, DataScan
from .dry_run import dry_run
from .results import MemoryReport

_TRACKED_STEPS = 3  # batches of one size may differ in the memory that they need
_TIMED_STEPS = 3


def measure(
    cfg: CfgNode, shapes: SampleSpec | None = None, scan_seconds: float = DEFAULT_SECONDS
) -> MemoryReport:
    """Measure every rank. All ranks must call this; only rank 0's report has the results."""
    batches = CachedBatches(_TRACKED_STEPS, DataScan(cfg, scan_seconds), shapes)
    memory, trainer = dry_run(cfg, batches, steps=_TRACKED_STEPS)
    # The tracker slows a step and keeps it from being compiled, so the rest is read without it.
    device, on_cuda = memory.device, memory.device.type == "cuda"
    trainer.step()
    if on_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    memory.step_seconds = statistics.median(
        time_steps(trainer.step, 1) for _ in range(_TIMED_STEPS)
    )
    memory.rss_bytes = psutil.Process().memory_info().rss
    if on_cuda:
        memory.cuda = {
            "allocated_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
        memory.foreign_gpus = _foreign_gpus(cfg.PARALLEL.DEVICES_PER_RANK)
    batch = trainer.cfg.SOLVER.IMS_PER_BATCH
    report = MemoryReport(
        trainer.strategy.name, comm.get_world_size(), batch, False, comm.gather(memory)
    )
    return report.with_scan(batches.scan)


def _foreign_gpus(per_rank: int) -> dict[int, int]:
    """The reserved bytes on each GPU of another rank where this rank has a CUDA context."""
    if comm.get_local_size() == 1:
        return {}
    first = torch.cuda.current_device()
    # No public function checks for a context without creating one.
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return {
        index: torch.cuda.memory_reserved(index)
        for index in range(torch.cuda.device_count())
        if not first <= index < first + per_rank and has_context(index)
    }
