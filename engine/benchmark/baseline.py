"""The baseline of `--task train`: a hand-written DDP loop on the config's model."""

import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine import DefaultTrainer, comm
from engine.config import CfgNode
from engine.protocols import HasObjectives, implements
from engine.solver import GradientClipper, build_precision
from engine.solver.optimizers import accepted, optimizer_class


def has_baseline(trainer: DefaultTrainer) -> bool:
    """Whether a plain DDP loop with one torch optimizer does the same work as `trainer`."""
    return (
        trainer.cfg.PARALLEL.STRATEGY in ("auto", "ddp")
        and not trainer.strategy.sharded
        and not implements(trainer.model, HasObjectives)
        and trainer.cfg.SOLVER.OPTIMIZER.lower() not in ("lbfgs", "muon")
    )


class HandWrittenLoop:
    """torch's DDP and optimizer with their defaults, on a copy of the trainer's model.

    It has the same precision, accumulation and clipping, but no schedule, logging or checks.
    """

    def __init__(self, trainer: DefaultTrainer, batches: list[Any]) -> None:
        cfg = trainer.cfg
        self.model = trainer.build_model(cfg).train()
        for change in trainer.strategy.changes:  # such as a cast to half precision
            change(self.model)
        trainer.strategy.materialise(self.model)
        self.model.load_state_dict(trainer.strategy.model_state(trainer.model))
        self._no_sync: Any = nullcontext
        if comm.get_world_size() > 1:
            unused = cfg.PARALLEL.DDP.FIND_UNUSED_PARAMETERS or cfg.PARALLEL.DDP.STATIC_GRAPH
            self.model = DistributedDataParallel(self.model, find_unused_parameters=unused)
            self._no_sync = self.model.no_sync
        self._optimizer = _plain_optimizer(cfg, self.model)
        self._precision = build_precision(cfg)
        self._accumulate_steps = cfg.SOLVER.ACCUMULATE_STEPS
        self._batches = itertools.cycle(batches)

    def set_lr(self, rate: float) -> None:
        """Set the learning rate. Some models diverge without the trainer's warm-up."""
        self._optimizer.param_groups[0]["lr"] = rate

    def step(self) -> None:
        self._optimizer.zero_grad()
        for _ in range(self._accumulate_steps - 1):
            with self._no_sync():
                self._backward()
        self._backward()
        self._precision.step(self._optimizer)

    def _backward(self) -> None:
        with self._precision.autocast():
            loss = self.model(next(self._batches))
        if isinstance(loss, Mapping):
            loss = sum(loss.values())
        if self._accumulate_steps > 1:
            loss = loss / self._accumulate_steps
        self._precision.scale(loss).backward()


def _plain_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver, clip = cfg.SOLVER, cfg.SOLVER.CLIP_GRADIENTS
    kind = optimizer_class(solver.OPTIMIZER)
    settings = {
        "lr": solver.BASE_LR,
        "momentum": solver.MOMENTUM,
        "nesterov": solver.NESTEROV,
        "weight_decay": solver.WEIGHT_DECAY,
    }
    optimizer = kind(model.parameters(), **accepted(kind, settings) | dict(solver.OPTIMIZER_ARGS))
    if clip.ENABLED:
        GradientClipper(clip.CLIP_TYPE, clip.CLIP_VALUE, clip.NORM_TYPE).attach(optimizer)
    return optimizer
