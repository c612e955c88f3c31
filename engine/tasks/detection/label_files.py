"""Joins label files that each describe one image and name its classes: VOC's and LabelMe's."""

import os
from collections.abc import Callable, Sequence

from engine.utils import InputError, did_you_mean

from ..vision.images import EXTENSIONS, image_size, is_ignored
from ..vision.names import IMAGE_FOLDERS, class_labels
from .annotations import Annotations, Record, Repairs, merged_classes
from .image_search import ImageSearch, parallel_folders
from .repairs import UNLABELLED

FileReader = Callable[[str, str, ImageSearch, Repairs], Record | None]
"""Takes a label file and its image's id. Each `category_id` of the result is a class name."""


def read_label_files(folder: str, paths: list[str], read: FileReader) -> Annotations:
    """Read the files `paths` in `folder`. The other images beside theirs have no objects."""
    repairs, records, searches = Repairs(), {}, {}
    for path in paths:
        parent = os.path.dirname(path)
        if parent not in searches:
            roots = [parent, *parallel_folders(parent, ("annotations", "labels"), IMAGE_FOLDERS)]
            roots += [os.path.join(parent, name) for name in IMAGE_FOLDERS]
            searches[parent] = ImageSearch(parent, [*filter(os.path.isdir, roots)])
        image_id = os.path.splitext(os.path.relpath(path, folder))[0]
        if record := read(path, image_id, searches[parent], repairs):
            records[path] = record
    labelled = {os.path.normpath(record["file_name"]) for record in records.values()}
    repairs["images with two label files, which count twice"] = len(records) - len(labelled)
    for parent in sorted(filter(os.path.isdir, set(map(os.path.dirname, labelled)))):
        for name in sorted(os.listdir(parent)):
            path = os.path.join(parent, name)
            if name.lower().endswith(EXTENSIONS) and not is_ignored(name) and path not in labelled:
                width, height = image_size(path)
                record = {"file_name": path, "height": height, "width": width, "annotations": []}
                records[path] = record | {"image_id": os.path.relpath(path, folder)}
                repairs[UNLABELLED] += 1
    annotations = number_classes(records, repairs)
    repairs.report(folder)
    return annotations


def number_classes(
    records: dict[str, Record], repairs: Repairs, class_names: Sequence[str] | None = None
) -> Annotations:
    """Number the classes in each file's record by `class_names`, or else in sorted order."""
    names = sorted({one["category_id"] for r in records.values() for one in r["annotations"]})
    classes = merged_classes(names, repairs)[0] if class_names is None else list(class_names)
    label_of = class_labels(classes, names)
    for path, record in records.items():
        for annotation in record["annotations"]:
            name = annotation["category_id"]
            if name not in label_of:
                raise InputError(
                    f"{path} has a {name!r}, which is not in class_names."
                    f"{did_you_mean(name, classes)} Add it there, or leave class_names out."
                )
            annotation["category_id"] = label_of[name]
    return Annotations(classes, list(range(len(classes))), list(records.values()))
