"""Predicts the memory of a job of any size in a single process."""

import gc
import logging
import math
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch

from engine.config import CfgNode
from engine.defaults.environment import apply_torch_switches
from engine.memory.fake_process_group import fake_process_group
from engine.memory.fake_tensors import FakeLargeTensors
from engine.memory.usage import format_bytes
from engine.solver import auto_scale_workers
from engine.utils import InputError, seed_all_rng

from .batches import CachedBatches, SampleSpec
from .data_scan import DEFAULT_SECONDS, DataScan
from .dry_run import DryRunTrainer, dry_run, minimum_memory, with_overrides
from .results import MemoryReport, RankMemory


def count_stages(cfg: CfgNode, world_size: int) -> int:
    """The number of pipeline stages, which is 1 under the other strategies."""
    pipeline = cfg.PARALLEL.PIPELINE
    if cfg.PARALLEL.STRATEGY != "pipeline" or world_size == 1:
        return 1
    return pipeline.STAGES or len(pipeline.BALANCE) or world_size


def batch_unit(cfg: CfgNode, world_size: int) -> int:
    """The number that `SOLVER.IMS_PER_BATCH` must be a multiple of."""
    unit = max(world_size // cfg.PARALLEL.TENSOR.SIZE, 1) * cfg.SOLVER.ACCUMULATE_STEPS
    if (stages := count_stages(cfg, world_size)) > 1:  # their shares are joined, and cut up
        unit *= math.lcm(stages, cfg.PARALLEL.PIPELINE.CHUNKS) // stages
    return unit


class Predictor:
    """Does a dry run of one rank of each stage, on fake tensors if the model allows.

    Attributes:
        cfg: the job's config, scaled to its size.
        real_tensors: whether the model failed on fake tensors.
        notes: where a prediction differs from what was asked for.
        batches: the data of all its dry runs.
        after_dry_run: is called with the trainer of each.
    """

    def __init__(
        self,
        cfg: CfgNode,
        world_size: int,
        shapes: SampleSpec | None = None,
        scan_seconds: float = DEFAULT_SECONDS,
    ) -> None:
        self.world_size = world_size
        self.real_tensors = False
        self.notes: list[str] = []
        self.after_dry_run: Callable[[DryRunTrainer], object] = lambda _: None
        self._has_succeeded = False
        cfg = auto_scale_workers(cfg, cfg.SOLVER.SCALE_TO_WORLD_SIZE or world_size)
        values = {"SOLVER.REFERENCE_WORLD_SIZE": 0, "SEED": max(cfg.SEED, 0)}
        if cfg.MODEL.DEVICE.startswith("cuda") and not torch.cuda.device_count():
            values["MODEL.DEVICE"] = "cpu"
            self.notes.append(
                "There is no GPU here, so the prediction uses CPU kernels. CUDA kernels save other "
                "activations, especially in attention with dropout and under AMP."
            )
        self.cfg = with_overrides(cfg, values)
        self.batches = CachedBatches(1, DataScan(cfg, scan_seconds), shapes)
        apply_torch_switches(self.cfg)

    def valid_batch(self, cfg: CfgNode) -> int:
        """The config's batch, rounded up to a multiple of `batch_unit`."""
        unit = batch_unit(cfg, self.world_size)
        return -(-cfg.SOLVER.IMS_PER_BATCH // unit) * unit

    def report(self) -> MemoryReport:
        """The report for the job as it is configured."""
        asked, batch = self.cfg.SOLVER.IMS_PER_BATCH, self.valid_batch(self.cfg)
        if batch != asked:
            self.notes.append(
                f"This job cannot share a batch of {asked} equally, so this is for one of {batch}."
            )
        cfg = with_overrides(self.cfg, {"SOLVER.IMS_PER_BATCH": batch})
        name, ranks = self.predict(cfg, save=True)
        report = MemoryReport(name, self.world_size, batch, True, ranks, self.notes)
        return report.with_scan(self.batches.scan)

    def predict(self, cfg: CfgNode, save: bool = False) -> tuple[str, list[RankMemory]]:
        """The name of `cfg`'s strategy, and the memory of one rank of each stage."""
        try:
            return self._each_stage(cfg, save)
        except InputError:
            raise
        except Exception as error:
            # Fake tensors fail in many ways. A bug in the model will be raised again on real ones.
            if self._has_succeeded or self.real_tensors:
                raise
            reason = f"{type(error).__name__}: {textwrap.shorten(str(error), 100)}"
        self._check_free_memory(cfg, reason)
        self.real_tensors = True
        self.notes.append(
            f"The model reads the values of its tensors ({reason}), so this fell back to real "
            "tensors. It allocated one rank's memory, and other values may need more memory."
        )
        return self._each_stage(cfg, save)

    def _each_stage(self, cfg: CfgNode, save: bool) -> tuple[str, list[RankMemory]]:
        stages = count_stages(cfg, self.world_size)
        results = [self._one_rank(cfg, rank, save) for rank in range(stages)]
        self._has_succeeded = True
        return results[0][0], [memory for _, memory in results]

    def _one_rank(self, cfg: CfgNode, rank: int, save: bool) -> tuple[str, RankMemory]:
        with self._as_rank(rank) as fake_mode:
            memory, trainer = dry_run(cfg, self.batches, save=save, fake_mode=fake_mode)
        self.after_dry_run(trainer)
        return trainer.strategy.name, memory

    def _check_free_memory(self, cfg: CfgNode, reason: str) -> None:
        """Raise an error if the model's real tensors would not fit in this machine's memory."""
        try:
            with self._as_rank(0) as fake_mode:
                device, needed = minimum_memory(cfg, self.batches, fake_mode)
        except Exception:  # it cannot be built on fake tensors either, so its size is unknown
            return
        free = psutil.virtual_memory().available
        if device.type == "cpu" and needed > free:
            raise InputError(
                f"The model does not run on fake tensors ({reason}), and real ones would take over "
                f"{format_bytes(needed)}, with {format_bytes(free)} free here. Predict on a larger "
                "machine, or keep .item(), nonzero and the like out of its training step."
            )

    @contextmanager
    def _as_rank(self, rank: int) -> Iterator[FakeLargeTensors | None]:
        gc.collect()  # free the previous dry run's tensors
        seed_all_rng(self.cfg.SEED)
        fake_mode = None if self.real_tensors else FakeLargeTensors()
        with _no_logging(), fake_mode or nullcontext(), fake_process_group(rank, self.world_size):
            yield fake_mode


@contextmanager
def _no_logging() -> Iterator[None]:
    """Each dry run would log the job's start again, and torch logs each fake-tensor failure."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
