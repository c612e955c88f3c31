import subprocess
import sys

import psutil
import pytest

from tests import check_gpu
from tests.runs import ROOT

HANGS_WITH_A_CHILD = "import os, time; print('begun', os.fork() or '', flush=True); time.sleep(600)"


def test_without_a_gpu_it_says_so_and_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["make", "check-gpu", f"CHECK_PYTHON={sys.executable}", f"REPORT={tmp_path}/report"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "finds no GPU here" in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_names_the_packages_that_are_missing():
    without_site_packages = [sys.executable, "-S", ROOT / "tests/check_gpu.py"]
    done = subprocess.run(without_site_packages, env={}, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot import cloudpickle, fvcore, iopath" in done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("tests", "outcome"), [("print('begun')", "passed"), ("exit('begun')", "FAILED")]
)
def test_the_report_has_the_hardware_and_each_part(tmp_path, tests, outcome):
    report = tmp_path / "new" / "report.md"
    parts = {"Peer benchmark": ["-c", "print('1.5 times')"], "Tests": ["-c", tests]}
    passed = check_gpu.check(parts, report, time_limit=60)
    assert passed == (outcome == "passed")
    for expected in (
        "- cuda:0: ",
        f"## Tests: {outcome}",
        "begun",
        "benchmark: passed",
        "1.5 times",
    ):
        assert expected in report.read_text()


@pytest.mark.cuda
@pytest.mark.slow
def test_its_tuning_run_writes_a_config_in_its_time(tmp_path):
    arguments = check_gpu.commands(tmp_path / "report.md", time_limit=510)["Tuning"]
    passed, section = check_gpu.run_part("Tuning", arguments, 510 * check_gpu.SHARES["Tuning"])
    print(section)
    assert passed and "resnet18.yaml" in (tmp_path / "tuned.yaml").read_text()


def test_a_part_that_hangs_is_ended_with_its_children_and_keeps_its_output():
    passed, section = check_gpu.run_part("Tests", ["-c", HANGS_WITH_A_CHILD], seconds=3)
    assert not passed and "STOPPED at the time limit" in section
    (child,) = [int(word) for word in section.split("````")[1].split() if word.isdigit()]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
