"""What `pip install .` has done to the environment that `make test-detectron2` made."""

import subprocess
import sys
from pathlib import Path

import pytest

PREFIX = Path(sys.prefix)
pytestmark = [
    pytest.mark.detectron2,
    pytest.mark.skipif(not (PREFIX / "check.txt").exists(), reason="needs `make test-detectron2`"),
]


def output_of(*command, cwd=PREFIX):
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd).stdout


def test_pip_changes_no_package_and_finds_no_new_conflict():
    before = set((PREFIX / "packages.txt").read_text().split())
    after = set(output_of(PREFIX / "bin/pip", "list", "--format=freeze").split())
    assert {"torch", "iopath"} <= {line.partition("==")[0] for line in before}
    assert before < after and any(line.startswith("hookline==") for line in after - before)
    assert output_of(PREFIX / "bin/pip", "check") == (PREFIX / "check.txt").read_text()


def test_the_command_is_installed(tmp_path):
    script = "import sys, detectron2.engine as d2; print(d2.HookBase.__module__, *sys.argv[1:])"
    (tmp_path / "script.py").write_text(script)
    output = output_of(PREFIX / "bin/hookline-detectron2", "script.py", "--help", cwd=tmp_path)
    assert output.split() == ["engine.loop.hook_base", "--help"]
