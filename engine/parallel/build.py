"""Builds the strategy that a config names. Those that are slow to import are loaded on use."""

import functools
import logging
import pydoc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine import comm
from engine.config import CfgNode
from engine.utils import InputError
from engine.utils.devices import select_device

from .ddp import DDPStrategy
from .dp import DataParallelStrategy
from .half_weights import keep_weights_in
from .recomputing import recompute_activations
from .strategy import Strategy
from .sync_batch_norm import synchronize_batch_norm

logger = logging.getLogger(__name__)


def build_strategy(cfg: CfgNode) -> Strategy:
    """Return the strategy that `PARALLEL` describes, with the model changes set in `MODEL`."""
    strategy = _choose(cfg)
    strategy.device = select_device(cfg.MODEL.DEVICE)
    strategy.changes = _model_changes(cfg)
    return strategy


def _choose(cfg: CfgNode) -> Strategy:
    name, pipeline = cfg.PARALLEL.STRATEGY, cfg.PARALLEL.PIPELINE
    if name == "dp":
        if cfg.MODEL.SYNC_BN or cfg.MODEL.COMPILE.ENABLED:
            raise InputError(
                "dp copies the model for each step, so it supports neither MODEL.SYNC_BN nor "
                "MODEL.COMPILE. Set PARALLEL.STRATEGY ddp."
            )
        dp = cfg.PARALLEL.DP
        return DataParallelStrategy(
            dp.DEVICES, cfg.PARALLEL.DEVICES_PER_RANK, dp.BATCH_DIM, **_ddp_options(cfg)
        )
    if name in ("zero", "fsdp", "pipeline") and comm.get_world_size() == 1:
        logger.info("PARALLEL.STRATEGY is %s, but one rank holds the whole model.", name)
    elif name == "zero":
        from .zero import ZeROStrategy

        return ZeROStrategy(**_ddp_options(cfg))
    elif name == "fsdp":
        from .fsdp import FSDPStrategy

        return FSDPStrategy(cfg.MODEL.BLOCKS)
    elif name == "pipeline" and (pipeline.STAGES or len(pipeline.BALANCE)) != 1:
        from .pipeline import PipelineStrategy

        return PipelineStrategy(
            pipeline.STAGES, pipeline.CHUNKS, pipeline.SCHEDULE, pipeline.BALANCE
        )
    return DDPStrategy(**_ddp_options(cfg))


def _ddp_options(cfg: CfgNode) -> dict[str, Any]:
    ddp = cfg.PARALLEL.DDP
    wrapper = pydoc.locate(ddp.WRAPPER) if ddp.WRAPPER else DistributedDataParallel
    if not (isinstance(wrapper, type) and issubclass(wrapper, nn.Module)):
        raise InputError(
            f"PARALLEL.DDP.WRAPPER is {ddp.WRAPPER!r}, which names no module class. Write it as "
            "package.module.Class, and name its file in IMPORTS if Python cannot find it."
        )
    return {
        "wrapper": wrapper,
        "compression": ddp.COMPRESSION,
        "shared_memory": ddp.SHARED_MEMORY,
        "broadcast_buffers": ddp.BROADCAST_BUFFERS,
        "find_unused_parameters": ddp.FIND_UNUSED_PARAMETERS,
        "static_graph": ddp.STATIC_GRAPH,
        "bucket_cap_mb": ddp.BUCKET_CAP_MB,
    }


def _model_changes(cfg: CfgNode) -> list[Callable[[nn.Module], None]]:
    model, amp = cfg.MODEL, cfg.SOLVER.AMP
    changes: list[Callable[[nn.Module], None]] = []
    if model.DTYPE != "float32":
        on_cuda = torch.device(model.DEVICE).type == "cuda"
        if amp.ENABLED and (amp.DTYPE == "float16" or (on_cuda and not amp.DTYPE)):
            raise InputError(
                f"MODEL.DTYPE is {model.DTYPE}, and float16's loss scaling needs float32 weights. "
                "Turn SOLVER.AMP.ENABLED off, or set SOLVER.AMP.DTYPE bfloat16."
            )
        changes.append(functools.partial(keep_weights_in, dtype=getattr(torch, model.DTYPE)))
    if model.SYNC_BN:
        changes.append(synchronize_batch_norm)
    if model.ACTIVATION_CHECKPOINTING:
        changes.append(functools.partial(recompute_activations, patterns=model.BLOCKS))
    return changes
