"""Kill a 3-rank run at random moments, again and again. It must end as if nothing had happened."""

import collections
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.runs import assert_rising, assert_same_bits, with_hooks

BEST = {"NAME": "BestCheckpointer", "val_metric": "fit/error", "mode": "min"}
# Frequent saves of a megabyte, and evaluations one sample at a time, so that kills land in both.
WORDS = (
    *("MODEL.ARGS.width", 8000, "SOLVER.BASE_LR", 0.0005, "SOLVER.ACCUMULATE_STEPS", 2),
    *("SOLVER.CHECKPOINT_PERIOD", 4, "SOLVER.MAX_TO_KEEP", 3, "DATALOADER.NUM_WORKERS", 1),
    *("TEST.EVAL_PERIOD", 6, "TEST.IMS_PER_BATCH", 1, "LOG_PERIOD", 1, *with_hooks(BEST)),
)


def is_saving(run):
    return any(run.folder.glob(".model_*.partial"))


def is_evaluating(run):
    """A checkpoint off the period is written just before each evaluation."""
    latest = int((run.folder / "last_checkpoint").read_text()[6:13])
    return latest % 6 == 5 and run.iteration() < latest


@pytest.mark.parametrize(
    ("kills", "seed"),
    [
        (3, 2),  # this seed draws both signals, and the launcher, a rank and the group
        pytest.param(100, 100, marks=[pytest.mark.slow, pytest.mark.timeout(3000)]),
    ],
)
def test_a_run_killed_at_random_ends_with_the_same_bits(run, unbroken, kills, seed):
    words = (*WORDS, "SOLVER.MAX_ITER", 60 + 25 * kills)
    chance = random.Random(seed)
    tally, outputs = collections.Counter(), []
    for number in range(kills):
        how = chance.choice([signal.SIGKILL, signal.SIGTERM])
        whom = chance.choice(["launcher", "rank", "group"])
        when = ["step", "save", "evaluation"][number % 3]
        launches = run.folder / "launches.json"
        before = launches.stat().st_mtime_ns if number else None
        with run.start("--resume", *words, ranks=3) as job:
            job.wait_until(lambda b=before, f=launches: f.exists() and f.stat().st_mtime_ns != b)
            victim = chance.choice(job.ranks()).pid if whom == "rank" else job.pid
            job.wait_until((run.folder / "last_checkpoint").exists)
            time.sleep(chance.uniform(0, 0.4))
            if when != "step":
                job.wait_until(lambda w=when: (is_saving if w == "save" else is_evaluating)(run))
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                (os.killpg if whom == "group" else os.kill)(victim, how)
            killed = 1 if whom == "rank" else -signal.SIGKILL
            output = job.finish(killed if how == signal.SIGKILL else 128 + how)
        outputs.append(output)
        tally[how.name, whom, when] += 1
    print(sorted(tally.items()))

    run.train("--resume", *words, ranks=3)
    reference = unbroken(*words, ranks=3)
    assert_same_bits(run, reference)
    assert_rising(run)
    assert run.results() == reference.results()
    best = [each.checkpoint("model_best.pth")["iteration"] for each in (run, reference)]
    assert best[0] == best[1]
    assert len(run.checkpoints()) == len(reference.checkpoints())
    assert not [path.name for path in run.folder.rglob(".*")]
    for output in outputs:
        assert "Traceback" not in output and "Falling back" not in output, output
