"""A small COCO folder and small configs for Detectron2's own scripts, and runs of those scripts."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw

from tests.runs import PYTHONPATH, ROOT

SCRIPTS = Path(os.environ.get("HOOKLINE_DATASETS", "unset"), "detectron2_scripts")
RUNNER = ROOT / "tools/run_detectron2.py"
ITERATIONS = 12
needs_scripts = pytest.mark.skipif(
    not SCRIPTS.is_dir(),
    reason="needs Detectron2's scripts in $HOOKLINE_DATASETS/detectron2_scripts",
)

_ZOO = {
    "mask": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x",
    "keypoint": "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x",
    "pointrend": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x",
}

_YAML = """
SEED: 7
MODEL:
  DEVICE: cpu
  WEIGHTS: ""
  PIXEL_STD: [57.0, 57.0, 57.0]
  BACKBONE: {FREEZE_AT: 1}
  RESNETS: {STEM_OUT_CHANNELS: 4, WIDTH_PER_GROUP: 2, RES2_OUT_CHANNELS: 8, NORM: BN}
  FPN: {OUT_CHANNELS: 8}
  RPN: {PRE_NMS_TOPK_TRAIN: 40, PRE_NMS_TOPK_TEST: 20, BATCH_SIZE_PER_IMAGE: 16}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 8, SCORE_THRESH_TEST: 0.0}
  ROI_BOX_HEAD: {FC_DIM: 16}
  ROI_MASK_HEAD: {NUM_CONV: 1, CONV_DIM: 8}
  ROI_KEYPOINT_HEAD: {CONV_DIMS: [8]}
  RETINANET: {NUM_CONVS: 1, SCORE_THRESH_TEST: 0.0, TOPK_CANDIDATES_TEST: 10}
INPUT: {MIN_SIZE_TRAIN: [40, 48], MAX_SIZE_TRAIN: 64, MIN_SIZE_TEST: 48, MAX_SIZE_TEST: 64}
DATALOADER: {NUM_WORKERS: 1}
SOLVER: {IMS_PER_BATCH: 4, BASE_LR: 0.01, WARMUP_ITERS: 3, STEPS: [9], CHECKPOINT_PERIOD: 4}
TEST: {DETECTIONS_PER_IMAGE: 3, EVAL_PERIOD: 8}
"""

_POINTREND = """
INPUT: {MASK_FORMAT: bitmask}
MODEL:
  ROI_BOX_HEAD: {TRAIN_ON_PRED_BOXES: true}
  ROI_MASK_HEAD: {NAME: PointRendMaskHead, FC_DIM: 16, POOLER_TYPE: "", POINT_HEAD_ON: true}
  POINT_HEAD: {FC_DIM: 8, NUM_FC: 1, TRAIN_NUM_POINTS: 16, SUBDIVISION_STEPS: 2}
"""

_LAZY = """
from detectron2.config import LazyCall
from detectron2.layers import ShapeSpec
from detectron2.model_zoo import get_config
from detectron2.modeling.backbone.resnet import BottleneckBlock, ResNet
from fvcore.common.param_scheduler import CosineParamScheduler

_zoo = get_config("{zoo}.py")
model, dataloader, optimizer, train = _zoo.model, _zoo.dataloader, _zoo.optimizer, _zoo.train
lr_multiplier = LazyCall(CosineParamScheduler)(start_value=1.0, end_value=0.1)
optimizer.lr = 0.01
train.update(device="cpu", init_checkpoint="", max_iter={iterations}, eval_period=8, seed=7)
train.checkpointer.period = 4
dataloader.train.update(total_batch_size=4, num_workers=1)
dataloader.test.num_workers = 0
for _loader in (dataloader.train, dataloader.test):
    _loader.dataset.names = "{dataset}"
    _loader.mapper.augmentations[0].update(short_edge_length=(48, 48), max_size=64)
model.pixel_std = [57.0] * 3
model.backbone.out_channels = 8
model.backbone.bottom_up.stem.update(norm="BN", out_channels=4)
_sizes = dict(num_blocks=1, stride_per_block=[2], bottleneck_channels=2, norm="BN")
model.backbone.bottom_up.stages = [
    LazyCall(ResNet.make_stage)(
        block_class=BottleneckBlock, in_channels=_size, out_channels=2 * _size, **_sizes
    )
    for _size in (4, 8, 16, 32)
]
model.backbone.bottom_up.stages[0].stride_per_block = [1]
if "roi_heads" in model:
    _heads = model.roi_heads
    model.proposal_generator.update(pre_nms_topk=(40, 20), batch_size_per_image=16)
    model.proposal_generator.head.in_channels = 8
    _heads.batch_size_per_image = 8
    _heads.box_head.fc_dims = [16]
    _heads.box_predictor.input_shape = ShapeSpec(channels=16)
    _heads.box_predictor.update(test_score_thresh=0.0, test_topk_per_image=3)
    for _name in {{"box_head", "mask_head", "keypoint_head"}} & {{*_heads}}:
        _side = 7 if _name == "box_head" else 14
        _heads[_name].input_shape = ShapeSpec(channels=8, height=_side, width=_side)
        _heads[_name].conv_dims = [8]
