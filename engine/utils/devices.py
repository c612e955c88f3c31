"""Which device and how many cores belong to this rank."""

import os

import torch
from torch import nn

from .errors import InputError


def resolve_device(name: str | torch.device) -> torch.device:
    """The device that `name` means on this rank. One that is not there is bad input."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {name!r}. Use cuda, mps or cpu.") from None
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if present.get(device.type, 1) <= (device.index or 0) and device.type in present:
        raise InputError(
            f"MODEL.DEVICE is {name}, but torch finds {present[device.type]} such devices. Check "
            "the driver and CUDA_VISIBLE_DEVICES, or set MODEL.DEVICE cpu to train on the CPU."
        )
    return device


def select_device(name: str | torch.device) -> torch.device:
    """Like `resolve_device`, and a GPU becomes the current one, on which plain `cuda` lands."""
    device = resolve_device(name)
    if device.type != "cuda":
        return device
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    torch.cuda.set_device(device)
    return device


def device_of(model: object) -> torch.device:
    """Where `model` takes its input: the device of its first parameter or buffer."""
    if isinstance(model, nn.Module):
        for tensors in (model.parameters(), model.buffers()):
            for tensor in tensors:
                if not tensor.is_meta:
                    return tensor.device
    return torch.device("cpu")


def available_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
