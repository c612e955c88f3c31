"""Each fault has the same outcome in every annotation format."""

import math
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from engine.checkpoint.classes import require_same_classes
from engine.data import DatasetCatalog, MetadataCatalog
from engine.tasks.detection import BoxMode, COCOEvaluator, build_detection_test_loader
from engine.tasks.detection.records import model_classes
from engine.utils import InputError
from tests.tasks.detection import exports
from tests.tasks.detection.exports import objects_in, save

BOX, SIZE = [30, 20, 42, 32], (64, 48)
BOLT = {"name": "hex écrou", "box": [4, 4, 24, 14]}


def dicts(root, images):
    names = list(dict.fromkeys(one["name"] for one in images[0][2]))

    def annotation(one):
        entry = {"category_id": names.index(one["name"]), "bbox_mode": BoxMode.XYXY_ABS}
        return entry | {"bbox": np.array(one["box"]), "keypoints": one.get("keypoint")}

    records = [
        {"file_name": root / "images" / name, "width": width, "height": height}
        | {"annotations": list(map(annotation, objects))}
        for name, (width, height), objects in images
    ]
    DatasetCatalog.register(name := f"dicts in {root}", lambda: records)
    MetadataCatalog.get(name).thing_classes = names
    return name


WRITERS = {one.__name__: one for one in (exports.coco, exports.voc, exports.yolo, exports.labelme)}
WRITERS["dicts"] = dicts

# The fault, what is planted in the second object or in its image, and the outcome: that object's
# corners (None if it is dropped) with the warning, or the error.
FAULTS = {
    "none": ({}, (BOX, None)),
    "NaN": ({"box": [30, 20, math.nan, 32]}, "finite numbers"),
    "infinity": ({"box": [30, 20, math.inf, 32]}, "finite numbers"),
    "NaN in a polygon": ({"polygon": [1, 2, 30, math.nan, 9, 9]}, "finite numbers"),
    "swapped corners": ({"box": [42, 32, 30, 20]}, (BOX, "swapped corners fixed: 1")),
    "zero size": ({"box": [30, 20, 30, 32]}, (None, "zero size dropped: 1")),
    "partly outside": ({"box": [50, 40, 70, 50]}, ([50, 40, 70, 50], None)),
    "outside": ({"box": [70, 5, 80, 15]}, ([70, 5, 80, 15], "outside the image.*: 1")),
    "fractions": ({"box": [0, 0, 0.5, 1.5]}, ([0, 0, 0.5, 1.5], "given in fractions.*: 1")),
    "duplicate": (BOLT, (BOLT["box"], "listed twice.*: 1")),
    "rotated": ({"angle": 30}, "Rotated boxes .*not supported"),
    "polygon": ({"polygon": [30, 20, 42, 20, 36, 32]}, (BOX, None)),
    "flat polygon": ({"polygon": [30, 20, 42, 20, 36, 20]}, (None, "zero size dropped: 1")),
    "two points": ({"polygon": [30, 20, 42, 32]}, (None, "incomplete polygons dropped: 1")),
    "keypoint": ({"keypoint": [33, 22]}, (BOX, "keypoints.*: 1")),
    "white space": ({"name": " hex\xa0 écrou"}, (BOX, "same name merged: 1")),
    "decomposed": ({"name": "hex e\u0301crou"}, (BOX, "same name merged: 1")),
    "no size": ({"size": (None, None)}, (BOX, "sizes read from the files: 1")),
    "zero image size": ({"size": (0, 0)}, (BOX, "sizes read from the files: 1")),
    "wrong size": ({"size": (128, 96)}, "is 64x48 pixels, but its labels are for 128x96"),
    "missing image": ({"image": "gone.jpg"}, r"cannot be found.*gone\.jpg"),
}
CANNOT_BE_WRITTEN = {
    "coco": (),
    "voc": ("no size", "fractions"),
    "yolo": ("two points", "wrong size"),
    "labelme": ("rotated",),
    "dicts": ("NaN in a polygon", "rotated", "polygon", "flat polygon", "two points"),
}
# These are no faults there: a LabelMe rectangle is drawn from any corner, YOLO has no sizes, and
# so on.
NEED_NO_WARNING = {
    "voc": ("decomposed",),
    "yolo": ("no size", "zero image size"),
    "labelme": ("swapped corners", "decomposed"),
    "dicts": ("no size", "zero image size", "white space", "decomposed"),
}


