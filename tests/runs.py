"""Running tests/project.yaml, and reading what a run leaves behind."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pytest
import torch

from engine import default_argument_parser, launch_from_args
from tools import train_net

ROOT = Path(__file__).parents[1]
PROJECT = ["--config-file", str(ROOT / "tests" / "project.yaml")]
# It comes last, so that the simulated GPUs' sitecustomize.py is found first.
SITE = str(ROOT / "tests" / "site")
PYTHONPATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH"), SITE]))
SIMULATED = "tests.simulated_cuda" in sys.modules
CUDA = ("MODEL.DEVICE", "cuda")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def with_hooks(*hooks):
    """The override that adds `hooks` to the project's own."""
    return ["HOOKS", json.dumps([{"NAME": "Nudge"}, *hooks])]


def fault(what, at, **options):
    return with_hooks({"NAME": "Fault", "what": what, "at": at, **options})


def _main_into_console(args):
    if "HOOKLINE_RESTART_COUNT" in os.environ:  # this is a rank's own process
        console = os.open(args.console, os.O_WRONLY | os.O_APPEND)
        os.dup2(console, 1)
        os.dup2(console, 2)
    return args.main(args)


class Run:
    """A run folder. `train` launches from this process, whose fork server makes that quick."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.console = self.folder.with_name(self.folder.name + ".console")
        self.output = ""

    def words(self, *words, ranks=1):
        return [
            *PROJECT,
            "--num-gpus",
            str(ranks),
            "OUTPUT_DIR",
            str(self.folder),
            *map(str, words),
        ]

    def train(self, *words, ranks=1, expect=0, main=train_net.main):
        args = default_argument_parser().parse_args(self.words(*words, ranks=ranks))
        args.console, args.main = self.console, main
        self.console.write_text("")
        code = 0
        with open(self.console, "a") as file, redirect_stdout(file), redirect_stderr(file):
            try:
                launch_from_args(_main_into_console, args)
            except SystemExit as end:
                code = end.code
        self.output = self.console.read_text()
        assert code == expect, self.output
        return self

    def start(self, *words, ranks=1, before=(), env=(), **options):
        """Start tools/train_net.py as a user would, in a process group of its own."""
        script = ROOT / "tools" / "train_net.py"
        return Job([*before, script, *self.words(*words, ranks=ranks)], env, **options)

    def checkpoint(self, name="model_final.pth"):
        return torch.load(self.folder / name, weights_only=True)

    def latest(self):
        return self.checkpoint((self.folder / "last_checkpoint").read_text())

    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("model_*"))

    def metrics(self):
        path = self.folder / "metrics.json"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def starts(self):
        """The first iteration of each launch."""
        path = self.folder / "launches.json"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line)["iteration"] for line in lines]

    def iteration(self):
        return max((record["iteration"] for record in self.metrics()), default=-1)

    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    def contents(self):
        return {p.name: p.read_bytes() for p in self.folder.iterdir() if p.is_file()}


class Job(subprocess.Popen):
    """A launcher, with a mark in its environment by which all of its descendants are found.

    `under` is a command that runs the interpreter, such as `nohup`.
    """

    def __init__(self, arguments, env=(), under=(), stdout=subprocess.PIPE):
        self.mark = uuid.uuid4().hex
        super().__init__(
            [*map(str, under), sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": PYTHONPATH, "TEST_JOB": self.mark, **dict(env)},
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # even under nohup
        )

    def processes(self):
        marked = psutil.process_iter(["environ", "status"])
        return [
            process
            for process in marked
            if (process.info["environ"] or {}).get("TEST_JOB") == self.mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def ranks(self):
        return [
            rank for server in psutil.Process(self.pid).children() for rank in server.children()
        ]

    def wait_until(self, ready):
        while not ready():
            assert self.poll() is None, self.communicate()[0]
            time.sleep(0.005)

    def finish(self, expect=0):
        """The job's output, once it and all that it started have ended."""
        output = self.communicate(timeout=300)[0]
        assert expect is None or self.returncode == expect, output
        _, left = psutil.wait_procs(self.processes(), timeout=10)
        assert not left or not self.processes(), output
        return output

    def __exit__(self, *_):
        for process in self.processes():
            process.kill()
        self.communicate()


def assert_same_bits(run, other):
    weights, expected = run.checkpoint()["model"], other.checkpoint()["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def assert_rising(run):
    iterations = [record["iteration"] for record in run.metrics()]
    assert iterations == sorted(set(iterations))
