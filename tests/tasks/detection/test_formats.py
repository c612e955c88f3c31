"""Which format a path is taken for."""

import shutil

import pytest

from engine.data import DatasetCatalog
from engine.utils import InputError
from tests.tasks.detection import exports
from tests.tasks.detection.exports import objects_in, save

BOX = [4, 4, 24, 14]
IMAGES = [("a.jpg", (64, 48), [{"name": "nut", "box": BOX}])]


@pytest.mark.parametrize(
    ("labels", "images"), [(".", "."), ("Annotations", "images")], ids=["labelImg", "Label Studio"]
)
def test_folder_of_voc_files(tmp_path, labels, images):
    exports.voc(tmp_path, IMAGES)
    save(tmp_path / "set" / labels / "a.XML", (tmp_path / "Annotations/a.xml").read_text())
    save(tmp_path / "set" / images / "a.jpg")
    assert DatasetCatalog.get(str(tmp_path / "set"))[0]["annotations"][0]["bbox"] == BOX


def test_class_folders_stay_so_whatever_lies_among_the_images(tmp_path):
    exports.labelme(tmp_path / "set", IMAGES)
    save(tmp_path / "set/classes.txt", "cat\ndog")
    for name in ("cat", "dog"):
        save(tmp_path / f"set/{name}/a.jpg")
        shutil.copy(tmp_path / "set/annotations/a.json", tmp_path / "set" / name)
    shutil.rmtree(tmp_path / "set/annotations")
    path = str(tmp_path / "set")
    assert objects_in(path) == [("a.jpg", "nut", BOX)] * 2  # what a detector reads
    assert DatasetCatalog.get(path).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        (["a.jpg", "a.txt"], ".", "exists, but it is none of these.*class folders.*classes.txt"),
        (["a.csv"], "a.csv", "exists, but it is none of these.*LabelMe"),
        (["cat/a.jpg", "dog/a.jpg"], ".", "not a detection data set. Name a COCO"),
        (["images/train/a.jpg", "images/val/a.jpg", "classes.txt"], ".", r"splits \(train, val\)"),
        (["JPEGImages/a.jpg", "Annotations/a.xml", "ImageSets/a"], ".", "holds splits"),
        ([], "data.yaml:val", "no data at that path"),
    ],
)
def test_path_that_is_not_understood(tmp_path, files, name, message):
    for file in files:
        save(tmp_path / file, "<annotation></annotation>")
    with pytest.raises(InputError, match=message):
        objects_in(tmp_path / name)