@pytest.mark.parametrize(
    ("fault", "kind"), [(f, k) for f in FAULTS for k in WRITERS if f not in CANNOT_BE_WRITTEN[k]]
)
def test_fault(fault, kind, tmp_path, tiny_cfg, warnings_logged):
    planted, outcome = FAULTS[fault]
    second = {"name": BOLT["name"]} | ({} if "polygon" in planted else {"box": BOX}) | planted
    save(tmp_path / "images/a.jpg")
    image = (planted.get("image", "a.jpg"), planted.get("size", SIZE), [BOLT, second])
    name = WRITERS[kind](tmp_path, [image])
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            next(iter(build_detection_test_loader(tiny_cfg(kind="FCOS"), name)))
        return
    corners, warning = outcome
    found = objects_in(name)
    assert [box for _, _, box in found] == [BOLT["box"], *[corners] * bool(corners)]
    assert {name for _, name, _ in found} == {BOLT["name"]}
    if warning and fault not in NEED_NO_WARNING.get(kind, ()):
        (line,) = warnings_logged
        assert re.search(rf"{warning}\.$", line) and ";" not in line
    else:
        assert not warnings_logged


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_an_image_that_is_listed_twice_is_read_once(kind, tmp_path, warnings_logged):
    save(tmp_path / "images/a.jpg")
    path = WRITERS[kind](tmp_path, [("a.jpg", SIZE, [BOLT])] * (1 if kind == "coco" else 2))
    if kind == "coco":
        text = (tmp_path / "labels.json").read_text()
        save(tmp_path / "labels.json", re.sub(r'\{"id": 0, "file.*?\}', r"\g<0>, \g<0>", text))
    assert len(DatasetCatalog.get(path, training=True)) == 1
    assert warnings_logged[0].endswith("repeated images dropped: 1.")


def scores(name, classes, found):
    """The AP of `found`, which has the labels, boxes and scores for each file name."""
    evaluator = COCOEvaluator(name)
    for record in DatasetCatalog.get(name, training=False):
        columns = map(torch.tensor, zip(*found[record["file_name"].split("/")[-1]], strict=True))
        output = dict(zip(("labels", "boxes", "scores"), columns, strict=True))
        evaluator.process([record], [output | {"classes": classes}])
    return evaluator.evaluate()["bbox"]


def test_spellings_of_a_class_match_between_data_sets_and_models(tmp_path, tiny_cfg):
    spellings = ["hex  écrou", "hex\te\u0301crou", "hex\xa0écrou "]
    paths = []
    for kind, name in zip(("coco", "yolo", "labelme"), spellings, strict=True):
        save(tmp_path / kind / "images/a.jpg")
        paths.append(WRITERS[kind](tmp_path / kind, [("a.jpg", SIZE, [BOLT | {"name": name}])]))
    # The first spelling is kept, as in the checkpoints of version 0.1.
    assert model_classes(tiny_cfg("DATASETS.TRAIN", paths, kind="FCOS")) == ("hex  écrou",)
    require_same_classes(spellings[:1], spellings[1:2], "the model")
    classes = ["nut", *spellings[:2]]  # that version took them for two classes
    with pytest.raises(InputError, match=r"Set MODEL\.CLASSES to \['nut', 'hex  écrou', "):
        require_same_classes(classes, classes[:2], "the model")
    for path in paths:
        loader = build_detection_test_loader(tiny_cfg("MODEL.CLASSES", classes, kind="FCOS"), path)
        assert next(iter(loader))[0]["target"]["labels"].tolist() == [2]
        for label in (2, 3):
            found = {"a.jpg": [(label, BOLT["box"], 0.9)]}
            assert scores(path, classes, found)["AP"] == pytest.approx(100)


@pytest.mark.slow
def test_bccd_has_the_same_boxes_and_scores_as_yolo_and_as_labelme(real_data, tmp_path):
    root, images, classes = real_data("bccd"), [], ["WBC", "RBC", "Platelets"]
    for file in sorted((root / "Annotations").glob("*.xml")):
        objects = []
        for one in ElementTree.parse(file).iter("object"):
            x0, y0, x1, y1 = (
                int(one.findtext(f"bndbox/{t}")) for t in ("xmin", "ymin", "xmax", "ymax")
            )
            box = [x0 - 1, y0 - 1, x1, y1] if x0 < x1 else [x0, y0, x1, y1]
            objects.append({"name": one.findtext("name"), "box": box})
        images.append((f"{file.stem}.jpg", (640, 480), objects))
    (tmp_path / "images").symlink_to(root / "JPEGImages")
    paths = [exports.yolo(tmp_path, images, (640, 480)), exports.labelme(tmp_path, images)]
    own = str(root / "Annotations")
    expected, rng, found = objects_in(own), random.Random(0), {}
    for image, name, box in expected:
        noisy = [value + rng.gauss(0, 4) for value in box]
        found.setdefault(image, []).append((classes.index(name) + 1, noisy, rng.random()))
    wanted = scores(own, classes, found)
    assert len(expected) == 4886 and 20 < wanted["AP"] < 80
    for path in paths:
        objects = objects_in(path)
        assert [one[:2] for one in objects] == [one[:2] for one in expected]
        assert np.allclose([one[2] for one in objects], [one[2] for one in expected], atol=0.01)
        got = scores(path, classes, found)
        for key in ("AP", "AP50", "AP75", *(f"AP-{name}" for name in classes)):
            assert got[key] == pytest.approx(wanted[key], abs=0.1)
