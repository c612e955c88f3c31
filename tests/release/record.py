"""Stores what later versions are tested against: a release's surface and its run folders.

Add the release to `RELEASES` in checkout.py, then run

    python -m tests.release.record VERSION

For each kind of checkpoint, this stores a run of project.yaml that SIGTERM has stopped, and beside
it what the release gives for the unbroken run and for `--eval-only` on the stopped one.
"""

import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import yaml

from tests.release.checkout import extract, run_python, stored
from tests.release.outcome import read_outcome, read_results

PROJECT = Path(__file__).with_name("project.yaml")
STRATEGIES = {"single_file": "ddp", "sharded": "fsdp"}
# The run stops one iteration later, within an epoch, a logging period and the plateau's patience.
SIGNAL_AT = 17


def record_run_folder(tree, kind, target):
    def train_net(folder, *words, expect=0):
        # A relative OUTPUT_DIR keeps the machine's paths out of the files.
        words = ["OUTPUT_DIR", folder, "PARALLEL.STRATEGY", STRATEGIES[kind], *words]
        command = ["tools/train_net.py", "--config-file", PROJECT, "--num-gpus", 2, *words]
        run_python(tree, *command, cwd=tree, expect=expect)
        return tree / folder

    hooks = [*yaml.safe_load(PROJECT.read_text())["HOOKS"], {"NAME": "Terminate", "at": SIGNAL_AT}]
    stopped = train_net(kind, "HOOKS", json.dumps(hooks), expect=128 + signal.SIGTERM)
    # TensorBoard's files have the host in their names.
    shutil.copytree(stopped, target / kind, ignore=shutil.ignore_patterns("events.out.*"))
    expected = {
        "unbroken": read_outcome(train_net(f"{kind}_unbroken")),
        "eval_only": read_results(train_net(kind, "--eval-only", "--resume")),
    }
    text = yaml.safe_dump(expected, sort_keys=False, default_flow_style=None, width=100)
    (target / f"{kind}_expected.yaml").write_text(text)


def record(version, scratch):
    tree, target = extract(version, scratch), stored(version)
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    run_python(tree, "-m", "tests.release.surface", target / "surface.yaml", cwd=tree)
    for kind in STRATEGIES:
        record_run_folder(tree, kind, target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(sys.argv[1], Path(folder))
