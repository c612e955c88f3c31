"""Finding a model's strategy, for the public functions that take only the model."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .ddp import DDPStrategy
from .shards import is_dtensor
from .strategy import Strategy, prepared_by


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
