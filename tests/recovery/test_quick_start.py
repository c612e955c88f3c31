"""The quick start on 2 ranks, with every kind of fault planted in it."""

import json
import os
import random
import signal
import subprocess
import time

import pytest
import torch

from engine.data import TrainingSampler
from tests import planted
from tests.planted import incidents_of, plant, planting
from tests.runs import PYTHONPATH, Run, assert_same_bits

QUICK_START = ("--config-file", "quickstart/digits.yaml", "MODEL.DEVICE", "cpu")
RECOVERY = (
    *("RECOVERY.NON_FINITE", "skip", "RECOVERY.SPIKE_SIGMAS", 10, "RECOVERY.ROLLBACKS", 1),
    *("RECOVERY.BAD_SAMPLES", 2, "RECOVERY.OUT_OF_MEMORY", "split"),
)
OUT_OF_MEMORY = (
    plant("memory", 57, rank=1, fits=24),
    plant("memory", 211, phase="backward", layer=1, fits=12),
)


def troubled(*hooks):
    model = ("MODEL.META_ARCHITECTURE", "PlantedClassifier")
    return (*QUICK_START, *RECOVERY, *model, *planting(*OUT_OF_MEMORY, *hooks))


def accuracy(run):
    return run.results()["digits_test"]["classification"]["top1"]


@pytest.fixture(scope="module")
def healed(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("healed") / "run").train(*troubled(), ranks=2)


@pytest.mark.slow
def test_it_finishes_and_lists_what_was_planted(healed, run):
    clean = run.train(*QUICK_START, *RECOVERY, ranks=2)
    print(f"top-1: clean {accuracy(clean):.2f}, planted {accuracy(healed):.2f}")
    assert incidents_of(clean) == []
    assert abs(accuracy(healed) - accuracy(clean)) < 1

    batches = TrainingSampler(1437, seed=1).indices(range(400 * 96)).view(400, 96)

    def steps_with(samples):
        return set(torch.isin(batches, torch.tensor(samples)).any(1).nonzero().flatten().tolist())

    def found(kind, key="iteration"):
        return sorted(record[key] for record in incidents_of(healed) if record["kind"] == kind)

    assert 0 not in steps_with(planted.HUGE)  # the first step has nothing to be compared with
    assert found("non_finite") == sorted(steps_with(planted.NAN))
    assert found("spike") == sorted(steps_with(planted.HUGE) - steps_with(planted.NAN))
    assert found("bad_sample", "sample") == planted.UNREADABLE
    assert found("out_of_memory") == [57, 211]
    assert found("rollback") == []
    assert max(line.get("total_loss_max") or 0 for line in healed.metrics()) > 1000


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_killed_20_times_it_ends_with_the_same_bits_and_incidents(healed, run, tmp_path):
    draw, steps = random.Random(0), tmp_path / "steps"
    steps.touch()
    watching = {"NAME": "RecordSteps", "path": str(steps)}, {"NAME": "Slow", "seconds": 0.01}
    words = (*troubled(*watching), "SOLVER.CHECKPOINT_PERIOD", 7, "SOLVER.MAX_TO_KEEP", 1)
    for at in sorted(draw.sample(range(370), 20)):
        steps.write_text("")
        with run.start(*words, "--resume", ranks=2) as job:
            job.wait_until(lambda at=at: any(int(each) >= at for each in steps.read_text().split()))
            time.sleep(draw.uniform(0, 0.02))
            os.killpg(job.pid, draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            job.finish(expect=None)
            assert job.returncode
    run.train(*words, "--resume", ranks=2)
    print("resumed at", run.starts())
    assert_same_bits(run, healed)
    assert incidents_of(run) == incidents_of(healed)


@pytest.mark.slow
def test_by_default_it_stops_with_a_command_that_names_the_sample(run):
    words = (*QUICK_START, "MODEL.META_ARCHITECTURE", "PlantedClassifier", *planting())
    with run.start(*words, "RECOVERY.BAD_SAMPLES", 2, ranks=2) as job:
        command = job.finish(expect=1).strip().splitlines()[-1]
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PYTHONPATH": PYTHONPATH})
    (file,) = run.folder.glob("explain_*.json")
    assert json.loads(file.read_text())["samples"] == planted.NAN
