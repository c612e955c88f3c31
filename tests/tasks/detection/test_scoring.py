import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as reference_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from engine import DefaultTrainer
from engine.data import DatasetCatalog, MetadataCatalog
from engine.tasks.detection import BoxMode, COCOEvaluator, coco_eval, evaluate_coco_results
from engine.utils import InputError

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")


def output(boxes, labels, **more):
    scores = torch.linspace(0.9, 0.5, len(labels))
    boxes = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    return {"boxes": boxes, "labels": torch.tensor(labels), "scores": scores, **more}


def score(name, outputs, **options):
    evaluator = COCOEvaluator(name, **options)
    evaluator.process([{"image_id": key} for key in outputs], list(outputs.values()))
    return evaluator.evaluate()


@pytest.mark.parametrize(
    ("task", "published"),
    [("bbox", [50.5, 69.7, 57.3, 58.6, 51.9, 50.1]), ("segm", [32.0, 56.2, 29.9])],
)
def test_published_figures(real_data, task, published):
    folder = real_data("coco_val2014_100")
    results = folder / f"instances_val2014_fake{task}100_results.json"
    scores = evaluate_coco_results(folder / "instances_val2014_100.json", results)[task]
    assert [round(scores[name], 1) for name in METRICS[: len(published)]] == published


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(3))
def test_noisy_results_with_ties_and_crowds_score_as_in_pycocotools(
    write_shapes, tmp_path, task, seed
):
    path, rng = Path(write_shapes(tmp_path / "data", 12, seed, ids=(9, 4))), random.Random(seed)
    content = json.loads(path.read_text())
    sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    results = []
    for entry in content["annotations"] * 2:
        entry["iscrowd"] = int(rng.random() < 0.1)
        guess = {"image_id": entry["image_id"], "score": rng.randrange(5) / 5}
        guess["category_id"] = rng.choice([entry["category_id"], 9])
        if task == "bbox":
            guess["bbox"] = [value + rng.uniform(-5, 5) for value in entry["bbox"]]
        else:
            polygon = [value + rng.uniform(-4, 4) for value in entry["segmentation"][0]]
            (code,) = reference_masks.frPyObjects([polygon], *sizes[entry["image_id"]])
            guess["segmentation"] = code | {"counts": code["counts"].decode()}
        results.append(guess)
    path.write_text(json.dumps(content | {"info": {}}))
    (tmp_path / "results.json").write_text(json.dumps(results))

    truth = COCO(str(path))
    reference = COCOeval(truth, truth.loadRes(results), task)
    reference.evaluate(), reference.accumulate(), reference.summarize()
    scores = evaluate_coco_results(path, tmp_path / "results.json")[task]
    assert 0 < scores["AP"] < 100
    expected = np.where(reference.stats[:6] < 0, math.nan, 100 * reference.stats[:6])
    assert [scores[name] for name in METRICS] == pytest.approx(expected, nan_ok=True)


def test_no_detections_score_zero_and_strange_ones_are_refused(coco_case, tmp_path):
    path, results = coco_case(), tmp_path / "results.json"
    results.write_text("[]")
    assert evaluate_coco_results(path, results)["bbox"]["AP"] == 0
    good = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5], "score": 1}
    for key, value in (("image_id", 8), ("category_id", 0), ("score", None)):
        results.write_text(json.dumps([good, good | {key: value}]))
        with pytest.raises(InputError, match=f"results.json, entry 1: .*{key}"):
            evaluate_coco_results(path, results)


def test_classes_match_by_name_and_results_keep_the_users_ids(coco_case, tmp_path):
    path, classes = coco_case("sparse_category_ids"), ("washer", "bolt", "nut")
    outputs = {
        1: output([[4, 4, 24, 14], [30, 20, 42, 32], [0, 0, 9, 9]], [2, 3, 1], classes=classes),
        2: output([[10, 8, 40, 24]], [2], classes=classes),
    }
    scores = score(path, outputs, output_dir=str(tmp_path))["bbox"]
    assert [scores[key] for key in ("AP", "AP-bolt", "AP-nut")] == pytest.approx([100] * 3)
    written = json.loads((tmp_path / "coco_instances_results.json").read_text())
    assert [(one["image_id"], one["category_id"], one["bbox"]) for one in written] == [
        (1, 90, [4, 4, 20, 10]),
        (1, 7, [30, 20, 12, 12]),
        (2, 90, [10, 8, 30, 16]),
    ]


def test_labels_that_fit_no_class_are_refused(coco_case):
    with pytest.raises(InputError, match="label 0"):
        score(coco_case(), {1: output([4, 4, 24, 14], [0])})
    with pytest.raises(InputError, match="matched by name"):
        score(coco_case(), {1: output([4, 4, 24, 14], [1], classes=("cat",))})


