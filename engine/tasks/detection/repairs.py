"""The repairs and refusals that apply to every annotation format. `docs/vision.md` lists them."""

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from ..vision.images import image_size
from .annotations import Record, Repairs
from .boxes import BoxMode
from .entries import EntryError, Size, numbers, size_of
from .masks import has_mask, mask_api, to_rle

KEYPOINTS = "objects with keypoints, which the built-in models do not learn"
UNLABELLED = "images without a label file, read as having no objects"
REPEATED = "repeated images dropped"


def image_record(path: str, exists: bool, sides: Sequence[Any], repairs: Repairs) -> Record:
    """An image's `file_name` and size. `sides` are the width and the height in its labels."""
    width, height = numbers([side or 0 for side in sides], "size")
    if min(width, height) <= 0:
        if not exists:
            return {"file_name": path}
        width, height = image_size(path)
        repairs["image sizes read from the files"] += 1
    return {"file_name": path, "height": round(height), "width": round(width)}


def with_objects(record: Record, objects: Iterable[Record | None], repairs: Repairs) -> Record:
    """Add an image's objects to its record, and count the doubtful ones.

    Those are kept, so that the scores equal those of other tools on the same file.
    """
    kept = list(filter(None, objects))
    seen: dict[tuple, Any] = {}
    height, width = size_of(record) or (math.inf, math.inf)
    for one in kept:
        left, top, right, bottom = map(float, one["bbox"])
        if one["bbox_mode"] == BoxMode.XYWH_ABS:  # faster than `box_of`
            right, bottom = left + right, top + bottom
        if right <= 0 or bottom <= 0 or left >= width or top >= height:
            repairs["boxes outside the image, which are scored but not trained on"] += 1
        elif right <= 2 and bottom <= 2:
            repairs["boxes in the image's first pixels, as if given in fractions of its size"] += 1
        key = (one["category_id"], left, top, right, bottom)
        if key in seen and repr(seen[key]) == repr(one.get("segmentation")):
            repairs["objects listed twice, which count twice"] += 1
        seen[key] = one.get("segmentation")
        if "keypoints" in one and isinstance(one["keypoints"], Sized) and len(one["keypoints"]):
            repairs[KEYPOINTS] += 1
    return record | {"annotations": kept}


def read_shape(
    entry: dict[str, Any], size: Size, repairs: Repairs, mode: BoxMode = BoxMode.XYWH_ABS
) -> Record | None:
    """An object's `bbox`, `bbox_mode` and perhaps `segmentation`; None if it has no size.

    Args:
        entry: as in COCO, with a `bbox` in `mode`, a `segmentation` or both. Other formats are
            converted to it. `rotated` says that the segmentation is a rotated box's corners.
    """
    segmentation = _segmentation(entry.get("segmentation"), size, repairs)
    if entry.get("rotated") or _rotation(entry) % 180:
        if not segmentation:
            raise EntryError(
                "its box is rotated. Rotated boxes are not supported: export upright ones."
            )
        repairs["rotated boxes read as masks, with upright boxes around them"] += 1
    if entry.get("bbox"):
        box = repaired_box(entry["bbox"], mode, repairs)
    elif segmentation:
        around = BoxMode.convert(_box_around(segmentation), BoxMode.XYWH_ABS, mode)
        box = repaired_box(around, mode, repairs)
    elif segmentation is None:
        raise EntryError("it has neither a bbox nor a segmentation. Add one, or remove the entry.")
    else:
        return None
    shape = {"segmentation": segmentation} if segmentation else {}
    return {"bbox": box, **shape, "bbox_mode": mode} if box else None


def repaired_dict(annotation: Record, repairs: Repairs) -> Record | None:
    """Repair the box of a user's annotation. Its other fields may be meant for their own mapper."""
    written = numbers([*annotation["bbox"]], "bbox")
    if has_mask(annotation) and not any(written):  # a placeholder
        return annotation
    box = repaired_box(written, annotation["bbox_mode"], repairs)
    if box is None:
        return None
    return annotation if box == written else annotation | {"bbox": box}


def repaired_box(values: Any, mode: BoxMode, repairs: Repairs) -> list[float] | None:
    """The box with its corners in order, or None if it has no size."""
    box = numbers(values, "bbox")
    if len(box) != 4:
        cause = "Rotated boxes are not supported: export" if len(box) in (5, 8) else "Write"
        raise EntryError(
            f"its bbox has {len(box)} numbers. {cause} upright boxes as [x, y, width, height]."
        )
    x, y, width, height = box
    if mode == BoxMode.XYXY_ABS:
        width, height = width - x, height - y
    if not (width and height):
        repairs["boxes of zero size dropped"] += 1
        return None
    if width > 0 and height > 0:
        return box
    repairs["boxes with swapped corners fixed"] += 1
    if mode == BoxMode.XYXY_ABS:
        return [min(box[0::2]), min(box[1::2]), max(box[0::2]), max(box[1::2])]
    return [min(x, x + width), min(y, y + height), abs(width), abs(height)]


def is_rotated_box(polygon: Sequence[float]) -> bool:
    """Whether a polygon is a rotated box. In a resized image that is any tilted parallelogram."""
    if len(polygon) != 8:
        return False
    x0, y0, x1, y1, x2, y2, x3, y3 = polygon
    tolerance = 0.5  # pixels
    diagonals_bisect = math.hypot(x0 + x2 - x1 - x3, y0 + y2 - y1 - y3) < tolerance
    return diagonals_bisect and min(abs(x1 - x0), abs(y1 - y0)) > tolerance


def _rotation(entry: dict[str, Any]) -> float:
    """CVAT writes the box before its rotation, and the angle among its attributes."""
    attributes = entry.get("attributes")
    angle = attributes.get("rotation") if isinstance(attributes, dict) else None
    return angle if isinstance(angle, int | float) else 0


def _box_around(segmentation: Any) -> list[float]:
    if isinstance(segmentation, dict):
        return mask_api().toBbox(to_rle(segmentation, *segmentation["size"])).tolist()
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _segmentation(value: Any, size: Size, repairs: Repairs) -> Any:
    """A run-length code, a list of the complete polygons, or None if there was nothing."""
    if not value:
        return None
    if isinstance(value, dict):
        return _run_lengths(value, size)
    if not isinstance(value, list):
        raise EntryError("its segmentation is neither a list of polygons nor a run-length code.")
    if not isinstance(value[0], list):
        value = [value]
    elif len(value) > 2 and all(isinstance(point, list) and len(point) == 2 for point in value):
        value = [[coordinate for point in value for coordinate in point]]
    polygons = [numbers(polygon, "segmentation") for polygon in value if polygon]
    whole = [polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
    if len(whole) < len(polygons):
        repairs["incomplete polygons dropped"] += len(polygons) - len(whole)
    return whole if polygons else None


def _run_lengths(code: dict[str, Any], size: Size) -> dict[str, Any]:
    own = [int(side) for side in numbers(code.get("size"), "mask's size")]
    if len(own) != 2 or (size and tuple(own) != size):
        raise EntryError(f"its mask's size is {own}, but the image's [height, width] is {size}.")
    counts = code.get("counts")
    if not isinstance(counts, str):
        counts = [int(count) for count in numbers(counts, "mask's counts")]
        if sum(counts) != own[0] * own[1] or min(counts, default=0) < 0:
            raise EntryError(f"its mask's counts do not add up to {own[0]} x {own[1]} pixels.")
    return {"size": own, "counts": counts}
