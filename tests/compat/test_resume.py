"""Detectron2's own scripts under the runner, stopped and resumed."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.detectron2_project import ScriptRun, assert_same_weights, needs_scripts

pytestmark = [pytest.mark.detectron2, needs_scripts]


def with_signal(run, name=None, at=None):
    sender = [{"NAME": "SignalGroup", "name": name, "at": at}] if name else []
    imports = json.dumps([str(Path(__file__).with_name("signalling.py"))])
    return run.overrides(IMPORTS=imports, HOOKS=json.dumps([{"NAME": "EMA"}, *sender]))


@pytest.mark.parametrize(
    "script", ["train_net", pytest.param("lazyconfig_train_net", marks=pytest.mark.slow)]
)
def test_two_ranks_resume_to_the_same_bits_after_sigkill_and_sigterm(new_script_run, script):
    unbroken, broken = new_script_run("unbroken", script), new_script_run("broken", script)
    two = ("--num-gpus", 2, "--resume")
    unbroken.run(*two, *with_signal(unbroken))
    broken.run(*two, *with_signal(broken, "SIGKILL", 9), expect=-signal.SIGKILL)
    broken.run(*two, *with_signal(broken, "SIGTERM", 8), expect=128 + signal.SIGTERM)
    broken.run(*two, *with_signal(broken))
    assert broken.starts() == [0, 8, 10] and "not exact" not in broken.output
    assert_same_weights(broken, unbroken)
    averages = [run.load()["trainer"]["hooks"]["EMA"]["average"] for run in (broken, unbroken)]
    torch.testing.assert_close(*averages, rtol=0, atol=0)
    for name in ("total_loss", "bbox/AP"):
        assert dict(unbroken.metrics(name)).items() <= dict(broken.metrics(name)).items()


@pytest.mark.parametrize(
    ("script", "runner"),
    [("plain_train_net", []), pytest.param("train_net", ["--keep-loader"], marks=pytest.mark.slow)],
)
def test_one_rank_resumes_to_the_same_bits_without_a_seed(new_script_run, tmp_path, script, runner):
    unbroken = new_script_run("unbroken", script).run("SEED", -1, runner=runner)
    resumed = unbroken.copy(tmp_path / "resumed")
    (resumed.folder / "last_checkpoint").write_text("model_0000003.pth")
    (resumed.folder / "model_final.pth").unlink()
    resumed.run("--resume", "SEED", -1, runner=runner)
    assert resumed.starts() == [0, 4]
    assert_same_weights(resumed, unbroken)


@pytest.mark.slow
def test_a_truncated_image_is_replaced_in_training(project, tmp_path):
    broken = shutil.copytree(project, tmp_path / "project")
    image = broken / "coco/val2017/4.png"
    image.write_bytes(image.read_bytes()[:200])
    run, words = ScriptRun(broken, tmp_path / "run"), ("DATASETS.TEST", "()")
    assert "RECOVERY.BAD_SAMPLES" in run.run("--num-gpus", 2, *words, expect=1).output
    words += ("RECOVERY.BAD_SAMPLES", 1)
    run.run("--num-gpus", 2, "--resume", *words)
    (incident,) = map(json.loads, (run.folder / "incidents.json").read_text().splitlines())
    assert (incident["sample"], incident["file"]) == (3, str(image))
    assert "cannot be used" in run.run(*words, runner=["--keep-loader"], expect=2).output
