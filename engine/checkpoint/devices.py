"""Returning saved tensors to their devices. A checkpoint stores all of them in host memory."""

import copy
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from engine.parallel.shards import is_dtensor, is_shard

# Where each tensor outside host memory was, by its path in the state. A number counts GPUs from the
# model's, which a resume may change. A name is a kind of device that the model was not on.
Devices = dict[str, int | str]
DEVICES_KEY = "tensor_devices"  # of a checkpoint, beside "model"
_Visitor = Callable[[str, torch.Tensor], torch.Tensor]
_DICTS = (dict, OrderedDict, defaultdict, Counter)  # any other mapping is loaded as a dict


def record_devices(states: Mapping[str, Any], home: torch.device) -> Devices:
    """The devices of the tensors in the named `states`, given the model's device `home`."""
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
    """The `state` that was recorded under `name`, with its tensors on this rank's devices."""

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
    if is_shard(state) or is_dtensor(state):  # it comes back whole, and the strategy places it
        return state
    if isinstance(state, torch.Tensor):
        return function(path, state)
    if isinstance(state, Mapping):
        if "param_groups" in state and isinstance(state.get("state"), Mapping):
            function = _except_per_parameter(function, path)
        mapped: Any = copy.copy(state) if type(state) in _DICTS else {}
        for key, value in state.items():
            mapped[key] = _map_with_paths(function, value, f"{path}/{key}")
        return mapped
    if type(state) in (list, tuple, deque):
        items = [_map_with_paths(function, item, f"{path}/{i}") for i, item in enumerate(state)]
        return deque(items, state.maxlen) if type(state) is deque else type(state)(items)
    return state


def _except_per_parameter(function: _Visitor, optimizer_path: str) -> _Visitor:
    """An optimizer moves each parameter's state itself, and may keep only a shard of it."""
    per_parameter = re.compile(rf"{re.escape(optimizer_path)}/state/\d+/")
    return lambda path, tensor: tensor if per_parameter.match(path) else function(path, tensor)
