"""`MemoryTracker`: every tensor's memory, by what it is for."""

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import operators
from .holdings import holdings, module_names, storages_of
from .ledger import Block, Ledger
from .operators import OperatorMode, tensors_among
from .usage import MemoryUsage

_NO_MODULE = "(the loss)"
_FROM_PYTHON = torch.ops.aten.lift_fresh.default  # how the result of `torch.tensor` arrives


class MemoryTracker:
    """A context that follows the tensors of `owners`, and all that are made within it.

    ::

        with MemoryTracker(model, optimizer) as tracker:
            model(batch).backward()
            optimizer.step()
        for device, usage in tracker.peaks.items():
            print(device, usage.peak_bytes, usage.at_peak, usage.phase)

    It changes no result. It does slow each operator down, and keeps a record of each allocation,
    so track a few steps rather than a run, or `reset` between them.

    Args:
        owners: models, wrapped or not, and optimizers.
    """

    def __init__(self, *owners: nn.Module | Optimizer) -> None:
        self._owners: list[nn.Module | Optimizer] = []
        self._names: dict[int, str] = {}
        self._ledger = Ledger()
        self._thread = _ThreadState()
        self._open_steps = 0
        self._undo: ExitStack | None = None
        self.watch(*owners)

    def watch(self, *owners: nn.Module | Optimizer) -> None:
        """Add models and optimizers, such as those that were built within the context."""
        for owner in owners:
            if isinstance(owner, nn.Module):
                self._names = module_names(owner) | self._names
            elif not isinstance(owner, Optimizer):
                raise TypeError(f"MemoryTracker takes models and optimizers, not {type(owner)}.")
            self._owners.append(owner)

    @property
    def peaks(self) -> dict[torch.device, MemoryUsage]:
        """Each device's usage since the start, or since `reset`."""
        self._survey()
        return self._ledger.usage()

    def reset(self) -> None:
        """Forget the peaks so far."""
        self._survey()
        self._ledger.restart()

    def __enter__(self) -> "MemoryTracker":
        if self._undo is not None:
            raise RuntimeError("This MemoryTracker is already tracking. Make another to nest them.")
        self._ledger, self._thread, self._open_steps = Ledger(), _ThreadState(), 0
        self._thread.is_first = True
        self._undo = undo = ExitStack()
        self._survey()
        undo.enter_context(register_module_forward_pre_hook(self._enter_module))
        undo.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        undo.enter_context(register_optimizer_step_pre_hook(lambda *_: self._count_step(+1)))
        undo.enter_context(register_optimizer_step_post_hook(lambda *_: self._count_step(-1)))
        self._follow_resizes(undo)
        # Otherwise torch 2.11 would never again compile a function that it had met in here.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(_Observer(self))
        return self

    def __exit__(self, *_: object) -> None:
        if self._undo is not None:
            self._undo.close()
            self._survey()
            self._undo = None
            self._ledger.close()

    def _survey(self) -> None:
        """Label what the owners hold now."""
        if self._undo is None:
            return
        with operators.unobserved():
            held = holdings(self._owners)
        for category, storages in held.items():
            for storage, device in storages:
                known = self._ledger.find(storage)
                (known or self._ledger.add(storage, Block(device), existed=True)).relabel(category)

    def _count_step(self, change: int) -> None:
        self._open_steps += change
        self._survey()

    def _enter_module(self, module: nn.Module, _: object) -> None:
        thread = self._thread
        if not thread.modules and not thread.is_first and not operators.in_backward():
            # Autograd's threads inherit the observer, but those of DataParallel do not.
            thread.undo.enter_context(_Observer(self))
        kind = type(module).__name__
        unnamed = _NO_MODULE if kind.startswith("_") else f"({kind})"
        thread.modules.append(self._names.get(id(module), unnamed))

    def _leave_module(self, *_: object) -> None:
        del self._thread.modules[-1:]
        if not self._thread.modules:
            self._thread.undo.close()

    def _follow_resizes(self, undo: ExitStack) -> None:
        """FSDP gathers and drops weights by resizing their storage, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def followed(storage: torch.UntypedStorage, size: int) -> Any:
            block = self._ledger.find(storage)
            block = block or self._ledger.add(storage, Block(storage.device), existed=True)
            result = resize(storage, size)
            block.relabel("communication")
            self._ledger.resize(block, size)
            return result

        torch.UntypedStorage.resize_ = followed  # type: ignore[method-assign, assignment]
        undo.callback(setattr, torch.UntypedStorage, "resize_", resize)

    def _record(self, operator: Any, inputs: list[torch.Tensor], result: Any) -> None:
        modules, backward = self._thread.modules, operators.in_backward()
        updating = self._open_steps > 0
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        forward = bool(modules) or (differentiable and not updating)  # a loss may be no module
        ledger = self._ledger
        ledger.phase = _phase(forward, backward, updating)
        for storage, device in storages_of(tensors_among(result)):
            if block := ledger.find(storage):
                ledger.resize(block, storage.nbytes())
            elif _is_ours(storage, operator, inputs):
                label = "activations" if forward else "other"
                ledger.add(storage, Block(device, label, modules[-1] if modules else _NO_MODULE))
        if "c10d" in getattr(operator, "namespace", ""):
            if not operator.__name__.startswith("send"):  # a stage's output stays its activation
                self._relabel(inputs + tensors_among(result), "communication")
        elif backward and operators.accumulating_gradient():
            self._relabel(inputs, "partial gradients")

    def _relabel(self, tensors: list[torch.Tensor], label: str) -> None:
        for storage, _ in storages_of(tensors):
            if block := self._ledger.find(storage):
                block.relabel(label)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_first = False  # whether this thread entered the tracker
        self.modules: list[str] = []  # those whose forward pass is running, innermost last
        self.undo = ExitStack()


class _Observer(OperatorMode):
    def __init__(self, tracker: MemoryTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        self._tracker._record(operator, tensors_among(*args, *kwargs.values()), result)
        return result


def _phase(forward: bool, backward: bool, updating: bool) -> str:
    if backward or forward:
        return "backward" if backward else "forward"
    return "optimizer" if updating else "outside"


def _is_ours(storage: torch.UntypedStorage, operator: Any, inputs: list[torch.Tensor]) -> bool:
    """Whether to count an operator's unknown result: it is new, or an older one being written.

    A view of a data set is neither. Nor is memory that torch only borrows, as from another rank.
    """
    if all(storage is not other for other, _ in storages_of(inputs)):
        return True
    return storage.resizable() and (operator is _FROM_PYTHON or operators.writes_in_place(operator))
