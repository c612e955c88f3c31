"""A folder that holds one folder of images for each class."""

import os
from functools import cached_property

from torch.utils.data import Dataset

from engine.data import DatasetFromList
from engine.utils import InputError

from ..vision.images import find_images, is_clutter
from ..vision.names import class_name

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ClassFolders(Dataset):
    """`(path, label)` pairs. Other files, hidden ones and folders without images are skipped."""

    deterministic = True

    def __init__(self, root: str) -> None:
        folders = sorted(
            (class_name(name), os.path.join(root, name))
            for name in os.listdir(root)
            if not is_clutter(name) and any(find_images(os.path.join(root, name)))
        )
        self.classes = [name for name, _ in folders]
        self._folders = [path for _, path in folders]
        if not folders:
            raise InputError(
                f"{root} holds no folders of images. For classification, give each class a folder "
                "there. For detection, name the COCO .json or the Pascal VOC split file."
            )
        if len(folders) > 1 and {name.lower() for name in self.classes} <= _SPLIT_NAMES:
            raise InputError(
                f"{root} holds splits ({', '.join(self.classes)}), not classes. "
                f"Name one of them, such as {self._folders[0]}."
            )

    @cached_property
    def samples(self) -> DatasetFromList:
        """Listed on first use, because the class names alone are often enough."""
        folders = enumerate(self._folders)
        return DatasetFromList([(path, i) for i, folder in folders for path in find_images(folder)])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[str, int]:
        return self.samples[index]
