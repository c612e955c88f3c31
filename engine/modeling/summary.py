"""Counts a model's parameters, and the FLOPs of a step."""

from typing import Any

from tabulate import tabulate
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from engine.utils.tensors import tensors_in

_MAX_ROWS = 12


def parameter_table(model: nn.Module) -> str:
    """Return a table of the parameter counts of `model` and, if they are few, of its children."""
    parts = [(name, part) for name, part in model.named_children() if any(_counts(part))]
    rows = [*parts[: _MAX_ROWS if len(parts) <= _MAX_ROWS else 0], ("total", model)]
    return tabulate(
        [(name, type(part).__name__, *_counts(part)) for name, part in rows],
        headers=["part", "type", "trainable", "frozen"],
        intfmt=",",
    )


def _counts(module: nn.Module) -> tuple[int, int]:
    parameters = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    return trainable, sum(p.numel() for p in parameters) - trainable


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of the matrix products, convolutions and attention that run within it.

    It observes a real step. torch's and fvcore's counters would need a pass of their own,
    since they decompose or trace the model.
    """

    supports_higher_order_operators = True  # such as torch.cond; their bodies are not counted

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self._formulas = flop_registry
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        formula = self._formulas.get(getattr(func, "overloadpacket", None))
        if formula and not any(tensor.is_meta for tensor in tensors_in(result)):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result
