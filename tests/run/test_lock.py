"""The folder lock, against a second process that holds it."""

import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys

import pytest

from engine import default_setup, load_config
from engine.run import lock
from engine.run.lock import FolderLock
from engine.utils import InputError
from engine.utils.progress import progress_count

HOST = socket.gethostname()
HOLDER = """
import fcntl, os, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX)
print(sys.argv[2].format(pid=os.getpid()), end="", file=file, flush=True)
print(flush=True)
sys.stdin.read()
"""
# What the lock of a lost machine, of a dead process and of a reused process id says.
NOT_VISIBLE = [
    "process {pid} on another-host",
    f"process 99999999 on {HOST}",
    f"process {os.getpid()} on {HOST}",
    "",
]
IDS = ["other host", "dead", "reused id", "empty"]


@pytest.fixture
def hold(tmp_path, monkeypatch):
    """`hold(text)` starts a process that holds the lock until its input is closed."""
    monkeypatch.setattr(lock, "_EXIT_SECONDS", 0.05)
    holders = []

    def start(text):
        command = [sys.executable, "-S", "-c", HOLDER, tmp_path / ".lock", text]
        holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holders[-1].stdout.readline()
        return holders[-1]

    yield start
    for holder in holders:
        with holder:
            holder.kill()


@pytest.fixture
def folder_lock(tmp_path):
    yield (taken := FolderLock(str(tmp_path)))
    taken.release()


def says_this_process(folder):
    return (folder / ".lock").read_text() == f"process {os.getpid()} on {HOST}"


def test_a_live_holder_is_refused_without_the_long_wait(hold, folder_lock, monkeypatch):
    monkeypatch.setattr(lock.logger, "warning", pytest.fail)
    holder = hold("process {pid} on " + HOST)
    with pytest.raises(InputError, match=rf"\(process {holder.pid} on .*\) is running"):
        folder_lock.acquire()


@pytest.mark.parametrize("text", NOT_VISIBLE, ids=IDS)
def test_any_other_holder_is_waited_for(hold, folder_lock, tmp_path, monkeypatch, text):
    holder, before = hold(text), progress_count()
    monkeypatch.setattr(lock.logger, "warning", lambda *_: holder.stdin.close())
    folder_lock.acquire()
    assert says_this_process(tmp_path) and progress_count() > before


def test_the_wait_is_announced_once_and_the_cure_works(hold, folder_lock, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(lock.logger, "warning", lambda text, *args: warnings.append(text % args))
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1.0)
    hold("process 5 on another-host")
    with pytest.raises(InputError, match="If that job has ended, delete") as refusal:
        folder_lock.acquire()
    assert len(warnings) == 1 and "process 5 on another-host" in warnings[0]
    os.unlink(str(refusal.value).rpartition("delete ")[2].removesuffix("."))
    folder_lock.acquire()
    assert says_this_process(tmp_path)


def test_the_folder_may_be_deleted_at_any_time(hold, folder_lock, tmp_path, monkeypatch):
    hold("process 5 on another-host")
    monkeypatch.setattr(lock.logger, "warning", lambda *_: shutil.rmtree(tmp_path))
    folder_lock.acquire()
    assert says_this_process(tmp_path)
    shutil.rmtree(tmp_path)
    folder_lock.release()


@pytest.mark.parametrize(
    ("module", "name"), [(os, "open"), (os, "fstat"), (os, "unlink"), (fcntl, "lockf")]
)
def test_a_stale_file_handle_is_no_crash(folder_lock, tmp_path, monkeypatch, module, name):
    def stale_once(*_):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(module, name, stale_once)
    folder_lock.acquire()
    take = f"import fcntl; fcntl.lockf(open('.lock', 'a'), {fcntl.LOCK_EX | fcntl.LOCK_NB})"
    other = subprocess.run([sys.executable, "-S", "-c", take], cwd=tmp_path, capture_output=True)
    assert b"BlockingIOError" in other.stderr
    folder_lock.release()


def set_up_only(args):
    default_setup(load_config(args), args)


def test_a_run_that_one_rank_left_open_does_not_lock_out_the_programs_next_job(run):
    run.train(main=set_up_only)
    assert run.train(ranks=2).checkpoints()
