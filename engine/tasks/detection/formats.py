"""Tells the format of a detection data set from its path, and reads folders of label files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from engine.utils import InputError, PathManager, read_text, report_progress

from ..vision.images import is_ignored
from ..vision.names import SPLIT_NAMES, first_few
from .annotations import Annotations, warn_once
from .label_files import read_label_files
from .labelme import read_labelme
from .limits import MAX_LABELME_BYTES
from .voc import read_voc_file, voc_root
from .yolo import read_yolo_folder

FORMATS = (
    "a COCO .json, a YOLO data.yaml or obj.data with names, a Pascal VOC split .txt near a folder "
    "Annotations, or a folder of LabelMe .json files, of VOC .xml files, or of YOLO .txt files "
    "with their classes.txt"
)
_YOLO_FILE = re.compile(r"(.*\.(?:ya?ml|data))(?::([\w-]+))?", re.IGNORECASE)
_YOLO_KEY = r"\b(names|nc)\W?\s*[:=]"
_FILES_TRIED = 20  # of each extension, to tell a folder's format


class Source(NamedTuple):
    """`kind` is `coco`, `voc`, `yolo` or `folder`. Only `yolo` may have a split."""

    kind: str
    path: str
    split: str = ""


def recognize(name: str) -> Source | None:
    """The data set at the path `name`. Files of the same extensions may be another task's."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        inside = (os.path.join(path, one) for one in ("data.yaml", "dataset.yaml", "obj.data"))
        found = next(filter(None, map(recognize, inside)), None)
        return found or (Source("folder", path) if _label_files(path) else None)
    if (match := _YOLO_FILE.fullmatch(path)) and os.path.isfile(match[1]):
        return Source("yolo", match[1], match[2] or "") if _contains(match[1], _YOLO_KEY) else None
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".json", ".txt") or not PathManager.isfile(path):
        return None
    if extension == ".json":
        return Source("coco", path)
    return Source("voc", path) if "ImageSets" in path or voc_root(path) else None


def read_folder(folder: str) -> Annotations:
    """Read the label files in a folder and below it as one split."""
    folder = os.path.abspath(folder)
    if os.path.isdir(os.path.join(folder, "ImageSets")):
        raise InputError(
            f"{folder} holds splits. Name one, such as ImageSets/Main/train.txt in it."
        )
    below = {part for path in _files(folder) for part in path[len(folder) :].split(os.sep)[:-1]}
    if len(splits := sorted(name for name in below if name.lower() in SPLIT_NAMES)) > 1:
        raise InputError(
            f"{folder} holds splits ({first_few(splits)}). Name the folder of one of them or, for "
            "YOLO, a data.yaml that lists them."
        )
    found = _label_files(folder)
    if not found:
        raise InputError(f"{folder} holds no label files. Name {FORMATS}.")
    kind, *others = found
    if others:
        warn_once(f"{folder} has {' and '.join(found)} labels. Only the {kind} files are read.")
    if kind == "YOLO":
        return read_yolo_folder(folder, found[kind])
    return read_label_files(folder, found[kind], read_voc_file if kind == "VOC" else read_labelme)


def _label_files(folder: str) -> dict[str, list[str]]:
    """The files of each format that `folder` holds. For YOLO these are its lists of classes."""
    files, found = list(_files(folder)), {}
    for kind, extension, mark in (("LabelMe", ".json", '"shapes"'), ("VOC", ".xml", "<annotation")):
        paths = [path for path in files if path.lower().endswith(extension)]
        if any(_contains(path, rf"{mark}[\s:>]") for path in paths[:_FILES_TRIED]):
            found[kind] = paths
    lists = tuple(os.sep + name for name in ("classes.txt", "obj.names", "_darknet.labels"))
    paths = [path for path in files if path.lower().endswith(lists)]
    # Labelling tools also keep a classes.txt beside the labels of other formats.
    if paths and (not found or any(path.lower().endswith(".txt") for path in {*files} - {*paths})):
        found["YOLO"] = paths
    return found


def _files(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        report_progress()
        folders[:] = sorted(name for name in folders if not is_ignored(name))
        yield from (os.path.join(parent, name) for name in sorted(names) if not is_ignored(name))


def _contains(path: str, pattern: str) -> bool:
    with suppress(InputError):
        text = read_text(path, errors="replace", max_bytes=MAX_LABELME_BYTES)
        return bool(re.search(pattern, text, re.IGNORECASE))
    return False
