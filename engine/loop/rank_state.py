"""The state that may differ from rank to rank, stored once wherever it does not."""

import hashlib
import pickle
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.parallel import unwrap_model
from engine.utils import map_tensors

Parts = dict[str, Any]


def gather_parts(own: Parts) -> list[Parts]:
    """On rank 0: its own parts, then for each other rank those that are not the same."""
    if comm.get_world_size() == 1:
        return [own]
    digests = {name: _digest(part) for name, part in own.items()}
    of_rank_0 = comm.broadcast(digests)
    differing = {name: part for name, part in own.items() if digests[name] != of_rank_0.get(name)}
    gathered = comm.gather(map_tensors(lambda tensor: tensor.detach().cpu().clone(), differing))
    return [own, *gathered[1:]]


def without_buffers(parts: Parts) -> Parts:
    """Rank 0's parts as they are stored: its buffers are among the weights."""
    return {name: part for name, part in parts.items() if not name.startswith("buffers/")}


def own_parts(by_rank: list[Parts]) -> Parts:
    """This rank's parts. A rank that saved none takes rank 0's, but not its random numbers."""
    rank = comm.get_rank()
    if rank < len(by_rank):
        return by_rank[0] | by_rank[rank]
    return {name: part for name, part in by_rank[0].items() if name != "random"}


def under(prefix: str, parts: Parts) -> Parts:
    """The parts whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): p for name, p in parts.items() if name.startswith(prefix)}


def buffer_parts(model: nn.Module) -> Parts:
    """The buffers of `model`, such as BatchNorm's statistics, which each rank updates by itself."""
    buffers = unwrap_model(model).named_buffers() if comm.get_world_size() > 1 else ()
    return {f"buffers/{name}": buffer for name, buffer in buffers if not buffer.is_meta}


def load_buffer_parts(model: nn.Module, parts: Parts) -> None:
    """Put back those of this rank's buffers that differed from rank 0's."""
    for name, buffer in buffer_parts(model).items():
        if name in parts and parts[name].shape == buffer.shape:
            buffer.detach().copy_(parts[name])


def _digest(part: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)

    def describe(tensor: torch.Tensor) -> str:
        dense = tensor.detach().cpu().to_dense().contiguous()
        digest.update(dense.reshape(-1).view(torch.uint8).numpy().data)
        return f"{tensor.dtype}{tensor.shape}"

    digest.update(pickle.dumps(map_tensors(describe, part)))
    return digest.digest()
