"""Converts masks between polygons, run-length encoding (RLE) and bitmaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.utils import import_extra

from .boxes import BoxMode, box_of

Rle = dict[str, Any]


def mask_api() -> Any:
    return import_extra("faster_coco_eval.core.mask", "vision")


def to_rle(segmentation: Any, height: int, width: int) -> Rle:
    """Convert polygons, an RLE or a bitmap to a compressed RLE."""
    if isinstance(segmentation, np.ndarray):
        return encode(segmentation[None])[0]
    if not isinstance(segmentation, dict):
        polygons = [np.asarray(polygon, float).ravel().tolist() for polygon in segmentation]
        return mask_api().merge(mask_api().frPyObjects(polygons, height, width))
    if isinstance(segmentation["counts"], list):
        return mask_api().frPyObjects(segmentation, *segmentation["size"])
    return segmentation


def has_mask(annotation: dict[str, Any]) -> bool:
    return annotation.get("segmentation") is not None and len(annotation["segmentation"]) > 0


def mask_of(annotation: dict[str, Any], height: int, width: int) -> Rle:
    """An annotation's mask, or its filled box if it has no mask."""
    if has_mask(annotation):
        return to_rle(annotation["segmentation"], height, width)
    left, top, right, bottom = box_of(annotation, BoxMode.XYXY_ABS)
    return to_rle([[left, top, right, top, right, bottom, left, bottom]], height, width)


def encode(bitmaps: np.ndarray) -> list[Rle]:
    """Encode (N, height, width) bitmaps as RLEs that JSON can store."""
    if not len(bitmaps):
        return []
    codes = mask_api().encode(np.asfortranarray(bitmaps.transpose(1, 2, 0), dtype=np.uint8))
    return [{"size": [*map(int, c["size"])], "counts": c["counts"].decode()} for c in codes]


def decode(codes: Sequence[Rle], height: int, width: int) -> np.ndarray:
    """Decode compressed RLEs to (N, height, width) bitmaps."""
    if not codes:
        return np.zeros((0, height, width), np.uint8)
    return np.ascontiguousarray(mask_api().decode(list(codes)).transpose(2, 0, 1))
