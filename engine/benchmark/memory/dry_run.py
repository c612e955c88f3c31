"""Runs a job's start-up, steps and save under a memory tracker, without writing files."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from engine import comm
from engine.checkpoint.writer import Snapshots
from engine.config import CfgNode
from engine.data.build import micro_batch_size
from engine.defaults import DefaultTrainer
from engine.defaults.build import configured_hooks
from engine.events import EventStorage
from engine.hooks import Priority
from engine.loop.step_recovery import StepRecovery
from engine.memory import MemoryTracker
from engine.memory.fake_tensors import FakeLargeTensors
from engine.memory.usage import fullest_device
from engine.parallel import strategy_of
from engine.parallel.objective import Losses
from engine.parallel.shards import is_shard
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.devices import device_of
from engine.utils.tensors import map_tensors

from .batches import CachedBatches
from .results import HOST, Peaks, RankMemory


def with_overrides(cfg: CfgNode, values: dict[str, Any]) -> CfgNode:
    """A frozen copy of `cfg` with these values."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.merge_from_list([word for pair in values.items() for word in pair])
    cfg.freeze()
    return cfg


class _LocalPasses(StepRecovery):
    """With `RECOVERY.OUT_OF_MEMORY split`, a step copies its batch, and averages at the end."""

    def compute_gradients(self, trainer: Any, micro_batches: list[Any]) -> Losses:
        _as_loaded = map_tensors(torch.clone, micro_batches)
        losses = trainer.strategy.local_passes(trainer.objective, micro_batches, trainer.precision)
        trainer.strategy.average_gradients(trainer.objective)
        return losses


class DryRunTrainer(DefaultTrainer):
    """A `DefaultTrainer` on replayed batches, which the caller steps and which writes nothing.

    It keeps only the hooks that work on the weights, because they may hold a copy, as EMA does.
    """

    batches: ClassVar[CachedBatches]
    fake_mode: ClassVar[FakeLargeTensors | None]

    @staticmethod
    def build(
        cfg: CfgNode, batches: CachedBatches, fake_mode: FakeLargeTensors | None
    ) -> "DryRunTrainer":
        """Build a trainer on `batches`. For fake tensors, call this within `fake_mode`."""
        # The trainer builds its parts in class methods, so these have to belong to a class.
        kind = type("DryRunTrainer", (DryRunTrainer,), {"batches": batches, "fake_mode": fake_mode})
        values = {"DATASETS.TEST": (), "DATALOADER.NUM_WORKERS": 0, "SOLVER.MAX_ITER": 10**6}
        values["RECOVERY.BAD_SAMPLES"] = 0  # replayed batches have no indices
        trainer = kind(with_overrides(cfg, values))
        trainer.storage = EventStorage()
        if fake_mode:
            fake_mode.building = False
        return trainer

    @classmethod
    def build_loader_for(cls, cfg: CfgNode, model: nn.Module) -> Any:
        with strategy_of(model).mesh.as_current():
            size, device = micro_batch_size(cfg), device_of(model)
        build = super().build_loader_for
        cls.batches.fetch(lambda: build(cfg, model), size, cfg.SOLVER.ACCUMULATE_STEPS)
        if fake_mode := cls.fake_mode:
            return cls.batches.stream(size, lambda tensor: fake_mode.like(tensor, device))
        return cls.batches.stream(size, lambda tensor: tensor.to(device, copy=True))

    def build_hooks(self) -> list[HookBase]:
        hooks = configured_hooks(self.cfg, self.model, self.checkpointer)
        return [hook for hook in hooks if hook.priority == Priority.WEIGHTS]

    def begin(self) -> None:
        """What `train` does before the first step, except the ranks' agreement on stopping."""
        self._own_loop.is_suspended = True
        with self.storage:
            self._dispatcher.start(self._hooks, self)
            self.before_train()
            self._step_context.prepare()
        if self.cfg.RECOVERY.OUT_OF_MEMORY == "split" and self.strategy.has_local_passes():
            self._recovery = _LocalPasses()

    def step(self) -> None:
        with self.storage, self._explain_synthetic_failure():
            self.before_step()
            self.run_step()
            self.after_step()
        self.iter = self.storage.iter = self.iter + 1

    def copy_for_saving(self) -> Any:
        """The host's copy that a periodic save writes from: rank 0's state, and all own shards."""
        is_main = comm.is_main_process()
        if not (is_main or self.strategy.sharded):
            return None
        weights = self.strategy.model_state(self.model).values()
        state: list[Any] = [[value for value in weights if is_main or is_shard(value)]]
        state += [self.strategy.optimizer_state(each.optimizer) for each in self.objectives]
        return Snapshots().take(state + [hook.state_dict() for hook in self.hooks])

    def joined_bytes(self) -> int:
        """The host memory in which rank 0 joins the shards for `model_final.pth`: one tensor."""
        if not (self.strategy.sharded and comm.is_main_process()):
            return 0
        # Sharded tensors, and those of other stages, have their whole shapes here too.
        return max((p.numel() * p.element_size() for p in self.model.parameters()), default=0)

    @contextmanager
    def _explain_synthetic_failure(self) -> Iterator[None]:
        shapes = self.batches.shapes
        try:
            yield
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            if not shapes or self.fake_mode or isinstance(error, InputError):
                raise
            raise InputError(
                f"The model failed on synthetic samples, with inputs {list(shapes.input)} of "
                f"{shapes.input_dtype} and targets {list(shapes.target)} of {shapes.target_dtype}: "
                f"{error}\nCheck --input-shape, --input-dtype, --output-shape and --dtype, or "
                "leave them out to use the config's data."
            ) from error


