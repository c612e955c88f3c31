"""Reading weights from the files of torch, safetensors, NumPy and Detectron2.

The format is detected from the first bytes, because version 0.1 opened each under any file name.
"""

import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..utils import InputError, import_extra
from .unpickling import ForbiddenPickleError, load_pickle, load_torch

_WEIGHT_ENTRIES = ("model", "state_dict", "model_state_dict", "blobs")
_TORCH_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_AGAIN = "Download or copy it again."
# What a failed download leaves in place of the weights.
_NOT_WEIGHTS = {
    rb"^version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the real file.",
    rb"<(!doctype html|html)\b": "an HTML page. Download the file from its direct link.",
    rb"^\x1f\x8b": "a compressed archive. Unpack it first.",
    rb"^\0{64}": f"filled with zeros, as after an interrupted download. {_AGAIN}",
}


def read_weights(
    local_path: str | os.PathLike,
    *,
    trusted: bool = False,
    shown_as: str | None = None,
    verify: bool = True,
) -> dict[str, Any]:
    """Load a file onto the CPU, as `{"model": {key: tensor or extra state}, **other entries}`.

    Args:
        local_path: a file of `torch.save`, safetensors, `numpy.savez` or Detectron2's pickles.
        trusted: allow a pickle to name any class, and so to run any code.
        shown_as: the file's name in messages, such as the URL that it came from.
        verify: check a zip archive's checksums, which `torch.load` ignores.

    Raises:
        InputError: the file is missing, damaged, unsafe, or holds no weights.
    """
    path = os.fspath(local_path)
    name = shown_as or path
    try:
        content = _load(path, name, trusted, verify)
    except ForbiddenPickleError as error:
        option = "&trusted=True" if "?" in name else "?trusted=True"
        raise InputError(
            f"{name} was not loaded: its pickle {error}, and such a pickle can run any code. If "
            f"you trust its source, put {option} after the path: {name}{option}"
        ) from None
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{name} needs code that cannot be imported ({error}). Install it or name its file in "
            "IMPORTS, or save the model's state_dict() where that code is installed."
        ) from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a reader may raise anything on damaged data
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot read the weights {name}: {error.strerror}.") from None
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{name} is cut short or damaged ({cause}). {_AGAIN}") from error
    return separate_weights(content, name)


def _load(path: str, name: str, trusted: bool, verify: bool) -> Any:
    if os.path.isdir(path):
        found = [f for f in sorted(os.listdir(path)) if f.endswith((".pth", ".pt", ".safetensors"))]
        example = f", such as {found[-1]}" if found else ""
        raise InputError(f"{name} is a folder. Name a file of weights in it{example}.")
    with open(path, "rb") as file:
        head = file.read(2048)
    if head.startswith(b"PK\x03\x04"):
        return _load_archive(path, name, trusted, verify)
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":  # the length of a JSON header, then the header
        return import_extra("safetensors.torch", "safetensors").load_file(path)
    if _TORCH_LEGACY_MAGIC in head[:32]:
        return load_torch(path, trusted=trusted, mmap=False)
    if re.match(rb"\x80[\x02-\x05]|\(dp\d|}q|ccollections\n", head):
        return _from_detectron(load_pickle(path, trusted=trusted))
    if not head:
        raise InputError(f"{name} is empty (0 bytes). {_AGAIN}")
    raise InputError(f"{name} holds no weights: it is {_describe(head)}")


