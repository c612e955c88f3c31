import gzip
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from engine.config import get_cfg
from engine.data import CounterRandom, DatasetCatalog
from engine.tasks.classification import ImageClassifier
from engine.tasks.classification.arrays import AugmentedArrays
from engine.utils import InputError


def write_idx(path, array, packed=False):
    raw = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    raw += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(raw) if packed else raw)
    return str(path)


def write_folders(root, classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        Image.new("L", (12, 9), len(name)).save(root / name / "one.PNG")
    return str(root)


def config(*overrides):
    cfg = get_cfg()
    cfg.merge_from_list(
        ["INPUT.SIZE", 4, "SOLVER.IMS_PER_BATCH", 4, "MODEL.DEVICE", "cpu", *overrides]
    )
    return cfg


def test_digits_are_split_in_two_with_no_image_in_both():
    train, test = (DatasetCatalog.get(f"digits_{split}") for split in ("train", "test"))
    assert (len(train), len(test)) == (1437, 360)
    assert len(torch.cat([train.images, test.images]).unique(dim=0)) == 1797
    assert train[0][0].shape == (1, 8, 8) and train[:][0].max() == 1


@pytest.mark.parametrize(
    ("images_name", "labels_name", "packed"),
    [
        ("t-images-idx3-ubyte.gz", "t-labels-idx1-ubyte.gz", True),
        ("t-images-idx3-ubyte.gz", "t-labels-idx1-ubyte", False),
        ("t-images.idx3-ubyte", "t-labels.idx1-ubyte", False),
    ],
)
def test_idx_pair_loads_from_either_path(tmp_path, images_name, labels_name, packed):
    images = np.arange(3 * 4 * 5).reshape(3, 4, 5)
    paths = [write_idx(tmp_path / images_name, images, packed)]
    paths.append(write_idx(tmp_path / labels_name, np.array([10, 2, 10]), packed))
    for dataset in map(DatasetCatalog.get, paths):
        assert dataset.images[:, 0].tolist() == images.tolist()
        assert [dataset.classes[label] for label in dataset.labels] == ["10", "2", "10"]


def test_bad_idx_files_are_refused(tmp_path):
    images, labels = tmp_path / "t-images-idx3-ubyte", tmp_path / "t-labels-idx1-ubyte"

    def refused(message):
        with pytest.raises(InputError, match=message):
            DatasetCatalog.get(str(images))[0]

    write_idx(images, np.zeros((3, 4, 4)))
    refused("needs its labels beside it")
    write_idx(labels, np.zeros(2))
    refused("labels 2 images")
    images.write_bytes(images.read_bytes()[:-1])
    refused("should hold 48 values but holds 47")
    images.write_bytes(gzip.compress(b"0" * 99)[:-9])
    refused("Cannot read")
    images.write_text("<html>")
    refused("not an IDX file")


def test_stray_files_are_neither_classes_nor_samples(tmp_path):
    root = write_folders(tmp_path, ["cat", "dog/puppies", ".ipynb_checkpoints", "__MACOSX"])
    (tmp_path / "notes").mkdir()
    for stray in (".DS_Store", "cat/.DS_Store", "cat/._one.PNG", "cat/Thumbs.db", "notes/a.txt"):
        (tmp_path / stray).write_text("stray")
    dataset = DatasetCatalog.get(root)
    assert dataset.classes == ["cat", "dog"]
    assert list(dataset) == [(f"{root}/cat/one.PNG", 0), (f"{root}/dog/puppies/one.PNG", 1)]


def test_folder_above_or_below_the_classes_is_refused(tmp_path):
    root = write_folders(tmp_path, ["train/cat", "val/cat"])
    with pytest.raises(InputError, match="holds splits"):
        DatasetCatalog.get(root)
    with pytest.raises(InputError, match="exists, but it is none of these: a folder of class"):
        DatasetCatalog.get(f"{root}/train/cat")


def test_classes_are_matched_by_name_between_splits(tmp_path):
    train = write_folders(tmp_path / "train", ["ant", "bee", "émeu"])
    test = write_folders(tmp_path / "test", ["bee", unicodedata.normalize("NFD", "émeu")])
    ((images, labels),) = ImageClassifier.build_test_loader(config("DATASETS.TRAIN", [train]), test)
    assert labels.tolist() == [1, 2] and (images.shape, images.dtype) == ((2, 3, 4, 4), torch.uint8)
    typo = write_folders(tmp_path / "typo", ["bees"])
    with pytest.raises(InputError, match=r"bees.*Did you mean bee"):
        ImageClassifier.build_train_loader(
            config("DATASETS.TRAIN", [train], "DATASETS.TEST", [typo])
        )


def test_folders_that_differ_in_white_space_or_unicode_form_are_one_class(tmp_path):
    root = write_folders(tmp_path, ["ant", "red e\u0301meu", "red  émeu "])
    assert DatasetCatalog.get(root).classes == ["ant", "red  émeu"]
    cfg = config("MODEL.CLASSES", ["red\xa0émeu", "ant"])
    ((_, labels),) = ImageClassifier.build_test_loader(cfg, root)
    assert labels.tolist() == [1, 0, 0]


def test_files_and_arrays_can_be_joined_and_augmented(tmp_path):
    sets = [write_folders(tmp_path, ["7", "other"]), "digits_test"]
    cfg = config("SEED", 1, "DATASETS.TRAIN", sets, "INPUT.AUTO_AUGMENT", "TrivialAugmentWide")
    loader = ImageClassifier.build_train_loader(cfg)
    assert [loader.dataset[index][1] for index in range(3)] == [0, 1, 2]  # "7", "other", then "0"
    first, again = (next(iter(ImageClassifier.build_train_loader(cfg)))[0] for _ in range(2))
    assert first.shape == (4, 3, 4, 4) and first.equal(again)


def test_batched_augmentation_draws_every_flip_and_shift_by_position_alone():
    image = torch.arange(1, 41, dtype=torch.uint8).view(2, 4, 5)
    dataset = AugmentedArrays(image[None].clone(), torch.tensor([7]), flip_axes=(-1,), max_shift=1)

    def fetch(positions):
        return dataset.fetch_batch(torch.zeros(len(positions)).long(), CounterRandom(0, positions))[
            0
        ]

    padded = [functional.pad(one, (1, 1, 1, 1)) for one in (image, image.flip(-1))]
    crops = [one[:, y : y + 4, x : x + 5] for one in padded for y in range(3) for x in range(3)]
    batch = fetch(range(300))
    assert batch.unique(dim=0).equal(torch.stack(crops).unique(dim=0))
    assert batch[2::3].equal(fetch(range(2, 300, 3))) and dataset.images[0].equal(image)
