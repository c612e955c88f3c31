"""A feature pyramid on a torchvision or timm network. This is imported on use, like `build`."""

from collections.abc import Sequence

import torch
from torch import nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

from engine.utils import InputError

from ..vision.model_zoo import Network, find_library, timm_network, torchvision_network

_PROBE_SIZE = 128


class _Stages(nn.ModuleDict):
    """The layers of a torchvision classifier before its pooling. Returns each one's output."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        for name, layer in classifier.named_children():
            if name in ("avgpool", "classifier", "fc"):
                break
            nested = name in ("features", "trunk_output", "layers")
            self.update(dict(layer.named_children()) if nested else {name: layer})

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        outputs = [images]
        for layer in self.values():
            outputs.append(layer(outputs[-1]))
        return outputs[1:]


def build_body(name: str, pretrained: bool) -> Network:
    """The network `name` without its classifier. It returns a list of feature maps."""
    library, model = find_library(name)
    if library == "timm":
        try:
            return timm_network(model, pretrained, {}, features_only=True)
        except RuntimeError as error:
            raise _backbone_error(name, str(error)) from error
    network = torchvision_network(model, pretrained, {})
    return Network(_Stages(network.module), network.mean, network.std)


def _backbone_error(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} cannot be a detector's backbone: {cause} Choose a convolutional network, such as "
        "resnet50, and strides for MODEL.FPN.STRIDES that it has."
    )


class PyramidBackbone(nn.Module):
    """A feature pyramid on `body`'s last feature map of each of `strides`.

    Args:
        extra_levels: coarser levels on top: 1 by pooling, or 2 by convolutions.
        freeze_at: freeze the layers up to stride `2 ** freeze_at`.
        freeze_norm: the body's BatchNorm layers keep their statistics and weights.
    """

    def __init__(
        self,
        name: str,
        body: nn.Module,
        strides: Sequence[int],
        out_channels: int,
        *,
        extra_levels: int,
        freeze_at: int,
        freeze_norm: bool,
    ) -> None:
        super().__init__()
        self.body, self.out_channels, self._freeze_norm = body, out_channels, freeze_norm
        self.strides = [*strides, *(strides[-1] * 2 ** (n + 1) for n in range(extra_levels))]
        with torch.enable_grad():
            maps = self._probe(name)
            by_stride = {round(_PROBE_SIZE / one.shape[2]): i for i, one in enumerate(maps)}
            doubling = list(strides) == [strides[0] * 2**n for n in range(len(strides))]
            if not doubling or not set(strides) <= set(by_stride):
                raise _backbone_error(
                    name,
                    f"its maps have the strides {list(by_stride)}, not {list(strides)} in a row.",
                )
            self._chosen = [by_stride[stride] for stride in strides]
            early = [maps[i] for stride, i in by_stride.items() if 1 < stride <= 2**freeze_at]
            self._train_only(early, outputs=[maps[i] for i in self._chosen])
        widths = [maps[i].shape[1] for i in self._chosen]
        top = LastLevelMaxPool() if extra_levels == 1 else LastLevelP6P7(out_channels, out_channels)
        self.fpn = FeaturePyramidNetwork(widths, out_channels, top)
        self.train()

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = self.body(images)
        return self.fpn({str(level): maps[i] for level, i in enumerate(self._chosen)})

    def train(self, mode: bool = True) -> "PyramidBackbone":
        super().train(mode)
        for norm in self._frozen_norms():
            norm.eval()
        return self

    def _frozen_norms(self) -> list[nn.Module]:
        kinds = (nn.BatchNorm2d, nn.SyncBatchNorm) if self._freeze_norm else ()
        return [module for module in self.body.modules() if isinstance(module, kinds)]

    def _probe(self, name: str) -> list[torch.Tensor]:
        try:
            maps = self.body.eval()(torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
        except (RuntimeError, AssertionError) as error:
            raise _backbone_error(name, "it does not take images of any size.") from error
        if not maps or any(one.ndim != 4 or one.shape[2] != one.shape[3] for one in maps):
            raise _backbone_error(name, "its features are not maps with channels first.")
        return maps

    def _train_only(self, early: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """Freeze the parameters that compute the `early` maps or do not affect `outputs`.

        DDP would wait forever for the gradients of unused parameters.
        """
        trained = self._parameters_used_by(outputs) - self._parameters_used_by(early)
        trained -= {parameter for norm in self._frozen_norms() for parameter in norm.parameters()}
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trained)

    def _parameters_used_by(self, maps: list[torch.Tensor]) -> set[nn.Parameter]:
        parameters = [parameter for parameter in self.body.parameters() if parameter.requires_grad]
        sums = [one.sum() for one in maps if one.requires_grad]
        if not sums:
            return set()
        gradients = torch.autograd.grad(sums, parameters, retain_graph=True, allow_unused=True)
        return {p for p, grad in zip(parameters, gradients, strict=True) if grad is not None}
