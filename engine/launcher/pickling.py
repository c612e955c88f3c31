"""Pickles what a launcher and its ranks send each other, with the code that they cannot import.

cloudpickle copies the classes and functions of `__main__`, and `torch.save` keeps tensors that
share memory together. What torch's own pickles leave out without an error is added here.
"""

import copyreg
import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR
from torch.utils.data import DataLoader

_CACHED_FUNCTION = type(functools.cache(print))


class UnpicklableError(Exception):
    """The message has the cause and, if it was found, the place of the object."""


def dump(values: Mapping[str, Any], file: IO[bytes], known: Sequence[Any] = ()) -> list[Any]:
    """Write `values` as one pickle. Returns the classes and functions that were copied.

    Args:
        values: by the names that an error gives them.
        known: what the receiver has already. Only its index is written.
    """
    indices = {id(each): index for index, each in enumerate(known)}
    copied: list[tuple[Any, str, bool]] = []
    latest: list[object] = [None]

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            latest[0] = obj
            if id(obj) in indices:
                return _known, (indices[id(obj)],)
            if reduced := _reduce_code(obj) or _reduce_torch_object(obj):
                return reduced
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented or len(reduced) == 2:  # it is sent by name
                return reduced
            if vars(obj).get("hooked") is True and "__wrapped__" in vars(obj):
                # torch's wrapper of an optimizer's `step`, whose copy would miss the global hooks
                return _with_step_hooks, (obj.__wrapped__,)
            is_global = vars(sys.modules["__main__"]).get(obj.__name__) is obj
            copied.append((obj, obj.__qualname__, is_global))
            return reduced

    module: Any = SimpleNamespace(__name__="pickle", Pickler=Pickler)
    try:
        # `copied` is complete by the time that the pickler comes to it.
        torch.save((values, copied), file, module, pickle.HIGHEST_PROTOCOL)
        file.flush()
        return [definition for definition, _, _ in copied]
    except Exception as error:
        place = ""
        with suppress(Exception):  # the search runs users' `__getattr__` and `__repr__`
            place = _find(latest[0], values)
        cause = str(error.args[0] if error.args else repr(error)).rstrip(".")
        raise UnpicklableError(f"{cause} ({place})" if place else cause) from error
    finally:
        del latest[:], copied[:]  # the class above lives until a garbage collection


def load(
    file: Any, devices: dict[str, str], known: Sequence[Any] = (), fills_main: bool = False
) -> tuple[dict[str, Any], list[Any]]:
    """Return the values that `dump` wrote, and the copies of the definitions that it returned.

    Args:
        devices: the device for the tensors of each of the sender's devices.
        fills_main: put the definitions of the sender's `__main__` in this one's, where the plain
            pickles of collectives and loader workers look for them.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return known.__getitem__ if found is _known else found

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    values, copied = torch.load(file, devices, module, weights_only=False, mmap=False)
    for definition, qualified_name, is_global in copied:
        definition.__qualname__ = qualified_name  # cloudpickle drops that of a class
        if fills_main and is_global:
            setattr(sys.modules["__main__"], definition.__name__, definition)
    return values, [definition for definition, _, _ in copied]


def _known(index: int) -> Any:
    """Stands for `known[index]` in a pickle.

    cloudpickle would load a class that returns from a rank into the original, whose methods would
    then use copies of the caller's global variables.
    """


def copy_main_to_new_processes() -> None:
    """Make loader workers that are not forked receive the definitions in `__main__` by value."""

    def reduce(_: object, obj: Any) -> Any:
        if not (get_spawning_popen() and _is_definition_in_main(obj)):
            return NotImplemented
        dump({"definition": obj}, file := io.BytesIO())
        return _load_definition, (file.getvalue(),)

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]


def _load_definition(pickled: bytes) -> Any:
    return load(io.BytesIO(pickled), {}, fills_main=True)[0]["definition"]


def _is_definition_in_main(obj: object) -> bool:
    return issubclass(type(obj), type | FunctionType) and obj.__module__ == "__main__"


def _reduce_code(obj: Any) -> tuple[Any, ...] | None:
    kind = type(obj)
    if kind is CodeType:  # cloudpickle drops the file's name, and so the lines of a traceback
        return marshal.loads, (marshal.dumps(obj),)
    # cloudpickle knows no subclass of modules, such as that of `torch.backends.cudnn`.
    if kind is not ModuleType and issubclass(kind, ModuleType) and obj.__name__ in sys.modules:
        return importlib.import_module, (obj.__name__,)
    if kind is _CACHED_FUNCTION and obj.__module__ == "__main__":  # it is pickled by its name
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_torch_object(obj: Any) -> tuple[Any, ...] | None:
    kind: Any = type(obj)
    new = copyreg.__newobj__  # type: ignore[attr-defined]
    if issubclass(kind, Optimizer) and kind.__getstate__ is Optimizer.__getstate__:
        # torch keeps neither the hooks nor the attributes of a subclass.
        state = dict(vars(obj))
        if has_scheduler := hasattr(state.get("step"), "_wrapped_by_lr_sched"):
            del state["step"]
        return new, (kind,), (state, has_scheduler), None, None, _restore_optimizer
    if kind is nn.Parameter and (obj._backward_hooks or obj._post_accumulate_grad_hooks):
        hooks = obj._backward_hooks, obj._post_accumulate_grad_hooks
        return *obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL), hooks, None, None, _register_hooks
    if issubclass(kind, nn.Module) and is_parametrized(obj):  # torch refuses their dynamic class
        return new, (kind,), nn.Module.__getstate__(obj)
    if issubclass(kind, DataLoader) and vars(obj).get("_iterator"):  # it has persistent workers
        return new, (kind,), vars(obj) | {"_iterator": None}
    return None


def _restore_optimizer(optimizer: Optimizer, saved: tuple[dict[str, Any], bool]) -> None:
    state, has_scheduler = saved
    optimizer.__setstate__(state)
    if has_scheduler:
        ConstantLR(optimizer, factor=1.0)  # wraps `step`, without which a scheduler warns


def _with_step_hooks(step: Any) -> Any:
    wrapped: Any = Optimizer.profile_hook_step(step)
    wrapped.hooked = True
    return wrapped


def _register_hooks(parameter: nn.Parameter, hooks: tuple[Any, Any]) -> None:
    registers = parameter.register_hook, parameter.register_post_accumulate_grad_hook
    requires_grad = parameter.requires_grad
    parameter.requires_grad_()  # it may have been frozen since
    for register, by_id in zip(registers, hooks, strict=True):
        for hook in (by_id or {}).values():
            register(hook)
    parameter.requires_grad_(requires_grad)


def _find(wanted: object, values: Mapping[str, Any]) -> str:
    """Return the shortest way from `values` to `wanted`, such as `args[0].lock`, or `""`."""
    queue, seen = deque(values.items()), set()
    while queue:
        place, value = queue.popleft()
        if value is wanted:
            return place
        if id(value) not in seen:
            seen.add(id(value))
            queue.extend(_parts(place, value))
    return ""


def _parts(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type | FunctionType) and "<" not in value.__qualname__:
        if value.__module__ != "__main__":  # it is sent by name
            return
        place = value.__qualname__
    if isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        for name, part in (used | dict(inspect.getclosurevars(value).nonlocals)).items():
            yield f"{place} -> {name}", part
    elif isinstance(value, dict):
        yield from ((f"{place}[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{place}[{index}]", part) for index, part in enumerate(value))
    elif not inspect.ismodule(value):
        attributes = getattr(value, "__dict__", {})
        yield from ((f"{place}.{name}", part) for name, part in attributes.items())
        yield place, type(value)