def dry_run(
    cfg: CfgNode,
    batches: CachedBatches,
    *,
    steps: int = 1,
    save: bool = True,
    fake_mode: FakeLargeTensors | None = None,
) -> tuple[RankMemory, DryRunTrainer]:
    """This rank's memory in the step with the highest peak. Every rank must call this.

    The first step, which creates the optimizer's state, counts as start-up.
    """
    with MemoryTracker() as tracker:
        trainer = DryRunTrainer.build(cfg, batches, fake_mode)
        tracker.watch(trainer.model, *(each.optimizer for each in trainer.objectives))
        trainer.begin()
        trainer.step()
        startup = _sizes(_collect(tracker))
        tracked = []
        steps = max(steps, len(batches.scan.largest()) if batches.scan.sizes_vary else 1)
        for _ in range(max(steps, *(each.period for each in trainer.objectives))):
            trainer.step()
            tracked.append(_collect(tracker))
        if save:
            trainer.copy_for_saving()
        saving = Counter(_sizes(_collect(tracker)))
    saving[HOST] += trainer.joined_bytes()
    devices = max(tracked, key=lambda peaks: peaks[fullest_device(peaks)].peak_bytes)
    stage = getattr(trainer.strategy, "stage", 0)
    return RankMemory(comm.get_rank(), stage, devices, startup, saving if save else {}), trainer


def minimum_memory(
    cfg: CfgNode, batches: CachedBatches, fake_mode: FakeLargeTensors | None
) -> tuple[torch.device, int]:
    """This rank's device, and a lower bound on its memory: the weights and gradients."""
    with MemoryTracker() as tracker:
        trainer = DryRunTrainer.build(cfg, batches, fake_mode)
        tracker.watch(trainer.model)
    device = fullest_device(tracker.peaks)
    usage = tracker.peaks[device]
    return device, max(usage.peak_bytes, 2 * usage.highest["parameters"])


def _collect(tracker: MemoryTracker) -> Peaks:
    peaks = tracker.peaks
    tracker.reset()
    return peaks


def _sizes(peaks: Peaks) -> dict[torch.device, int]:
    return {device: usage.peak_bytes for device, usage in peaks.items()}
