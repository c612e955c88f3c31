"""The command, with a project that the tests write."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests.detectron2_project import RUNNER
from tests.runs import PYTHONPATH

SCRIPT = """
import os
import time

os.environ["DETECTRON2_DATASETS"] = "set_by_the_script"

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import MetadataCatalog, build_detection_train_loader
from detectron2.engine import DefaultTrainer, HookBase, default_argument_parser
from detectron2.engine import default_setup, hooks, launch
from detectron2.utils import comm

from engine.hooks import Model  # the project's own package


class Fault(HookBase):
    def before_step(self):
        fault, is_first = os.environ.get("FAULT"), self.trainer.start_iter == 0
        if fault and is_first and self.trainer.iter == 9 and not comm.is_main_process():
            time.sleep(999) if fault == "hang" else os._exit(3)


class Damage(HookBase):
    def after_step(self):
        if os.environ.get("DAMAGE") and self.trainer.iter == 7:
            del os.environ["DAMAGE"]
            next(self.trainer.model.parameters()).data.mul_(1e30)


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        return Model()

    @classmethod
    def build_train_loader(cls, cfg):
        samples = [{"x": n / 9, "width": 1, "height": 1} for n in range(9)]
        return build_detection_train_loader(samples, mapper=dict, total_batch_size=6)

    def build_hooks(self):
        built = super().build_hooks()
        if comm.is_main_process():  # some projects give rank 0 alone another checkpointer
            saved = {"optimizer": self.optimizer, "scheduler": self.scheduler}
            self.checkpointer = DetectionCheckpointer(self.model, self.cfg.OUTPUT_DIR, **saved)
            built[3] = hooks.PeriodicCheckpointer(self.checkpointer, 2)
        return built


def main(args):
    assert MetadataCatalog.get("coco_2017_val").image_root.startswith("set_by_the_script")
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.MAX_ITER", 12, "SOLVER.CHECKPOINT_PERIOD", 2, *args.opts])
    default_setup(cfg, args)
    if comm.get_world_size() > 1:
        assert torch.distributed.get_world_size(comm._LOCAL_PROCESS_GROUP) == args.num_gpus
        assert comm.get_local_rank() == comm.get_rank()
    trainer = Trainer(cfg)
    trainer.register_hooks([Fault(), Damage()])
    trainer.resume_or_load(args.resume)
    trainer.train()


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    launch(main, args.num_gpus, args=(args,))
"""

MODEL = """
import torch


class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(1, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))

    def forward(self, batch):
        inputs = torch.tensor([[sample["x"]] for sample in batch])
        return {"loss": (super().forward(inputs) - inputs).pow(2).mean()}
