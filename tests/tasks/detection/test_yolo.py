import pytest
from PIL import Image

from engine.data import DatasetCatalog, MetadataCatalog, build_test_loader, build_train_loader
from engine.data.summaries import recording_summaries
from engine.defaults import DefaultTrainer
from engine.hooks import ValidationLoss
from engine.tasks.detection import build_detection_test_loader
from engine.tasks.detection.catalog import read_test_annotations
from engine.utils import InputError
from tests.tasks.detection.exports import objects_in, save

ROW, BOX = "1 0.5 0.5 0.25 0.5\n", [24, 12, 40, 36]
NAMES = "\nnames: [bolt, nut]"
SPLITS = "train: images/train\nval: images/val"
TRAIN, VAL = [("a.jpg", "nut", BOX)], [("b.jpg", "nut", BOX)]


def write(root, files):
    for name, content in files.items():
        save(root / name, content)


def pairs(images="images/{}", labels="labels/{}", val="val"):
    """An image and its label file for each of two splits."""
    files = {}
    for split, stem in (("train", "a"), (val, "b")):
        files |= {
            f"{images.format(split)}/{stem}.jpg": "",
            f"{labels.format(split)}/{stem}.txt": ROW,
        }
    return files


@pytest.fixture
def data_yaml(tmp_path):
    def make(text=SPLITS + NAMES, row=ROW):
        write(tmp_path, pairs() | {"labels/train/a.txt": row})
        return save(tmp_path / "data.yaml", text)

    return make


LAYOUTS = {
    "Ultralytics": pairs()
    | {"data.yaml": f"path: ../datasets/x\n{SPLITS}\ntest: # none\nnames:\n  1: nut\n  0: bolt"},
    "path": {"x.YML": f"path: sets/x\n{SPLITS}{NAMES}"}
    | pairs("sets/x/images/{}", "sets/x/labels/{}"),
    "Roboflow": pairs("{}/images", "{}/labels", "valid")
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\nnc: 2{NAMES}"},
    "Roboflow beside another": pairs("{}/images", "{}/labels", "valid")
    | {"../train/images/other.jpg": ""}
    | {"data.yaml": f"train: ../train/images\nvalid: ../valid/images\nroboflow: {{v: 1}}{NAMES}"},
    "Roboflow without its key, beside another": pairs("{}/images", "{}/labels", "valid")
    | {"../train/images/other.jpg": "", "../train/labels/other.txt": ROW}
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images{NAMES}"},
    "data.yaml in a folder of its own": pairs("../{}/images", "../{}/labels", "valid")
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images{NAMES}"},
    "another machine": pairs("{}/images", "{}/labels")
    | {"data.yaml": f'train: /content/x/train/images/\nval: "C:\\x\\val\\images"{NAMES}'},
    "lists of places": pairs()
    | {"data.yaml": f"train: [images/train]\nval:\n- lists/val.TXT{NAMES}"}
    | {"lists/val.TXT": "\ufeff\r\n.\\images\\val\\B.JPG \r\n\r\n"},
    "CVAT": pairs(val="Validation")
    | {"data.yaml": f"Train: Train.txt\nValidation: Validation.txt\npath: .{NAMES}"}
    | {"Train.txt": "data/images/train/a.jpg", "Validation.txt": "data/images/Validation/b.jpg"},
    "CVAT's Darknet": pairs("obj_{}_data", "obj_{}_data", "valid")
    | {"obj.data": "classes = 2\ntrain = data/t.txt\nvalid = data/v.txt\nnames = data/obj.names"}
    | {"t.txt": "data/obj_train_data/a.jpg", "v.txt": "data/obj_valid_data/b.jpg"}
    | {"obj.names": "bolt\nnut\n"},
    "Windows": pairs("Images/{}", "Labels/{}")
    | {
        "data.yaml": "\ufefftrain:\tImages\\train\r\n\r\nval: Images\\val\r\nnames:\n\t- x\n\t- nut"
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, tmp_path, warnings_logged):
    write(tmp_path / "set", LAYOUTS[layout])
    (name,) = (n for n in LAYOUTS[layout] if n.lower().endswith(("yaml", "yml", ".data")))
    path = tmp_path / "set" / name
    assert (objects_in(path), objects_in(path, read_test_annotations)) == (TRAIN, VAL)
    assert not warnings_logged


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg": "", "a.txt": ROW, "classes.txt": "\ufeffbolt\r\nnut\r\n"},
        {"images/a.jpg": "", "labels/A.TXT": ROW, "labels/classes.txt": "bolt\nnut"},
        {"a.jpg": "", "a.txt": ROW, "_darknet.labels": "bolt\nnut", "old/z.jpg": ""},
        {"images/a.jpg": "", "labels/a.txt": ROW, "classes.txt": "nut\nbolt"}
        | {"notes.json": {"categories": [{"id": 1, "name": "nut"}, {"id": 0, "name": "bolt"}]}},
        pairs() | {"data.yaml": SPLITS + NAMES},
    ],
    ids=["labelImg", "labelImg's save folder", "Roboflow", "Label Studio", "data.yaml"],
)
def test_folder(files, tmp_path):
    write(tmp_path, files)
    assert objects_in(tmp_path) == TRAIN


