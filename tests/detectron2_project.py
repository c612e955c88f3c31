"""A small COCO folder and small configs for Detectron2's own scripts, and runs of those scripts."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from detectron2 import model_zoo
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES, COCO_PERSON_KEYPOINT_NAMES
from PIL import Image, ImageDraw

from tests.runs import PYTHONPATH, ROOT

SCRIPTS = Path(os.environ.get("HOOKLINE_DATASETS", "unset"), "detectron2_scripts")
RUNNER = ROOT / "tools/run_detectron2.py"
ITERATIONS = 12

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
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64, NORM: BN}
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
  ROI_MASK_HEAD: {NAME: PointRendMaskHead, FC_DIM: 16, POINT_HEAD_ON: true}
  POINT_HEAD: {FC_DIM: 8, NUM_FC: 1, TRAIN_NUM_POINTS: 16, SUBDIVISION_STEPS: 2}
"""

_LAZY = """
from detectron2.config import LazyCall
from detectron2.layers import ShapeSpec
from detectron2.model_zoo import get_config
from detectron2.modeling import ResNet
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
model.backbone.bottom_up.stem.norm = "BN"
model.backbone.bottom_up.stages = LazyCall(ResNet.make_default_stages)(depth=18, norm="BN")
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
    model.backbone.top_block.in_channels = 512
    model.head.input_shape = [ShapeSpec(channels=8)] * 5
    model.head.conv_dims = [8]
"""


def write_project(folder):
    """Writes the data under the names of COCO's 100-image subsets, and each config in two forms."""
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
        images.append(dict(id=number, file_name=f"{number}.png", width=width, height=height))
        points = [(x + k * w // 17, y + k * h // 17, 2) for k in range(17)]
        objects.append(
            dict(id=number, image_id=number, category_id=1, iscrowd=0, area=w * h / 2)
            | dict(bbox=[x, y, w, h], segmentation=[triangle])
            | dict(keypoints=[*np.ravel(points).tolist()], num_keypoints=17)
        )
    things = [dict(id=c["id"], name=c["name"]) for c in COCO_CATEGORIES if c["isthing"]]
    person = [dict(id=1, name="person", keypoints=COCO_PERSON_KEYPOINT_NAMES)]
    for name, categories in (("instances", things), ("person_keypoints", person)):
        content = dict(info={}, images=images, annotations=objects, categories=categories)
        (folder / f"annotations/{name}_val2017_100.json").write_text(json.dumps(content))


class ScriptRun:
    """Launches of one script with one config and one run folder."""

    def __init__(self, project, folder, script="train_net", config="mask"):
        self.project, self.folder = project, folder
        self._script = script if isinstance(script, Path) else SCRIPTS / f"{script}.py"
        self._is_lazy = script == "lazyconfig_train_net"
        self._config = project / f"{config}.{'py' if self._is_lazy else 'yaml'}"
        self._log = folder.with_suffix(".log")

    def start(self, *words, runner=()):
        """`runner` has the runner's flags, or is None for Detectron2's own engine."""
        where = [f"train.output_dir={self.folder}"] if self._is_lazy else ["OUTPUT_DIR", self.folder]
        command = [sys.executable, *([] if runner is None else [RUNNER, *runner]), self._script]
        command += ["--config-file", self._config, *words, *where]
        variables = {"DETECTRON2_DATASETS": str(self.project), "OMP_NUM_THREADS": "1"}
        with self._log.open("w") as log:
            return subprocess.Popen(
                list(map(str, command)),
                env=os.environ | variables | {"PYTHONPATH": PYTHONPATH},
                cwd=self.project,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def run(self, *words, runner=(), expect=0):
        with self.start(*words, runner=runner) as process:
            assert process.wait() == expect, self.output[-6000:]
        return self

    def stop_at(self, file, signal_number, *words, runner=()):
        """Sends a signal to the job's process group once `file` exists, and returns the exit code."""
        with self.start(*words, runner=runner) as process:
            while not (self.folder / file).exists():
                assert process.poll() is None, self.output[-6000:]
                time.sleep(0.01)
            os.killpg(process.pid, signal_number)
            code = process.wait()
        return 128 - code if code == -signal.SIGKILL else code

    @property
    def output(self):
        return self._log.read_text()

    def load(self, name="model_final.pth"):
        return torch.load(self.folder / name, weights_only=True)

    def metrics(self):
        """Returns what was logged by iteration, without the timings."""
        records = map(json.loads, (self.folder / "metrics.json").read_text().splitlines())
        timings = {"time", "data_time", "eta_seconds"}
        return [{k: v for k, v in record.items() if k not in timings} for record in records]