def _load_archive(path: str, name: str, trusted: bool, verify: bool) -> Any:
    if not zipfile.is_zipfile(path):
        raise EOFError("the end of the archive is missing")
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # torch.save can be told to leave the checksums out.
        if verify and any(member.CRC for member in members) and (bad := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {bad} is wrong")
    names = [os.path.basename(member.filename) for member in members]
    if "constants.pkl" in names:
        if not trusted:
            raise ForbiddenPickleError("is part of a TorchScript program")
        return torch.jit.load(path, map_location="cpu")
    if "data.pkl" in names:
        stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        return load_torch(path, trusted=trusted, mmap=stored)
    if all(member.endswith(".npy") for member in names):
        with np.load(path, allow_pickle=trusted) as arrays:
            return dict(arrays)
    raise InputError(
        f"{name} is a zip archive of other files ({', '.join(filter(None, names[:5]))}). "
        "Unpack it, and name the file of weights."
    )


def _describe(head: bytes) -> str:
    for pattern, description in _NOT_WEIGHTS.items():
        if re.search(pattern, head, re.IGNORECASE):
            return description
    return (
        f"damaged, or in no format that Hookline reads. It begins with {head[:120]!r}. Check the "
        "path, and use a file of torch.save, safetensors or numpy.savez, or a .pkl of Detectron2."
    )


def _from_detectron(content: Any) -> Any:
    """Convert a pickle of the first Detectron, with no "model" entry, to Detectron2's layout."""
    if not isinstance(content, Mapping):
        return content
    blobs = content.get("blobs", content)
    if not isinstance(blobs, Mapping) or not any(isinstance(v, np.ndarray) for v in blobs.values()):
        return content
    if any(isinstance(blobs.get(entry), Mapping) for entry in _WEIGHT_ENTRIES):
        return content
    weights = {key: value for key, value in blobs.items() if not str(key).endswith("_momentum")}
    return {"model": weights, "__author__": "Caffe2", "matching_heuristics": True}


def separate_weights(content: Any, name: str) -> dict[str, Any]:
    """Separate the weights from the file's other entries."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise InputError(
            f"{name} holds a {type(content).__name__}, not named weights. "
            "Save them with torch.save(model.state_dict(), path)."
        )
    for entry in _WEIGHT_ENTRIES:
        inner = content.get(entry)
        if isinstance(inner, torch.nn.Module) or _has_weights(inner):
            return {**_without(content, [entry]), "model": separate_weights(inner, name)["model"]}
    networks = [entry for entry, value in content.items() if _is_network(entry, value)]
    if len(networks) == 1:
        return {**_without(content, networks), "model": _as_tensors(content[networks[0]])}
    if networks:
        joined = {f"{net}.{key}": value for net in networks for key, value in content[net].items()}
        return {**_without(content, networks), "model": _as_tensors(joined)}
    if any(map(_is_array, content.values())):
        return {"model": _as_tensors(content)}
    if isinstance(content.get("model"), Mapping):  # saved from a model without tensors
        return dict(content)
    raise InputError(
        f"{name} holds no weights; its entries are {list(content)[:8]}. Save a state dict, "
        "by itself or under the entry 'model'."
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _has_weights(value: Any) -> bool:
    return isinstance(value, Mapping) and any(
        _is_array(item) or _has_weights(item) for item in value.values()
    )


def _is_network(entry: Any, value: Any) -> bool:
    """Return whether `value` is a state dict under a name of the author's, such as "net"."""
    if not isinstance(value, Mapping) or str(entry).endswith("_extra_state"):
        return False
    return bool(value) and all(map(_is_array, value.values()))


def _without(content: Mapping[Any, Any], entries: list[Any]) -> dict[Any, Any]:
    return {entry: value for entry, value in content.items() if entry not in entries}


def _as_tensors(weights: Mapping[Any, Any]) -> dict[str, Any]:
    tensors: Any = OrderedDict()
    for key, value in weights.items():
        numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        if numeric and not str(key).endswith("_extra_state"):
            # torch takes only writable arrays in this machine's byte order.
            native = value.dtype.newbyteorder("=")
            value = torch.from_numpy(np.require(value, native, ["C", "W"]))
        tensors[str(key)] = value
    if hasattr(weights, "_metadata"):  # the modules' versions, which load_state_dict consults
        tensors._metadata = weights._metadata
    return tensors
