"""The changes that the search tries, in their order. Each is made to the best settings so far."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from engine.config import CfgNode
from engine.utils.devices import available_cores

from .memory_plans import (
    ACCUMULATION,
    BFLOAT16,
    PLAN_KEYS,
    RECOMPUTATION,
    MemoryPlans,
    can_use_bfloat16,
)
from .peaks import Changes
from .trial import Trial

TF32: Changes = {"FLOAT32_PRECISION": "high"}
_DATA_SHARE = 0.03  # of a step, below which more workers cannot be a gain
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Best:
    """The best settings so far: their changes to the starting config, the result, and its job."""

    changes: Changes
    cfg: CfgNode
    trial: Trial
    plans: MemoryPlans

    @property
    def on_cuda(self) -> bool:
        return self.cfg.MODEL.DEVICE.startswith("cuda")

    @property
    def has_buckets(self) -> bool:
        parallel = self.cfg.PARALLEL
        is_ddp = parallel.STRATEGY not in ("fsdp", "pipeline") and parallel.TENSOR.SIZE == 1
        return is_ddp and self.plans.world_size > 1


Switch = Callable[[Best], Iterator[Changes]]


def _bfloat16(best: Best) -> Iterator[Changes]:
    if can_use_bfloat16(best.cfg):
        yield BFLOAT16


def _tf32(best: Best) -> Iterator[Changes]:
    if (
        best.on_cuda
        and can_use_bfloat16(best.cfg)
        and best.cfg.FLOAT32_PRECISION in ("", "highest")
    ):
        yield TF32


def _compression(best: Best) -> Iterator[Changes]:
    if best.has_buckets and not best.cfg.PARALLEL.DDP.COMPRESSION:
        yield {"PARALLEL.DDP.COMPRESSION": "bfloat16"}  # float16 could overflow later in the run
    elif best.cfg.PARALLEL.STRATEGY == "fsdp" and best.cfg.SOLVER.AMP.ENABLED:
        yield {"PARALLEL.FSDP.LOW_PRECISION_GATHER": True}


def _channels_last(best: Best) -> Iterator[Changes]:
    if best.plans.peaks.traits.has_convolutions:
        yield {"MODEL.CHANNELS_LAST": not best.cfg.MODEL.CHANNELS_LAST}


def _cudnn_autotuner(best: Best) -> Iterator[Changes]:
    traits = best.plans.peaks.traits
    if best.on_cuda and traits.has_convolutions and not best.cfg.DETERMINISTIC:
        yield {"CUDNN_BENCHMARK": traits.has_fixed_shapes}


def _workers(best: Best) -> Iterator[Changes]:
    workers, turns = best.trial.first.workers, best.trial.turns
    share = statistics.median(turn.data_seconds / turn.seconds for turn in turns)
    if share > _DATA_SHARE and workers < _MOST_WORKERS:
        spare = available_cores() // best.plans.world_size - 1
        yield {"DATALOADER.NUM_WORKERS": min(max(2 * workers, spare, 1), _MOST_WORKERS)}
    if workers and "DATALOADER.NUM_WORKERS" not in best.changes:
        yield {"DATALOADER.NUM_WORKERS": 0}


def _threads(best: Best) -> Iterator[Changes]:
    threads = best.trial.first.threads
    share = max(available_cores() // best.plans.world_size, 1)
    for count in dict.fromkeys((share, min(threads, share) // 2)) if not best.on_cuda else ():
        if count not in (0, threads):
            yield {"NUM_THREADS": count}


def _malloc(best: Best) -> Iterator[Changes]:
    if not best.on_cuda:
        yield {"KEEP_FREED_MEMORY": not best.cfg.KEEP_FREED_MEMORY}


def _memory_plans(best: Best) -> Iterator[Changes]:
    if not best.changes.keys() & PLAN_KEYS:  # or all have been tried, to make the job fit
        yield from best.plans.plans(best.changes)


def _smaller_working_set(best: Best) -> Iterator[Changes]:
    """Fewer live activations may stay in a CPU's cache."""
    steps = best.cfg.SOLVER.ACCUMULATE_STEPS
    for more in [n for n in best.plans.accumulation_choices(best.changes) if n > steps][:1]:
        yield {ACCUMULATION: more}
    yield {RECOMPUTATION: True}


def _bucket_size(best: Best) -> Iterator[Changes]:
    ddp, gradients = best.cfg.PARALLEL.DDP, best.plans.peaks.traits.gradient_bytes / 2**20
    # In shared memory, all buckets are averaged together.
    if best.has_buckets and (best.on_cuda or ddp.COMPRESSION or not ddp.SHARED_MEMORY):
        for size in (ddp.BUCKET_CAP_MB * 4, ddp.BUCKET_CAP_MB / 4):
            if min(size, ddp.BUCKET_CAP_MB) < gradients:
                yield {"PARALLEL.DDP.BUCKET_CAP_MB": size}


def _compilation(best: Best) -> Iterator[Changes]:
    if best.cfg.PARALLEL.STRATEGY not in ("dp", "pipeline"):
        yield {"MODEL.COMPILE.ENABLED": not best.cfg.MODEL.COMPILE.ENABLED}


def _compile_mode(best: Best) -> Iterator[Changes]:
    """The modes add CUDA graphs, which need fixed shapes, and a search for GPU kernels."""
    if not best.on_cuda or best.cfg.PARALLEL.STRATEGY in ("dp", "pipeline"):
        return
    has_fixed_shapes = best.plans.peaks.traits.has_fixed_shapes
    if has_fixed_shapes:
        yield {"MODEL.COMPILE.ENABLED": True, "MODEL.COMPILE.MODE": "reduce-overhead"}
    if best.cfg.MODEL.COMPILE.ENABLED:
        yield {
            "MODEL.COMPILE.MODE": "max-autotune" + ("" if has_fixed_shapes else "-no-cudagraphs")
        }


def switches(allow_precision: bool) -> list[Switch]:
    """The largest gains come first, and compilation last, since it takes the longest to try."""
    return [
        *((_bfloat16, _tf32) if allow_precision else ()),
        *(_workers, _channels_last, _cudnn_autotuner, _threads, _malloc, _memory_plans),
        *((_compression,) if allow_precision else ()),
        *(_workers, _bucket_size, _smaller_working_set, _compilation, _compile_mode),
    ]
