"""Finds the classes and the images of a YOLO data set, from its `data.yaml` or its folder."""

import logging
import os
import re
from typing import Any

from engine.config import parse_yaml
from engine.utils import InputError, read_text, report_progress

from ..vision.images import find_images
from ..vision.names import IMAGE_FOLDERS, first_few
from .annotations import Annotations
from .entries import errors_at, field, read_json
from .image_search import ImageSearch
from .limits import MAX_CLASS_DIGITS, MAX_MISSING, MAX_PATH_LENGTH, MAX_SPLIT_BYTES, MAX_YOLO_BYTES
from .repairs import REPEATED
from .yolo_labels import YoloLabels

logger = logging.getLogger(__name__)

_VALIDATION = ("val", "valid", "validation")


def read_yolo(path: str, split: str) -> Annotations:
    """Read one split of a `data.yaml`, or of Darknet's `obj.data`."""
    settings, folder = _settings(path), os.path.dirname(os.path.abspath(path))
    keys = _VALIDATION if split.lower() in _VALIDATION else (split.lower(),)
    written = next((settings[key] for key in keys if key in settings), None)
    if written is None:
        raise InputError(
            f"{path} has no {split} split; its keys are {first_few(settings, 10)}. Add one, or "
            f"name the split to use, as in {path}:test."
        )
    base = _path(path, settings.get("path", "."))
    # Ultralytics reads a relative `path` from the working folder, and exports from the file's.
    root = next(filter(os.path.isdir, (os.path.join(folder, base), base, folder)))
    root = os.path.abspath(root)
    entries = [_path(path, one) for one in (written if isinstance(written, list) else [written])]
    # Roboflow's "../train/images" is inside the export, whatever lies beside that.
    if "roboflow" in settings or all(_is_roboflow_split(root, entry) for entry in entries):
        entries = [entry.removeprefix("../") for entry in entries]
    places = [_locate(path, entry, [root, folder]) for entry in entries]
    images = [
        image
        for place in places
        for image in (find_images(place) if os.path.isdir(place) else _listed(place, root))
    ]
    names = _names(path, settings, [root, folder])
    labels = YoloLabels(f"{path}:{split}", names, _keypoint_columns(path, settings))
    distinct = list(dict.fromkeys(images))
    labels.repairs[REPEATED] = len(images) - len(distinct)
    return labels.read(distinct, root, whole_folders=all(map(os.path.isdir, places)))


def read_yolo_folder(folder: str, names_files: list[str]) -> Annotations:
    """Read all images in a folder that has a list of its classes, such as `classes.txt`."""
    names = _names_in(names_files[0])
    for other in names_files[1:]:
        if _names_in(other) != names:
            raise InputError(
                f"{names_files[0]} and {other} list different classes. Name each one's folder by "
                "itself, or remove the wrong file."
            )
    return YoloLabels(folder, names).read(list(find_images(folder)), folder, whole_folders=True)


def _settings(path: str) -> dict[str, Any]:
    """The keys that have a value, in lower case. Scalars stay text, so a class may be `no`."""
    text = read_text(path, max_bytes=MAX_YOLO_BYTES)
    if path.lower().endswith(".data"):
        lines = (line.partition("#")[0].partition("=") for line in text.splitlines())
        settings: dict[Any, Any] = {key.strip(): value.strip() for key, _, value in lines}
    else:
        settings = parse_yaml(text.expandtabs(2), path)
    return {
        str(k).lower(): value for k, value in settings.items() if value not in (None, "", "null")
    }


