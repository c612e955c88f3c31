"""The scripts, as users start them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from tests.runs import ROOT, assert_rising
from tools import plain_train_net

QUICK_START = ("--config-file", ROOT / "configs/quickstart/digits.yaml", "MODEL.DEVICE", "cpu")


def top1(folder):
    return json.loads((folder / "results.json").read_text())["digits_test"]["classification"][
        "top1"
    ]


@pytest.mark.parametrize("ranks", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_the_quick_start_learns_the_digits_without_a_warning(train_net, tmp_path, ranks):
    output = train_net(*QUICK_START, "--num-gpus", ranks, "OUTPUT_DIR", tmp_path)
    assert top1(tmp_path) >= 97
    assert not re.search(r"(?i)warn|\[W\d|\[Gloo", output.replace(str(tmp_path), ""))
    assert ("Starting 8 ranks on the CPU" in output) == (ranks == 8)


def test_a_bad_config_is_exit_code_2_with_one_short_message(train_net):
    config = ROOT / "tests/config/cases/bad_typo.yaml"
    (message,) = train_net("--config-file", config, "--num-gpus", 2, expect=2).splitlines()
    assert "line 2" in message and "Did you mean SOLVER.BASE_LR?" in message


def test_the_plain_loop_trains_and_resumes_to_the_trainers_weights(new_run):
    words = ("MODEL.ARGS.random", False, "HOOKS", "[]", "SOLVER.ACCUMULATE_STEPS", 2)
    words += ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 0.1)
    plain = new_run().train(*words, "SOLVER.MAX_ITER", 22, ranks=2, main=plain_train_net.main)
    plain.train("--resume", *words, ranks=2, main=plain_train_net.main)
    expected = new_run("trainer").train(*words).checkpoint()["model"]
    torch.testing.assert_close(plain.checkpoint()["model"], expected, rtol=0, atol=1e-5)
    assert_rising(plain)


@pytest.mark.slow
def test_the_wheel_holds_everything_and_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "output", "tests")
    shutil.copytree(ROOT, source, ignore=unwanted)
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    wanted = {
        str(path.relative_to(source)).replace("configs/", "engine/configs/", 1)
        for part in ("engine", "configs")
        for path in (source / part).rglob("*")
        if path.is_file()
    }
    names = set(zipfile.ZipFile(wheel).namelist())
    assert wanted <= names
    assert [name for name in names if "peer" in name or name.startswith("benchmarks")] == []

    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, wheel], check=True, capture_output=True)
    command = [
        site / "bin/hookline-train",
        "--config-file",
        "quickstart/digits.yaml",
        "--num-gpus=2",
    ]
    environment = {"PYTHONPATH": str(site), "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, "MODEL.DEVICE=cpu"], check=True, cwd=tmp_path, env=environment)
    assert top1(tmp_path / "output/digits") >= 97
