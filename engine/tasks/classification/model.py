"""The image classifier, which brings its loaders and evaluator with it."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from engine.config import CfgNode
from engine.data import build_test_loader, build_train_loader, load_dataset
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError

from ..vision.model import VisionModel, pixel_statistics, wants_download
from .datasets import build_dataset, match_labels, model_classes
from .evaluator import ClassificationEvaluator
from .networks import build_network
from .transforms import CentralCrop

if TYPE_CHECKING:
    from PIL.Image import Image


@META_ARCH_REGISTRY.register()
class ImageClassifier(VisionModel):
    """The network `MODEL.BACKBONE.NAME`, built with `MODEL.ARGS`, under a cross-entropy loss.

    It takes `(images, labels)`, where the images are bytes of shape (N, channels, height, width),
    and returns `{"loss_cls": loss}` in training and logits otherwise.
    """

    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor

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
        self.size, self.label_smoothing = cfg.INPUT.SIZE, cfg.MODEL.LABEL_SMOOTHING
        self.transform = CentralCrop(cfg)
        network = build_network(
            cfg.MODEL.BACKBONE.NAME,
            pretrained=wants_download(cfg),
            channels=len(cfg.INPUT.FORMAT),
            size=self.size,
            num_classes=len(self.classes),
            arguments=dict(cfg.MODEL.ARGS),
        )
        self.network = network.module
        mean, std = pixel_statistics(cfg, network)
        self.register_buffer("pixel_mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, batch: Sequence[torch.Tensor]) -> Any:
        logits = self.network(self._normalized(batch[0]))
        if not self.training:
            return logits
        loss = functional.cross_entropy(logits, batch[1], label_smoothing=self.label_smoothing)
        return {"loss_cls": loss}

    def _normalized(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self.pixel_mean.dtype)
        if images.shape[2:] != (self.size, self.size):  # images in memory come at their own size
            images = functional.interpolate(images, (self.size, self.size), mode="bilinear")
        if images.shape[1] > len(self.pixel_mean):
            images = images.mean(dim=1, keepdim=True)
        return (images - self.pixel_mean).div_(self.pixel_std)  # grey broadcasts to colour

    def predict(self, image: "Image") -> dict[str, Any]:
        """`labels`, which index `classes`, from the likeliest down, and their `scores`."""
        logits = self([self.transform(image)[None].to(self.pixel_mean.device)])
        scores, labels = logits[0].float().softmax(dim=0).sort(descending=True, stable=True)
        return {"labels": labels, "scores": scores, "classes": self.classes}

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        classes = model_classes(cfg)
        for name in cfg.DATASETS.TEST:  # refuse a wrong test set now, not when training is over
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
