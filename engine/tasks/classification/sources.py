"""The classification data sets that the catalog knows: the digits, and paths."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from engine.data import DatasetCatalog, MetadataCatalog
from engine.utils import InputError

from ..vision.images import find_images
from .arrays import ImageArrays
from .folders import ClassFolders
from .idx import IDX_NAME, IdxImages

_DIGITS_FILE = os.path.join(os.path.dirname(__file__), "digits", "digits.csv.gz")


class Digits(ImageArrays):
    """The UCI handwritten digits. Every fifth image is held out: 1,437 to train, 360 to test."""

    classes = tuple("0123456789")

    def __init__(self, held_out: bool) -> None:
        rows = torch.from_numpy(np.loadtxt(_DIGITS_FILE, delimiter=",", dtype=np.int64))
        rows = rows[(torch.arange(len(rows)) % 5 == 0) == held_out]
        ink = rows[:, :-1].reshape(-1, 1, 8, 8)  # from 0 to 16
        self._images = (ink * 255 / 16).round().byte()
        self.labels = rows[:, -1].clone()

    @property
    def images(self) -> torch.Tensor:
        return self._images


def class_names(name: str, dataset: Any) -> Sequence[str]:
    """The names that the labels of the data set `name` stand for."""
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
    path = os.path.expanduser(name)
    if any(find_images(path)):  # a folder without any may be meant for another task
        _register(name, partial(ClassFolders, path))
    elif IDX_NAME.search(path):
        _register(name, partial(IdxImages, path))


_register("digits_train", partial(Digits, held_out=False))
_register("digits_test", partial(Digits, held_out=True))
DatasetCatalog.add_resolver(_resolve_path)
