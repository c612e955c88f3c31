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
from engine.mesh import Mesh
from engine.utils import InputError
from engine.utils.devices import select_device

from .ddp import DDPStrategy
from .dp import DataParallelStrategy
from .half_weights import keep_weights_in
from .recomputing import recompute_activations
from .shards import is_dtensor
from .strategy import Strategy
from .sync_batch_norm import synchronize_batch_norm

logger = logging.getLogger(__name__)

_WITH_TENSOR_PARALLELISM = ("auto", "ddp", "fsdp")


def build_strategy(cfg: CfgNode) -> Strategy:
    """Return the strategy that `PARALLEL` describes, with the model changes set in `MODEL`."""
    _warn_of_unused_keys(cfg)
    return _completed(cfg, _choose(cfg))


def adapt_strategy(cfg: CfgNode, strategy: Strategy, model: nn.Module) -> Strategy:
    """Return `strategy`, or that of `cfg` on the mesh that the user has put `model` on."""
    if comm.get_world_size() == 1 or not any(map(is_dtensor, model.parameters())):
        return strategy
    from .tensor.recognition import has_fsdp, mesh_of

    mesh, parallel, is_sharded = mesh_of(model), cfg.PARALLEL, has_fsdp(model)
    sets_fsdp = parallel.FSDP.SHARD_SIZE or parallel.FSDP.LOW_PRECISION_GATHER
    if parallel.TENSOR.SIZE not in (1, mesh.model_size) or (is_sharded and sets_fsdp):
        raise InputError(
            "The model is distributed already, in another way than the keys under PARALLEL.TENSOR "
            "and PARALLEL.FSDP say. Leave them out."
        )
    if parallel.STRATEGY not in _WITH_TENSOR_PARALLELISM:
        return strategy  # it refuses the model
    shards = is_sharded or parallel.STRATEGY == "fsdp"
    return _completed(cfg, _sharding(cfg, mesh.model_size, shards))


def _completed(cfg: CfgNode, strategy: Strategy) -> Strategy:
    strategy.device = select_device(cfg.MODEL.DEVICE)
    strategy.changes = _model_changes(cfg)
    return strategy


def _choose(cfg: CfgNode) -> Strategy:
    name, pipeline = cfg.PARALLEL.STRATEGY, cfg.PARALLEL.PIPELINE
    if (size := cfg.PARALLEL.TENSOR.SIZE) > 1:
        if name not in _WITH_TENSOR_PARALLELISM:
            raise InputError(
                f"PARALLEL.TENSOR.SIZE is {size}, which {name} cannot be combined with. Set "
                "PARALLEL.STRATEGY to ddp or fsdp."
            )
        return _sharding(cfg, size, shards=name == "fsdp")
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
        return _sharding(cfg, 1, shards=True)
    elif name == "pipeline" and (pipeline.STAGES or len(pipeline.BALANCE)) != 1:
        from .pipeline import PipelineStrategy

        if cfg.MODEL.COMPILE.ENABLED:
            logger.warning(
                "MODEL.COMPILE has no effect under pipeline, which calls the model's layers and "
                "not its forward."
            )
        return PipelineStrategy(
            pipeline.STAGES, pipeline.CHUNKS, pipeline.SCHEDULE, pipeline.BALANCE
        )
    return DDPStrategy(**_ddp_options(cfg))


def _sharding(cfg: CfgNode, tensor_size: int, shards: bool) -> Strategy:
    from .fsdp import FSDPStrategy
    from .tensor.strategy import TensorParallelStrategy

    fsdp, amp = cfg.PARALLEL.FSDP, cfg.SOLVER.AMP
    is_low = shards and fsdp.LOW_PRECISION_GATHER and amp.ENABLED
    kind = TensorParallelStrategy if tensor_size > 1 else FSDPStrategy
    mesh = Mesh(tensor_size, fsdp.SHARD_SIZE if shards else 1)
    return kind(mesh, cfg.MODEL.BLOCKS, _amp_dtype(cfg) if is_low else None)


def _amp_dtype(cfg: CfgNode) -> torch.dtype:
    default = "float16" if torch.device(cfg.MODEL.DEVICE).type == "cuda" else "bfloat16"
    return getattr(torch, cfg.SOLVER.AMP.DTYPE or default)


def _warn_of_unused_keys(cfg: CfgNode) -> None:
    fsdp = cfg.PARALLEL.FSDP
    if cfg.PARALLEL.STRATEGY != "fsdp" and (fsdp.SHARD_SIZE or fsdp.LOW_PRECISION_GATHER):
        logger.warning(
            "The keys under PARALLEL.FSDP have no effect without PARALLEL.STRATEGY fsdp."
        )
    elif fsdp.LOW_PRECISION_GATHER and not cfg.SOLVER.AMP.ENABLED:
        logger.warning("PARALLEL.FSDP.LOW_PRECISION_GATHER has no effect without SOLVER.AMP.")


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
    model = cfg.MODEL
    changes: list[Callable[[nn.Module], None]] = []
    if model.DTYPE != "float32":
        if cfg.SOLVER.AMP.ENABLED and _amp_dtype(cfg) == torch.float16:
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
