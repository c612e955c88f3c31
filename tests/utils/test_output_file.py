"""Logs and metrics on a local disk that fails. tests/checkpoint/test_s3.py has remote ones."""

import json
import os
import resource
import shutil
from contextlib import contextmanager

import pytest

from engine import HookBase, hooks
from engine.events import EventStorage, EventWriter, JSONWriter, TensorboardXWriter, tensorboard
from engine.utils import output_file
from engine.utils.output_file import OutputFile
from tests.runs import assert_rising, assert_same_bits, fault
from tests.trainers import trainer_with
from tools import plain_train_net


@contextmanager
def files_limited_to(size):
    """As on a disk that fills up, a write stores what fits and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def put(writer, iterations):
    with EventStorage() as storage:
        for storage.iter in iterations:
            storage.put_scalar("loss", 1)
            writer.write()


def iterations_in(path):
    return [json.loads(line)["iteration"] for line in path.read_text().splitlines()]


def test_lines_that_do_not_fit_are_written_whole_later(tmp_path):
    writer = JSONWriter(path := tmp_path / "m.json")
    with files_limited_to(75):
        put(writer, range(5))
    assert iterations_in(path) == [0, 1]
    put(writer, [5])
    assert iterations_in(path) == [0, 1, 2, 3, 4, 5]


def test_a_rewind_that_fails_is_done_before_the_next_line(tmp_path):
    put(JSONWriter(path := tmp_path / "m.json"), range(5))
    writer = JSONWriter(path)
    with files_limited_to(10):
        writer.rewind(3)
        put(writer, [3])
    assert iterations_in(path) == [0, 1, 2, 3, 4]
    writer.close()
    assert iterations_in(path) == [0, 1, 2, 3]


def test_what_is_kept_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(output_file, "MAX_PENDING", 3)
    file = OutputFile.at(tmp_path / "log")
    with files_limited_to(0):
        for letter in "abcdef":
            file.append(letter)
    file.append("g")
    file.append("h")
    assert (tmp_path / "log").read_text() == "abch"


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("max_queue", [1, 10])
def test_tensorboard_continues_in_a_new_file_after_its_thread_dies(
    tmp_path, monkeypatch, capsys, max_queue
):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")
    monkeypatch.setattr(tensorboard, "FIRST_RETRY_SECONDS", 1000)
    writer = TensorboardXWriter(tmp_path, max_queue=max_queue)
    writer.rewind(0)
    put(writer, [0])
    writer._writer.flush()
    with files_limited_to(0):
        put(writer, range(1, 100))
        writer.close()
        put(writer, range(100, 110))
    writer.close()
    files = sorted(tmp_path.iterdir(), key=lambda path: int(path.suffix[1:]))
    events = [each for file in files for each in reader.LegacyEventFileLoader(str(file)).Load()]
    steps = [event.step for event in events if event.HasField("summary")]
    assert sum(event.HasField("session_log") for event in events) == 1  # it hides earlier steps
    assert steps == sorted(set(steps)) and {0, *range(15, 110)} <= set(steps)
    assert "Traceback" not in capsys.readouterr().err


class BrokenWriter(EventWriter):
    def write(self, *_):
        raise ConnectionResetError(104, "Connection reset by peer")

    rewind = close = after_step = write


def with_a_broken_writer(args):
    trainer_with(args, hooks.PeriodicWriter([BrokenWriter()], 1)).train()


@pytest.mark.parametrize("main", [with_a_broken_writer, plain_train_net.main])
def test_a_resume_goes_on_when_no_log_can_be_written(run, main):
    first = run.train("SOLVER.MAX_ITER", 12, main=main).output
    names = ["log.txt", "metrics.json", "launches.json"]
    for name in names:
        (run.folder / name).unlink()
        (run.folder / name).symlink_to("/dev/full")
    (run.folder / "results.json").unlink()
    (run.folder / "results.json").mkdir()
    run.train("--resume", main=main)
    assert run.checkpoint()["iteration"] == 39 and "Traceback" not in run.output
    for name in [*names, "results.json"]:
        assert run.output.count(f"Cannot write {run.folder / name}: ") == 1
    assert (first + run.output).count("BrokenWriter failed") == (main is with_a_broken_writer)


def delete_the_folder_once(args):
    class Delete(HookBase):
        def before_step(self):
            if self.trainer.iter == 3 and os.environ["HOOKLINE_RESTART_COUNT"] == "0":
                shutil.rmtree(self.trainer.cfg.OUTPUT_DIR)

    trainer_with(args, Delete()).train()


@pytest.mark.slow
def test_a_deleted_folder_comes_back_with_all_that_a_restart_needs(new_run, tmp_path):
    crash = fault("raise", 17, once=str(tmp_path / "once"))
    run = new_run().train("--max-restarts", 1, "SEED", -1, *crash, main=delete_the_folder_once)
    assert "Training from iteration 15" in (run.folder / "log.txt").read_text()
    assert run.metrics()[0]["iteration"] == 4
    assert_rising(run)
    assert_same_bits(run, new_run("rerun").train("--config-file", run.folder / "config.yaml"))
