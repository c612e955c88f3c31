"""Memory is reported for the largest batch, wherever in the run that is."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from engine import DefaultTrainer
from engine.benchmark.memory.batches import resized
from engine.benchmark.memory.data_scan import DataScan
from engine.benchmark.memory.measure import measure
from engine.benchmark.memory.predict import Predictor
from engine.benchmark.memory.tables import render
from engine.config import get_cfg
from engine.data import DatasetCatalog, build_train_loader
from engine.memory import MemoryTracker
from engine.modeling import META_ARCH_REGISTRY

LENGTHS = [4 + index % 7 for index in range(300)] + [400]


def padded(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def rows():
    return [torch.ones(length, dtype=torch.int64) for length in LENGTHS]


DatasetCatalog.register("rows_with_a_long_last_one", rows)


@META_ARCH_REGISTRY.register()
class PaddedModel(nn.Sequential):
    def __init__(self, cfg):
        super().__init__(nn.Embedding(200, 16), nn.Linear(16, 200))

    def forward(self, tokens):
        return nn.functional.cross_entropy(super().forward(tokens).transpose(1, 2), tokens)

    @classmethod
    def build_train_loader(cls, cfg):
        if cfg.MODEL.ARGS.get("OWN_LOADER"):
            return DataLoader([*rows(), *rows()[:3]], 8, collate_fn=padded)
        return build_train_loader(cfg, collate_fn=padded)


def config(*overrides):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", "PaddedModel", "MODEL.DEVICE", "cpu"])
    cfg.merge_from_list(["DATASETS.TRAIN", "rows_with_a_long_last_one", "OUTPUT_DIR", ""])
    cfg.merge_from_list(["SEED", 1, "SOLVER.IMS_PER_BATCH", 8, "SOLVER.MAX_ITER", 40, *overrides])
    return cfg


@pytest.mark.parametrize("own_loader", [False, True])
def test_the_peak_is_that_of_the_whole_run(own_loader):
    cfg = config("MODEL.ARGS.OWN_LOADER", own_loader)
    trainer = DefaultTrainer(cfg)
    with MemoryTracker(trainer.model, trainer.optimizer) as tracker:
        trainer.train()
    real = tracker.peaks[torch.device("cpu")].peak_bytes
    for report in (Predictor(cfg, 1).report(), measure(cfg)):
        assert report.ranks[0].usage.peak_bytes == pytest.approx(real, rel=0.05)
        assert "the figures are for the largest" in report.notes[-1]
        assert f"Looked at {38 if own_loader else 40} micro-batches" in render(report)


def test_a_prediction_sees_the_batches_of_every_rank():
    report = Predictor(config("SOLVER.IMS_PER_BATCH", 64, "SOLVER.MAX_ITER", 5), 8).report()
    assert "Looked at 40 micro-batches, those of the whole run" in report.data
    assert f"to {8 * 400 * 8 / 1024} KiB" in report.data


def scanned(batches, seconds=10.0):
    scan = DataScan(config(), seconds)
    scan.run(batches, [], iter(batches), per_step=1)
    return scan


def test_a_list_of_images_is_also_judged_by_its_padded_size():
    square, crossed = [torch.ones(3, 6, 6)] * 2, [torch.ones(3, 2, 9), torch.ones(3, 9, 2)]
    largest = scanned([[torch.ones(3, 4, 4)] * 2, crossed, square]).largest()
    assert {id(batch) for batch in largest} == {id(square), id(crossed)}


def test_a_scan_that_ends_early_says_so():
    def failing():
        yield torch.ones(2)
        raise OSError("unreadable")

    assert "1 micro-batches, up to one that failed to load (unreadable)" in str(scanned(failing()))
    for scan in (scanned(failing()), scanned([torch.ones(2)] * 9, seconds=1e-9)):
        assert not scan.is_complete and "A later one may be larger." in str(scan)
    assert "may be larger" not in str(scanned([torch.ones(2)] * 9))


def test_a_smaller_batch_keeps_the_largest_samples_with_their_targets():
    images = [torch.ones(side, side) for side in (2, 3, 9, 1, 5)]
    cut = resized({"images": images, "sides": torch.tensor([2, 3, 9, 1, 5])}, 5, 2)
    assert [len(image) for image in cut["images"]] == cut["sides"].tolist() == [9, 5]


def test_batches_without_tensors_are_not_said_to_be_alike():
    scan = scanned([["short"], ["much longer"]])
    assert "their sizes are unknown" in str(scan) and not scan.is_conclusive
