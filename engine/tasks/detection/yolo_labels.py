"""Reads YOLO's label files: a text file for each image, with a row for each object."""

import os
from collections.abc import Iterator, Mapping
from functools import cache

from engine.utils import InputError, read_text, report_progress

from ..vision.images import image_size, is_ignored
from ..vision.names import IMAGE_FOLDERS, class_labels, class_name, first_few
from .annotations import Annotations, Record, Repairs, merged_classes, warn_once
from .entries import EntryError, errors_at, numbers
from .image_search import folded, parallel_folders
from .limits import MAX_YOLO_BYTES
from .repairs import KEYPOINTS, UNLABELLED, is_rotated_box, read_shape, with_objects

# An object may extend past the image, but a larger coordinate than this is a number of pixels.
_MAX_FRACTION = 2


class YoloLabels:
    """Reads the labels of images.

    Args:
        source: names the data set in messages.
        names: the name of each class number.
        keypoint_columns: how many numbers follow the box in a row with keypoints, if known.
    """

    def __init__(self, source: str, names: Mapping[int, str], keypoint_columns: int = 0) -> None:
        self.repairs, self._source, self._keypoint_columns = Repairs(), source, keypoint_columns
        ids = sorted(names)
        self._classes, labels = merged_classes([class_name(names[i]) for i in ids], self.repairs)
        self._label_of: dict[float, int] = dict(zip(ids, labels, strict=True))
        self._category_ids = [ids[labels.index(label)] for label in range(len(self._classes))]

    def read(self, images: list[str], root: str, whole_folders: bool) -> Annotations:
        """Read the labels of `images`, whose ids are their paths from `root`.

        Args:
            whole_folders: `images` are all that their folders hold, so each label file needs one.
        """
        if not images:
            raise InputError(f"{self._source} has no images. Export it with its images.")
        files_near = cache(_label_files)
        files = [files_near(os.path.dirname(image)).get(_stem(image)) for image in images]
        folders = dict.fromkeys(map(os.path.dirname, images))
        unused = {path for folder in folders for path in files_near(folder).values()} - set(files)
        if not any(files):
            looked_in = _label_folders(os.path.dirname(images[0]))
            others = f" It found only {first_few(sorted(unused), 2)}." if unused else ""
            raise InputError(
                f"No image of {self._source} has a label file. For {images[0]}, Hookline looked in "
                f"{' and '.join(looked_in[-2:])}.{others} Name each .txt file after its image."
            )
        for folder in dict.fromkeys(os.path.dirname(path) for path in files if path):
            self._check_numbering(os.path.join(folder, "classes.txt"))
        self.repairs[UNLABELLED] = files.count(None)
        self.repairs["label files without an image skipped"] = len(unused) * whole_folders
        return Annotations(self._classes, self._category_ids, self._records(images, files, root))

    def _check_numbering(self, path: str) -> None:
        """labelImg numbers the classes anew in each session, and lists them beside the labels."""
        text = read_text(path, max_bytes=MAX_YOLO_BYTES) if os.path.isfile(path) else ""
        listed = [*filter(None, map(class_name, text.splitlines()))]
        known = class_labels(self._classes, listed)
        if any(self._label_of.get(listed.index(name)) != known[name] for name in known):
            warn_once(
                f"{path} numbers the classes differently from {self._source}, whose numbers are "
                "used. Check which of the two the label files follow."
            )

    def _records(self, images: list[str], files: list[str | None], root: str) -> Iterator[Record]:
        for image, path in zip(images, files, strict=True):
            width, height = image_size(image)
            lines = read_text(path, max_bytes=MAX_YOLO_BYTES).splitlines() if path else []
            objects = []
            for number, line in enumerate(lines, start=1):
                if row := line.split():
                    with errors_at(f"{path}, line {number}"):
                        objects.append(self._annotation(row, width, height))
            record = {"file_name": image, "height": height, "width": width}
            record["image_id"] = os.path.relpath(image, root)
            yield with_objects(record, objects, self.repairs)
            report_progress()
        self.repairs.report(self._source)

    def _annotation(self, row: list[str], width: int, height: int) -> Record | None:
        number, *values = numbers(row, "row")
        if number not in self._label_of:
            raise EntryError(
                f"its class is {row[0]:.20}, but the names are numbered {min(self._label_of)} to "
                f"{max(self._label_of)}. Correct the row, or add the name."
            )
        values = self._without_keypoints(values)
        if len(values) < 4 or len(values) % 2:
            raise EntryError(
                f"it has {len(values)} numbers after the class, but a box has 4 and a polygon has "
                "pairs. Remove any confidence or track id. Rotated boxes with an angle are not "
                "supported, and keypoints need a kpt_shape in data.yaml."
            )
        if (largest := max(values, key=abs)) > _MAX_FRACTION or largest < -_MAX_FRACTION:
            raise EntryError(
                f"it has the coordinate {largest:g}, but YOLO's are fractions from 0 to 1. Divide "
                "pixels by the image's width and height."
            )
        pixels = [value * (width, height)[index % 2] for index, value in enumerate(values)]
        if len(pixels) == 4:
            x, y, across, down = pixels
            entry: Record = {"bbox": [x - across / 2, y - down / 2, across, down]}
        else:
            entry = {"segmentation": [pixels], "rotated": is_rotated_box(pixels)}
        shape = read_shape(entry, (height, width), self.repairs)
        return shape and shape | {"category_id": self._label_of[number]}

    def _without_keypoints(self, values: list[float]) -> list[float]:
        rest = values[4:]
        if self._keypoint_columns and len(rest) not in (0, self._keypoint_columns):
            raise EntryError(
                f"it has {len(values)} numbers after the class, but a box and the keypoints of "
                f"kpt_shape make {4 + self._keypoint_columns}. Correct the row or kpt_shape."
            )
        # Label Studio writes no kpt_shape. Its keypoints are "x y 2" or, if absent, "0 0 0".
        triples = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}
        if rest and (self._keypoint_columns or (triples and (2 in rest[2::3] or not any(rest)))):
            self.repairs[KEYPOINTS] += 1
            return values[:4]
        return values


def _stem(path: str) -> str:
    return folded(os.path.splitext(os.path.basename(path))[0])


def _label_folders(image_folder: str) -> list[str]:
    return [*parallel_folders(image_folder, IMAGE_FOLDERS, ("Labels", "labels")), image_folder]


def _label_files(image_folder: str) -> dict[str, str]:
    """The label files for a folder's images, by `_stem`. Those in `labels` take priority."""
    return {
        _stem(name): os.path.join(folder, name)
        for folder in filter(os.path.isdir, reversed(_label_folders(image_folder)))
        for name in sorted(os.listdir(folder))
        if name.lower().endswith(".txt") and not is_ignored(name) and name.lower() != "classes.txt"
    }
