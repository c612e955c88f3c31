"""Opens pickles, allowing only the classes that are plain data unless the file is trusted."""

import argparse
import codecs
import collections
import io
import pathlib
import pickle
import re
import types
import warnings
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ..config import CfgNode


class ForbiddenPickleError(Exception):
    """A pickle needs more than plain data. The message completes "its pickle ..."."""


def load_torch(path: str, *, trusted: bool, mmap: bool) -> Any:
    """Load a file of `torch.save` onto the CPU."""
    with open(path, "rb") as file, _allowing_plain_data(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        # Given a path, torch would judge the format by its extension.
        mmap = mmap and not path.endswith(".safetensors")
        try:
            return torch.load(path if mmap else file, "cpu", weights_only=not trusted, mmap=mmap)
        except pickle.UnpicklingError as error:
            if trusted:
                raise
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise ForbiddenPickleError(
                f"names {named[1]}" if named else "needs more than torch's safe loader allows"
            ) from None


def load_pickle(path: str, *, trusted: bool) -> Any:
    """Load a plain pickle. Python 2 wrote arrays as text, which latin1 keeps intact."""
    unpickler = pickle.Unpickler if trusted else _PlainDataUnpickler
    with open(path, "rb") as file:
        return unpickler(file, encoding="latin1").load()


def _plain_data() -> dict[str, Any]:
    """Return what an untrusted file may construct, under each name that a pickle may use."""
    allowed: dict[str, Any] = {
        "argparse.Namespace": argparse.Namespace,
        "types.SimpleNamespace": types.SimpleNamespace,
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        f"{CfgNode.__module__}.CfgNode": CfgNode,
    }
    for module in ("yacs.config", "fvcore.common.config", "detectron2.config.config"):
        allowed[f"{module}.CfgNode"] = collections.OrderedDict
    # NumPy moved these private functions in version 2; its own pickles say where they are now.
    for module in ("numpy.core", "numpy._core"):
        allowed[f"{module}.multiarray._reconstruct"] = np.zeros(1).__reduce__()[0]
        allowed[f"{module}.multiarray.scalar"] = np.float32(0).__reduce__()[0]
        allowed[f"{module}.numeric._frombuffer"] = np.zeros(1).__reduce_ex__(5)[0]
    for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?SU":
        kind = type(np.dtype(code))
        allowed[f"{kind.__module__}.{kind.__name__}"] = kind
    for module in ("pathlib", "pathlib._local"):
        for system, pure in (
            ("Posix", pathlib.PurePosixPath),
            ("Windows", pathlib.PureWindowsPath),
        ):
            native = isinstance(pathlib.Path(), pure)
            allowed[f"{module}.{system}Path"] = type(pathlib.Path()) if native else pure
            allowed[f"{module}.Pure{system}Path"] = pure
    for module in ("builtins", "__builtin__"):
        allowed[f"{module}.bytes"] = bytes
    return allowed


def _allowing_plain_data() -> AbstractContextManager:
    # On exit torch removes everything passed here, even what the user had allowed before.
    already = torch.serialization.get_safe_globals()
    pairs = [(value, name) for name, value in _plain_data().items()]
    return torch.serialization.safe_globals([pair for pair in pairs if pair not in already])


def _load_storage(data: bytes) -> Any:
    """Replace `torch.storage._load_from_bytes`, which trusts its input."""
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            **_plain_data(),
            "collections.OrderedDict": collections.OrderedDict,
            "_codecs.encode": codecs.encode,
            "torch.storage._load_from_bytes": _load_storage,
        }
        if f"{module}.{name}" in allowed:
            return allowed[f"{module}.{name}"]
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_parameter"):
            return super().find_class(module, name)
        raise ForbiddenPickleError(f"names {module}.{name}")
