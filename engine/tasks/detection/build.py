"""Builds torchvision's detectors from a config. It needs torchvision, so it is imported on use."""

from typing import Any

import torch
from torch import nn
from torchvision import models
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from engine.config import CfgNode
from engine.utils import InputError, did_you_mean, map_tensors

from ..model_args import check_arguments, keyword_defaults
from ..vision.model import pixel_statistics, wants_download
from ..vision.model_zoo import copy_pretrained
from .backbone import PyramidBackbone, build_body

# Arguments of torchvision's classes that are modules, or that other config keys set.
_NOT_FROM_ARGS = {
    *("backbone", "num_classes", "min_size", "max_size", "image_mean", "image_std"),
    *("rpn_anchor_generator", "rpn_head", "box_roi_pool", "box_head", "box_predictor"),
    *("mask_roi_pool", "mask_head", "mask_predictor", "anchor_generator", "head"),
    "proposal_matcher",
}
_USUAL_WIDTH = 256
_HEADS = ("backbone", "head", "rpn.head", "roi_heads.box_predictor", "roi_heads.mask_predictor")


class BatchingTransform(GeneralizedRCNNTransform):
    """Normalizes and pads only. The loader resizes, with its seeded random numbers."""

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__(min_size=0, max_size=0, image_mean=mean, image_std=std)

    def resize(self, image: torch.Tensor, target: Any = None) -> tuple[torch.Tensor, Any]:
        return image, target

    def postprocess(self, result: Any, *sizes: Any) -> Any:
        return result

    def to_original_sizes(self, result: Any, sizes: Any, original_sizes: Any) -> Any:
        """Scale the boxes back, and paste the masks into images of the original sizes."""
        return super().postprocess(result, sizes, original_sizes)


def build_detector(kind: str, cfg: CfgNode, num_classes: int, **arguments: Any) -> nn.Module:
    """Build torchvision's class `kind`, for resized float images with values from 0 to 255."""
    detector_class = getattr(detection, kind)
    check_arguments(cfg.MODEL.ARGS, keyword_defaults(detector_class, without=_NOT_FROM_ARGS), kind)
    two_stage = kind.endswith("RCNN")
    options = cfg.MODEL.BACKBONE
    body = build_body(options.NAME, wants_download(cfg) and not cfg.MODEL.PRETRAINED_DETECTOR)
    backbone = PyramidBackbone(
        options.NAME,
        body.module,
        cfg.MODEL.FPN.STRIDES or ((4, 8, 16, 32) if two_stage else (8, 16, 32)),
        cfg.MODEL.FPN.OUT_CHANNELS,
        extra_levels=1 if two_stage else 2,
        freeze_at=options.FREEZE_AT,
        freeze_norm=options.NORM == "FrozenBN",
    )
    parts = _PARTS[kind](cfg, backbone, num_classes)
    try:
        detector = detector_class(backbone, **{**parts, **cfg.MODEL.ARGS, **arguments})
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"{kind} cannot be built from this config: {error}") from error
    if kind == "RetinaNet" and backbone.out_channels < _USUAL_WIDTH:
        _initialize_towers(detector.head)
    detector.transform = BatchingTransform(*pixel_statistics(cfg, body))
    for name, module in detector.named_modules():
        if name in _HEADS:
            module.register_forward_hook(_to_float32)
    if cfg.MODEL.PRETRAINED_DETECTOR and not cfg.MODEL.WEIGHTS:
        _load_pretrained_detector(cfg.MODEL.PRETRAINED_DETECTOR, detector)
    return detector


def _initialize_towers(head: Any) -> None:
    """RetinaNet's fixed initial std suits 256 channels. With fewer, the activations vanish."""
    for tower in (head.classification_head.conv, head.regression_head.conv):
        for layer in tower.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)


def _to_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Anchors and boxes take these outputs' type, and bfloat16 cannot tell pixel 256 from 257."""
    return map_tensors(torch.Tensor.float, outputs)