@pytest.mark.parametrize(
    ("row", "settings", "warning"),
    [
        ("\ufeff\r\n 1.0\t5e-1  .5\t0.25 0.5 \r\n\r\n", "", None),
        ("1 0.375 0.25 0.625 0.25 0.625 0.75 0.375 0.75", "", None),
        ("1 0.5 0.25 0.625 0.5 0.5 0.75 0.375 0.5", "", "rotated boxes read as masks"),
        ("1 0.5 0.5 0.25 0.5 0.1 0.2 0.3 0.4", "kpt_shape: [2, 2]", "keypoints"),
        ("1 0.5 0.5 0.25 0.5 0.1 0.2 1 0.3 0.4 0", "kpt_shape: [2, 3]", "keypoints"),
        ("1 0.5 0.5 0.25 0.5 0.1 0.2 2 0 0 0", "", "keypoints"),
    ],
)
def test_row(data_yaml, row, settings, warning, warnings_logged):
    assert objects_in(data_yaml(f"{SPLITS}{NAMES}\n{settings}", row)) == TRAIN
    assert [warning in line for line in warnings_logged] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "row", "message"),
    [
        (SPLITS + NAMES, ROW + "1 0.5 0.5 0.2 0.2 0.93", "a.txt, line 2: .*5 numbers.*confidence"),
        (SPLITS + NAMES, "1 32 24 16 24", "coordinate 32.*fractions"),
        (SPLITS + NAMES, "2 0.5 0.5 0.2 0.2", "class is 2.*numbered 0 to 1"),
        (SPLITS + NAMES, "0.5 0.5 0.5 0.2 0.2", "class is 0.5"),
        (SPLITS + NAMES, "nut 0,5 0,5 0,2 0,2", "finite numbers"),
        (f"{SPLITS}{NAMES}\nkpt_shape: [2, 3]", "1 .5 .5 .2 .2 .1 .1", "kpt_shape make 10"),
        (f"{SPLITS}{NAMES}\nkpt_shape: 17", ROW, "kpt_shape is"),
        (f"{SPLITS}{NAMES}\nnc: 3", ROW, "counts 3 classes but names 2"),
        (f"{SPLITS}\nnames: {{bolt: 0}}", ROW, "a name and a number"),
        (f"{SPLITS}\nnames: [[bolt]]", ROW, "a name and a number"),
        (f"{SPLITS}\nnames: [bolt", ROW, "line 3: this is not valid YAML"),
        (f"{SPLITS}\nnames: {'[' * 5000}", ROW, "nested more than"),
        (f"{SPLITS}{NAMES}\nx: !!python/object/apply:os.getcwd []", ROW, "is not allowed"),
        ("val: images/val" + NAMES, ROW, "no train split; its keys are val, names"),
        ("train: gone/images" + NAMES, ROW, "names gone/images, which is not in"),
        ("train: labels" + NAMES, ROW, "has no images"),
        ("train: {a: b}" + NAMES, ROW, "in place of a path"),
        (SPLITS, ROW, "exists, but it is none of these.*data.yaml or obj.data with names"),
    ],
    ids=lambda value: value[-25:],
)
def test_bad_input(data_yaml, text, row, message):
    with pytest.raises(InputError, match=message):
        objects_in(data_yaml(text, row))


def test_names_stay_text_and_the_download_is_not_run(data_yaml, tmp_path):
    script = f"download: |\n  open('{tmp_path}/ran', 'w')"
    objects_in(path := data_yaml(f"{SPLITS}\nnames: {{0: no, 1: 007, 5: 1.10}}\n{script}"))
    metadata = MetadataCatalog.get(path)
    assert metadata.thing_classes == ["no", "007", "1.10"]
    assert metadata.thing_dataset_id_to_contiguous_id == {0: 0, 1: 1, 5: 2}
    assert not (tmp_path / "ran").exists()


