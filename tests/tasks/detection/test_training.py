import itertools
import json
import os
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from engine import DefaultTrainer, comm, default_setup
from engine.hooks import CallbackHook
from engine.tasks.detection import DefaultPredictor, evaluate_coco_results, write_predictions
from engine.tasks.detection.records import training_records
from engine.utils import InputError


def train(cfg, resume=False, kill_at=None):
    def kill(trainer):
        if trainer.iter == kill_at and comm.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    default_setup(cfg, SimpleNamespace(resume=resume))
    trainer = DefaultTrainer(cfg)
    trainer.register_hooks([CallbackHook(after_backward=kill)])
    trainer.resume_or_load(resume)
    return trainer.start_iter, trainer.train()


def evaluate(cfg):
    return DefaultTrainer.evaluate(cfg)


@pytest.fixture(scope="module")
def run(tmp_path_factory, write_shapes, tiny_cfg, run_ranks):
    """Mask R-CNN, trained on two ranks. Its training data is then deleted."""
    folder = tmp_path_factory.mktemp("shapes")
    test = write_shapes(folder / "test", 12, seed=1, ids=(30, 20), empty=[5])
    cfg = tiny_cfg("DATASETS.TRAIN", [write_shapes(folder / "train", 40)], "DATASETS.TEST", [test])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 150, "OUTPUT_DIR", str(folder / "run")])
    (_, results), _ = run_ranks(train, 2, cfg)
    shutil.rmtree(folder / "train")
    return SimpleNamespace(
        cfg=cfg, results=results, test=test, images=folder / "test", folder=folder / "run"
    )


@pytest.mark.slow
def test_mask_rcnn_learns_the_shapes(run):
    assert run.results["segm"]["AP50"] > 80 and run.results["bbox"]["AP50"] > 80


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RetinaNet", "FCOS"])
def test_one_stage_detectors_learn_the_shapes(write_shapes, tiny_cfg, run_ranks, tmp_path, kind):
    data = ["DATASETS.TRAIN", [write_shapes(tmp_path / "train", 40)]]
    data += ["DATASETS.TEST", [write_shapes(tmp_path / "test", 12, seed=1)]]
    cfg = tiny_cfg(
        *data,
        "SOLVER.MAX_ITER",
        150,
        "SOLVER.BASE_LR",
        0.002,
        "OUTPUT_DIR",
        str(tmp_path / "run"),
        kind=kind,
    )
    assert run_ranks(train, 2, cfg)[0][1]["bbox"]["AP50"] > 80


@pytest.fixture
def on_cuda(write_shapes, tiny_cfg, tmp_path):
    def build(*overrides, kind="MaskRCNN"):
        data = write_shapes(tmp_path / "train", 8)
        words = ["MODEL.DEVICE", "cuda", "DATASETS.TRAIN", [data], "SOLVER.MAX_ITER", 3]
        words += ["DATALOADER.NUM_WORKERS", 1, "OUTPUT_DIR", str(tmp_path / "run")]
        return tiny_cfg(*words, *overrides, kind=kind)

    return build


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_a_detector_trains_on_two_gpus_in_mixed_precision(on_cuda, run_ranks, kind):
    cfg = on_cuda("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "bfloat16", kind=kind)
    run_ranks(train, 2, cfg, device="cuda")
    with open(f"{cfg.OUTPUT_DIR}/metrics.json") as file:
        assert 0 < json.loads(file.readline())["total_loss"] < 100
    predictor = DefaultPredictor.from_run(cfg.OUTPUT_DIR)
    assert next(predictor.model.parameters()).is_cuda
    assert predictor(Image.new("RGB", (128, 96)))["boxes"].is_cpu


@pytest.mark.cuda
def test_a_detector_trained_on_a_gpu_scores_the_same_on_two_ranks_and_on_the_cpu(
    on_cuda, write_shapes, run_ranks, tmp_path
):
    pytest.importorskip("faster_coco_eval")
    cfg = on_cuda("DATASETS.TEST", [write_shapes(tmp_path / "test", 4, seed=1)])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 30])
    ((_, results),) = run_ranks(train, 1, cfg, device="cuda")
    assert results["bbox"]["AP50"] > 0
    cfg.MODEL.WEIGHTS = f"{cfg.OUTPUT_DIR}/model_final.pth"
    on_two_ranks, _ = run_ranks(evaluate, 2, cfg, device="cuda")
    cfg.MODEL.DEVICE = "cpu"
    for scores, task in itertools.product([on_two_ranks, evaluate(cfg)], ["bbox", "segm"]):
        assert scores[task]["AP50"] == pytest.approx(results[task]["AP50"], abs=1)


def read_annotations_without_waits(cfg):
    torch.cuda.set_sync_debug_mode("error")  # NCCL would copy them to the GPU and back
    return len(training_records(cfg))


@pytest.mark.cuda
def test_the_annotations_reach_the_other_ranks_without_a_gpu(on_cuda, run_ranks):
    assert run_ranks(read_annotations_without_waits, 2, on_cuda(), device="cuda") == [8, 8]


def test_results_file_scores_the_same_on_its_own(run):
    scores = evaluate_coco_results(run.test, run.folder / "inference/coco_instances_results.json")
    assert scores["segm"] == pytest.approx(run.results["segm"], nan_ok=True)


def test_eval_only_needs_no_training_data_and_no_download(run, run_ranks, tmp_path):
    cfg = run.cfg.clone()
    cfg.merge_from_list(["MODEL.WEIGHTS", str(run.folder / "model_final.pth")])
    cfg.merge_from_list(["MODEL.PRETRAINED_DETECTOR", "none_such", "OUTPUT_DIR", str(tmp_path)])
    assert json.dumps(run_ranks(evaluate, 3, cfg)[2]) == json.dumps(run.results)


