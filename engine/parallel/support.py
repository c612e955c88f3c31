"""Refuses the parameters that a strategy cannot distribute."""

from torch import nn

from engine.utils import InputError
from engine.utils.errors import first_few
from engine.utils.layouts import is_strided

from .lazy import lazy_names
from .shards import is_dtensor
from .wrappers import named_parameters


def refuse_ddp_around_dtensors(model: nn.Module) -> None:
    """torch's DDP and `replicate` turn split weights into plain tensors, which look whole."""
    is_converted = any(hasattr(parameter, "_st_info") for parameter in model.parameters())
    is_replicated = any(
        kind.__module__ == "torch.distributed._composable.replicate" for kind in type(model).__mro__
    )
    if is_converted or (is_replicated and any(map(is_dtensor, model.parameters()))):
        raise InputError(
            "The model has DDP or replicate() on top of tensor parallelism. Leave that out: the "
            "trainer averages the gradients over the replicas."
        )


def require_distributable(
    model: nn.Module, strategy: str, sharded: bool, takes_dtensors: bool
) -> None:
    """Raise if several ranks could not train `model` as one process does."""
    if not takes_dtensors and any(map(is_dtensor, model.parameters())):
        raise InputError(
            f"The model is distributed with DTensor already, which {strategy} cannot add to. Pass "
            "it to the trainer as it is, with PARALLEL.STRATEGY auto or fsdp."
        )
    if names := lazy_names(model):
        raise InputError(
            f"The lazy tensors {first_few(names)} have no shape yet, so the ranks cannot share "
            "them. Call their modules on a batch when you build the model, or run one rank "
            "(--num-gpus 1)."
        )
    by_address: dict[object, tuple[str, nn.Parameter]] = {}
    for name, parameter in named_parameters(model).items():
        if not is_strided(parameter) and parameter.requires_grad:
            raise InputError(
                f"{name} is a sparse tensor, which torch cannot train on several ranks. Make it "
                "dense, or run one rank (--num-gpus 1)."
            )
        # Subclasses, such as DTensors and fake tensors, have no address.
        if sharded and type(parameter) is nn.Parameter and is_strided(parameter):
            address = parameter.data_ptr() if parameter.numel() else 0
            other, first = by_address.setdefault(address, (name, parameter))
            if (
                address
                and first is not parameter
                and (first.requires_grad or parameter.requires_grad)
            ):
                raise InputError(
                    f"{other} and {name} share their memory, but {strategy} updates each by "
                    "itself. Make them one parameter, or set PARALLEL.STRATEGY ddp."
                )
