import itertools
import json
import os
import pickle
import random
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from torchvision.ops import masks_to_boxes

from engine.data import DatasetCatalog, RepeatFactorTrainingSampler, TrainingSampler
from engine.modeling import build_model
from engine.tasks.detection import build_detection_test_loader, build_detection_train_loader
from engine.tasks.detection.loaders import AspectRatioSampler
from engine.utils import InputError


def take(loader, batches):
    return [sample for batch in itertools.islice(loader, batches) for sample in batch]


def test_boxes_and_masks_follow_the_pixels_through_resizes_and_flips(
    write_shapes, tiny_cfg, tmp_path
):
    path = write_shapes(tmp_path / "data", 6)
    cfg = tiny_cfg("DATASETS.TRAIN", [path], "INPUT.RANDOM_FLIP", "both")
    samples = take(build_detection_train_loader(cfg), 12)
    assert {min(sample["image"].shape[1:]) for sample in samples} == {56, 64}
    assert len({sample["image"].numpy().tobytes() for sample in samples}) > 12
    for sample in samples:
        target = sample["target"]
        assert (masks_to_boxes(target["masks"]) - target["boxes"]).abs().max() < 3
        for mask, label in zip(target["masks"], target["labels"], strict=True):
            assert sample["image"][label - 1][mask.bool()].float().mean() > 200  # red, then green


@pytest.mark.parametrize("seed", range(20))
def test_grouping_keeps_each_epochs_samples_and_mixes_few_batches(seed):
    rng = random.Random(seed)
    size, batch = rng.randrange(1, 60), rng.randrange(1, 9)
    is_wide = torch.tensor([rng.random() < 0.6 for _ in range(size)])
    factors = torch.tensor([rng.uniform(1, 2) for _ in range(size)])
    base = rng.choice(
        [TrainingSampler(size, seed=seed), RepeatFactorTrainingSampler(factors, seed=seed)]
    )
    sampler = AspectRatioSampler(base, is_wide, batch)
    for epoch in range(4):
        assert sorted(sampler.epoch_indices(epoch)) == sorted(base.epoch_indices(epoch))
    batches = is_wide[sampler.indices(range(batch * base.epoch_size))].view(-1, batch)
    epochs = batch
    assert (batches.any(dim=1) != batches.all(dim=1)).sum() <= 2 * epochs


def fingerprints(cfg, batches):
    samples = take(build_detection_train_loader(cfg), batches)
    return [(s["image_id"], s["image"].shape, s["target"]["boxes"].tolist()) for s in samples]


def stream_and_memory(cfg):
    loader = build_detection_train_loader(cfg)
    shared = [m.path for m in psutil.Process().memory_maps() if "memfd:hookline" in m.path]
    assert len(pickle.loads(pickle.dumps(loader.dataset))) == len(loader.dataset)
    return fingerprints(cfg, 6), shared


def test_ranks_share_one_copy_and_see_one_stream(write_shapes, tiny_cfg, run_ranks, tmp_path):
    cfg = tiny_cfg(
        "DATASETS.TRAIN", [write_shapes(tmp_path / "data", 7)], "SOLVER.IMS_PER_BATCH", 3
    )
    cfg.merge_from_list(["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"])
    cfg.DATALOADER.REPEAT_THRESHOLD = 1.0
    streams, memories = zip(*run_ranks(stream_and_memory, 3, cfg), strict=True)
    cfg.DATALOADER.NUM_WORKERS = 2
    assert [sample for step in zip(*streams, strict=True) for sample in step] == fingerprints(
        cfg, 6
    )
    assert memories[0] and memories[0] == memories[1] == memories[2]


def test_ranks_that_did_not_read_the_file_know_its_classes(
    write_shapes, tiny_cfg, run_ranks, tmp_path
):
    def classes(cfg):
        from engine.data import MetadataCatalog  # the rank's own, and not a pickled copy

        build_detection_train_loader(cfg)
        return MetadataCatalog.get(path).thing_classes

    path = write_shapes(tmp_path / "data", 2)
    cfg = tiny_cfg("DATASETS.TRAIN", [path])
    assert run_ranks(classes, 2, cfg) == [["triangle", "diamond"]] * 2


