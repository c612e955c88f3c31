import base64
import io
import json
import math

import pytest
from PIL import Image

from engine.data import DatasetCatalog
from engine.tasks.detection import build_detection_test_loader
from engine.utils import InputError
from tests.tasks.detection.exports import objects_in, save

BOX = [10, 10, 30, 30]


def shape(kind, *points, **more):
    return {"label": "nut", "shape_type": kind, "points": points, "group_id": None} | more


def encoded(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


RECTANGLE = shape("rectangle", (30, 10), (10, 30))
LEFT = shape("polygon", (10, 10), (15, 10), (15, 30), (10, 30), group_id=0)
RIGHT = shape("mask", (25, 10), (29, 29), mask=encoded(Image.new("1", (5, 20), 1)), group_id=0)
DIAMOND = (20, 10), (30, 20), (20, 30), (10, 20)


@pytest.fixture
def folder(tmp_path):
    def write(*shapes, image="a.jpg", **fields):
        if image:
            save(tmp_path / image)
        content = {"shapes": shapes, "imagePath": "a.jpg", "imageWidth": 64, "imageHeight": 48}
        save(tmp_path / "a.json", content | fields)
        return str(tmp_path)

    return write


def sample_of(path, tiny_cfg):
    cfg = tiny_cfg("INPUT.MIN_SIZE_TEST", 0, "MODEL.MASK_ON", True)
    return next(iter(build_detection_test_loader(cfg, path)))[0]


@pytest.mark.parametrize(
    ("shapes", "area", "warning"),
    [
        ([RECTANGLE], None, None),
        ([shape("rectangle", (10, 10), (30, 10), (30, 30), (10, 30))], None, None),
        ([shape(None, *DIAMOND)], 200, None),
        ([shape("oriented_rectangle", *DIAMOND)], 200, "rotated boxes read as masks"),
        ([shape("circle", (20, 20), (26, 28))], math.pi * 100, None),
        ([LEFT, RIGHT], 200, None),
        ([LEFT, shape("polygon", (25, 10), (30, 10), (30, 30), (25, 30), group_id=0)], 200, None),
        ([LEFT, RECTANGLE | {"group_id": 0}], 100, None),
        ([RECTANGLE, shape("linestrip", (1, 1), (9, 9), label="edge")], None, "lines dropped"),
        ([RECTANGLE, LEFT | {"label": "__ignore__"}], None, "__ignore__ dropped"),
        ([RECTANGLE, LEFT | {"label": "_background_"}], None, "_background_ dropped"),
    ],
)
def test_shapes_of_one_object(folder, tiny_cfg, warnings_logged, shapes, area, warning):
    path = folder(*shapes)
    assert objects_in(path) == [("a.jpg", "nut", BOX)]
    assert [warning in line for line in warnings_logged] == ([True] if warning else [])
    if area:
        (mask,) = sample_of(path, tiny_cfg)["target"]["masks"]
        assert mask.sum() == mask[10:30, 10:30].sum() == pytest.approx(area, rel=0.03)


def test_only_shapes_of_one_label_and_group_are_joined(folder):
    shapes = [RECTANGLE, LEFT, LEFT | {"group_id": 1}, LEFT | {"label": "bolt"}]
    assert [name for _, name, _ in objects_in(folder(*shapes))] == ["nut", "nut", "nut", "bolt"]


@pytest.mark.parametrize(
    ("image", "written"),
    [
        ("a.JPG", "C:\\Users\\me\\a.jpg"),
        ("photos/x.jpg", "photos\\x.jpg"),
        ("images/a.png", "a.jpg"),
        ("a.png", "other.jpg"),
    ],
)
def test_the_image_is_found(folder, tmp_path, image, written):
    save(tmp_path / "other.jpg")
    path = folder(RECTANGLE, image=image, imagePath=written)
    assert objects_in(path) == [(image.split("/")[-1], "nut", BOX)]


def test_an_embedded_image_stands_in_for_its_file(folder, tiny_cfg):
    data = encoded(Image.new("RGB", (64, 48), (9, 99, 199)))
    path = folder(LEFT, image=None, imageData=data, imageWidth=None)
    assert sample_of(path, tiny_cfg)["image"][:, 47, 63].tolist() == [9, 99, 199]


def test_windows_files_strays_and_images_without_labels(folder, tmp_path, warnings_logged):
    path, file = folder(RECTANGLE), tmp_path / "a.json"
    text = json.dumps(json.loads(file.read_text()), indent="\t").replace("\n", "\r\n")
    file.unlink()
    for name, content in {"A.JSON": f"\ufeff{text}\r\n", "._a.json": "\0", "coco.json": {}}.items():
        save(tmp_path / name, content)
    save(tmp_path / "b.jpg")
    assert [len(record["annotations"]) for record in DatasetCatalog.get(path)] == [1, 0]
    assert "shapes skipped: 1; images without a label file" in warnings_logged[0]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (shape("cuboid", (1, 1)), r"a.json, shapes\[1\]: a cuboid of 1 points is not supported"),
        (shape("polygon", 1, 2, 3), "pairs of"),
        (RECTANGLE | {"label": ""}, "it has no label"),
        (RIGHT | {"mask": "AAAA"}, "not an image"),
        (None, "not an object"),
        (json.loads("[" * 99 + "]" * 99), "more than 100 levels"),
    ],
    ids=range(6),
)
def test_bad_shape(folder, bad, message):
    with pytest.raises(InputError, match=message):
        DatasetCatalog.get(folder(RECTANGLE, bad))


def test_one_file_is_not_a_data_set(folder):
    with pytest.raises(InputError, match=r"LabelMe.*Name its folder"):
        DatasetCatalog.get(f"{folder(RECTANGLE)}/a.json")


def test_a_list_of_classes_alone_is_not_reported_as_yolo_labels(folder, tmp_path, warnings_logged):
    path = folder(RECTANGLE)
    save(tmp_path / "classes.txt", "nut")
    assert objects_in(path) == [("a.jpg", "nut", BOX)] and not warnings_logged
