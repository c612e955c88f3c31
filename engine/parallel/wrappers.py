"""Unwrapping DDP, DataParallel and `torch.compile`, and adding mix-ins to modules."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


def wrapped_name(module: object) -> str | None:
    """Return the attribute in which `module` holds the model that it wraps, or None."""
    if isinstance(module, DistributedDataParallel | DataParallel | Transparent):
        return "module"
    return "_orig_mod" if "_orig_mod" in getattr(module, "_modules", ()) else None


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside any stack of DDP, DataParallel and `torch.compile` wrappers."""
    while name := wrapped_name(model):
        model = getattr(model, name)
    return model


def plain_name(model: nn.Module, name: str) -> str:
    """Return a dotted `name` in `model` without the parts that wrappers add."""
    if "module" not in name and "_orig_mod" not in name:  # a save asks for every tensor's name
        return name
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if part != wrapped_name(module):
            kept.append(part)
        children = {} if module is None else module._modules  # TorchScript's have no `get`
        module = children[part] if part in children else None  # noqa: SIM401
    return ".".join(kept)


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their names in a checkpoint. A tied one has several."""
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(model, name): parameter for name, parameter in named}


class Transparent(nn.Module):
    """A mix-in for wrappers: public attributes that the wrapper lacks are those of `self.module`.

    Call `become_transparent` once the wrapper has set its own attributes.
    """

    def become_transparent(self) -> None:
        self.__dict__["_transparent"] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        # DDP recreates some of its attributes here, and they must not be set on the model.
        super().__setstate__({key: value for key, value in state.items() if key != "_transparent"})
        self.become_transparent()

    def _forwards(self, name: str) -> bool:
        own = name in self.__dict__ or name == "module" or hasattr(type(self), name)
        return not own and "_transparent" in self.__dict__ and not name.startswith("__")

    def __getattr__(self, name: str) -> Any:
        if self._forwards(name):
            return getattr(self._modules["module"], name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch sets private attributes on wrappers late, so forward only those that the model has.
        if self._forwards(name) and (name[0] != "_" or hasattr(self._modules["module"], name)):
            setattr(self._modules["module"], name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._forwards(name):
            delattr(self._modules["module"], name)
        else:
            super().__delattr__(name)


def mix_in(module: nn.Module, mixin: type) -> None:
    """Add `mixin` in front of `module`'s class. Unlike a wrapper, this changes no name."""
    if not isinstance(module, mixin):
        base: type = type(module)
        module.__class__ = mixed_class(mixin, base)


@functools.cache
def mixed_class(mixin: type, base: type) -> Any:
    """Return a subclass of `mixin` and `base`, in that order, with the name of `base`."""

    def reduce(module: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (mixin, base), module.__getstate__()  # pickle cannot find it by name

    members = {"__module__": base.__module__, "__reduce_ex__": reduce}
    return type(base.__name__, (mixin, base), members)


def _blank(mixin: type, base: type) -> Any:
    """Create an empty instance for unpickling. Saved models refer to this function by name."""
    return object.__new__(mixed_class(mixin, base))
