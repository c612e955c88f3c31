"""Builds the optimizer, scheduler and precision from the `SOLVER` section of a config."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from fvcore.common import param_scheduler
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.config import CfgNode
from engine.data.feed import Share, length_of
from engine.parallel import strategy_of, unwrap_model
from engine.protocols import HasEpochSize, implements
from engine.utils import InputError

from . import optimizers
from .clipping import GradientClipper, clips_itself
from .grouping import GroupRules, match_rows
from .precision import Precision
from .schedules import LRMultiplier, WarmupParamScheduler

logger = logging.getLogger(__name__)

_whole_model: ContextVar[nn.Module] = ContextVar("whole_model")


@contextmanager
def parts_of(model: nn.Module) -> Iterator[None]:
    """In the block, match `SOLVER.PARAM_GROUPS` on the names in `model`, for any network of it."""
    token = _whole_model.set(model)
    try:
        yield
    finally:
        _whole_model.reset(token)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> Optimizer:
    """Build the optimizer of `model`'s trainable parameters. Its `step` clips, if configured."""
    solver = cfg.SOLVER
    kind = optimizers.optimizer_class(solver.OPTIMIZER)
    extra = dict(solver.OPTIMIZER_ARGS)
    common = {
        "lr": solver.BASE_LR,
        "momentum": solver.MOMENTUM,
        "nesterov": solver.NESTEROV if kind is torch.optim.SGD else None,
        "weight_decay": solver.WEIGHT_DECAY,
        "fused": True if optimizers.can_fuse(model) and "foreach" not in extra else None,
    }
    # Parameters are grouped by role, so that editing a rate never regroups them.
    norm = {"weight_decay": solver.WEIGHT_DECAY_NORM}
    bias = {
        "weight_decay": solver.WEIGHT_DECAY_BIAS,
        "lr": None if solver.BIAS_LR_FACTOR == 1 else solver.BASE_LR * solver.BIAS_LR_FACTOR,
    }
    if solver.PARAM_GROUPS and kind is torch.optim.LBFGS:
        raise InputError("L-BFGS takes a single group. Leave SOLVER.PARAM_GROUPS empty.")
    bare = unwrap_model(model)
    rules = GroupRules(
        bare,
        optimizers.accepted(kind, norm),
        optimizers.accepted(kind, bias),
        match_rows(solver.PARAM_GROUPS, _whole_model.get(bare)),
        extra.get("lr", solver.BASE_LR),
    )
    settings = optimizers.accepted(kind, common) | extra
    optimizer = optimizers.optimizer_by_rules(kind, bare, rules, settings)
    return complete_optimizer(cfg, model, optimizer)


def complete_optimizer(cfg: CfgNode, model: nn.Module, optimizer: Optimizer) -> Optimizer:
    """Distribute `optimizer` like `model`, and attach clipping. A second call changes nothing."""
    optimizer = strategy_of(model).distribute_optimizer(optimizer)
    if cfg.SOLVER.PARAM_GROUPS and not optimizers.rules_of(optimizer):
        logger.warning(
            "SOLVER.PARAM_GROUPS applies only to the optimizer that engine.solver.build_optimizer "
            "builds. Give your own optimizer its groups when you construct it."
        )
    clip = cfg.SOLVER.CLIP_GRADIENTS
    if clip.ENABLED and not vars(optimizer).get("_clips_from_config"):
        vars(optimizer)["_clips_from_config"] = True
        if not clips_itself(optimizer, model):
            clipper = GradientClipper(clip.CLIP_TYPE, clip.CLIP_VALUE, clip.NORM_TYPE)
            clipper.attach(optimizer, model)
    return optimizer


def build_lr_scheduler(cfg: CfgNode, optimizer: Optimizer) -> LRMultiplier:
    """Build the learning rate scheduler, with its warm-up. Step it once after each update."""
    solver = cfg.SOLVER
    if solver.MAX_EPOCHS:
        raise InputError(
            "SOLVER.MAX_EPOCHS is not yet a number of iterations. Pass the config through "
            "engine.solver.resolve_epochs(cfg, data_loader) first."
        )
    length = max(solver.MAX_ITER, 1)
    schedule = WarmupParamScheduler(
        _decay(solver, length),
        solver.WARMUP_FACTOR,
        min(solver.WARMUP_ITERS / length, 1.0),
        solver.WARMUP_METHOD,
        solver.RESCALE_INTERVAL,
    )
    return LRMultiplier(optimizer, schedule, length)


