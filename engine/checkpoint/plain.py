"""Any state as tensors and plain values, which `torch.load(weights_only=True)` opens."""

import collections
import logging
import os
import pathlib
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engine import comm
from engine.utils import InputError

logger = logging.getLogger(__name__)

TRUST_VARIABLE = "HOOKLINE_TRUST_CHECKPOINTS"
_TAG = "__hookline__"
_PLAIN = (str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device, torch.Size)
_PLAIN_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}


def to_plain(value: Any) -> Any:
    """A copy of `value` that shares its tensors, and that `from_plain` turns back."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(to_plain, value))
    if isinstance(value, np.generic):
        narrow = value.dtype.kind in "iuf" and value.dtype.itemsize < 8  # it computes differently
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
    """What `to_plain` was given. Tensors that are mapped from a file are copied out of it."""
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
