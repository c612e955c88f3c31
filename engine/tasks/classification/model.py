"""The image classifier, with its loaders and evaluator."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from engine.config import CfgNode
from engine.data import build_test_loader, build_train_loader, load_dataset
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError

from ..vision.images import Image
from ..vision.model import VisionModel, pixel_statistics
from .build import build_dataset, match_labels, model_classes
from .evaluator import ClassificationEvaluator
from .networks import build_network
from .transforms import CenterCrop


class _Normalize(nn.Module):
    """Resizes and normalizes uint8 images, and converts between grey and colour."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, size: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.size = (size, size)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self.mean.dtype)
        if images.shape[2:] != self.size:  # in-memory data sets are not resized by the loader
            images = functional.interpolate(images, self.size, mode="bilinear")
        if images.shape[1] > len(self.mean):
            images = images.mean(dim=1, keepdim=True)
        return (images - self.mean).div_(self.std)  # grey broadcasts to colour


@META_ARCH_REGISTRY.register()
class ImageClassifier(VisionModel):
    """The network `MODEL.BACKBONE.NAME`, built with `MODEL.ARGS`, under a cross-entropy loss.

    It takes `(images, labels)`, where the images are bytes of shape (N, channels, height, width),
    and returns `{"loss_cls": loss}` in training and logits otherwise.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(model_classes(cfg))
        if len(self.classes) < 2:
            raise InputError(
                f"The only class is {self.classes[0]!r}. Give a classifier a folder for each of "
                "two or more."
            )
        for key in ("MODEL.LABEL_SMOOTHING", "INPUT.MIN_CROP_AREA", "INPUT.TEST_CROP"):
            if (share := attrgetter(key)(cfg)) > 1:
                raise InputError(f"{key} is {share}. Use a share from 0 to 1.")
        self.label_smoothing = cfg.MODEL.LABEL_SMOOTHING
        self.transform = CenterCrop(cfg)
        network = build_network(cfg, len(self.classes))
        self.network = network.module
        self.normalize = _Normalize(cfg.INPUT.SIZE, *pixel_statistics(cfg, network))

    def forward(self, batch: Sequence[torch.Tensor]) -> Any:
        logits = self.network(self.normalize(batch[0]))
        return self.pipeline_loss(logits, batch[1]) if self.training else logits

    def pipeline_layers(self) -> list[nn.Module]:
        """`mlp` and `convnet` can be split at any layer; other networks are a single layer."""
        layers = list(self.network) if type(self.network) is nn.Sequential else [self.network]
        # A stage without weights has no gradient to send back, so the first layer must have some.
        first = next(i for i, layer in enumerate(layers) if list(layer.parameters())) + 1
        return [nn.Sequential(self.normalize, *layers[:first]), *layers[first:]]

    def pipeline_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        loss = functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return {"loss_cls": loss}

    def predict(self, image: Image) -> dict[str, Any]:
        """Return `labels`, which index `classes`, and their `scores`, in descending order."""
        logits = self([self.transform(image)[None].to(self.normalize.mean.device)])
        scores, labels = logits[0].float().softmax(dim=0).sort(descending=True, stable=True)
        return {"labels": labels, "scores": scores, "classes": self.classes}

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        classes = model_classes(cfg)
        for name in cfg.DATASETS.TEST:  # report a mismatched test set before training
            match_labels(name, load_dataset(name), classes)
        dataset = build_dataset(cfg, cfg.DATASETS.TRAIN, training=True)
        return build_train_loader(cfg, dataset=dataset)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, name: str) -> Iterable:
        return build_test_loader(cfg, name, dataset=build_dataset(cfg, [name], training=False))

    @classmethod
    def build_evaluator(
        cls, cfg: CfgNode, name: str, output_dir: str | None = None
    ) -> ClassificationEvaluator:
        return ClassificationEvaluator(name, output_dir, classes=model_classes(cfg))
