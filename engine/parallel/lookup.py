"""Finding or choosing a model's strategy, for the public functions that take only the model."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine import comm

from .ddp import DDPStrategy
from .shards import is_dtensor
from .strategy import Strategy, prepared_by
from .wrappers import Transparent


def strategy_of(model: object) -> Strategy:
    """Return the strategy that prepared `model`, or the one that matches how it is wrapped."""
    if not isinstance(model, nn.Module):
        return Strategy()
    if strategy := prepared_by(model):
        return strategy
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        return DDPStrategy()
    if any(map(is_dtensor, model.parameters())):
        from .fsdp import FSDPStrategy  # slow to import

        return FSDPStrategy()
    return Strategy()


def distributed(model: nn.Module) -> nn.Module:
    """Return `model`, wrapped in DDP if each of several ranks would train its own copy."""
    # torch's and other libraries' data-parallel wrappers have `no_sync`.
    is_wrapped = any(
        isinstance(each, Transparent) or hasattr(each, "no_sync") for each in model.modules()
    )
    if comm.get_world_size() == 1 or is_wrapped:
        return model
    is_replicated = type(strategy_of(model)) in (Strategy, DDPStrategy)
    return DDPStrategy(broadcast_buffers=False).prepare(model) if is_replicated else model
