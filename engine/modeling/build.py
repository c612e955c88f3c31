"""Builds a model from the `MODEL` section of a config."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from engine.config import CfgNode
from engine.config.imports import import_user_modules
from engine.utils import InputError, Registry, map_tensors
from engine.utils.devices import is_device_placement_deferred, resolve_device

META_ARCH_REGISTRY = Registry("model")
_MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def model_class(cfg: CfgNode) -> Any:
    """Return the class or function that `MODEL.META_ARCHITECTURE` names, or None if it is empty."""
    import_user_modules(cfg.IMPORTS)
    name = cfg.MODEL.META_ARCHITECTURE
    return META_ARCH_REGISTRY.get(name) if name else None


def build_model(cfg: CfgNode) -> nn.Module:
    """Build `MODEL.META_ARCHITECTURE` on `MODEL.DEVICE`, without loading `MODEL.WEIGHTS`.

    A model that puts its parameters on several devices, or on `meta`, is left where it is.
    """
    resolve_device(cfg.MODEL.DEVICE)  # building the model may take long
    factory = model_class(cfg)
    if factory is None:
        raise InputError(
            "MODEL.META_ARCHITECTURE is empty. Name a model of META_ARCH_REGISTRY, or pass "
            "--config-file, for example quickstart/digits.yaml."
        )
    return place_model(cfg, factory(cfg))


def place_model(cfg: CfgNode, model: nn.Module) -> nn.Module:
    """Give `model` the device and the memory layout that `cfg` names, and return it."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    stays = len(devices) > 1 or torch.device("meta") in devices
    if not stays and not is_device_placement_deferred():
        model.to(resolve_device(cfg.MODEL.DEVICE))
    if cfg.MODEL.CHANNELS_LAST:
        for parameter in model.parameters():
            if parameter.ndim == 4:
                _make_channels_last(parameter)
    return model


def _make_channels_last(weight: nn.Parameter) -> None:
    weight.data = weight.data.to(memory_format=torch.channels_last)
    if weight.requires_grad and weight.shape[2:] == (1, 1):
        # Both layouts of a 1x1 kernel are the same bytes, but DDP warns unless the strides agree.
        strides = weight.stride()
        weight.register_hook(lambda grad: grad.contiguous().as_strided(grad.shape, strides))


def compile_model(cfg: CfgNode, model: nn.Module) -> None:
    """Compile `model` in place if `MODEL.COMPILE` is enabled. Its parameter names do not change."""
    settings = cfg.MODEL.COMPILE
    if settings.ENABLED:
        mode = None if settings.MODE == "default" else settings.MODE
        forward = torch.compile(type(model).forward, backend=settings.BACKEND, mode=mode)
        if mode in _MODES_WITH_CUDA_GRAPHS:
            forward = _with_copied_outputs(forward)
        model.forward = MethodType(forward, model)  # a deep copy binds it to itself


def _with_copied_outputs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Copy the outputs: an evaluator may keep them, and a CUDA graph's replay overwrites them."""

    @functools.wraps(forward)
    def copying(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(torch.clone, forward(*args, **kwargs))

    return copying
