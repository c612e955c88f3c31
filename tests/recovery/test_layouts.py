"""Jobs of four ranks recover, stop and resume under hybrid sharding and tensor parallelism."""

import pytest
import torch

from tests.parallel.layouts import MAIN, words_of
from tests.planted import incidents_of, outline, plant, planting
from tests.runs import assert_same_bits

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("layout", MAIN)]

SHORT = ("SOLVER.MAX_ITER", 14, "SOLVER.CHECKPOINT_PERIOD", 4)
PLAIN = (*SHORT, "MODEL.ARGS.random", False, "SOLVER.WARMUP_ITERS", 0)
FAULTS = [plant("nan", 3, rank=1), plant("nan", 5, phase="backward", rank=2), {"NAME": "EMA"}]
DAMAGE = {"NAME": "Damage", "position": 24 * 7}
RECOVERY = ("RECOVERY.NON_FINITE", "skip", "RECOVERY.MAX_SKIPS", 3, "RECOVERY.ROLLBACKS", 1)
RECOVERY += ("RECOVERY.BAD_SAMPLES", 5, "DATASETS.TRAIN", "[corrupt]")


def assert_close(run, other):
    weights, expected = run.checkpoint()["model"], other.checkpoint()["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def test_skips_a_rollback_and_bad_samples_are_those_of_ddp(run, unbroken, layout):
    words = (*PLAIN, *RECOVERY, *planting(*FAULTS, DAMAGE))
    run.train(*words, *words_of(layout), ranks=4)
    reference = unbroken(*words, ranks=4)
    assert outline(incidents_of(run)) == outline(incidents_of(reference))
    assert {kind for _, kind, _ in outline(incidents_of(run))} == {
        *("non_finite", "rollback", "bad_sample")
    }
    assert_close(run, reference)
    assert run.results()["clean"]["fit"] == pytest.approx(reference.results()["clean"]["fit"], 1e-4)


def test_a_step_that_runs_out_of_memory_is_split(run, unbroken, layout):
    fault = plant("memory", 5, rank=1, fits=4 if layout == "hybrid" else 8)
    run.train(
        *PLAIN, "RECOVERY.OUT_OF_MEMORY", "split", *planting(fault), *words_of(layout), ranks=4
    )
    assert outline(incidents_of(run)) == [(5, "out_of_memory", "restart")]
    assert_close(run, unbroken(*PLAIN, *planting()))


def test_a_job_that_is_killed_and_stopped_ends_with_the_same_bits(new_run, layout):
    """The model has dropout and BatchNorm, and the data is augmented."""
    words, run = (*SHORT, *words_of(layout)), new_run()
    for what, at, code in [("SIGKILL", 6, 1), ("SIGTERM", 9, 143)]:
        fault = {"NAME": "Fault", "what": what, "at": at, "rank": 3}
        run.train(*words, *planting(fault), "--resume", ranks=4, expect=code)
    run.train(*words, *planting(), "--resume", ranks=4)
    unbroken = new_run("unbroken").train(*words, *planting(), ranks=4)
    assert_same_bits(run, unbroken)
    scored = new_run("scored").train("--eval-only", "MODEL.WEIGHTS", run.folder / "model_final.pth")
    assert scored.results()["clean"]["fit"] == pytest.approx(run.results()["clean"]["fit"], 1e-5)