def test_labels_are_the_models_whatever_the_test_file_numbers_them(
    write_shapes, tiny_cfg, tmp_path
):
    train, test = write_shapes(tmp_path / "a", 4), write_shapes(tmp_path / "b", 4, ids=(8, 5))
    cfg = tiny_cfg("DATASETS.TRAIN", [train])
    labels = [
        [s["target"]["labels"].tolist() for s in take(build_detection_test_loader(cfg, name), 4)]
        for name in (train, test)
    ]
    assert labels[0] == labels[1] and len(labels[0]) == 4


def test_list_of_dicts_stands_in_for_the_config(write_shapes, tmp_path):
    records = DatasetCatalog.get(write_shapes(tmp_path / "data", 4))
    loader = build_detection_train_loader(
        records, mapper=lambda r: r["image_id"], total_batch_size=2
    )
    assert sorted(take(loader, 2)) == [100, 101, 102, 103]
    loader = build_detection_test_loader(records, mapper=lambda r: r["image_id"], batch_size=3)
    assert list(loader) == [[100, 101, 102], [103]]


def test_missing_test_images_are_reported_before_training(write_shapes, tiny_cfg, tmp_path):
    train, test = write_shapes(tmp_path / "a", 2), write_shapes(tmp_path / "b", 3)
    cfg = tiny_cfg("DATASETS.TRAIN", [train], "DATASETS.TEST", [test])
    (tmp_path / "elsewhere").mkdir()
    for name in ("0.png", "2.png"):
        os.rename(tmp_path / "b" / name, tmp_path / "elsewhere" / name)
    with pytest.raises(InputError, match=r"2 of the 3 images .*b/0.png, .*b/2.png"):
        build_model(cfg).build_train_loader(cfg)
    os.rename(tmp_path / "b/1.png", tmp_path / "elsewhere/1.png")
    cfg = tiny_cfg("DATASETS.IMAGE_ROOT", str(tmp_path / "elsewhere"))
    assert len(take(build_detection_test_loader(cfg, test), 9)) == 3


def test_crowds_and_boxes_outside_the_image_are_no_targets(coco_case, tiny_cfg):
    def edit(content):
        content["annotations"][0]["iscrowd"] = 1
        content["annotations"][1]["bbox"] = [70, 5, 9, 9]
        content["annotations"][2]["bbox"] = [50, -5, 30, 15]

    cfg = tiny_cfg("INPUT.MIN_SIZE_TEST", 0, kind="FCOS")
    samples = take(build_detection_test_loader(cfg, coco_case(edit=edit)), 2)
    assert [sample["target"]["boxes"].tolist() for sample in samples] == [[], [[50, 0, 64, 10]]]


def test_a_file_of_nothing_but_crowds_is_refused(coco_case, tiny_cfg):
    def edit(content):
        for annotation in content["annotations"]:
            annotation["iscrowd"] = 1

    cfg = tiny_cfg("DATASETS.TRAIN", [coco_case(edit=edit)], kind="FCOS")
    with pytest.raises(InputError, match=r"All 3 objects .* crowds.* Set their iscrowd to 0"):
        build_detection_train_loader(cfg)


def test_masks_are_asked_for_up_front(coco_case, tiny_cfg):
    with pytest.raises(InputError, match="has boxes but no masks"):
        build_detection_train_loader(tiny_cfg("DATASETS.TRAIN", [coco_case()]))


@pytest.mark.parametrize("labelled", ["as shown", "as stored", "without a size"])
def test_boxes_fit_a_photo_with_an_exif_rotation(coco_case, tiny_cfg, tmp_path, labelled):
    path = Path(coco_case())
    content = json.loads(path.read_text())
    photo = Image.new("RGB", (64, 48))
    photo.paste("white", (4, 4, 24, 14))
    if labelled != "as stored":
        photo = photo.transpose(Image.Transpose.ROTATE_90)
    if labelled == "without a size":
        del content["images"][0]["width"]
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.save(tmp_path / "a.jpg", exif=exif)
    path.write_text(json.dumps(content))
    cfg = tiny_cfg("INPUT.MIN_SIZE_TEST", 0, kind="FCOS")
    (sample,) = take(build_detection_test_loader(cfg, str(path)), 1)
    left, top, right, bottom = sample["target"]["boxes"][0].int().tolist()
    assert sample["image"][:, top:bottom, left:right].float().mean() > 240
