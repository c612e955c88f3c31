import json
import os
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from engine.config import get_cfg

CASES = Path(__file__).parent / "coco_cases"
TINY_DETECTOR = """
SEED: 3
MODEL:
  META_ARCHITECTURE: MaskRCNN
  DEVICE: cpu
  BACKBONE: {NAME: timm/test_resnet}
  FPN: {STRIDES: [4, 8], OUT_CHANNELS: 32}
  ANCHOR_GENERATOR: {SCALE: 4, RATIOS: [1.0]}
  RPN: {PRE_NMS_TOPK_TRAIN: 100, POST_NMS_TOPK_TRAIN: 40, POST_NMS_TOPK_TEST: 20}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 32}
  ROI_BOX_HEAD: {FC_DIM: 64}
  ROI_MASK_HEAD: {CONV_DIM: 16}
INPUT: {MIN_SIZE_TRAIN: [56, 64], MIN_SIZE_TEST: 64}
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 2
  BASE_LR: 0.004
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 5
"""


@pytest.fixture
def coco_case(tmp_path):
    """Copies a file of coco_cases, after `edit(content)` if given, to a folder with its images."""

    def copy(name="clean", edit=None):
        for image in "abc":
            Image.new("RGB", (64, 48), "grey").save(tmp_path / f"{image}.jpg")
        path = Path(shutil.copy(CASES / f"{name}.json", tmp_path))
        if edit:
            content = json.loads(path.read_text())
            edit(content)
            path.write_text(json.dumps(content))
        return str(path)

    return copy


@pytest.fixture(scope="session")
def write_shapes():
    """Draws red triangles and green diamonds, and returns the path of their COCO file."""

    def write(folder, images, seed=0, ids=(1, 2), empty=()):
        folder.mkdir(parents=True)
        rng = random.Random(seed)
        content = {"images": [], "annotations": []}
        content["categories"] = [
            {"id": ids[0], "name": "triangle"},
            {"id": ids[1], "name": "diamond"},
        ]
        for number in range(images):
            size = rng.choice([(128, 96), (96, 128)])
            image = Image.new("RGB", size, (rng.randrange(60),) * 3)
            for half in range(0 if number in empty else 2):
                side, kind = rng.randrange(30, 44), rng.randrange(2)
                along, across = 64 * half + rng.randrange(64 - side), rng.randrange(96 - side)
                x, y = (along, across) if size[0] > size[1] else (across, along)
                corners = [[(0.5, 0), (1, 1), (0, 1)], [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)]][
                    kind
                ]
                polygon = [value for u, v in corners for value in (x + u * side, y + v * side)]
                ImageDraw.Draw(image).polygon(polygon, ["red", "lime"][kind])
                entry = {"image_id": 100 + number, "category_id": ids[kind], "iscrowd": 0}
                entry |= {
                    "bbox": [x, y, side, side],
                    "segmentation": [polygon],
                    "area": side**2 / 2,
                }
                content["annotations"].append(entry | {"id": len(content["annotations"]) + 1})
            image.save(folder / f"{number}.png")
            entry = {"id": 100 + number, "file_name": f"{number}.png"}
            content["images"].append(entry | {"width": size[0], "height": size[1]})
        (folder / "labels.json").write_text(json.dumps(content))
        return str(folder / "labels.json")

    return write


@pytest.fixture(scope="session")
def tiny_cfg(tmp_path_factory):
    """Builds the config of a detector small enough to learn the shapes in seconds."""
    file = tmp_path_factory.mktemp("configs") / "detector.yaml"
    file.write_text(TINY_DETECTOR)

    def build(*overrides, kind="MaskRCNN"):
        cfg = get_cfg()
        cfg.merge_from_file(str(file))
        cfg.merge_from_list(["MODEL.META_ARCHITECTURE", kind, *overrides])
        return cfg

    return build


@pytest.fixture
def real_data():
    """The path of a data set under HOOKLINE_DATASETS."""

    def find(name):
        if not os.environ.get("HOOKLINE_DATASETS"):
            pytest.skip(f"set HOOKLINE_DATASETS to a folder that holds {name}")
        return Path(os.environ["HOOKLINE_DATASETS"]) / name

    return find


@pytest.fixture
def warnings_logged(monkeypatch):
    """The warnings about users' data, whatever earlier tests did to the loggers."""
    from engine.tasks.detection import annotations

    lines = []
    monkeypatch.setattr(annotations.logger, "warning", lines.append)
    return lines