def test_images_without_labels_and_labels_without_images(data_yaml, tmp_path, warnings_logged):
    path = data_yaml()
    write(tmp_path / "images/train", {"empty.jpg": "", "none.PNG": ""})
    write(tmp_path / "labels/train", {"empty.txt": "\n", "gone.txt": ROW, "classes.txt": "bolt"})
    assert [len(r["annotations"]) for r in DatasetCatalog.get(f"{path}:train")] == [1, 0, 0]
    (line,) = warnings_logged
    assert "no objects: 1; label files without an image skipped: 1" in line
    (tmp_path / "labels/val/b.txt").rename(tmp_path / "labels/val/1f-b.txt")
    with pytest.raises(InputError, match=r"looked in \S+/labels/val and \S+/images/val.*1f-b.txt"):
        DatasetCatalog.get(f"{path}:val")


def test_boxes_fit_a_photo_with_an_exif_rotation(data_yaml, tmp_path, tiny_cfg):
    path, photo, exif = (
        data_yaml(row="0 0.25 0.125 0.25 0.125"),
        Image.new("L", (64, 48)),
        Image.Exif(),
    )
    photo.paste(255, (8, 3, 24, 9))
    exif[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "images/train/a.jpg", exif=exif)
    cfg = tiny_cfg("INPUT.MIN_SIZE_TEST", 0, kind="FCOS")
    ((sample,),) = build_detection_test_loader(cfg, f"{path}:train")
    left, top, right, bottom = sample["target"]["boxes"][0].int().tolist()
    assert sample["image"][:, top:bottom, left:right].float().mean() > 240


def test_one_name_gives_each_part_of_a_trainer_its_split(data_yaml, tmp_path, tiny_cfg):
    path = data_yaml(f"{SPLITS}\ntest: images/test{NAMES}")
    write(tmp_path, {"images/val/c.jpg": "", "images/test/d.jpg": "", "labels/test/d.txt": ROW})
    cfg = tiny_cfg("DATASETS.TRAIN", [path], "DATASETS.TEST", [path, f"{path}:test"], kind="FCOS")
    cfg.merge_from_list(["OUTPUT_DIR", str(tmp_path / "run"), "SOLVER.MAX_ITER", 1])
    cfg.DATALOADER.NUM_WORKERS = 0

    def ids(batches):
        return [sample["image_id"] for batch in batches for sample in batch]

    trainer = DefaultTrainer(cfg)
    with recording_summaries() as loaded:
        trainer.build_loader_for(cfg, trainer.build_model(cfg))
    assert loaded[path].size == trainer.state_dict()["training_data"]["samples"] == 1
    trainer.register_hooks([validation := ValidationLoss(path, period=1)])
    assert list(trainer.train()) == [path, f"{path}:test"]
    val = ["images/val/b.jpg", "images/val/c.jpg"]
    assert ids(validation._loader) == ids(build_test_loader(cfg, path, collate_fn=list)) == val
    assert ids(trainer.build_test_loader(cfg, f"{path}:test")) == ["images/test/d.jpg"]
    for loader in (trainer.build_train_loader(cfg), build_train_loader(cfg, collate_fn=list)):
        assert ids([next(iter(loader))]) == ["images/train/a.jpg"] * 2


def test_the_catalog_alone_says_which_split_it_gives(data_yaml, warnings_logged):
    assert DatasetCatalog.get(data_yaml())[0]["image_id"] == "images/train/a.jpg"
    assert "gives the train split" in warnings_logged[0]


@pytest.mark.parametrize(("listed", "warnings"), [("nut\nbolt", 1), ("bolt", 0), ("x\nnut", 0)])
def test_another_numbering_beside_the_labels(
    data_yaml, tmp_path, warnings_logged, listed, warnings
):
    save(tmp_path / "labels/train/classes.txt", listed)
    assert objects_in(data_yaml()) == TRAIN
    assert ["numbers the classes" in line for line in warnings_logged] == [True] * warnings


@pytest.mark.parametrize("names", ["bolt, nut", "\n  0:bolt\n  1:nut"])
def test_mistyped_names_are_not_taken_for_a_file(data_yaml, names):
    with pytest.raises(InputError, match=r"write them as names: \[cat, dog\]"):
        objects_in(data_yaml(f"{SPLITS}\nnames: {names}"))
