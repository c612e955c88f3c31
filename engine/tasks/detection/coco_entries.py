"""Parses and repairs the fields that COCO annotation files and results files share."""

import json
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from engine.utils import InputError, read_text

from .annotations import Repairs
from .limits import check_json_depth, check_json_size
from .masks import mask_api, to_rle

Size = tuple[int, int] | None
"""An image's height and width, where they are known."""


class EntryError(Exception):
    """An entry of a file is invalid. The reader adds the entry's location to the message."""


def size_of(record: dict[str, Any]) -> Size:
    return (record["height"], record["width"]) if "height" in record else None


def read_json(path: str, object_hook: Callable[[dict], Any] | None = None) -> Any:
    check_json_size(path)
    try:
        text = read_text(path)
        check_json_depth(path, text)
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg}). Export the file again, in COCO's format."
        ) from None
    except InputError:
        raise
    except ValueError:  # from Python's limit on the digits of an integer
        raise InputError(
            f"{path} has an integer of more than {sys.get_int_max_str_digits():,} digits, which is "
            "the limit. Export the file again, in COCO's format."
        ) from None
    except MemoryError:
        raise InputError(
            f"{path} does not fit in the memory that this job may use. Give the job more, or split "
            "the file into several and list them all in DATASETS."
        ) from None


def field(entry: Any, name: str) -> Any:
    if not isinstance(entry, dict):
        raise EntryError(f"it is {entry!r:.40}, not an object with fields. Remove it.")
    if entry.get(name) in (None, ""):
        raise EntryError(f"it has no {name}. Add one, or remove the entry.")
    return entry[name]


def identifier(entry: Any, name: str) -> Any:
    value = field(entry, name)
    if isinstance(value, list | dict):
        raise EntryError(f"its {name} is {value!r:.40}. Use a number or a string.")
    return value


def numbers(values: Any, name: str) -> list[float]:
    """Finite floats from a list of numbers, which may be written as text."""
    try:
        converted = [*map(float, values)] if isinstance(values, list | tuple) else [math.nan]
    except (TypeError, ValueError, OverflowError):
        converted = [math.nan]
    if not math.isfinite(sum(converted)):
        raise EntryError(f"its {name} must be made of finite numbers, but is {values!r:.60}.")
    return converted


def flag(value: Any) -> int:
    """0 or 1, from a number, a boolean or either as text."""
    return int(str(value).strip().lower() in ("1", "1.0", "true"))


class IdTable:
    """Maps each id to its position. An id such as 7 also matches "7", and vice versa."""

    def __init__(self, name: str, ids: Iterable[Any]) -> None:
        self._name = name
        self._exact = {key: position for position, key in enumerate(ids)}
        self._by_text = {str(key): position for key, position in self._exact.items()}

    def find(self, entry: Any, repairs: Repairs) -> int:
        """The position of the id that `entry` refers to."""
        value = identifier(entry, self._name)
        position = self._exact.get(value)
        if position is None:
            position = self._by_text.get(str(value).strip())
            repairs["ids matched across text and number"] += 1
        if position is None:
            listed = "images" if self._name == "image_id" else "categories"
            raise EntryError(
                f"its {self._name} {value!r:.60} is not among the {listed}. Add it there, or "
                "remove the entry."
            )
        return position


def read_shape(entry: dict[str, Any], size: Size, repairs: Repairs) -> dict[str, Any] | None:
    """An entry's `bbox`, and its `segmentation` if it has one; None for an object of no size."""
    segmentation = _segmentation(entry.get("segmentation"), size, repairs)
    if entry.get("bbox") and not segmentation and _rotation(entry) % 180:
        raise EntryError(
            "its box is rotated. Rotated boxes are not supported: export upright ones."
        )
    if entry.get("bbox"):
        box = _box(entry["bbox"], repairs)
    elif segmentation:
        box = _box_around(segmentation)
    else:
        raise EntryError("it has neither a bbox nor a segmentation. Add one, or remove the entry.")
    if not (box[2] and box[3]):
        repairs["boxes of zero size dropped"] += 1
        return None
    return {"bbox": box, "segmentation": segmentation} if segmentation else {"bbox": box}


def _rotation(entry: dict[str, Any]) -> float:
    """CVAT writes the box before its rotation, and the angle among its attributes."""
    attributes = entry.get("attributes")
    angle = attributes.get("rotation") if isinstance(attributes, dict) else None
    return angle if isinstance(angle, int | float) else 0


def _box(values: Any, repairs: Repairs) -> list[float]:
    box = numbers(values, "bbox")
    if len(box) != 4:
        cause = "Rotated boxes are not supported: export" if len(box) in (5, 8) else "Write"
        raise EntryError(
            f"its bbox has {len(box)} numbers. {cause} upright boxes as [x, y, width, height]."
        )
    x, y, width, height = box
    if width < 0 or height < 0:
        repairs["boxes with swapped corners fixed"] += 1
        return [min(x, x + width), min(y, y + height), abs(width), abs(height)]
    return box


def _box_around(segmentation: Any) -> list[float]:
    if isinstance(segmentation, dict):
        return mask_api().toBbox(to_rle(segmentation, *segmentation["size"])).tolist()
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _segmentation(value: Any, size: Size, repairs: Repairs) -> Any:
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
    return whole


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
