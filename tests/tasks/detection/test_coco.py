import json
import os
import random
from pathlib import Path

import pytest
from PIL import Image

from engine.data import DatasetCatalog, MetadataCatalog
from engine.tasks.detection import (
    BoxMode,
    evaluate_coco_results,
    load_coco_json,
    register_coco_instances,
)
from engine.tasks.detection.catalog import read_annotations
from engine.utils import InputError

CASES = sorted((Path(__file__).parent / "coco_cases").glob("*.json"))
GOOD = [path.stem for path in CASES if not path.stem.startswith("bad_")]
OBJECTS = [
    ("a.jpg", "bolt", [4, 4, 20, 10]),
    ("a.jpg", "nut", [30, 20, 12, 12]),
    ("b.jpg", "bolt", [10, 8, 30, 16]),
]


def objects_of(name):
    records = DatasetCatalog.get(name)
    classes = MetadataCatalog.get(name).thing_classes
    assert all(
        os.path.isfile(r["file_name"]) and (r["width"], r["height"]) == (64, 48) for r in records
    )
    return [
        (os.path.basename(r["file_name"]), classes[one["category_id"]], one["bbox"])
        for r in records
        for one in r["annotations"]
    ]


def changing(section, index, **fields):
    return lambda content: content[section][index].update(fields)


@pytest.mark.parametrize("case", GOOD)
def test_export_loads_as_the_same_objects_and_perfect_results_score_100(coco_case, case, tmp_path):
    path = coco_case(case)
    assert objects_of(path) == OBJECTS
    annotations = json.loads(Path(path).read_text("utf-8-sig"))["annotations"]
    results = tmp_path / "results.json"
    results.write_text(json.dumps([entry | {"score": 0.9} for entry in annotations]), "utf-8-sig")
    assert evaluate_coco_results(path, results)["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    "edit",
    [
        changing("annotations", 0, bbox=["4", "4.0", "20", "10"]),
        changing("annotations", 0, bbox=[24, 14, -20, -10]),
        changing("annotations", 0, bbox=None, segmentation=[4, 4, 24, 4, 24, 14]),
        changing("annotations", 0, bbox=[], segmentation=[[4, 4], [24, 4], [24, 14]]),
        changing("annotations", 0, category_id="1", iscrowd="0", segmentation=[[]]),
        changing("categories", 0, name=" bolt "),
        changing("images", 0, id="1", width="64", height=48.0),
        changing("images", 0, file_name="A.JPG", width=0),
        changing("images", 0, file_name="/data/upload/3/%61.jpg"),
        lambda content: content["images"].reverse(),
        lambda content: content["images"].append(content["images"][0]),
        lambda content: content["categories"].insert(0, {"id": 0, "name": "bolt"}),
    ],
)
def test_other_spellings_of_the_same_file(coco_case, edit):
    path = coco_case(edit=edit)
    assert objects_of(path) == OBJECTS
    assert MetadataCatalog.get(path).thing_dataset_id_to_contiguous_id == {1: 0, 2: 1}


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("bad_no_categories", None, "lists no categories"),
        ("bad_rotated_boxes", None, r"annotations\[0\] \(id 1\).*Rotated boxes"),
        ("bad_unknown_image", None, r"annotations\[2\] \(id 3\).*image_id 9 is not among"),
        ("clean", changing("annotations", 1, category_id=7), r"\[1\].*category_id 7 is not among"),
        ("clean", changing("annotations", 1, bbox=[1, 2, float("nan"), 4]), r"\[1\].*finite"),
        ("clean", changing("annotations", 1, bbox=None), r"\[1\].*neither a bbox nor"),
        ("clean", changing("annotations", 1, image_id=[1]), r"\[1\].*Use a number or a string"),
        (
            "clean",
            changing("annotations", 1, segmentation={"size": [64, 48], "counts": "0"}),
            "size",
        ),
        (
            "clean",
            changing("annotations", 1, segmentation={"size": [48, 64], "counts": [9]}),
            "add up",
        ),
        ("clean", changing("annotations", 1, attributes={"rotation": 90}), "Rotated boxes"),
        ("clean", changing("images", 1, id=1), r"images\[1\].*b.jpg has the same id as a.jpg"),
        ("clean", changing("images", 1, file_name="other/a.jpg"), "both a.jpg and other/a.jpg"),
        ("clean", changing("categories", 1, id=1), "nut has the same id as bolt"),
        ("clean", lambda content: content["annotations"].append(None), r"annotations\[3\]"),
    ],
)
def test_bad_file_is_refused_naming_the_entry_and_the_cause(coco_case, case, edit, message):
    with pytest.raises(InputError, match=f"{case}.json.*{message}"):
        DatasetCatalog.get(coco_case(case, edit))


