"""Choosing a strategy."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine.config import CfgNode

from .ddp import Replicated
from .strategy import Strategy


def build_strategy(cfg: CfgNode) -> Strategy:
    """The strategy that `PARALLEL` describes."""
    ddp = cfg.PARALLEL.DDP
    return Replicated(
        compression=ddp.COMPRESSION,
        shared_memory=ddp.SHARED_MEMORY,
        broadcast_buffers=ddp.BROADCAST_BUFFERS,
        find_unused_parameters=ddp.FIND_UNUSED_PARAMETERS,
        static_graph=ddp.STATIC_GRAPH,
        bucket_cap_mb=ddp.BUCKET_CAP_MB,
    )


def recognise_strategy(model: nn.Module) -> Strategy:
    """The strategy for a model that its user has already wrapped, or left bare."""
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        return Replicated()
    return Strategy()
