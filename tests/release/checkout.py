"""Extracts a release from git, and runs Python with its `engine` in place of today's."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each release's version and commit. The folder of that version holds what record.py stored.
RELEASES = {"0.1.0": "d28631d"}


def stored(version):
    """Returns the folder with what is stored of a release."""
    return Path(__file__).parent / version


def is_in_history(version):
    """Returns False in a shallow clone or a source archive."""
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{RELEASES[version]}^{{commit}}"]
    return (ROOT / ".git").exists() and not subprocess.run(command, capture_output=True).returncode


def extract(version, folder):
    """Writes the release's files, without its tests, into `folder`, and returns `folder`."""
    parts = ["engine", "tools", "configs", "pyproject.toml"]
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASES[version], *parts])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    imported = run_python(folder, "-c", "import engine; print(engine.__file__)", cwd=folder)
    assert str(Path(folder).resolve()) in imported, imported
    return folder


def run_python(tree, *arguments, cwd, expect=0):
    """Runs Python on the CPU with `tree`'s engine and today's tests. Returns its output."""
    path = os.pathsep.join([str(tree), str(ROOT)])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout
