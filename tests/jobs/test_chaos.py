"""Strike a 3-rank run with random faults, again and again. It must end as if there were none."""

import collections
import os
import random
import select
import signal
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.runs import ROOT, assert_rising, assert_same_bits, with_hooks

BEST = {"NAME": "BestCheckpointer", "val_metric": "fit/error", "mode": "min"}
# Frequent saves of a megabyte, and evaluations one sample at a time, so that faults land in both.
# The rate is constant, so the length of the run can be chosen after the last fault.
WORDS = (
    *("MODEL.ARGS.width", 8000, "SOLVER.BASE_LR", 0.0005, "SOLVER.ACCUMULATE_STEPS", 2),
    *("SOLVER.CHECKPOINT_PERIOD", 4, "SOLVER.MAX_TO_KEEP", 3, "DATALOADER.NUM_WORKERS", 1),
    *("TEST.EVAL_PERIOD", 6, "TEST.IMS_PER_BATCH", 1, "LOG_PERIOD", 1),
    *("SOLVER.WARMUP_ITERS", 0, "SOLVER.STEPS", "[]"),
)
HANG_SECONDS = 5
CONFIG = f"_BASE_: {ROOT / 'tests' / 'project.yaml'}\n"


class Chaos:
    """A job that is launched again whenever it has ended. `strike` applies a fault, by name."""

    def __init__(self, run, folder, chance):
        self.run, self.chance, self.job = run, chance, None
        self.cues, self.config, self.steps = (folder / name for name in ("cues", "c.yaml", "steps"))
        self.cues.mkdir()
        self.steps.touch()
        self.output = bytearray()

    def signal_to_save(self):
        number = self.chance.choice([signal.SIGTERM, signal.SIGHUP])
        self._send(number, self.chance.choice(["launcher", "rank", "group"]))
        self._await_end(128 + number)

    def signal_that_also_kills_a_worker(self):
        worker = self._worker()
        os.killpg(self.job.pid, signal.SIGTERM)
        with suppress(psutil.NoSuchProcess):
            worker.kill()
        self._await_end(128 + signal.SIGTERM)

    def kill_of_the_job(self):
        self._send(signal.SIGKILL, self.chance.choice(["launcher", "group"]))
        self._await_end(-signal.SIGKILL, saves=False)

    def kill_of_a_rank(self):
        with self._restart(saves=False):
            self._send(signal.SIGKILL, "rank")

    def frozen_rank(self):
        with self._restart(saves=False):
            self._send(signal.SIGSTOP, "rank")

    def unreadable_sample(self):
        (self.cues / "unreadable").touch()
        self._await_end(2)

    def exception_in_a_sample(self):
        with self._restart():
            (self.cues / "bug").touch()

    def dead_worker(self):
        with self._restart():
            self._worker().kill()

    def edited_config(self):
        self.config.write_text(self.chance.choice([CONFIG + "SOLVER: {MOMENTUM: 0}", "{broken"]))
        self.exception_in_a_sample()

    def full_disk_for_logs(self):
        for path in self.run.folder.glob("events.out.*"):
            path.unlink()
            path.symlink_to("/dev/full")
        self._await_steps(3)
        self.deleted_logs()

    def deleted_logs(self):
        for path in [*self.run.folder.glob("events.out.*"), *self.run.folder.glob("log.txt*")]:
            path.unlink()

    def closed_pipe(self):
        self._reading.clear()
        self._reader.join()

    def suspension(self):
        os.killpg(self.job.pid, signal.SIGSTOP)
        time.sleep(self.chance.choice([0.5, 0.5, 2 * HANG_SECONDS + 1]))
        os.killpg(self.job.pid, signal.SIGCONT)

    def strike(self, fault, when):
        if self.job is None:
            self._launch()
        launches = len(self.run.starts())
        self._await_steps(self.chance.randint(2, 4))
        self.job.wait_until(lambda: MOMENTS[when](self.run))
        assert len(self.run.starts()) == launches, "It has restarted without a cause."
        getattr(self, fault)()

    def _launch(self):
        self.config.write_text(CONFIG)
        hooks = with_hooks(BEST, {"NAME": "RecordSteps", "path": str(self.steps)})
        words = ("--config-file", self.config, "--resume", "--max-restarts", 30, *WORDS, *hooks)
        words += ("SOLVER.MAX_ITER", 10**6, "DATASETS.TRAIN", "fragile")
        words += ("WATCHDOG.TIMEOUT", HANG_SECONDS)
        launches, (reader, writer) = len(self.run.starts()), os.pipe()
        self.job = self.run.start(*words, ranks=3, env={"TEST_CUES": self.cues}, stdout=writer)
        os.close(writer)
        self._reading = threading.Event()
        self._reading.set()
        self._reader = threading.Thread(target=self._read, args=(reader,), daemon=True)
        self._reader.start()
        self.job.wait_until(lambda: len(self.run.starts()) > launches)

    def _read(self, pipe):
        with open(pipe, "rb", buffering=0) as file:
            while self._reading.is_set():
                if select.select([file], [], [], 0.05)[0]:
                    if not (data := file.read(2**16)):
                        return
                    self.output += data

    def _send(self, number, whom):
        victim = self.chance.choice(self.job.ranks()).pid if whom == "rank" else self.job.pid
        (os.killpg if whom == "group" else os.kill)(victim, number)

    def _worker(self):
        """A rank's oldest fork is its training loader's. Later ones serve evaluations."""
        rank = self.chance.choice(self.job.ranks())
        with suppress(psutil.NoSuchProcess):
            for child in sorted(rank.children(), key=lambda each: each.create_time()):
                if child.cmdline() == rank.cmdline():
                    return child

    def _finished_steps(self):
        return [int(line) for line in self.steps.read_text().split("\n")[:-1]]

    def _await_steps(self, count):
        before = len(self._finished_steps())
        self.job.wait_until(lambda: len(self._finished_steps()) >= before + count)

    def _await_end(self, code, saves=True):
        self.job.finish(code)
        self._reader.join()
        self.job = None
        assert not saves or self.run.latest()["iteration"] == self._finished_steps()[-1]

    @contextmanager
    def _restart(self, saves=True):
        launches, steps = len(self.run.starts()), len(self._finished_steps())
        yield
        self.job.wait_until(lambda: len(self.run.starts()) > launches)
        self._await_steps(1)
        since = self._finished_steps()[steps - 1 :]
        assert not saves or since == list(range(since[0], since[0] + len(since)))