def test_ground_truth_is_read_again_for_each_evaluation(coco_case):
    evaluator = COCOEvaluator(coco_case())
    evaluator.process([{"image_id": 1}], [output([30, 20, 42, 32], [2])])
    assert evaluator.evaluate()["bbox"]["AP-nut"] == pytest.approx(100)
    coco_case(edit=lambda content: content["annotations"][1].update(bbox=[1, 30, 9, 9]))
    assert evaluator.evaluate()["bbox"]["AP-nut"] == 0


def test_difficult_object_is_not_owed_but_excuses_no_false_box_inside_it(tmp_path):
    plain = {"bbox": [0, 0, 10, 10], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    hard = plain | {"bbox": [20, 20, 60, 60], "difficult": 1}
    DatasetCatalog.register(
        name := str(tmp_path), lambda: [{"file_name": "", "annotations": [plain, hard]}]
    )
    MetadataCatalog.get(name).thing_classes = ["cell"]
    for first, expected in (([], 100), ([hard["bbox"]], 100), ([[30, 30, 35, 35]], 50)):
        found = output([*first, plain["bbox"]], [1] * (len(first) + 1))
        assert score(name, {0: found})["bbox"]["AP"] == pytest.approx(expected)


def test_box_modes_convert_both_ways_and_keep_the_type():
    for make in (list, tuple, lambda box: np.array([box]), lambda box: torch.tensor([box])):
        box = make([1, 2, 3, 4])
        corners = BoxMode.convert(box, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
        back = BoxMode.convert(corners, BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
        assert type(corners) is type(box)
        assert np.ravel([corners, back, box]).tolist() == [1, 2, 4, 6, *[1, 2, 3, 4] * 2]


# Images with many objects


@pytest.fixture
def dense(tmp_path, monkeypatch):
    """`dense(classes)`: a file with 200 objects in one image, a perfect output, the warnings."""

    def write(classes=1):
        boxes = [[10 * (i % 20), 10 * (i // 20), 8, 8] for i in range(200)]
        labels, warnings = [i % classes + 1 for i in range(200)], []
        monkeypatch.setattr(coco_eval.logger, "warning", warnings.append)
        Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
        content = {
            "info": {},
            "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
            "categories": [{"id": i + 1, "name": f"cell {i}"} for i in range(classes)],
            "annotations": [
                {"id": i + 1, "image_id": 1, "category_id": label, "bbox": box}
                | {"area": 64, "iscrowd": 0}
                for i, (box, label) in enumerate(zip(boxes, labels, strict=True))
            ],
        }
        (tmp_path / "cells.json").write_text(json.dumps(content))
        corners = [[x, y, x + 8, y + 8] for x, y, _, _ in boxes]
        return str(tmp_path / "cells.json"), output(corners, labels), warnings

    return write


@pytest.mark.parametrize("limit", [None, 40, 100, 300])
def test_a_dense_image_scores_as_in_pycocotools_with_that_limit(dense, tmp_path, limit):
    path, found, warnings = dense()
    found["boxes"] += torch.rand(200, 4, generator=torch.Generator().manual_seed(0))
    scores = score(path, {1: found}, max_dets_per_image=limit, output_dir=str(tmp_path))["bbox"]
    assert len(warnings) == (limit in (40, 100))
    assert all(f"only {limit} " in w and "TEST.DETECTIONS_PER_IMAGE" in w for w in warnings)

    results, truth = str(tmp_path / "coco_instances_results.json"), COCO(path)
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.params.maxDets = [limit or 200]
    reference.evaluate(), reference.accumulate()
    expected = pytest.approx(100 * reference.eval["precision"][:, :, 0, 0, 0].mean())
    assert scores["AP"] == expected
    assert evaluate_coco_results(path, results, max_dets_per_image=limit)["bbox"]["AP"] == expected


@pytest.mark.parametrize(
    ("kept", "stated", "warns"), [(100, None, True), (30, 30, True), (150, 300, False)]
)
def test_keeping_fewer_detections_than_objects_of_all_classes_warns(dense, kept, stated, warns):
    path, found, warnings = dense(classes=4)
    score(path, {1: {key: each[:kept] for key, each in found.items()} | {"max_detections": stated}})
    assert [f"200 objects, but no image has more than {kept} " in w for w in warnings] == [
        True
    ] * warns


def test_with_few_objects_the_default_is_cocos_100_and_the_config_changes_it(coco_case, tiny_cfg):
    path, late = coco_case(), {2: output([[0, 0, 1, 1]] * 100 + [[10, 8, 40, 24]], [1] * 101)}
    assert score(path, late)["bbox"]["AP"] == 0
    for key in ("TEST.DETECTIONS_PER_IMAGE", "MODEL.ARGS.box_detections_per_img"):
        evaluator = DefaultTrainer.build_evaluator(
            tiny_cfg(key, 101, "OUTPUT_DIR", Path(path).parent), path
        )
        evaluator.process([{"image_id": 2}], [late[2]])
        assert evaluator.evaluate()["bbox"]["AP"] > 0
