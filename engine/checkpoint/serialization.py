"""Converting a state to the form in which it is stored, and back.

A checkpoint holds only host tensors and plain values, so `torch.load(weights_only=True)` opens it
on any machine. Other values are encoded, and the devices of the tensors are recorded.
"""

import collections
import copy
import logging
import os
import pathlib
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from engine import comm
from engine.parallel.shards import is_dtensor, is_shard
from engine.utils import InputError

logger = logging.getLogger(__name__)

TRUST_VARIABLE = "HOOKLINE_TRUST_CHECKPOINTS"
_TAG = "__hookline__"
_PLAIN = (str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device, torch.Size)
_PLAIN_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}

# The device of each tensor that was not in host memory, by its path in the state. A number is a GPU
# index relative to the model's, which a resume may change. A name is another type of device.
Devices = dict[str, int | str]
DEVICES_KEY = "tensor_devices"
_Visitor = Callable[[str, torch.Tensor], torch.Tensor]


def to_plain(value: Any) -> Any:
    """Return `value` with only tensors and plain values in it. The tensors are not copied."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(to_plain, value))
    if isinstance(value, np.generic):
        # Arithmetic on a narrow type gives other results than on Python's numbers.
        narrow = value.dtype.kind in "iuf" and value.dtype.itemsize < 8
        return (
            _tagged("scalar", value.dtype.name, value.item()) if narrow else to_plain(value.item())
        )
    if isinstance(value, Mapping):
        items = {to_plain(key): to_plain(item) for key, item in value.items()}
        if isinstance(value, collections.defaultdict):
            factory = getattr(value.default_factory, "__name__", "")
            known = _FACTORIES.get(factory) is value.default_factory
            return _tagged("defaultdict", factory, items) if known else _pickled(value)
        plain = kind(items) if kind in _PLAIN_MAPPINGS else items
        if kind is collections.OrderedDict:
            vars(plain).update(vars(value))  # a state dict's _metadata
        return plain
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return _tagged("array", torch.from_numpy(value.copy()))
    if kind is np.ndarray and value.dtype.kind == "U":
        return _tagged("strings", value.tolist())
    if isinstance(value, pathlib.PurePath):
        return _tagged("path", str(value))
    if kind is collections.deque:
        return _tagged("deque", to_plain(list(value)), value.maxlen)
    return _tagged("set", to_plain(list(value))) if kind is set else _pickled(value)


def _tagged(kind: str, *arguments: Any) -> dict[str, Any]:
    return {_TAG: kind, "arguments": arguments}


def _pickled(value: Any) -> dict[str, Any]:
    name = type(value).__qualname__
    logger.warning("Saving a %s as a pickle; loading it will need %s=1.", name, TRUST_VARIABLE)
    return _tagged(
        "pickle", name, torch.frombuffer(bytearray(comm.pickle_via_host(value)), dtype=torch.uint8)
    )


def from_plain(value: Any, trusted: bool = False) -> Any:
    """Undo `to_plain`. Tensors that are memory-mapped from a file are copied."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return value.clone() if _is_mapped(value) else value
    if kind in (list, tuple):
        return kind(from_plain(item, trusted) for item in value)
    if kind not in _PLAIN_MAPPINGS:
        return value
    if _TAG not in value:
        restored = kind({key: from_plain(item, trusted) for key, item in value.items()})
        if kind is collections.OrderedDict:
            vars(restored).update(vars(value))
        return restored
    arguments = from_plain(value["arguments"], trusted)
    if value[_TAG] == "pickle":
        name, content = arguments
        return _unpickled(name, content, trusted)
    return _DECODERS[value[_TAG]](*arguments)


def _is_mapped(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


_DECODERS: dict[str, Any] = {
    "array": torch.Tensor.numpy,
    "scalar": lambda dtype, value: np.dtype(dtype).type(value),
    "strings": np.array,
    "path": pathlib.Path,
    "deque": collections.deque,
    "set": set,
    "defaultdict": lambda factory, items: collections.defaultdict(_FACTORIES[factory], items),
}


def _unpickled(name: str, content: torch.Tensor, trusted: bool) -> Any:
    if not trusted and os.environ.get(TRUST_VARIABLE) != "1":
        raise InputError(
            f"The checkpoint holds a pickled {name}, and a pickle can run any code. If you trust "
            f"the file, set {TRUST_VARIABLE}=1 in the environment."
        )
    return pickle.loads(content.numpy().tobytes())


def record_devices(states: Mapping[str, Any], home: torch.device) -> Devices:
    """Return the devices of the tensors in the named `states`, given the model's device `home`."""
    devices: Devices = {}

    def record(path: str, tensor: torch.Tensor) -> torch.Tensor:
        device = tensor.device
        if device.type not in ("cpu", "meta"):
            devices[path] = device.index - home.index if device.type == home.type else device.type
        return tensor

    for name, state in states.items():
        _map_with_paths(record, state, name)
    return devices


def restore_devices(name: str, state: Any, devices: Devices, home: torch.device) -> Any:
    """Move the tensors of the `state` that was recorded as `name` to this rank's devices."""

    def restore(path: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(_device_now(devices[path], home)) if path in devices else tensor

    return _map_with_paths(restore, state, name) if devices else state


def _device_now(saved: int | str, home: torch.device) -> torch.device:
    if isinstance(saved, str):
        return torch.device(saved) if torch.get_device_module(saved).is_available() else home
    if home.type == "cuda" and 0 <= home.index + saved < torch.cuda.device_count():
        return torch.device("cuda", home.index + saved)
    return home


def _map_with_paths(function: _Visitor, state: Any, path: str) -> Any:
    if is_shard(state) or is_dtensor(state):  # the strategy places it on loading
        return state
    if isinstance(state, torch.Tensor):
        return function(path, state)
    if isinstance(state, Mapping):
        if "param_groups" in state and isinstance(state.get("state"), Mapping):
            function = _except_per_parameter(function, path)
        mapped: Any = (
            copy.copy(state) if type(state) in (*_PLAIN_MAPPINGS, collections.defaultdict) else {}
        )
        for key, value in state.items():
            mapped[key] = _map_with_paths(function, value, f"{path}/{key}")
        return mapped
    if type(state) in (list, tuple, collections.deque):
        items = [_map_with_paths(function, item, f"{path}/{i}") for i, item in enumerate(state)]
        return (
            collections.deque(items, state.maxlen)
            if type(state) is collections.deque
            else type(state)(items)
        )
    return state


def _except_per_parameter(function: _Visitor, optimizer_path: str) -> _Visitor:
    """An optimizer moves each parameter's state itself, and may keep only a shard of it."""
    per_parameter = re.compile(rf"{re.escape(optimizer_path)}/state/\d+/")
    return lambda path, tensor: tensor if per_parameter.match(path) else function(path, tensor)
