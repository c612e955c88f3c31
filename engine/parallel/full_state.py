"""Gathering a distributed model's whole weights."""

from typing import Any

import torch
from torch import nn

from engine import comm
from engine.utils import map_tensors

from .lookup import strategy_of
from .shard_gather import ShardedContent
from .strategy import Strategy
from .wrappers import plain_name, unwrap_model


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return a copy of the whole weights on rank 0, and an empty dict on the other ranks.

    All ranks must call this. The tensors are on the CPU, and have the names of the unwrapped model.
    Tied weights stay one tensor.
    """
    strategy, bare = strategy_of(model), unwrap_model(model)
    state = gather_whole(strategy, strategy.model_state(model))
    first_names: dict[int, str] = {}
    for key, tensor in bare.state_dict(keep_vars=True).items() if state else ():
        # Another stage may have set a buffer to None.
        if isinstance(tensor, torch.Tensor) and (name := plain_name(bare, key)) in state:
            state[name] = state[first_names.setdefault(id(tensor), name)]
    return state


def gather_whole(strategy: Strategy, exported: dict[str, Any]) -> dict[str, Any]:
    """Return on rank 0 a host copy of what `strategy` has exported, with its shards joined."""
    if strategy.sharded:
        exported = ShardedContent(exported).gather()
    if not comm.is_main_process():
        return {}
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), exported)