def _load_pretrained_detector(name: str, detector: nn.Module) -> None:
    known = models.list_models(detection)
    if name not in known:
        raise InputError(
            f"MODEL.PRETRAINED_DETECTOR is {name!r}, which torchvision does not have."
            f"{did_you_mean(name, known)}"
        )
    copied = copy_pretrained(name, models.get_model_builder(name), "DEFAULT", detector)
    body = [key for key, _ in detector.named_parameters() if key.startswith("backbone.body.")]
    if not copied.issuperset(body):
        raise InputError(f"{name} has a different backbone. Set MODEL.BACKBONE.NAME to its own.")


def _anchors(
    cfg: CfgNode, backbone: PyramidBackbone, usual_scale: float, sizes_per_level: int = 1
) -> AnchorGenerator:
    options = cfg.MODEL.ANCHOR_GENERATOR
    if min(options.RATIOS, default=0) <= 0:
        raise InputError(f"MODEL.ANCHOR_GENERATOR.RATIOS is {options.RATIOS}. List ratios above 0.")
    scale = options.SCALE or usual_scale
    steps = [2 ** (step / sizes_per_level) for step in range(sizes_per_level)]
    sizes = tuple(
        tuple(int(stride * scale * step) for step in steps) for stride in backbone.strides
    )
    return AnchorGenerator(sizes, (tuple(options.RATIOS),) * len(sizes))


def _pooler(backbone: PyramidBackbone, size: int) -> MultiScaleRoIAlign:
    strides = backbone.strides[:-1]
    pooler = MultiScaleRoIAlign([str(level) for level in range(len(strides))], size, 2)
    # Otherwise it infers the strides from its first batch, which goes wrong for small images.
    pooler.scales = [1 / stride for stride in strides]
    pooler.map_levels = LevelMapper(strides[0].bit_length() - 1, strides[-1].bit_length() - 1)
    return pooler


def _faster_rcnn_parts(cfg: CfgNode, backbone: PyramidBackbone, num_classes: int) -> dict[str, Any]:
    rpn, heads, width = cfg.MODEL.RPN, cfg.MODEL.ROI_HEADS, cfg.MODEL.ROI_BOX_HEAD.FC_DIM
    return {
        "rpn_pre_nms_top_n_train": rpn.PRE_NMS_TOPK_TRAIN,
        "rpn_post_nms_top_n_train": rpn.POST_NMS_TOPK_TRAIN,
        "rpn_pre_nms_top_n_test": rpn.PRE_NMS_TOPK_TEST,
        "rpn_post_nms_top_n_test": rpn.POST_NMS_TOPK_TEST,
        "box_batch_size_per_image": heads.BATCH_SIZE_PER_IMAGE,
        "box_score_thresh": heads.SCORE_THRESH_TEST,
        "rpn_anchor_generator": _anchors(cfg, backbone, usual_scale=8),
        "box_roi_pool": _pooler(backbone, 7),
        "box_head": TwoMLPHead(backbone.out_channels * 7 * 7, width),
        "box_predictor": FastRCNNPredictor(width, num_classes + 1),
    }


def _mask_rcnn_parts(cfg: CfgNode, backbone: PyramidBackbone, num_classes: int) -> dict[str, Any]:
    width = cfg.MODEL.ROI_MASK_HEAD.CONV_DIM
    return _faster_rcnn_parts(cfg, backbone, num_classes) | {
        "mask_roi_pool": _pooler(backbone, 14),
        "mask_head": MaskRCNNHeads(backbone.out_channels, [width] * 4, dilation=1),
        "mask_predictor": MaskRCNNPredictor(width, width, num_classes + 1),
    }


def _retinanet_parts(cfg: CfgNode, backbone: PyramidBackbone, num_classes: int) -> dict[str, Any]:
    anchors = _anchors(cfg, backbone, usual_scale=4, sizes_per_level=3)
    return {"num_classes": num_classes, "anchor_generator": anchors}


def _fcos_parts(cfg: CfgNode, backbone: PyramidBackbone, num_classes: int) -> dict[str, Any]:
    cells = tuple((stride,) for stride in backbone.strides)
    anchors = AnchorGenerator(cells, ((1.0,),) * len(cells))
    return {"num_classes": num_classes, "anchor_generator": anchors}


_PARTS = {
    "FasterRCNN": _faster_rcnn_parts,
    "MaskRCNN": _mask_rcnn_parts,
    "RetinaNet": _retinanet_parts,
    "FCOS": _fcos_parts,
}
