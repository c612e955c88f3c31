"""Annotation files past a limit are refused with one line."""

import json
import random
from pathlib import Path

import pytest

from engine.data import DatasetCatalog, MetadataCatalog
from engine.tasks.detection import evaluate_coco_results, limits, load_coco_json
from engine.utils import InputError
from tests.tasks.detection import exports

OBJECT = "<object><name>{}</name><bndbox>{}</bndbox></object>"
BOX = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"


def assert_refused(cause, function, *args):
    with pytest.raises(InputError, match=cause) as refusal:
        function(*args)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 1000


def sparse_file(path, size):
    with open(path, "wb") as file:
        file.truncate(size)


@pytest.fixture
def coco_with(coco_case):
    """A COCO file in which one field of a section's first entry is the JSON `text`."""

    def write(section, name, text):
        path = Path(coco_case(edit=lambda content: content[section][0].update({name: "@"})))
        path.write_text(path.read_text().replace('"@"', text))
        return str(path)

    return write


@pytest.mark.parametrize(
    ("section", "name", "text", "cause"),
    [
        ("annotations", "keypoints", "[" * 98 + "]" * 98, "more than 100 levels"),
        ("images", "extra", '{"a":' * 100_000, "more than 100 levels"),
        ("images", "id", "9" * 5000, "more than 4,300 digits"),
        ("images", "id", f'"{"9" * 5000}"', "is not among the images"),
        ("images", "width", "9" * 400, "finite numbers"),
        ("annotations", "bbox", f"[1, 1, 1, {'9' * 400}]", "finite numbers"),
        ("images", "file_name", f'"{"a/" * 100_000}"', "more than 4,096 characters"),
    ],
    ids=["lists", "objects", "id", "id as text", "width", "box", "path"],
)
def test_coco_file_past_a_limit(coco_with, section, name, text, cause):
    assert_refused(cause, DatasetCatalog.get, coco_with(section, name, text))


def test_coco_file_at_the_depth_limit(coco_with):
    text = "[" * 97 + "]" * 97
    records = DatasetCatalog.get(coco_with("annotations", "keypoints", text))
    assert records[0]["annotations"][0]["keypoints"] == json.loads(text)


def test_a_huge_file_or_a_device_is_not_read(coco_case, tmp_path):
    sparse_file(huge := str(tmp_path / "huge.json"), 10**11 + 1)
    assert_refused("huge.json is larger than", DatasetCatalog.get, huge)
    assert_refused("huge.json is larger than", evaluate_coco_results, coco_case(), huge)
    assert_refused("is a device", load_coco_json, "/dev/zero", "")


@pytest.mark.parametrize("chunk", [1, 2, 7, 1000])
def test_brackets_and_escapes_in_strings_are_no_nesting(monkeypatch, chunk):
    monkeypatch.setattr(limits, "_CHUNK", chunk)
    rng, value = random.Random(chunk), 0
    for _ in range(100):
        noise = "".join(rng.choices('[]{}"\\é', k=6))
        value = rng.choice([[noise, value], {noise: value}])
    limits.check_json_depth("a.json", json.dumps(value, ensure_ascii=False))
    assert_refused("100 levels", limits.check_json_depth, "a.json", json.dumps([value]))


@pytest.fixture
def voc_with(tmp_path):
    """A split file of one image, whose object has the XML `name`."""

    def write(name, entities=""):
        (tmp_path / "Annotations").mkdir()
        (tmp_path / "Annotations/a.xml").write_text(
            f"<!DOCTYPE annotation [{entities}]><annotation>{OBJECT.format(name, BOX)}</annotation>"
        )
        (tmp_path / "train.txt").write_text("a\n")
        return str(tmp_path / "train.txt")

    return write


NESTED_ENTITIES = f'<!ENTITY e0 "{"x" * 1000}">' + "".join(
    f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10)
)


@pytest.mark.parametrize(
    ("name", "entities", "cause"),
    [
        ("<a>" * 5000 + "</a>" * 5000, "", "more than 100 levels"),
        ("&e10;", NESTED_ENTITIES, "entities"),
        ("&e;" * 50, f'<!ENTITY e "{"x" * 400_000}">', "entities that expand"),
    ],
    ids=["depth", "nested entities", "a long entity"],
)
def test_xml_file_past_a_limit(voc_with, name, entities, cause):
    assert_refused(rf"a\.xml .*{cause}", DatasetCatalog.get, voc_with(name, entities))


def test_a_small_entity_is_expanded(voc_with):
    DatasetCatalog.get(split := voc_with("&pet;", '<!ENTITY pet "cat">'))
    assert MetadataCatalog.get(split).thing_classes == ["cat"]


@pytest.mark.parametrize("huge", ["data.yaml", "train.txt", "labels/a.txt", "annotations/b.json"])
def test_huge_yolo_and_labelme_files(tmp_path, huge):
    exports.save(tmp_path / "images/a.jpg")
    write = exports.labelme if huge.endswith("json") else exports.yolo
    path = write(tmp_path, [("a.jpg", (64, 48), [{"name": "nut", "box": [1, 1, 5, 5]}])])
    DatasetCatalog.resolve(path)
    sparse_file(tmp_path / huge, 10**9)
    assert_refused(f"{huge} is larger than", DatasetCatalog.get, path)


def test_huge_or_wrong_voc_files(voc_with, tmp_path):
    split = voc_with("cat")
    sparse_file(tmp_path / "Annotations/a.xml", 10**11)
    assert_refused("a.xml is larger than 16,000,000 bytes", DatasetCatalog.get, split)
    Path(split).write_text("\n".join(map(str, range(100_000))))
    assert_refused("995 more .the search stopped there", DatasetCatalog.get, split)
    sparse_file(split, 10**11)
    assert_refused("train.txt is larger than 256,000,000 bytes", DatasetCatalog.get, split)
