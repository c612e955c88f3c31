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
from ..vision.names import IMAGE_FOLDERS, SPLIT_NAMES, class_labels, class_name, distinct_classes
from .arrays import ImageArrays
from .idx import IDX_NAME, IdxImages

_DIGITS_FILE = os.path.join(os.path.dirname(__file__), "digits", "digits.csv.gz")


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
    """The class folders that hold images, their distinct names, and the `(path, label)` pairs."""

    folders: list[str]
    classes: list[str]
    samples: DatasetFromList


def _list_images(root: str) -> _Listing:
    by_folder, prefix = defaultdict(list), os.path.join(root, "")
    for path in find_images(root):
        folder, separator, _ = path.removeprefix(prefix).partition(os.sep)
        if separator:
            by_folder[folder].append(path)
    folders = sorted(by_folder, key=lambda name: (class_name(name), name))
    classes = distinct_classes(map(class_name, folders))
    label_of = class_labels(classes, folders)
    pairs = [(path, label_of[name]) for name in folders for path in by_folder[name]]
    return _Listing(folders, classes, DatasetFromList(pairs))


class ImageFolder(Dataset):
    """`(path, label)` pairs from one subfolder per class. Folders without images are skipped."""

    deterministic = True

    def __init__(self, root: str) -> None:
        folders, classes, self.samples = once_per_trainer(_list_images, root)
        self.classes = list(classes)
        if not folders:
            raise InputError(f"{root} holds no folders of images. Give each class a folder there.")
        if len(folders) > 1 and {name.lower() for name in self.classes} <= SPLIT_NAMES:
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
    folders = once_per_trainer(_list_images, path).folders
    if set(folders) - set(IMAGE_FOLDERS):  # any other folder may be another task's
        _register(name, partial(ImageFolder, path))
    elif IDX_NAME.search(path):
        _register(name, partial(IdxImages, path))


_register("digits_train", partial(Digits, held_out=False))
_register("digits_test", partial(Digits, held_out=True))
DatasetCatalog.add_resolver(_resolve_path, "a folder of class folders with images, or an IDX file")
