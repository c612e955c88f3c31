"""Lazy modules, whose tensors get their shapes and values in the first forward pass."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn
from torch.nn.parameter import is_lazy

from .buffers import snapshot
from .materialize import direct_tensors


def lazy_names(model: nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that have no shape yet."""
    return [name for name, t in (*model.named_parameters(), *model.named_buffers()) if is_lazy(t)]


def when_initialized(model: nn.Module, callback: Callable[[nn.Module], object]) -> None:
    """Call `callback` with each lazy module once it has its tensors, just before it first runs."""

    def watch(module: nn.Module) -> None:
        def hook(*_: object) -> None:
            handle.remove()
            callback(module)

        handle = module.register_forward_pre_hook(hook)  # it follows the one that initializes

    for module in filter(_is_lazy_module, model.modules()):
        watch(module)


def initialize_lazy(model: nn.Module, forward: Callable[[], object]) -> None:
    """Run `forward`, and undo all that it does to `model` but the initialization."""
    with ExitStack() as undo:
        undo.callback(snapshot(m for m in model.modules() if not _is_lazy_module(m)))
        when_initialized(model, lambda module: undo.callback(snapshot([module])))
        forward()


def _is_lazy_module(module: nn.Module) -> bool:
    return any(map(is_lazy, direct_tensors(module).values()))