"""


@pytest.fixture
def run_project(tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/__init__.py").write_text("")
    (tmp_path / "engine/hooks.py").write_text(MODEL)
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*words, runner=(), expect=0, **variables):
        done = subprocess.run(
            [sys.executable, RUNNER, *runner, "train.py", *map(str, words), "MODEL.DEVICE", "cpu"],
            env=os.environ | {"PYTHONPATH": PYTHONPATH} | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == expect, done.stdout[-6000:]
        return done.stdout

    return run


@pytest.mark.detectron2
def test_three_ranks_restart_after_a_crash_and_keep_the_earlier_run(run_project, tmp_path):
    run_project("--num-gpus", 3, "PARALLEL.DDP.BUCKET_CAP_MB", 0.0001)
    earlier = (tmp_path / "output/log.txt").read_text()
    seed = yaml.safe_load((tmp_path / "output/config.yaml").read_text())["SEED"]
    words = ["--max-restarts", 1, "SEED", seed, "PARALLEL.DDP.BUCKET_CAP_MB", 0.0001]
    run_project("--num-gpus", 3, *words, FAULT="crash")
    first, second = tmp_path / "output/earlier_run_1", tmp_path / "output"
    assert (first / "log.txt").read_text() == earlier
    launches = (second / "launches.json").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in launches] == [0, 8]
    weights = [torch.load(folder / "model_final.pth")["model"] for folder in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.detectron2
def test_explain_replays_the_script_and_adds_only_its_file(run_project, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in (tmp_path / "output").iterdir()}

    run_project("--num-gpus", 2)
    before = files()
    run_project("--num-gpus", 2, "--explain", 7)
    after = files()
    found = json.loads(after.pop("explain_7.json"))
    assert after == before and {*found["samples"]} < {*range(9)} and found["samples"]
    assert found["replay"]["first_iteration"] == 6 and found["replay"]["same_loss"]


@pytest.mark.detectron2
def test_a_script_skips_bad_steps_and_rolls_back(run_project, tmp_path):
    words = ["RECOVERY.NON_FINITE", "skip", "RECOVERY.MAX_SKIPS", 2, "RECOVERY.ROLLBACKS", 1]
    run_project("--num-gpus", 2, *words, "RECOVERY.OUT_OF_MEMORY", "split", DAMAGE="1")
    records = list(map(json.loads, (tmp_path / "output/incidents.json").read_text().splitlines()))
    assert [record["iteration"] for record in records] == [8, 9, 9]
    assert records[-1]["checkpoint"] == 5
    weights = torch.load(tmp_path / "output/model_final.pth")["model"]
    assert all(tensor.abs().max() < 10 for tensor in weights.values())


@pytest.mark.detectron2
def test_a_hang_is_reported_with_the_projects_line(run_project):
    runner = ["--set", "WATCHDOG.TIMEOUT", "2"]
    output = run_project("--num-gpus", 2, runner=runner, expect=1, FAULT="hang")
    assert "The job hangs" in output and "time.sleep(999)" in output


@pytest.mark.detectron2
def test_a_key_without_effect_stops_the_first_step(run_project, tmp_path):
    output = run_project("SOLVER.AMP.DTYPE", "float16", expect=2)
    assert "SOLVER.AMP.DTYPE has no effect" in output
    assert not list((tmp_path / "output").glob("model_*"))


SCORING = """
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import TrainerBase, default_setup
from detectron2.utils.events import EventStorage, JSONWriter


def report(rank):
    print("The child has", TrainerBase.__module__)


if __name__ == "__main__":
    cfg, model = get_cfg(), torch.nn.Linear(1, 1)
    cfg.MODEL.DEVICE = "cpu"
    default_setup(cfg, None)
    optimizer = torch.optim.SGD(model.parameters())
    checkpointer = DetectionCheckpointer(model, cfg.OUTPUT_DIR, optimizer=optimizer)
    checkpointer.resume_or_load("output/model_final.pth", resume=False)
    with EventStorage():
        JSONWriter("output/scores.json").write()
    torch.multiprocessing.spawn(report)
"""


@pytest.mark.detectron2
def test_a_scoring_script_moves_no_file_and_its_own_processes_have_the_names(run_project, tmp_path):
    (tmp_path / "train.py").write_text(SCORING)
    (tmp_path / "output").mkdir()
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "output/model_final.pth")
    assert "The child has engine.compat" in run_project()
    assert (tmp_path / "output/model_final.pth").exists()


def test_a_missing_script_or_detectron2_is_named(tmp_path):
    from engine.compat import run_script
    from engine.utils import InputError

    with pytest.raises(InputError, match=r"no script .*typo\.py"):
        run_script(str(tmp_path / "typo.py"), [], False, {})
    (tmp_path / "train.py").write_text("import sys; sys.path.clear(); import detectron2")
    command, env = [sys.executable, RUNNER, tmp_path / "train.py"], {"PYTHONPATH": PYTHONPATH}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "has no Detectron2" in done.stderr


@pytest.mark.detectron2
@pytest.mark.parametrize(("words", "kept"), [([], True), (["KEEP_FREED_MEMORY", False], False)])
def test_freed_memory_is_kept_on_the_cpu_unless_refused(run_project, tmp_path, words, kept):
    run_project(*words)
    recorded = yaml.safe_load((tmp_path / "output/hookline.yaml").read_text())
    assert recorded.get("KEEP_FREED_MEMORY", False) == kept
