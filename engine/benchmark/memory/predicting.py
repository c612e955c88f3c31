"""The memory of a job of any size, from this one process."""

import gc
import logging
import math
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch

from engine.config import CfgNode
from engine.defaults.environment import apply_torch_switches
from engine.memory.lone_rank import lone_rank
from engine.memory.usage import format_bytes
from engine.memory.weightless import Weightless
from engine.solver import auto_scale_workers
from engine.utils import InputError, seed_all_rng

from .batches import Batches, Shapes
from .findings import Findings, RankMemory
from .rehearsal import edited, rehearse, rehearse_start


class Predictor:
    """Rehearses one rank of each stage of a job, on fake tensors if the model allows.

    Attributes:
        cfg: the job's config, scaled to its size.
        real_tensors: whether the model has turned out to need real ones.
        notes: where a prediction differs from what was asked for.
    """

    def __init__(self, cfg: CfgNode, world_size: int, shapes: Shapes | None = None) -> None:
        self.world_size = world_size
        self.real_tensors = False
        self.notes: list[str] = []
        self._batches = Batches(1, shapes)
        self._settled = False
        cfg = auto_scale_workers(cfg, cfg.SOLVER.SCALE_TO_WORLD_SIZE or world_size)
        values = {"SOLVER.REFERENCE_WORLD_SIZE": 0, "SEED": max(cfg.SEED, 0)}
        if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.device_count():
            values["MODEL.DEVICE"] = "cpu"
            self.notes.append(
                "There is no GPU here, so this follows the CPU's kernels. Those of CUDA keep other "
                "activations, above all in attention with dropout and under AMP."
            )
        self.cfg = edited(cfg, values)
        apply_torch_switches(self.cfg)

    def batch_unit(self, cfg: CfgNode) -> int:
        """What every `SOLVER.IMS_PER_BATCH` is a multiple of."""
        unit = self.world_size * cfg.SOLVER.ACCUMULATE_STEPS
        if (stages := self.stages(cfg)) > 1:  # their shares are joined, and cut into chunks
            unit *= math.lcm(stages, cfg.PARALLEL.PIPELINE.CHUNKS) // stages
        return unit

    def stages(self, cfg: CfgNode) -> int:
        pipeline = cfg.PARALLEL.PIPELINE
        if cfg.PARALLEL.STRATEGY != "pipeline" or self.world_size == 1:
            return 1
        return pipeline.STAGES or len(pipeline.BALANCE) or self.world_size

    def shareable(self, cfg: CfgNode) -> int:
        """The config's batch, rounded up until the job can share it."""
        unit = self.batch_unit(cfg)
        return -(-cfg.SOLVER.IMS_PER_BATCH // unit) * unit

    def findings(self) -> Findings:
        """The report for the job as it is configured."""
        asked, batch = self.cfg.SOLVER.IMS_PER_BATCH, self.shareable(self.cfg)
        if batch != asked:
            self.notes.append(
                f"This job cannot share a batch of {asked} equally, so this is for one of {batch}."
            )
        name, ranks = self.predict(edited(self.cfg, {"SOLVER.IMS_PER_BATCH": batch}), save=True)
        return Findings(name, self.world_size, batch, True, ranks, self.notes)

    def predict(self, cfg: CfgNode, save: bool = False) -> tuple[str, list[RankMemory]]:
        """The name of `cfg`'s strategy, and the memory of one rank of each stage."""
        try:
            return self._each_stage(cfg, save)
        except InputError:
            raise
        except Exception as error:
            # Fake tensors fail in many ways. A fault of the model's own comes again on real ones.
            if self._settled or self.real_tensors:
                raise
            reason = f"{type(error).__name__}: {textwrap.shorten(str(error), 100)}"
        self._require_room(cfg, reason)
        self.real_tensors = True
        self.notes.append(
            f"The model reads the values of its tensors ({reason}), so this fell back to real "
            "tensors: it allocated a rank's memory, and holds for the first batch of the data."
        )
        return self._each_stage(cfg, save)

    def _each_stage(self, cfg: CfgNode, save: bool) -> tuple[str, list[RankMemory]]:
        results = [self._one_rank(cfg, rank, save) for rank in range(self.stages(cfg))]
        self._settled = True
        return results[0][0], [memory for _, memory in results]

    def _one_rank(self, cfg: CfgNode, rank: int, save: bool) -> tuple[str, RankMemory]:
        with self._as_rank(rank) as weightless:
            memory, trainer = rehearse(cfg, self._batches, save=save, weightless=weightless)
        return trainer.strategy.name, memory

    def _require_room(self, cfg: CfgNode, reason: str) -> None:
        """Refuse to allocate a model that would bring this machine down."""
        try:
            with self._as_rank(0) as weightless:
                device, needed = rehearse_start(cfg, self._batches, weightless)
        except Exception:  # it cannot even be built of fake tensors, so its size is unknown
            return
        free = psutil.virtual_memory().available
        if device.type == "cpu" and needed > free:
            raise InputError(
                f"The model does not run on fake tensors ({reason}), and real ones would take over "
                f"{format_bytes(needed)}, with {format_bytes(free)} free here. Predict on a larger "
                "machine, or keep .item(), nonzero and the like out of its training step."
            )

    @contextmanager
    def _as_rank(self, rank: int) -> Iterator[Weightless | None]:
        gc.collect()  # the previous rehearsal's tensors
        seed_all_rng(self.cfg.SEED)
        weightless = None if self.real_tensors else Weightless()
        with _hushed(), weightless or nullcontext(), lone_rank(rank, self.world_size):
            yield weightless


@contextmanager
def _hushed() -> Iterator[None]:
    """Each rehearsal would log the job's start again, and torch each failure on a fake tensor."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
