"""The base class of the classifier and the detectors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from engine.config import CfgNode
from engine.utils import InputError

from .images import Image
from .model_zoo import Network
from .names import first_few


class VisionModel(nn.Module):
    """A model whose class names come from the data and are saved in its checkpoints."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)

    @property
    def checkpoint_metadata(self) -> dict[str, Any]:
        return {"classes": list(self.classes)}

    @classmethod
    def configure_from_checkpoint(cls, cfg: CfgNode, metadata: Mapping[str, Any]) -> None:
        """Set `cfg` up to rebuild a trained model, with no training data and no download."""
        cfg.MODEL.BACKBONE.PRETRAINED = False
        cfg.MODEL.PRETRAINED_DETECTOR = ""
        if "classes" in metadata:
            cfg.MODEL.CLASSES = tuple(metadata["classes"])

    def predict(self, image: Image) -> dict[str, Any]:
        """Preprocess one image of any size as in evaluation, and return the model's output."""
        raise NotImplementedError


def choose_classes(cfg: CfgNode, of_training_data: Callable[[], Sequence[str]]) -> tuple[str, ...]:
    """The model's class names: `MODEL.CLASSES`, or else those of the training data."""
    repeated = [name for name, count in Counter(cfg.MODEL.CLASSES).items() if count > 1]
    if repeated:
        raise InputError(f"MODEL.CLASSES names {first_few(repeated)} twice. List each class once.")
    if not cfg.MODEL.CLASSES and not cfg.DATASETS.TRAIN:
        raise InputError(
            "The model takes its classes from the training data, but DATASETS.TRAIN is empty. "
            "Name your data there, or list the classes in MODEL.CLASSES."
        )
    return tuple(cfg.MODEL.CLASSES or of_training_data())


def wants_download(cfg: CfgNode) -> bool:
    """Whether to fetch pretrained weights. `MODEL.WEIGHTS` would only replace them."""
    return cfg.MODEL.BACKBONE.PRETRAINED and not cfg.MODEL.WEIGHTS


def pixel_statistics(cfg: CfgNode, network: Network) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel, on the scale of 0 to 255."""
    channels = len(network.mean)
    mean = list(cfg.MODEL.PIXEL_MEAN) or [255 * value for value in network.mean]
    std = list(cfg.MODEL.PIXEL_STD) or [255 * value for value in network.std]
    if len(mean) != channels or len(std) != channels or min(std) <= 0:
        raise InputError(
            f"MODEL.PIXEL_MEAN is {mean} and MODEL.PIXEL_STD is {std}. {cfg.MODEL.BACKBONE.NAME} "
            f"needs {channels} of each, and deviations above 0."
        )
    return mean, std
