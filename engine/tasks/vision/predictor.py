"""Runs a trained model on one image at a time."""

import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from engine.checkpoint import DetectionCheckpointer, read_metadata
from engine.config import CfgNode, get_cfg
from engine.modeling import build_model
from engine.utils import InputError, PathManager, map_tensors, read_text

from .images import as_image
from .model import VisionModel


class DefaultPredictor:
    """Runs the detector or classifier of `cfg`, with the weights `MODEL.WEIGHTS`, on one device.

    It needs neither the training data nor the pretrained weights.

    Attributes:
        classes: the class names, from the checkpoint; also `metadata.thing_classes`.
        input_format: the channel order of a NumPy image.
    """

    def __init__(self, cfg: CfgNode) -> None:
        if not cfg.MODEL.WEIGHTS:
            raise InputError("MODEL.WEIGHTS is empty. Name a checkpoint, such as model_final.pth.")
        self.cfg = cfg.clone()
        self.cfg.defrost()
        VisionModel.configure_from_checkpoint(self.cfg, read_metadata(cfg.MODEL.WEIGHTS))
        model = build_model(self.cfg)
        if not isinstance(model, VisionModel):
            raise InputError(
                f"{cfg.MODEL.META_ARCHITECTURE} is not one of the built-in detectors or the "
                "ImageClassifier. Load its weights with DetectionCheckpointer and call it yourself."
            )
        DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS, checkpointables=[], strict=True)
        self.model, self.classes = model.eval(), model.classes
        self.metadata = SimpleNamespace(thing_classes=list(model.classes))
        self.input_format = "BGR"

    @classmethod
    def from_run(
        cls, folder: str | os.PathLike, weights: str | None = None, device: str | None = None
    ) -> "DefaultPredictor":
        """Create a predictor from the config and the weights in a run folder.

        Args:
            weights: a checkpoint, in the folder or elsewhere. By default the last one saved.
            device: by default the best one available, whatever the run trained on.
        """
        folder = os.fspath(folder)
        if not PathManager.isfile(os.path.join(folder, "config.yaml")):
            raise InputError(f"{folder} has no config.yaml. Name the OUTPUT_DIR of a training run.")
        cfg = get_cfg()
        best_device = cfg.MODEL.DEVICE
        cfg.merge_from_file(os.path.join(folder, "config.yaml"))
        cfg.MODEL.DEVICE = device or best_device
        cfg.MODEL.WEIGHTS = _find_weights(folder, weights)
        return cls(cfg)

    def __call__(self, original_image: Any) -> dict[str, Any]:
        """Run the model on one image, and return its output on the CPU.

        The image is a path, a PIL image, an RGB tensor with channels first, or, as in Detectron2,
        a (height, width, 3) array in OpenCV's BGR order.

        A detector gives torchvision's `boxes`, `scores`, `labels` and perhaps `masks`, where label
        1 is `classes[0]`. A classifier gives `labels`, which index `classes`, and their `scores`,
        in descending order of score.
        """
        if isinstance(original_image, np.ndarray):
            bgr = np.atleast_3d(original_image)[:, :, :3]
            rgb = bgr[:, :, ::-1].astype(bgr.dtype.newbyteorder("="))
            original_image = torch.from_numpy(rgb).permute(2, 0, 1)
        image = as_image(original_image, pixel_range=self.cfg.INPUT.PIXEL_RANGE)
        with torch.no_grad():
            return map_tensors(torch.Tensor.cpu, self.model.predict(image))


def _find_weights(folder: str, weights: str | None) -> str:
    if weights:
        inside = os.path.join(folder, weights)
        return inside if PathManager.exists(inside) else weights
    pointer = os.path.join(folder, "last_checkpoint")
    last = read_text(pointer).strip() if PathManager.isfile(pointer) else ""
    for name in filter(None, (last, "model_final.pth")):
        if PathManager.exists(os.path.join(folder, name)):
            return os.path.join(folder, name)
    raise InputError(f"{folder} holds no checkpoint yet. Wait for one, or name the weights to use.")
