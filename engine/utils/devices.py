"""Device selection, and the number of CPU cores."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from .errors import InputError

# Global because `build_model(cfg)`, which users override and call, takes no other argument.
_placement_deferred = ContextVar("placement_deferred", default=False)


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`. Raises `InputError` if this rank does not have it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {name!r}. Use cuda, mps or cpu.") from None
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if device.type in counts and counts[device.type] <= (device.index or 0):
        raise InputError(
            f"MODEL.DEVICE is {name}, but torch finds {counts[device.type]} such devices. Check "
            "the driver and CUDA_VISIBLE_DEVICES, or set MODEL.DEVICE cpu to train on the CPU."
        )
    return device


def select_device(name: str | torch.device) -> torch.device:
    """Like `resolve_device`, but also make a GPU the current one and return it with its index."""
    device = resolve_device(name)
    if device.type != "cuda":
        return device
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    torch.cuda.set_device(device)
    return device


def device_of(model: object) -> torch.device:
    """Return the device of the first parameter or buffer of `model`, where its input belongs."""
    if isinstance(model, nn.Module):
        for tensors in (model.parameters(), model.buffers()):
            for tensor in tensors:
                if not tensor.is_meta:
                    return tensor.device
    return torch.device("cpu")


@contextmanager
def defer_device_placement() -> Iterator[None]:
    """Keep `build_model` from moving the model, which may fit its device only once it is split."""
    token = _placement_deferred.set(True)
    try:
        yield
    finally:
        _placement_deferred.reset(token)


def is_device_placement_deferred() -> bool:
    """Return whether the caller is inside `defer_device_placement`."""
    return _placement_deferred.get()


def available_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
