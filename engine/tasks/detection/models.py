"""torchvision's detectors as registered models, with their loaders and evaluator."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from engine.config import CfgNode
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError, import_extra

from ..vision.images import Image
from ..vision.model import VisionModel
from .annotations import Record
from .coco_eval import COCO_LIMIT
from .evaluator import COCOEvaluator
from .loaders import build_detection_test_loader, build_detection_train_loader
from .mapper import DetectionMapper
from .records import evaluation_records, model_classes


class Detector(VisionModel):
    """Takes a list of `DetectionMapper`'s dicts. `MODEL.ARGS` go to torchvision's class.

    In training it returns the losses. Otherwise it returns a dict for each image: `boxes` in the
    original image's pixels, `scores`, `labels`, perhaps `masks`, and `classes`, of which label 1
    is the first. If the config limits their number, `max_detections` is that limit.
    """

    kind: str
    collate_fn = list

    def __init__(self, cfg: CfgNode) -> None:
        if cfg.MODEL.DTYPE != "float32":
            raise InputError(
                f"MODEL.DTYPE is {cfg.MODEL.DTYPE}, which is too coarse for a detector's boxes. "
                "Leave it at float32, and set SOLVER.AMP.ENABLED instead."
            )
        build = import_extra(f"{__package__}.build", "vision")
        super().__init__(model_classes(cfg, fresh=True))
        argument, limit = self._detection_limit(cfg)
        arguments = {argument: limit} if limit else {}
        self.detector = build.build_detector(self.kind, cfg, len(self.classes), **arguments)
        self._limit = {"max_detections": limit} if limit else {}
        self.mapper = DetectionMapper.from_config(cfg, training=False, with_masks=False)
        # The one-stage detectors have no background class, so their own labels start at 0.
        self._label_offset = 0 if self.kind.endswith("RCNN") else 1

    @classmethod
    def _detection_limit(cls, cfg: CfgNode) -> tuple[str, int | None]:
        """torchvision's argument for the detections to keep, and its value if `cfg` sets one."""
        name = "box_detections_per_img" if cls.kind.endswith("RCNN") else "detections_per_img"
        key = cfg.TEST.DETECTIONS_PER_IMAGE
        if name not in cfg.MODEL.ARGS:
            return name, None if key == COCO_LIMIT else key
        limit = cfg.MODEL.ARGS[name]
        if type(limit) is not int or limit < 1:
            raise InputError(f"MODEL.ARGS.{name} is {limit!r}. Use a whole number above 0.")
        if key not in (COCO_LIMIT, limit):
            raise InputError(
                f"TEST.DETECTIONS_PER_IMAGE is {key}, but MODEL.ARGS.{name} is {limit}. Both set "
                "how many detections are kept, so remove the second or make them equal."
            )
        return name, limit

    def forward(self, batch: Sequence[Record]) -> Any:
        images = [sample["image"].float() for sample in batch]
        if self.training:
            targets = [sample["target"] for sample in batch]
            targets = [one | {"labels": one["labels"] - self._label_offset} for one in targets]
            losses = self.detector(images, targets)
            return {f"loss_{name.removeprefix('loss_')}": loss for name, loss in losses.items()}
        outputs = self.detector.transform.to_original_sizes(
            self.detector(images),
            [image.shape[1:] for image in images],
            [(sample["height"], sample["width"]) for sample in batch],
        )
        return [
            one
            | {"labels": one["labels"] + self._label_offset, "classes": self.classes, **self._limit}
            for one in outputs
        ]

    def predict(self, image: Image) -> dict[str, Any]:
        sample = self.mapper.resized(image)
        sample["image"] = sample["image"].to(next(self.parameters()).device)
        return self([sample])[0]

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable:
        for name in cfg.DATASETS.TEST:  # report missing images before training
            evaluation_records(cfg, [name])
        return build_detection_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, name: str) -> Iterable:
        return build_detection_test_loader(cfg, name)

    @classmethod
    def build_evaluator(
        cls, cfg: CfgNode, name: str, output_dir: str | None = None
    ) -> COCOEvaluator:
        if output_dir and len(cfg.DATASETS.TEST) > 1:  # each needs a results file of its own
            output_dir = os.path.join(output_dir, re.sub(r"\W+", "_", name).strip("_")[-200:])
        root, (_, limit) = cfg.DATASETS.IMAGE_ROOT, cls._detection_limit(cfg)
        return COCOEvaluator(name, output_dir=output_dir, max_dets_per_image=limit, image_root=root)


@META_ARCH_REGISTRY.register()
class FasterRCNN(Detector):
    """Faster R-CNN with a feature pyramid."""

    kind = "FasterRCNN"


@META_ARCH_REGISTRY.register()
class MaskRCNN(Detector):
    """Mask R-CNN with a feature pyramid."""

    kind = "MaskRCNN"


@META_ARCH_REGISTRY.register()
class RetinaNet(Detector):
    """RetinaNet: one stage, with anchors."""

    kind = "RetinaNet"


@META_ARCH_REGISTRY.register()
class FCOS(Detector):
    """FCOS: one stage, without anchors."""

    kind = "FCOS"