def is_saving(run):
    return any(run.folder.glob(".model_*.partial"))


def is_evaluating(run):
    """A checkpoint off the period is written just before each evaluation."""
    pointer = run.folder / "last_checkpoint"
    latest = int(pointer.read_text()[6:13]) if pointer.exists() else 0
    return latest % 6 == 5 and run.iteration() < latest


MOMENTS = {"step": lambda run: True, "save": is_saving, "evaluation": is_evaluating}
FAULTS = [name for name in vars(Chaos) if name[0] != "_" and name != "strike"]


@pytest.mark.parametrize(
    "faults",
    [
        ["full_disk_for_logs", "kill_of_the_job", "signal_to_save"],
        pytest.param(
            random.Random(0).choices(FAULTS, k=int(os.environ.get("CHAOS_FAULTS", 300))),
            marks=[pytest.mark.slow, pytest.mark.timeout(7200)],
        ),
    ],
    ids=len,
)
def test_a_run_with_random_faults_ends_with_the_same_bits(run, unbroken, tmp_path, faults):
    chaos = Chaos(run, tmp_path, random.Random(len(faults)))
    try:
        for number, fault in enumerate(faults):
            print(number, fault, when := [*MOMENTS][number % 3], flush=True)
            chaos.strike(fault, when)
        if chaos.job:
            chaos.strike("signal_to_save", "step")
    finally:
        print(chaos.output[-5000:].decode(errors="replace"))
        if chaos.job:
            chaos.job.__exit__()
    length = run.latest()["iteration"] + 20
    print(collections.Counter(faults), len(run.starts()), "launches;", length, "iterations")

    words = (*WORDS, *with_hooks(BEST), "SOLVER.MAX_ITER", length)
    run.train("--resume", *words, ranks=3)
    reference = unbroken(*words, ranks=3)
    assert_same_bits(run, reference)
    assert_rising(run)
    assert run.results() == reference.results()
    best = [each.checkpoint("model_best.pth")["iteration"] for each in (run, reference)]
    assert best[0] == best[1]
    assert len(run.checkpoints()) == len(reference.checkpoints())
    assert not [path.name for path in run.folder.rglob(".*")]
    assert b"Falling back" not in chaos.output
    assert chaos.output.count(b"The job hangs") <= faults.count("frozen_rank")
