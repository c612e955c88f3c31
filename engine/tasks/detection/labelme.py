"""Reads LabelMe's JSON file for one image."""

import base64
import io
import math
import os
from collections import defaultdict
from typing import IO, Any

import numpy as np
from iopath.common.file_io import PathHandler

from engine.utils import PathManager, import_extra, report_progress

from ..vision.names import class_name
from .annotations import Record, Repairs
from .boxes import BoxMode, box_of
from .entries import EntryError, Size, errors_at, field, numbers, read_json, size_of
from .image_search import ImageSearch
from .limits import MAX_LABELME_BYTES
from .masks import decode, encode, has_mask, to_rle
from .repairs import KEYPOINTS, image_record, is_rotated_box, read_shape, with_objects

_EMBEDDED = "labelme://"
_LINES = "lines dropped"
_WITHOUT_AREA = {"point": KEYPOINTS, "points": KEYPOINTS, "line": _LINES, "linestrip": _LINES}
_POLYGONS = ("polygon", "oriented_rectangle", "rotation")  # the last is X-AnyLabeling's
_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)


class _EmbeddedImages(PathHandler):
    """Opens `labelme://a.json` as the image that is embedded in that file."""

    def _get_supported_prefixes(self) -> list[str]:
        return [_EMBEDDED]

    def _isfile(self, path: str, **kwargs: Any) -> bool:
        return os.path.isfile(path.removeprefix(_EMBEDDED))

    def _open(self, path: str, *args: Any, **kwargs: Any) -> IO[bytes]:
        return io.BytesIO(base64.b64decode(read_json(path.removeprefix(_EMBEDDED))["imageData"]))


PathManager.register_handler(_EmbeddedImages())


def read_labelme(path: str, image_id: str, search: ImageSearch, repairs: Repairs) -> Record | None:
    """One image's record, with a class name in each `category_id`."""
    content = read_json(path, max_bytes=MAX_LABELME_BYTES)
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        repairs["JSON files without a list of shapes skipped"] += 1
        return None
    with errors_at(path):
        record = _image(path, content, search, repairs) | {"image_id": image_id}
    groups, size = defaultdict(list), size_of(record)
    for index, shape in enumerate(content["shapes"]):
        with errors_at(f"{path}, shapes[{index}]"):
            name = class_name(field(shape, "label"))
            group = shape.get("group_id")
            if name in ("__ignore__", "_background_"):
                repairs[f"shapes labelled {name} dropped"] += 1
            elif part := _part(shape, size, repairs):
                groups[name, index if group is None else str(group)].append(part)
    objects = [_joined(parts) | {"category_id": key[0]} for key, parts in groups.items()]
    report_progress()
    return with_objects(record, objects, repairs)


def _image(path: str, content: Record, search: ImageSearch, repairs: Repairs) -> Record:
    stem = os.path.splitext(os.path.basename(path))[0]
    written = str(content.get("imagePath") or f"{stem}.jpg").replace("\\", "/")
    # Renaming leaves imagePath stale, and it may then name another image.
    is_stale = os.path.splitext(os.path.basename(written))[0] != stem
    found = (is_stale and search.find_by_stem(stem)) or search.find(written)
    found = found or search.find_by_stem(stem)
    if not found and content.get("imageData") and isinstance(content["imageData"], str):
        found = _EMBEDDED + path
    sides = (content.get("imageWidth"), content.get("imageHeight"))
    return image_record(found or search.expected(written), bool(found), sides, repairs)


def _part(shape: Record, size: Size, repairs: Repairs) -> Record | None:
    kind, points = str(shape.get("shape_type") or "polygon"), field(shape, "points")
    if kind in _WITHOUT_AREA:
        repairs[_WITHOUT_AREA[kind]] += 1
        return None
    if not isinstance(points, list) or any(type(p) is not list or len(p) != 2 for p in points):
        raise EntryError(f"its points are {points!r:.60}. Write them as pairs of [x, y].")
    flat = numbers([value for point in points for value in point], "points")
    xs, ys = flat[0::2], flat[1::2]
    if kind in _POLYGONS or (kind == "rectangle" and is_rotated_box(flat)):
        rotated = kind != "polygon" and is_rotated_box(flat)
        entry: Record = {"segmentation": [flat or [0]], "rotated": rotated}
    elif kind == "rectangle" and points:
        entry = {"bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]}
    elif kind == "circle" and len(points) == 2:
        outline = complex(xs[0], ys[0]) + math.dist(flat[:2], flat[2:]) * _CIRCLE
        entry = {"segmentation": [outline.view(float).tolist()]}
    elif kind == "mask" and points:
        if size is None:  # the image is missing, which is reported later
            return None
        entry = {"segmentation": _mask(field(shape, "mask"), (min(xs), min(ys)), size)}
    else:
        raise EntryError(
            f"a {kind:.40} of {len(points)} points is not supported. Draw it as a rectangle, a "
            "polygon, a circle or a mask."
        )
    return read_shape(entry, size, repairs)


def _mask(text: Any, corner: tuple[float, float], size: tuple[int, int]) -> Record:
    """The run-length code of a mask, which LabelMe stores as a PNG of its box alone."""
    pillow = import_extra("PIL.Image", "vision")
    whole = pillow.new("L", size[::-1])
    try:
        with pillow.open(io.BytesIO(base64.b64decode(text))) as patch:
            whole.paste(patch.convert("L"), tuple(map(int, corner)))
    except (OSError, ValueError, TypeError, OverflowError, pillow.DecompressionBombError):
        raise EntryError("its mask is not an image in base64. Draw it again.") from None
    return encode(np.asarray(whole)[None] > 0)[0]


def _joined(parts: list[Record]) -> Record:
    """One object from shapes of the same label and `group_id`. A rectangle adds only to its box."""
    if len(parts) == 1:
        return parts[0]
    boxes = np.array([box_of(part, BoxMode.XYXY_ABS) for part in parts])
    start, end = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    joined = {"bbox": [*start.tolist(), *(end - start).tolist()], "bbox_mode": BoxMode.XYWH_ABS}
    masks = [part["segmentation"] for part in parts if has_mask(part)]
    if code := next((mask for mask in masks if isinstance(mask, dict)), None):
        bitmaps = decode([to_rle(mask, *code["size"]) for mask in masks], *code["size"])
        return joined | {"segmentation": encode(bitmaps.max(axis=0, keepdims=True))[0]}
    polygons = [polygon for mask in masks for polygon in mask]
    return joined | {"segmentation": polygons} if polygons else joined
