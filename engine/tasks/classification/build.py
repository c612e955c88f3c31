"""Builds the classifier's data sets from a config."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset

from engine.config import CfgNode
from engine.data import DatasetCatalog, is_shard, load_dataset
from engine.utils import InputError, did_you_mean, preserved_random_state

from ..vision.config import flip_axes
from ..vision.model import choose_classes
from ..vision.names import class_labels, distinct_classes, first_few
from .arrays import AugmentedArrays, ImageArrays
from .catalog import class_names
from .transforms import CenterCrop, RandomCrop


class _Transformed(Dataset):
    def __init__(self, name: str, pairs: Any, labels: list[int], transform: Callable) -> None:
        self.name, self.pairs, self.labels, self.transform = name, pairs, labels, transform
        self.is_shard = is_shard(pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.pairs[index]
        if not 0 <= label < len(self.labels):
            raise InputError(
                f"Sample {index} of {self.name} has the label {label}, but its classes are "
                f"numbered from 0 to {len(self.labels) - 1}."
            )
        return self.transform(image), self.labels[label]


def model_classes(cfg: CfgNode) -> tuple[str, ...]:
    """The classifier's class names: those of all training sets, in order of appearance."""

    def of_training_data() -> list[str]:
        with preserved_random_state(seed=0):
            lists = [class_names(name, DatasetCatalog.get(name)) for name in cfg.DATASETS.TRAIN]
        return distinct_classes(name for names in lists for name in names)

    return choose_classes(cfg, of_training_data)


def match_labels(name: str, dataset: Any, classes: Sequence[str]) -> list[int]:
    """For each of the data set's labels, the model's label of the same name."""
    names = class_names(name, dataset)
    label_of = class_labels(classes, names)
    unknown = [entry for entry in names if entry not in label_of]
    if unknown:
        raise InputError(
            f"{name} has classes that the model does not: {first_few(unknown)}."
            f"{did_you_mean(unknown[0], classes)} The model's are {first_few(classes)}. "
            "Rename them, or list every class in MODEL.CLASSES before training."
        )
    return [label_of[entry] for entry in names]


def build_dataset(cfg: CfgNode, names: Sequence[str], training: bool) -> Dataset:
    """Concatenate the data sets `names`, as uint8 images with the model's labels."""
    if not names:
        raise InputError("DATASETS.TRAIN is empty. Name a folder of class folders or an IDX file.")
    classes = model_classes(cfg)
    datasets = [load_dataset(name) for name in names]
    labels = [match_labels(*pair, classes) for pair in zip(names, datasets, strict=True)]

    in_memory = all(isinstance(each, ImageArrays) and not is_shard(each) for each in datasets)
    if in_memory and len({dataset.images.shape[1:] for dataset in datasets}) == 1:
        images = torch.cat([dataset.images for dataset in datasets])
        targets = [torch.tensor(new)[d.labels] for new, d in zip(labels, datasets, strict=True)]
        augmentation = (flip_axes(cfg.INPUT.RANDOM_FLIP), cfg.INPUT.MAX_SHIFT) if training else ()
        return AugmentedArrays(images, torch.cat(targets), *augmentation)

    transform = RandomCrop(cfg) if training else CenterCrop(cfg)
    parts = zip(names, datasets, labels, strict=True)
    return ConcatDataset([_Transformed(*part, transform) for part in parts])
