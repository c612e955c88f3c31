"""Finding or choosing a model's strategy, for the public functions that take only the model."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from engine import comm
from engine.utils.devices import device_of

from .ddp import DDPStrategy
from .shards import is_dtensor
from .strategy import Strategy, prepared_by, record_strategy
from .support import refuse_ddp_around_dtensors
from .wrappers import Transparent, unwrap_model


def strategy_of(model: object) -> Strategy:
    """Return the strategy that prepared `model`, or the one that matches how it is wrapped."""
    if not isinstance(model, nn.Module):
        return Strategy()
    if strategy := prepared_by(model):
        return strategy
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        refuse_ddp_around_dtensors(model)
        return DDPStrategy()
    return _strategy_of_dtensors(model) if any(map(is_dtensor, model.parameters())) else Strategy()


def _strategy_of_dtensors(model: nn.Module) -> Strategy:
    from .fsdp import FSDPStrategy  # these are slow to import
    from .tensor.recognition import mesh_of
    from .tensor.strategy import TensorParallelStrategy

    refuse_ddp_around_dtensors(unwrap_model(model))
    if (mesh := mesh_of(model)).model_size == 1:
        return FSDPStrategy()
    strategy = TensorParallelStrategy(mesh)
    strategy.device = device_of(model)
    record_strategy(unwrap_model(model), strategy)  # an optimizer's hooks need the trainer's
    return strategy


def distributed(model: nn.Module, optimizer: Optimizer) -> nn.Module:
    """Return `model`, with its gradients averaged if several ranks would train their own copies."""
    strategy = strategy_of(model)
    strategy.adopt(model, optimizer)
    # torch's and other libraries' data-parallel wrappers have `no_sync`.
    is_wrapped = any(
        isinstance(each, Transparent) or hasattr(each, "no_sync") for each in model.modules()
    )
    if comm.get_world_size() == 1 or is_wrapped:
        return model
    is_replicated = type(strategy) in (Strategy, DDPStrategy)
    return DDPStrategy(broadcast_buffers=False).prepare(model) if is_replicated else model