def test_predictor_takes_paths_images_and_opencvs_arrays(run):
    predictor, path = DefaultPredictor.from_run(run.folder), run.images / "0.png"
    assert predictor.classes == ("triangle", "diamond")
    expected = predictor(path)
    for image in (Image.open(path), np.asarray(Image.open(path))[:, :, ::-1]):
        assert predictor(image)["boxes"].equal(expected["boxes"])
    with pytest.raises(InputError, match=r"has no config\.yaml"):
        DefaultPredictor.from_run(run.images)


@pytest.mark.slow
def test_predict_tool_writes_json_and_pictures(run, train_net):
    train_net(run.folder, run.images, tool="predict.py")
    entries = json.loads((run.folder / "predictions/predictions.json").read_text())
    found = {os.path.basename(entry["file_name"]): entry for entry in entries}
    assert len(found) == 12 and found["5.png"]["objects"] == []
    truth = json.loads((run.images / "labels.json").read_text())["annotations"][:2]
    for entry in truth:
        nearest = min(
            found["0.png"]["objects"],
            key=lambda one: np.abs(np.subtract(one["bbox"], entry["bbox"])).sum(),
        )
        assert nearest["class"] == {30: "triangle", 20: "diamond"}[entry["category_id"]]
        assert nearest["bbox"] == pytest.approx(entry["bbox"], abs=10)
    for name, drawn_on in (("0.png", True), ("5.png", False)):
        picture = Image.open(run.folder / "predictions" / found[name]["picture"])
        assert (np.asarray(picture)[:, :, 2].max() > 200) == drawn_on  # the shapes have no blue


def test_unreadable_image_is_named_and_costs_no_other_prediction(run, tmp_path):
    shutil.copy(run.images / "0.png", tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("<html>")
    with pytest.raises(InputError, match=r"Cannot read the image .*bad.png"):
        write_predictions(DefaultPredictor.from_run(run.folder), [str(tmp_path)], str(tmp_path))
    (entry,) = json.loads((tmp_path / "predictions.json").read_text())
    assert entry["file_name"].endswith("good.png") and entry["objects"]


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_bits(write_shapes, tiny_cfg, run_ranks, tmp_path):
    """Each rank takes one image and a third have no objects, so some ranks have none at all."""
    data = write_shapes(tmp_path / "data", 11, empty=range(4))
    settings = ["DATASETS.TRAIN", [data], "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False]
    settings += ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"]
    settings += ["DATALOADER.REPEAT_THRESHOLD", 0.9, "DATALOADER.NUM_WORKERS", 1]
    settings += ["SOLVER.IMS_PER_BATCH", 3, "SOLVER.MAX_ITER", 12, "SOLVER.CHECKPOINT_PERIOD", 3]
    unbroken, broken = (tiny_cfg(*settings, "OUTPUT_DIR", str(tmp_path / name)) for name in "ab")
    run_ranks(train, 3, unbroken)
    with pytest.raises(SystemExit):
        run_ranks(train, 3, broken, False, 7)
    assert run_ranks(train, 3, broken, True)[0][0] in (3, 6)
    first, second = (torch.load(tmp_path / name / "model_final.pth")["model"] for name in "ab")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
def test_small_faster_rcnn_on_bccd(real_data, train_net, tmp_path):
    splits = real_data("bccd") / "ImageSets/Main"
    words = ["--config-file", "detection/faster_rcnn_small.yaml", "OUTPUT_DIR", tmp_path]
    words += ["DATASETS.TRAIN", splits / "train.txt", "DATASETS.TEST", splits / "test.txt"]
    figures = []
    for flags in (["2"], ["1", "--eval-only", "--resume"], ["3", "--eval-only", "--resume"]):
        train_net("--num-gpus", *flags, *words)
        (results,) = json.loads((tmp_path / "results.json").read_text()).values()
        figures.append(results["bbox"]["AP50"])
    assert figures[0] == figures[1] == figures[2] >= 85


def test_a_trainer_reads_each_annotation_file_once(write_shapes, tiny_cfg, tmp_path, monkeypatch):
    files = [write_shapes(tmp_path / name, 2) for name in ("train", "test")]
    cfg = tiny_cfg("DATASETS.TRAIN", files[:1], "DATASETS.TEST", files[1:], kind="FCOS")
    cfg.merge_from_list(["SOLVER.MAX_ITER", 2, "TEST.EVAL_PERIOD", 1])
    cfg.OUTPUT_DIR, opened, real_open = str(tmp_path / "run"), [], open

    def counting_open(path, *args, **kwargs):
        opened.append(path)
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr("builtins.open", counting_open)
    DefaultTrainer(cfg).train()
    assert [opened.count(file) for file in files] == [1, 1]


def test_a_truncated_image_is_replaced_and_named(tmp_path, write_shapes, tiny_cfg):
    cfg = tiny_cfg("DATASETS.TRAIN", [write_shapes(tmp_path / "train", 4)], "SOLVER.MAX_ITER", 2)
    cfg.merge_from_list(["RECOVERY.BAD_SAMPLES", 1, "OUTPUT_DIR", str(tmp_path / "run")])
    path = training_records(cfg)[2]["file_name"]
    os.truncate(path, 200)
    train(cfg)
    incident = json.loads((tmp_path / "run/incidents.json").read_text())
    assert (incident["sample"], incident["file"]) == (2, path)
