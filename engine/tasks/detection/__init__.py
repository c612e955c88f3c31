"""Object detection and instance segmentation, from COCO or Pascal VOC files to predictions."""

from ..vision.predictor import DefaultPredictor
from . import models  # noqa: F401  (registers the detectors)
from .boxes import BoxMode
from .catalog import load_coco_json, register_coco_instances, register_pascal_voc
from .coco_eval import evaluate_coco_results
from .evaluator import COCOEvaluator
from .loaders import build_detection_test_loader, build_detection_train_loader
from .predictions import write_predictions

__all__ = [
    "BoxMode",
    "COCOEvaluator",
    "DefaultPredictor",
    "build_detection_test_loader",
    "build_detection_train_loader",
    "evaluate_coco_results",
    "load_coco_json",
    "register_coco_instances",
    "register_pascal_voc",
    "write_predictions",
]
