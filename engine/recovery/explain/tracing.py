"""Finding the modules whose outputs or gradients are not finite."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from engine import comm
from engine.parallel import strategy_of
from engine.parallel.shards import local_part
from engine.parallel.strategy import norm_of
from engine.parallel.wrappers import plain_name
from engine.utils.tensors import tensors_in


class Fault(NamedTuple):
    """A value that is not finite. `operation` is the backward function that has produced it."""

    phase: str
    module: str | None
    operation: str | None = None
    rank: int | None = None


def largest_value(data: Any) -> float:
    """Return the largest magnitude in this rank's part of the float tensors. NaN counts as inf."""
    parts = [local_part(tensor).detach() for tensor in tensors_in(data)]
    floats = [part for part in parts if part.is_floating_point() and not part.is_meta]
    values = [float(norm_of(part, math.inf)) for part in floats]
    return math.inf if any(map(math.isnan, values)) else max(values, default=0.0)


def is_finite(data: Any) -> bool:
    return largest_value(data) < math.inf


def non_finite_modules(tensors: dict[str, Any]) -> list[str]:
    """Given tensors by their parameters' names, return the owners of those that are not finite."""
    by_rank = comm.all_gather([name for name, tensor in tensors.items() if not is_finite(tensor)])
    return [name.rpartition(".")[0] for own in by_rank for name in own]


def trace(
    model: nn.Module, passes: Callable[[], object], allows_masks: bool = False
) -> list[Fault]:
    """Run `passes` without compilation, and return the faults of all ranks in their order.

    Args:
        allows_masks: negative infinity in an output is no fault.
    """
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        tracer = _Tracer(model, hooks, allows_masks)
        passes()
    by_rank = comm.all_gather([fault._replace(rank=comm.get_rank()) for fault in tracer.faults])
    # A pipeline's forward pass goes up the ranks, and its backward pass down.
    orders = {"forward": by_rank, "backward": by_rank[::-1]}
    if strategy_of(model).mesh.model_size > 1:  # the rank where a fault began has seen the most
        orders = dict.fromkeys(orders, sorted(by_rank, key=len, reverse=True))
    return [f for phase, ranks in orders.items() for own in ranks for f in own if f.phase == phase]


class _Tracer:
    """Watches each module's output, and the autograd nodes that its forward pass creates.

    torch's backward hooks on modules would refuse operations that work in place.
    """

    def __init__(self, model: nn.Module, hooks: ExitStack, allows_masks: bool) -> None:
        self.faults: list[Fault] = []
        self._hooks, self._allows_masks = hooks, allows_masks
        self._nodes: set[Any] = set()
        self._running: dict[int, list[str]] = defaultdict(list)  # by thread, since dp has several
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                name = plain_name(model, path)
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    def _enter(self, name: str, _: nn.Module, *inputs: Any) -> None:
        running = self._running[threading.get_ident()]
        self._watch(tensors_in(inputs), running[-1] if running else None)
        running.append(name)

    def _leave(self, name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        del self._running[threading.get_ident()][-1:]
        self._watch(tensors_in(output), name)
        spoiled = [tensor.detach() for tensor in tensors_in(output) if not is_finite(tensor)]
        if not is_finite([each.clamp(min=0) if self._allows_masks else each for each in spoiled]):
            self.faults.append(Fault("forward", name))

    def _watch(self, tensors: Iterable[torch.Tensor], name: str | None) -> None:
        """Assign to the module `name` the nodes that lead to `tensors`, and have no module yet."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                check = functools.partial(self._check_gradients, name, node.name())
                self._hooks.enter_context(node.register_hook(check))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _check_gradients(self, name: str | None, operation: str, made: Any, given: Any) -> None:
        if not is_finite(given):
            self.faults.append(Fault("backward", name))
        elif not is_finite(made):
            self.faults.append(Fault("backward", name, operation))
