import pytest
from PIL import Image

from engine.data import DatasetCatalog, MetadataCatalog
from engine.tasks.detection import register_pascal_voc
from engine.utils import InputError

SIZE = "<size><width>64</width><height>48</height></size>"


def voc_object(name, x0, y0, x1, y1, more=""):
    box = f"<xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


@pytest.fixture
def voc(tmp_path):
    def write(body, lines="a 1\nempty\n", encoding="utf-8", head=""):
        for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in (("a 1", body), ("empty", SIZE)):
            Image.new("RGB", (64, 48)).save(tmp_path / f"JPEGImages/{name}.JPG")
            text = f"{head}<annotation><filename>old.jpg</filename>{content}</annotation>"
            (tmp_path / f"Annotations/{name}.xml").write_text(text, encoding)
        (tmp_path / "ImageSets/Main/train.txt").write_bytes(lines.encode("utf-8-sig"))
        return str(tmp_path / "ImageSets/Main/train.txt")

    return write


@pytest.mark.parametrize(
    "saved_as",
    [
        {},
        {"lines": "a 1  1\r\n\r\nempty -1\r\na 1"},
        {"lines": "C:\\data\\JPEGImages\\a 1.JPG\n./empty.xml"},
        {"encoding": "utf-16", "head": '<?xml version="1.0" encoding="utf-8"?>'},
        {"encoding": "latin-1", "head": '<?xml version="1.0" encoding="ISO-8859-1"?>'},
        {"encoding": "utf-8-sig", "head": '\n<?xml version="1.0"?>'},
    ],
)
def test_decimals_no_objects_and_any_way_of_saving(voc, tmp_path, saved_as):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    body = voc_object(" écrou ", 5.5, 3, "20.25", 30, part) + voc_object("007", 30, 20, 11, 1)
    path = voc(body + voc_object("007", 4, 4, 4, 4), **saved_as)
    first, empty = DatasetCatalog.get(path)
    assert MetadataCatalog.get(path).thing_classes == ["007", "écrou"]
    assert [
        (one["category_id"], one["bbox"], one["difficult"]) for one in first["annotations"]
    ] == [
        (1, [4.5, 2, 20.25, 30], 1),
        (0, [10, 0, 30, 20], 0),
    ]
    assert first["file_name"] == str(tmp_path / "JPEGImages/a 1.JPG")
    assert (first["image_id"], first["width"], first["height"]) == ("a 1", 64, 48)
    assert (empty["image_id"], empty["annotations"]) == ("empty", [])


@pytest.mark.parametrize(
    ("body", "lines", "message"),
    [
        (voc_object("nut", "3,5", 1, 9, 9), "a 1", r"a 1.xml, object 1: .*'3,5'"),
        ("<object><name>nut</name></object>", "a 1", r"a 1.xml, object 1: .*<bndbox>"),
        ("<object><name>nut</name><robndbox/></object>", "a 1", "object 1: its box is rotated"),
        ("<object>", "a 1", "a 1.xml is not valid XML.*line 1"),
        (SIZE, "a 1\ngone", "no XML file.*gone"),
        (SIZE, "\n", "lists no images"),
    ],
)
def test_bad_files_are_refused(voc, body, lines, message):
    with pytest.raises(InputError, match=message):
        DatasetCatalog.get(voc(body, lines))


def test_registered_class_names_fix_the_order_and_catch_a_typo(voc, tmp_path):
    voc(voc_object("bolt", 1, 1, 9, 9))
    register_pascal_voc(name := f"voc in {tmp_path}", tmp_path, "train", 2007, ["nut", "bolt"])
    assert DatasetCatalog.get(name)[0]["annotations"][0]["category_id"] == 1
    voc(voc_object("blot", 1, 1, 9, 9))
    with pytest.raises(InputError, match=r"a 1.xml has a 'blot'.*Did you mean bolt"):
        DatasetCatalog.get(name)


def test_bccd_has_its_published_boxes_less_the_two_of_zero_size(real_data):
    splits = [real_data("bccd") / f"ImageSets/Main/{split}.txt" for split in ("trainval", "test")]
    records = [record for split in splits for record in DatasetCatalog.get(str(split))]
    assert (len(records), sum(len(record["annotations"]) for record in records)) == (364, 4886)
