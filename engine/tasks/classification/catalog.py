"""Registers the classification data sets: the digits, image folders and IDX files."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from engine.data import DatasetCatalog, DatasetFromList, MetadataCatalog, once_per_trainer
from engine.utils import InputError

from ..vision.images import find_images
from ..vision.names import class_name
from .arrays import ImageArrays
from .idx import IDX_NAME, IdxImages

_DIGITS_FILE = os.path.join(os.path.dirname(__file__), "digits", "digits.csv.gz")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Digits(ImageArrays):
    """The UCI handwritten digits. Every fifth image is held out: 1,437 to train, 360 to test."""

    classes = tuple("0123456789")

    def __init__(self, held_out: bool) -> None:
        rows = torch.from_numpy(np.loadtxt(_DIGITS_FILE, delimiter=",", dtype=np.int64))
        rows = rows[(torch.arange(len(rows)) % 5 == 0) == held_out]
        ink = rows[:, :-1].reshape(-1, 1, 8, 8)  # from 0 to 16
        self.images = (ink * 255 / 16).round().byte()
        self.labels = rows[:, -1].clone()


class _Listing(NamedTuple):
    """The class folders that hold images, their `(path, label)` pairs, and the images in none."""

    folders: list[str]
    samples: DatasetFromList
    loose_images: int


def _list_images(root: str) -> _Listing:
    by_folder, prefix = defaultdict(list), os.path.join(root, "")
    for path in find_images(root):
        folder, separator, _ = path.removeprefix(prefix).partition(os.sep)
        by_folder[folder if separator else ""].append(path)
    loose = by_folder.pop("", [])
    folders = sorted(by_folder, key=lambda name: (class_name(name), name))
    pairs = [(path, label) for label, name in enumerate(folders) for path in by_folder[name]]
    return _Listing(folders, DatasetFromList(pairs), len(loose))


class ImageFolder(Dataset):
    """`(path, label)` pairs from one subfolder per class. Folders without images are skipped."""

    deterministic = True

    def __init__(self, root: str) -> None:
        folders, self.samples, _ = once_per_trainer(_list_images, root)
        self.classes = [class_name(name) for name in folders]
        if not folders:
            raise InputError(
                f"{root} holds no folders of images. For classification, give each class a folder "
                "there. For detection, name the COCO .json or the Pascal VOC split file."
            )
        if len(folders) > 1 and {name.lower() for name in self.classes} <= _SPLIT_NAMES:
            raise InputError(
                f"{root} holds splits ({', '.join(self.classes)}), not classes. "
                f"Name one of them, such as {os.path.join(root, folders[0])}."
            )

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.samples[index]


def class_names(name: str, dataset: Any) -> Sequence[str]:
    """The class name of each label of the data set `name`."""
    names = MetadataCatalog.get(name).get("classes") or getattr(dataset, "classes", None)
    if not names:
        raise InputError(
            f"{name} does not name its classes. Classification takes a folder of class folders, an "
            f"IDX file, or (image, label) pairs with MetadataCatalog.get({name!r}).classes set."
        )
    return [str(entry) for entry in names]


def _register(name: str, load: Callable[[], Any]) -> None:
    DatasetCatalog.register(name, load)
    MetadataCatalog.get(name).evaluator_type = "ClassificationEvaluator"


def _resolve_path(name: str) -> None:
    """`DATASETS` takes bare paths, with no key for their format, so the path has to tell it."""
    path = os.path.expanduser(name)
    listing = once_per_trainer(_list_images, path)
    if listing.folders or listing.loose_images:  # a folder without images may be another task's
        _register(name, partial(ImageFolder, path))
    elif IDX_NAME.search(path):
        _register(name, partial(IdxImages, path))


_register("digits_train", partial(Digits, held_out=False))
_register("digits_test", partial(Digits, held_out=True))
DatasetCatalog.add_resolver(_resolve_path)
