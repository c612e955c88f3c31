"""A job's start, steps and save, run by the real trainer under a tracker. Nothing is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.checkpoint.background import Snapshots
from engine.config import CfgNode
from engine.data.build import micro_batch_size
from engine.defaults import DefaultTrainer
from engine.defaults.wiring import configured_hooks
from engine.events import EventStorage
from engine.hooks import Priority
from engine.memory import MemoryTracker, MemoryUsage
from engine.memory.usage import fullest
from engine.memory.weightless import Weightless
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.devices import device_of

from .batches import Batches
from .findings import RankMemory


def edited(cfg: CfgNode, values: dict[str, Any]) -> CfgNode:
    """A frozen copy of `cfg` with these values."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.merge_from_list([word for pair in values.items() for word in pair])
    cfg.freeze()
    return cfg


class Rehearsal(DefaultTrainer):
    """A `DefaultTrainer` on replayed batches, with no run folder, stepped from outside.

    Of the hooks it keeps those that work on the weights, since they may hold a copy, as EMA does.

    Args:
        weightless: the context that it is built in, if its tensors are fake.
    """

    def __init__(self, cfg: CfgNode, batches: Batches, weightless: Weightless | None) -> None:
        self._batches = batches
        self._weightless = weightless
        quiet = {"OUTPUT_DIR": "", "DATASETS.TEST": (), "SOLVER.MAX_ITER": 10**6}
        super().__init__(edited(cfg, quiet | {"DATALOADER.NUM_WORKERS": 0}))
        self.storage = EventStorage()

    def build_loader_for(self, cfg: CfgNode, model: nn.Module) -> Any:  # type: ignore[override]
        size, device = micro_batch_size(cfg), device_of(model)
        build = super().build_loader_for
        self._batches.fetch(lambda: build(cfg, model), size, cfg.SOLVER.ACCUMULATE_STEPS)
        if weightless := self._weightless:
            weightless.building = False
            return self._batches.stream(size, lambda tensor: weightless.like(tensor, device))
        return self._batches.stream(size, lambda tensor: tensor.to(device, copy=True))

    def build_hooks(self) -> list[HookBase]:
        hooks = configured_hooks(self.cfg, self.model, self.checkpointer)
        return [hook for hook in hooks if hook.priority == Priority.WEIGHTS]

    def begin(self) -> None:
        with self.storage:
            self.before_train()
            self._prepare_steps()

    def step(self) -> None:
        with self.storage, self._blaming_made_up_data():
            self.before_step()
            self.run_step()
            self.after_step()
        self.iter = self.storage.iter = self.iter + 1

    def gather_checkpoint(self) -> Any:
        """What a save holds while it writes: the whole state and, on rank 0, a copy of it."""
        state = [self.strategy.model_state(self.model)]
        state += [self.strategy.optimizer_state(each.optimizer) for each in self.objectives]
        state += [hook.state_dict() for hook in self.hooks]
        return state, Snapshots().take(state) if comm.is_main_process() else None

    @contextmanager
    def _blaming_made_up_data(self) -> Iterator[None]:
        shapes = self._batches.shapes
        try:
            yield
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            if not shapes or self._weightless or isinstance(error, InputError):
                raise
            raise InputError(
                f"The model failed on made-up samples, with inputs {list(shapes.input)} of "
                f"{shapes.input_dtype} and targets {list(shapes.target)} of {shapes.target_dtype}: "
                f"{error}\nCheck --input-shape, --input-dtype, --output-shape and --dtype, or leave "
                "them out to use the config's data."
            ) from error


def rehearse(
    cfg: CfgNode,
    batches: Batches,
    *,
    steps: int = 1,
    save: bool = True,
    weightless: Weightless | None = None,
) -> tuple[RankMemory, Rehearsal]:
    """This rank's memory in the highest of `steps` steps. Every rank must call this.

    The first step, which makes the optimizer's state, counts as start-up.
    """
    with MemoryTracker() as tracker:
        trainer = Rehearsal(cfg, batches, weightless)
        tracker.watch(trainer.model, *(each.optimizer for each in trainer.objectives))
        trainer.begin()
        trainer.step()
        startup = _collect(tracker)
        tracked = []
        for _ in range(max(steps, *(each.period for each in trainer.objectives))):
            trainer.step()
            tracked.append(_collect(tracker))
        if save:
            trainer.gather_checkpoint()
        saving = _collect(tracker)
    devices = max(tracked, key=lambda peaks: peaks[fullest(peaks)].peak_bytes)
    stage = getattr(trainer.strategy, "stage", 0)
    return RankMemory(comm.get_rank(), stage, devices, startup, saving if save else {}), trainer


def rehearse_start(
    cfg: CfgNode, batches: Batches, weightless: Weightless | None
) -> tuple[torch.device, int]:
    """This rank's device, and the least that training needs there: the weights and gradients."""
    with MemoryTracker() as tracker:
        trainer = Rehearsal(cfg, batches, weightless)
        tracker.watch(trainer.model)
    device = fullest(tracker.peaks)
    usage = tracker.peaks[device]
    return device, max(usage.peak_bytes, 2 * usage.highest["parameters"])


def _collect(tracker: MemoryTracker) -> dict[torch.device, MemoryUsage]:
    peaks = tracker.peaks
    tracker.reset()
    return peaks