def _path(source: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_PATH_LENGTH:
        raise InputError(f"{source} has {value!r:.60} in place of a path. Name a folder or a file.")
    return os.path.expanduser(value.replace("\\", "/"))


def _is_roboflow_split(root: str, written: str) -> bool:
    match = re.fullmatch(r"\.\./((train|valid|test)/images)/?", written)
    return bool(match and os.path.isdir(os.path.join(root, match[1])))


def _locate(source: str, written: str, roots: list[str]) -> str:
    """Find a file or a folder under `roots`, dropping the leading folders of another machine."""
    parts = written.rstrip("/").split("/")
    suffixes = ["/".join(parts[start:]) for start in range(1, len(parts))]
    # A bare `images` would be all of the data set, or another split.
    for suffix in (written, *(one for one in suffixes if one not in IMAGE_FOLDERS)):
        for root in roots:
            if os.path.exists(path := os.path.normpath(os.path.join(root, suffix))):
                if suffix.strip("./") != written.strip("./"):
                    logger.info("%s names %s. Reading %s.", source, written, path)
                return path
    raise InputError(
        f"{source} names {written}, which is not in {' or '.join(dict.fromkeys(roots))}. Correct "
        "that, or set its path: to the data set's folder."
    )


def _lines(path: str, max_bytes: int) -> list[str]:
    return [*filter(None, map(str.strip, read_text(path, max_bytes=max_bytes).splitlines()))]


def _listed(list_file: str, root: str) -> list[str]:
    """The images of a list file. Their labels cannot be read without their sizes."""
    search = ImageSearch(list_file, [os.path.dirname(list_file), root])
    images, missing = [], []
    for line in _lines(list_file, MAX_SPLIT_BYTES):
        report_progress()
        if found := search.find(line):
            images.append(os.path.normpath(found))
        else:
            missing.append(line[:200])
            if len(missing) == MAX_MISSING:
                break
    if missing:
        raise InputError(
            f"{list_file} lists images that cannot be found in {root}: {first_few(missing)}. Put "
            "them there, or remove the lines."
        )
    return images


def _names(path: str, settings: dict[str, Any], roots: list[str]) -> dict[int, str]:
    names, count = settings.get("names"), _count(settings.get("nc", settings.get("classes")))
    if isinstance(names, str):  # a file, or else a mistyped list such as `cat, dog`
        is_file = re.search(r"[./\\]", names)
        names = _names_in(_locate(path, _path(path, names), roots)) if is_file else ()
    elif names is None and count:
        names = [str(number) for number in range(count)]
    pairs = names.items() if isinstance(names, dict) else enumerate(names or ())
    return _numbered(path, list(pairs), count)


def _names_in(path: str) -> dict[int, str]:
    # Label Studio's classes.txt is out of order if the project gives its labels their own numbers.
    notes = os.path.join(os.path.dirname(path), "notes.json")
    content = read_json(notes, max_bytes=MAX_YOLO_BYTES) if os.path.isfile(notes) else None
    if isinstance(content, dict) and isinstance(listed := content.get("categories"), list):
        with errors_at(f"{notes}, a category"):
            return _numbered(notes, [(field(one, "id"), field(one, "name")) for one in listed])
    return _numbered(path, list(enumerate(_lines(path, MAX_YOLO_BYTES))))


def _numbered(path: str, pairs: list[tuple[Any, Any]], count: int | None = None) -> dict[int, str]:
    names = {n: name for key, name in pairs if (n := _count(key)) is not None}
    if not pairs or len(names) < len(pairs) or any(not isinstance(n, str) for n in names.values()):
        raise InputError(
            f"{path} does not give each class a name and a number. In a data.yaml, write them as "
            "names: [cat, dog] or names: {0: cat, 1: dog}."
        )
    if count not in (None, len(names)):
        raise InputError(f"{path} counts {count} classes but names {len(names)}. Correct one.")
    return names


def _count(value: Any) -> int | None:
    text = str(value).strip()
    return int(text) if text.isdecimal() and len(text) <= MAX_CLASS_DIGITS else None


def _keypoint_columns(path: str, settings: dict[str, Any]) -> int:
    shape = settings.get("kpt_shape", [0, 0])
    counts = [_count(one) for one in shape] if isinstance(shape, list) else []
    if len(counts) != 2 or counts[0] is None or counts[1] is None:
        raise InputError(f"{path}: kpt_shape is {shape!r:.60}. Write it as in [17, 3].")
    return counts[0] * counts[1]
