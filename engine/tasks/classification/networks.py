"""Builds the classifier's network by name: `mlp`, `convnet`, or one of torchvision or timm."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from engine.config import CfgNode
from engine.utils import InputError

from ..model_args import check_arguments, keyword_defaults
from ..vision.model import wants_download
from ..vision.model_zoo import Network, find_library, timm_network, torchvision_network


def mlp(
    channels: int, size: int, num_classes: int, /, widths: Sequence[int] = (256, 128)
) -> nn.Module:
    """Linear layers of `widths`, with GELU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    features = channels * size * size
    for width in widths:
        layers += [nn.Linear(features, width), nn.GELU()]
        features = width
    return nn.Sequential(*layers, nn.Linear(features, num_classes))


def convnet(
    channels: int,
    size: int,
    num_classes: int,
    /,
    stages: Sequence[Sequence[int]] = ((32,), (64, 64), (128, 128)),
    dropout: float = 0.0,
) -> nn.Module:
    """Stages of 3x3 convolutions of the given widths, with BatchNorm. Each halves the size."""
    layers: list[nn.Module] = []
    for widths in stages:
        for position, width in enumerate(widths, start=1):
            layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
            if position == len(widths):  # pooling first leaves a quarter of the values to normalize
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
                size = (size + 1) // 2
            layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
    head = nn.Linear(channels * size * size, num_classes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), head)


_BUILT_IN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "convnet": convnet}


def build_network(cfg: CfgNode, num_classes: int) -> Network:
    """Build a network that maps images to logits. torchvision's and timm's take three channels."""
    name, pretrained, arguments = cfg.MODEL.BACKBONE.NAME, wants_download(cfg), dict(cfg.MODEL.ARGS)
    channels, size = len(cfg.INPUT.FORMAT), cfg.INPUT.SIZE
    if name not in _BUILT_IN:
        library, model = find_library(name, others=_BUILT_IN)
        build = timm_network if library == "timm" else torchvision_network
        network = build(model, pretrained, arguments, num_classes=num_classes)
        _check_size(name, network.module, size)
        return network
    if pretrained:
        raise InputError(f"{name} has no pretrained weights. Turn MODEL.BACKBONE.PRETRAINED off.")
    check_arguments(arguments, keyword_defaults(_BUILT_IN[name]), name)
    try:
        module = _BUILT_IN[name](channels, size, num_classes, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be built with MODEL.ARGS {arguments}: {error}") from error
    return Network(module, mean=(0.5,) * channels, std=(0.5,) * channels)


def _check_size(name: str, module: nn.Module, size: int) -> None:
    """Transformers are built for one size of image, and many other networks have a minimum."""
    try:
        with torch.no_grad():
            module.eval()(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot take INPUT.SIZE {size}: {error} Use the size it was made for."
        ) from error
    module.train()
