"""`MemoryTracker`, which records the memory of every tensor by category."""

import threading
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.module_tracker import ModuleTracker

from . import torch_internals
from .allocation_log import Allocation, AllocationLog
from .storages import module_names, storages_by_category, storages_of
from .torch_internals import OperatorMode, flatten_tensors, replace_attribute, writes_in_place
from .usage import MemoryUsage

_NO_MODULE = "(the loss)"
_FROM_PYTHON = torch.ops.aten.lift_fresh.default  # the operator behind `torch.tensor`


class MemoryTracker:
    """A context that tracks the tensors of `owners` and all tensors that are created within it.

    ::

        with MemoryTracker(model, optimizer) as tracker:
            model(batch).backward()
            optimizer.step()
        for device, usage in tracker.peaks.items():
            print(device, usage.peak_bytes, usage.at_peak, usage.phase)

    Tracking changes no result, but it slows down each operator and stores each allocation. Track
    a few steps rather than a whole run, or call `reset` between steps.

    Args:
        owners: models, wrapped or not, and optimizers.
    """

    def __init__(self, *owners: nn.Module | Optimizer) -> None:
        self._owners: list[nn.Module | Optimizer] = []
        self._names: dict[int, str] = {}
        self._log = AllocationLog()
        self._thread = _ThreadState()
        self._open_steps = 0
        self._autograd = ModuleTracker()  # never entered; only its `is_bw` is used
        self._exit_stack: ExitStack | None = None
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
        self._label_owners()
        return self._log.usage()

    def reset(self) -> None:
        """Forget the peaks so far."""
        self._label_owners()
        self._log.restart()

    def __enter__(self) -> "MemoryTracker":
        if self._exit_stack is not None:
            raise RuntimeError("This MemoryTracker is already tracking. Make another to nest them.")
        self._log, self._thread, self._open_steps = AllocationLog(), _ThreadState(), 0
        self._thread.is_first = True
        self._exit_stack = stack = ExitStack()
        self._label_owners()
        stack.enter_context(register_module_forward_pre_hook(self._enter_module))
        stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: self._count_step(+1)))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: self._count_step(-1)))
        stack.enter_context(self._track_resizes())
        # Otherwise torch 2.11 never again compiles a function that has run in this context.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Observer(self))
        return self

    def __exit__(self, *_: object) -> None:
        if self._exit_stack is not None:
            self._exit_stack.close()
            self._label_owners()
            self._exit_stack = None
            self._log.close()

    def _label_owners(self) -> None:
        """Label the storages that the models and optimizers hold now."""
        if self._exit_stack is None:
            return
        with torch_internals.without_dispatch_modes():
            held = storages_by_category(self._owners)
        for category, storages in held.items():
            for storage, device in storages:
                self._allocation(storage, device).relabel(category)

    def _allocation(self, storage: torch.UntypedStorage, device: torch.device) -> Allocation:
        return self._log.find(storage) or self._log.add(storage, Allocation(device), existed=True)

    def _count_step(self, change: int) -> None:
        self._open_steps += change
        self._label_owners()

    def _enter_module(self, module: nn.Module, _: object) -> None:
        thread = self._thread
        if not thread.modules and not thread.is_first and not self._autograd.is_bw:
            # Autograd's threads inherit the observer, but those of DataParallel do not.
            thread.exit_stack.enter_context(_Observer(self))
        kind = type(module).__name__
        unnamed = _NO_MODULE if kind.startswith("_") else f"({kind})"
        thread.modules.append(self._names.get(id(module), unnamed))

    def _leave_module(self, *_: object) -> None:
        del self._thread.modules[-1:]
        if not self._thread.modules:
            self._thread.exit_stack.close()

    def _track_resizes(self) -> AbstractContextManager[None]:
        """FSDP gathers and frees weights by resizing their storage, which is not an operator."""
        resize = torch.UntypedStorage.resize_

        def tracked_resize(storage: torch.UntypedStorage, size: int) -> Any:
            block = self._allocation(storage, storage.device)
            result = resize(storage, size)
            block.relabel("communication")
            self._log.resize(block, size)
            return result

        return replace_attribute(torch.UntypedStorage, "resize_", tracked_resize)

    def _record(self, operator: Any, inputs: list[torch.Tensor], result: Any) -> None:
        modules, backward = self._thread.modules, self._autograd.is_bw
        updating = self._open_steps > 0
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        forward = bool(modules) or (differentiable and not updating)  # such as a functional loss
        log = self._log
        log.phase = _phase(forward, backward, updating)
        for storage, device in storages_of(flatten_tensors(result)):
            if block := log.find(storage):
                log.resize(block, storage.nbytes())
            elif _should_track(storage, operator, inputs):
                label = "activations" if forward else "other"
                log.add(storage, Allocation(device, label, modules[-1] if modules else _NO_MODULE))
        if "c10d" in operator.namespace:
            if not operator.__name__.startswith("send"):  # a sent stage output is an activation
                self._relabel(inputs + flatten_tensors(result), "communication")
        elif backward and torch_internals.accumulating_gradient():
            self._relabel(inputs, "partial gradients")

    def _relabel(self, tensors: list[torch.Tensor], label: str) -> None:
        for storage, _ in storages_of(tensors):
            if block := self._log.find(storage):
                block.relabel(label)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_first = False  # whether this thread entered the tracker
        self.modules: list[str] = []  # those whose forward pass is running, innermost last
        self.exit_stack = ExitStack()


class _Observer(OperatorMode):
    def __init__(self, tracker: MemoryTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        self._tracker._record(operator, flatten_tensors(*args, *kwargs.values()), result)
        return result


def _phase(forward: bool, backward: bool, updating: bool) -> str:
    if backward or forward:
        return "backward" if backward else "forward"
    return "optimizer" if updating else "outside"


def _should_track(storage: torch.UntypedStorage, operator: Any, inputs: list[torch.Tensor]) -> bool:
    """Whether to track an operator's untracked result: a new storage, or one written in place.

    This excludes views of a data set, and memory that torch does not own, such as shared memory.
    """
    if all(storage is not other for other, _ in storages_of(inputs)):
        return True
    return storage.resizable() and (operator is _FROM_PYTHON or writes_in_place(operator))