def test_truncated_file_is_refused_with_the_place(coco_case):
    path = Path(coco_case())
    path.write_text(path.read_text()[:100])
    with pytest.raises(InputError, match=r"clean.json, line \d+, column \d+"):
        DatasetCatalog.get(str(path))


def test_repairs_are_logged_once_with_counts_and_a_clean_file_logs_nothing(
    coco_case, warnings_logged
):
    for case in ("clean", "categories_repeated", "categories_repeated", "box_of_zero_size"):
        DatasetCatalog.get(coco_case(case))
    assert [line.rpartition(".json: ")[2] for line in warnings_logged] == [
        "repeated categories dropped: 4.",
        "boxes of zero size dropped: 1.",
    ]


@pytest.mark.parametrize(
    ("labels", "images"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("result.json", "images"),
        ("labels.json", "data"),
    ],
)
def test_images_are_found_in_the_usual_layouts(coco_case, tmp_path, labels, images):
    root, source = tmp_path / "export", coco_case()
    for folder in (images, "annotations", "train2017"):
        (root / folder).mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(root / "train2017/a.jpg")
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).rename(root / images / name)
    os.rename(source, root / labels)
    assert DatasetCatalog.get(str(root / labels))[0]["file_name"] == str(root / images / "a.jpg")


def test_label_studios_size_of_a_rotated_photo_is_not_believed(coco_case, tmp_path):
    def edit(content):
        content["info"] = {"contributor": "Label Studio"}
        content["images"][0].update(width=48, height=64)

    path, exif = Path(coco_case(edit=edit)), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (48, 64)).save(tmp_path / "a.jpg", exif=exif)
    assert objects_of(str(path)) == OBJECTS
    polygon = '"segmentation": [[1, 1, 9, 1, 9, 9]], "bbox"'
    path.write_text(path.read_text().replace('"bbox"', polygon))
    with pytest.raises(InputError, match="stretched its polygons"):
        DatasetCatalog.get(str(path))


def test_detectron2s_functions(coco_case, tmp_path):
    path = coco_case("sparse_category_ids", changing("annotations", 0, worn=True))
    first = load_coco_json(path, tmp_path, extra_annotation_keys=["worn"])[0]["annotations"][0]
    assert (first["category_id"], first["worn"], first["bbox_mode"]) == (90, True, BoxMode.XYWH_ABS)
    register_coco_instances(name := f"parts in {tmp_path}", {"origin": "lab"}, path, tmp_path)
    assert objects_of(name) == OBJECTS
    metadata = MetadataCatalog.get(name)
    assert (metadata.thing_classes, metadata.origin) == (["nut", "bolt"], "lab")
    assert metadata.thing_dataset_id_to_contiguous_id == {7: 0, 90: 1}


def test_dicts_of_ones_own_are_drawn_alike_each_time_and_need_distinct_ids():
    def register(name, ids):
        DatasetCatalog.register(name, lambda: [{"file_name": "a", "image_id": i} for i in ids()])
        MetadataCatalog.get(name).thing_classes = ["bolt"]
        return lambda: list(read_annotations(name).records)

    drawn = register("drawn_split", lambda: random.sample(range(1000), 5))
    assert drawn() == drawn()
    with pytest.raises(InputError, match="Samples 0 and 2 of repeated_ids have the image_id 4"):
        register("repeated_ids", lambda: [4, 5, 4])()
