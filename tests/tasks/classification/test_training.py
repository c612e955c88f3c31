import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from engine import DefaultTrainer, default_setup
from engine.config import get_cfg
from engine.data import DatasetCatalog
from engine.tasks.detection import DefaultPredictor, write_predictions

CONFIGS = Path(__file__).parents[3] / "configs"
COLOURS = {"001": (200, 30, 30), "1.0": (30, 200, 30), "no": (30, 30, 200)}


def train(cfg):
    default_setup(cfg, None)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    return trainer.train()


def evaluate(cfg):
    return DefaultTrainer.evaluate(cfg)


def write_folders(root, classes, images):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(images):
            colour = tuple(value + 5 * number for value in COLOURS[name])
            Image.new("RGB", (20 + number, 24), colour).save(root / name / f"{number}.JPG")
    return str(root)


def test_from_class_folders_to_predictions(run_ranks, tmp_path):
    """The class names would be a number or a boolean to YAML, and the test set lacks the first."""
    cfg = get_cfg()
    cfg.merge_from_file(str(CONFIGS / "classification/finetune.yaml"))
    cfg.merge_from_list(["MODEL.BACKBONE.NAME", "convnet", "MODEL.BACKBONE.PRETRAINED", False])
    cfg.merge_from_list(["INPUT.SIZE", 8, "SOLVER.IMS_PER_BATCH", 6, "TEST.EVAL_EPOCHS", 0])
    cfg.DATASETS.TRAIN = (write_folders(tmp_path / "train", COLOURS, 8),)
    cfg.DATASETS.TEST = (write_folders(tmp_path / "test", ["1.0", "no"], 1),)
    cfg.OUTPUT_DIR, cfg.MODEL.DEVICE = str(tmp_path / "run"), "cpu"
    expected = {"classification": dict.fromkeys(["top1", "top5", "top1-1.0", "top1-no"], 100)}
    assert run_ranks(train, 2, cfg) == [expected] * 2

    shutil.rmtree(tmp_path / "train")
    cfg.MODEL.WEIGHTS = str(tmp_path / "run/model_final.pth")
    assert run_ranks(evaluate, 3, cfg) == [expected] * 3

    predictor = DefaultPredictor.from_run(cfg.OUTPUT_DIR)
    entries = write_predictions(predictor, cfg.DATASETS.TEST, str(tmp_path / "out"))
    assert [entry["classes"][0]["class"] for entry in entries] == ["1.0", "no"]
    assert all((tmp_path / "out" / entry["picture"]).is_file() for entry in entries)


def test_quick_start_trains_alike_as_a_pipeline(run_ranks, tmp_path):
    weights = []
    for strategy in ("ddp", "pipeline"):
        cfg = get_cfg()
        cfg.merge_from_file(str(CONFIGS / "quickstart/digits.yaml"))
        cfg.merge_from_list(["PARALLEL.STRATEGY", strategy, "SOLVER.MAX_ITER", 30])
        cfg.OUTPUT_DIR, cfg.MODEL.DEVICE = str(tmp_path / strategy), "cpu"
        assert run_ranks(train, 2, cfg)[0]["classification"]["top1"] > 30
        weights.append(torch.load(tmp_path / strategy / "model_final.pth")["model"])
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "path",
    sorted([*CONFIGS.glob("classification/*"), *CONFIGS.glob("detection/*")]),
    ids=os.path.basename,
)
def test_recipe_builds_its_model(path):
    cfg = get_cfg()
    cfg.merge_from_file(str(path))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.PRETRAINED", False])
    cfg.MODEL.CLASSES = ("a", "b")
    assert DefaultTrainer.build_model(cfg).checkpoint_metadata == {"classes": ["a", "b"]}


@pytest.mark.slow
@pytest.mark.skipif(
    not os.path.isdir("/usr/share/datasets/fashion-mnist"), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist(train_net, tmp_path):
    config = CONFIGS / "classification/fashion_mnist.yaml"
    train_net("--config-file", config, "--num-gpus", 2, "OUTPUT_DIR", tmp_path)
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert results["classification"]["top1"] >= 93.4


def test_a_trainer_lists_each_folder_once_and_a_later_one_sees_new_files(tmp_path, monkeypatch):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", "ImageClassifier", "MODEL.DEVICE", "cpu"])
    cfg.merge_from_list(["MODEL.BACKBONE.NAME", "mlp", "INPUT.SIZE", 4, "SOLVER.MAX_ITER", 3])
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 2, "TEST.EVAL_PERIOD", 1])
    data = tmp_path / "data"
    cfg.DATASETS.TRAIN = (write_folders(data / "train", COLOURS, 2),)
    cfg.DATASETS.TEST = (write_folders(data / "test", ["no"], 1),)
    cfg.OUTPUT_DIR = str(tmp_path / "run")
    folders, listed = sorted(str(path) for path in data.rglob("*") if path.is_dir()), []

    def counting(function):
        def list_folder(path="."):
            listed.extend([str(path)] if str(path).startswith(str(data)) else [])
            return function(path)

        return list_folder

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, counting(getattr(os, name)))
    first = DefaultTrainer(cfg)
    first.train()
    assert sorted(listed) == folders

    listed.clear()
    DefaultTrainer.evaluate(cfg, resume=True)
    assert sorted(listed) == [str(data / "test"), str(data / "test/no")]

    shutil.copy(data / "train/no/0.JPG", data / "train/no/new.JPG")
    assert len(DatasetCatalog.get(cfg.DATASETS.TRAIN[0])) == 7
    assert [len(one.data_loader.dataset) for one in (first, DefaultTrainer(cfg))] == [6, 7]
