import io
import os
import pty
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from engine.utils.console import tolerant_console
from tests.runs import ROOT
from tests.trainers import trainer_with

# It imports the one module without the package, whose import of torch takes seconds.
SCRIPT = f"""
import sys, types
sys.modules["utils"] = package = types.ModuleType("utils")
package.__path__ = [{str(ROOT / "engine" / "utils")!r}]
from utils.console import tolerant_console
with tolerant_console():
    with tolerant_console():
        print("short", flush=True)
    for stream in (sys.stdout, sys.stderr):
        print("long" * 10_000, file=stream)
        stream.writelines(["left in the buffer"])
    exec(sys.argv[1])
"""


def broken(kind):
    if kind == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    reader, writer = os.pipe() if kind == "closed pipe" else pty.openpty()
    os.close(reader)
    return writer


@pytest.mark.parametrize("kind", ["closed pipe", "closed terminal", "full disk"])
@pytest.mark.parametrize(("end", "code"), [("pass", 0), ("sys.exit(143)", 143), ("1 / 0", 1)])
def test_a_broken_console_does_not_change_the_exit_code(kind, end, code):
    with open(broken(kind), "wb") as console:
        command = [sys.executable, "-E", "-c", SCRIPT, end]
        assert subprocess.run(command, stdout=console, stderr=console).returncode == code


def test_an_uncaught_exception_is_shown_without_its_secret():
    end = "raise KeyError('https://host/w?sig=' + 'Secret'.upper())"
    done = subprocess.run([sys.executable, "-c", SCRIPT, end], capture_output=True, text=True)
    assert "KeyError: 'https://host/w?REDACTED'" in done.stderr and "SECRET" not in done.stderr


def test_capture_and_redirection_still_work(capsys):
    before = sys.stdout, sys.stderr
    with tolerant_console():
        print("one")
        with redirect_stdout(io.StringIO()) as inner, tolerant_console():
            print("two")
        print("three")
    assert (sys.stdout, sys.stderr) == before
    assert (capsys.readouterr().out, inner.getvalue()) == ("one\nthree\n", "two\n")


def print_into_a_closed_pipe(args):
    trainer = trainer_with(args)
    pipe = broken("closed pipe")
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    print("a user's own line", flush=True)
    trainer.train()


@pytest.mark.slow
def test_a_rank_and_its_workers_outlive_a_closed_pipe(run):
    words = ("--max-restarts", 1, "DATALOADER.NUM_WORKERS", 1, "SOLVER.MAX_ITER", 2)
    assert "Restarting" not in run.train(*words, main=print_into_a_closed_pipe).output
    assert run.checkpoint()["iteration"] == 1
    assert (run.folder / "log.txt").read_text().count("Cannot write to the console") == 1