def _decay(solver: CfgNode, length: int) -> param_scheduler.ParamScheduler:
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        if solver.BASE_LR_END > solver.BASE_LR:
            raise InputError(
                f"SOLVER.BASE_LR_END is {solver.BASE_LR_END}, above SOLVER.BASE_LR. Lower it."
            )
        return param_scheduler.CosineParamScheduler(1, solver.BASE_LR_END / (solver.BASE_LR or 1))
    steps = list(solver.STEPS)
    if solver.LR_SCHEDULER_NAME == "WarmupStepWithFixedGammaLR":
        parts = solver.NUM_DECAYS + 1
        steps = [math.ceil(length * part / parts) for part in range(1, parts)]
    elif steps != sorted(steps) or min(steps, default=1) < 1:
        raise InputError(f"SOLVER.STEPS is {solver.STEPS}. It must be positive and rising.")
    if unreached := [step for step in steps if step >= length]:
        logger.info("Training ends before the learning rate would decay at %s.", unreached)
    reached = sorted({step for step in steps if step < length})
    factors = [solver.GAMMA ** sum(step <= at for step in steps) for at in [0, *reached]]
    return param_scheduler.MultiStepParamScheduler(factors, length, reached)


def build_precision(cfg: CfgNode) -> Precision:
    """Build the `Precision` that `SOLVER.AMP` describes."""
    amp = cfg.SOLVER.AMP
    dtype = getattr(torch, amp.DTYPE, None) if amp.ENABLED else torch.float32
    return Precision(dtype, torch.device(cfg.MODEL.DEVICE).type)


def steps_per_epoch(cfg: CfgNode, data_loader: Any) -> float | None:
    """Return the iterations in an epoch, or None if that is unknown. All ranks must call this."""
    if isinstance(data_loader, Share):
        own = data_loader.batches_per_epoch
    elif implements(data_loader, HasEpochSize):
        return data_loader.epoch_size / cfg.SOLVER.IMS_PER_BATCH
    else:
        own = length_of(data_loader)
    return max(comm.all_gather(own or 0)) / cfg.SOLVER.ACCUMULATE_STEPS or None


def resolve_epochs(cfg: CfgNode, data_loader: Any) -> CfgNode:
    """Return `cfg`, or a copy with `SOLVER.MAX_EPOCHS` converted to `SOLVER.MAX_ITER`."""
    if not cfg.SOLVER.MAX_EPOCHS:
        return cfg
    if (steps := steps_per_epoch(cfg, data_loader)) is None:
        raise InputError(
            "SOLVER.MAX_EPOCHS is set, but the training data has no length. Set "
            "SOLVER.MAX_ITER instead."
        )
    return with_length(cfg, math.ceil(round(cfg.SOLVER.MAX_EPOCHS * steps, 6)))


def with_length(cfg: CfgNode, iterations: int) -> CfgNode:
    """Return a copy of `cfg` with this `SOLVER.MAX_ITER`."""
    return _edited(cfg, {"SOLVER.MAX_ITER": iterations})


def auto_scale_workers(cfg: CfgNode, num_workers: int) -> CfgNode:
    """Return `cfg`, or a copy scaled from `SOLVER.REFERENCE_WORLD_SIZE` to `num_workers` ranks.

    The batch size of each rank stays the same. The learning rate is proportional to the total
    batch size, and lengths in iterations are inversely proportional to it.
    """
    solver = cfg.SOLVER
    if solver.REFERENCE_WORLD_SIZE in (0, num_workers):
        return cfg
    scale = num_workers / solver.REFERENCE_WORLD_SIZE
    if solver.IMS_PER_BATCH * num_workers % solver.REFERENCE_WORLD_SIZE:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {solver.IMS_PER_BATCH}, which cannot be scaled from "
            f"{solver.REFERENCE_WORLD_SIZE} ranks to {num_workers}. Make it a multiple of "
            "SOLVER.REFERENCE_WORLD_SIZE."
        )

    def scaled(iterations: int) -> int:
        return max(round(iterations / scale), 1) if iterations else 0

    values = {
        "SOLVER.REFERENCE_WORLD_SIZE": num_workers,
        "SOLVER.IMS_PER_BATCH": round(solver.IMS_PER_BATCH * scale),
        "SOLVER.BASE_LR": solver.BASE_LR * scale,
        "SOLVER.WARMUP_ITERS": scaled(solver.WARMUP_ITERS),
        "SOLVER.STEPS": tuple(map(scaled, solver.STEPS)),
        "SOLVER.CHECKPOINT_PERIOD": scaled(solver.CHECKPOINT_PERIOD),
        "TEST.EVAL_PERIOD": scaled(cfg.TEST.EVAL_PERIOD),
    }
    if not solver.MAX_EPOCHS:
        values["SOLVER.MAX_ITER"] = scaled(solver.MAX_ITER)
    logger.info("Scaled the config: %s", ", ".join(f"{k} {v}" for k, v in values.items()))
    return _edited(cfg, values)


def _edited(cfg: CfgNode, values: dict[str, Any]) -> CfgNode:
    copy = cfg.clone()
    copy.defrost()
    copy.merge_from_list([item for pair in values.items() for item in pair])
    if cfg.is_frozen():
        copy.freeze()
    return copy