else:
    model.backbone.top_block.in_channels = 64
    model.head.input_shape = [ShapeSpec(channels=8)] * 5
    model.head.conv_dims = [8]
"""


def write_project(folder):
    """Writes the data under the names of COCO's 100-image subsets, and each config in two forms."""
    from detectron2 import model_zoo

    _write_coco(folder / "coco")
    for name, zoo in _ZOO.items():
        dataset = "keypoints_coco_2017_val_100" if name == "keypoint" else "coco_2017_val_100"
        config = yaml.safe_load(_YAML)
        config["_BASE_"] = model_zoo.get_config_file(f"{zoo}.yaml")
        config["DATASETS"] = {"TRAIN": [dataset], "TEST": [dataset]}
        config["SOLVER"]["MAX_ITER"] = ITERATIONS
        (folder / f"{name}.yaml").write_text(yaml.dump(config))
        lazy = _LAZY.format(zoo=zoo, dataset=dataset, iterations=ITERATIONS)
        (folder / f"{name}.py").write_text(lazy)
    (folder / "pointrend.yaml").write_text(f"_BASE_: mask.yaml{_POINTREND}")
    return folder


def _write_coco(folder):
    from detectron2.data.datasets import builtin_meta as meta

    random = np.random.default_rng(0)
    (folder / "val2017").mkdir(parents=True)
    (folder / "annotations").mkdir()
    images, objects = [], []
    for number in range(1, 11):
        width, height = (64, 48) if number % 3 else (48, 64)
        image = Image.fromarray(random.integers(0, 99, (height, width, 3), dtype=np.uint8))
        x, y, w, h = (*random.integers(0, 16, 2).tolist(), *random.integers(16, 30, 2).tolist())
        triangle = [x, y, x + w, y, x, y + h]
        ImageDraw.Draw(image).polygon(triangle, fill="white")
        image.save(folder / f"val2017/{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": width, "height": height}
        )
        points = [(x + k * w // 17, y + k * h // 17, 2) for k in range(17)]
        objects.append(
            {"id": number, "image_id": number, "category_id": 1, "iscrowd": 0, "area": w * h / 2}
            | {"bbox": [x, y, w, h], "segmentation": [triangle]}
            | {"keypoints": [*np.ravel(points).tolist()], "num_keypoints": 17}
        )
    things = [{"id": c["id"], "name": c["name"]} for c in meta.COCO_CATEGORIES if c["isthing"]]
    person = [{"id": 1, "name": "person", "keypoints": meta.COCO_PERSON_KEYPOINT_NAMES}]
    for name, categories in (("instances", things), ("person_keypoints", person)):
        content = {"info": {}, "images": images, "annotations": objects, "categories": categories}
        (folder / f"annotations/{name}_val2017_100.json").write_text(json.dumps(content))


class ScriptRun:
    """Launches of one script with one config and one run folder."""

    def __init__(self, project, folder, script="train_net", config="mask"):
        self.project, self.folder = project, folder
        self._script = script if isinstance(script, Path) else SCRIPTS / f"{script}.py"
        self.is_lazy = script == "lazyconfig_train_net"
        name = f"{config}.{'py' if self.is_lazy else 'yaml'}"
        self._config = config if isinstance(config, Path) else project / name
        self.output = ""

    def overrides(self, **values):
        """Returns the words that set these keys, whose dots are written as two underscores."""
        pairs = [(key.replace("__", "."), value) for key, value in values.items()]
        if self.is_lazy:
            return [f"{key}={value}" for key, value in pairs]
        return [word for pair in pairs for word in pair]

    def run(self, *words, runner=(), expect=0):
        """`runner` has the runner's flags, or is None for Detectron2's own engine."""
        where = self.overrides(
            **{"train.output_dir" if self.is_lazy else "OUTPUT_DIR": self.folder}
        )
        command = [sys.executable, *([] if runner is None else [RUNNER, *runner]), self._script]
        command += ["--config-file", self._config, *words, *where]
        variables = {"DETECTRON2_DATASETS": str(self.project), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | variables | {"PYTHONPATH": PYTHONPATH},
            cwd=self.project,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.output = done.stdout
        assert done.returncode == expect, self.output[-6000:]
        return self

    def load(self, name="model_final.pth"):
        return torch.load(self.folder / name, weights_only=True)

    def copy(self, folder):
        """Returns the same script with a copy of the run folder."""
        other = copy.copy(self)
        other.folder = shutil.copytree(self.folder, folder)
        return other

    def metrics(self, name):
        """Returns the logged values of one metric, with their iterations."""
        records = map(json.loads, (self.folder / "metrics.json").read_text().splitlines())
        return [(record["iteration"], record[name]) for record in records if name in record]

    def starts(self):
        """Returns the first iteration of each launch."""
        lines = (self.folder / "launches.json").read_text().splitlines()
        return [json.loads(line)["iteration"] for line in lines]


def assert_same_weights(run, other):
    torch.testing.assert_close(run.load()["model"], other.load()["model"], rtol=0, atol=0)
