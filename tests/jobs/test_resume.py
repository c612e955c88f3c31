"""A run that is stopped and resumed ends as an unbroken one does."""

import json
import signal
from collections import defaultdict

import pytest
import torch

from tests.runs import assert_rising, assert_same_bits, fault, with_hooks

TERMINATED = 128 + signal.SIGTERM
EVERYTHING = (
    *("DATALOADER.NUM_WORKERS", 1, "SOLVER.ACCUMULATE_STEPS", 2),
    *("SOLVER.AMP.ENABLED", True, "SOLVER.OPTIMIZER", "AdamW", "SOLVER.BASE_LR", 0.01),
)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (1, ()),
        (1, ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16")),
        (1, ("TEST.PRECISE_BN.ENABLED", True, "TEST.PRECISE_BN.NUM_ITER", 3)),
        (3, EVERYTHING),
    ],
)
def test_resumed_run_ends_with_the_same_bits(run, unbroken, ranks, words):
    run.train(*words, *fault("SIGTERM", 6, rank=ranks - 1), ranks=ranks, expect=TERMINATED)
    assert run.latest()["iteration"] == 7
    run.train("--resume", *words, *fault("SIGTERM", 21), ranks=ranks, expect=TERMINATED)
    run.train("--resume", *words, ranks=ranks)

    reference = unbroken(*words, ranks=ranks)
    assert_same_bits(run, reference)
    assert_rising(run)
    losses = {record["iteration"]: record.get("total_loss") for record in run.metrics()}
    assert all(losses[r["iteration"]] == r.get("total_loss") for r in reference.metrics())


@pytest.mark.slow
def test_resume_is_exact_over_gloo_with_several_buckets(new_run, monkeypatch):
    monkeypatch.setenv("HOOKLINE_SHARED_MEMORY", "0")
    words = ("PARALLEL.DDP.BUCKET_CAP_MB", 0.001, "MODEL.ARGS.width", 200)
    run = new_run().train(*words, *fault("SIGUSR1", 11, rank=1), ranks=3, expect=138)
    assert_same_bits(run.train("--resume", *words, ranks=3), new_run("b").train(*words, ranks=3))


def test_a_chosen_seed_is_recorded_kept_on_resume_and_reruns_the_job(new_run):
    run = new_run().train("SEED", -1, *fault("SIGTERM", 12), ranks=2, expect=TERMINATED)
    run.train("--resume", "SEED", -1, ranks=2)
    rerun = new_run("rerun").train("--config-file", run.folder / "config.yaml", ranks=2)
    assert_same_bits(run, rerun)


def test_other_ranks_and_workers_see_the_same_samples_and_augmentations(new_run, tmp_path):
    def seen(name):
        by_step = defaultdict(list)
        for file in tmp_path.glob(f"{name}.[0-9]"):
            for iteration, samples in map(json.loads, file.read_text().splitlines()):
                by_step[iteration] += samples
        return {iteration: sorted(samples) for iteration, samples in by_step.items()}

    new_run("a").train("MODEL.ARGS.trace", tmp_path / "whole")
    trace = ("MODEL.ARGS.trace", tmp_path / "broken")
    run = new_run("b")
    run.train(
        *trace, "DATALOADER.NUM_WORKERS", 1, *fault("SIGTERM", 12), ranks=3, expect=TERMINATED
    )
    run.train(
        "--resume", *trace, "DATALOADER.NUM_WORKERS", 2, "SOLVER.ACCUMULATE_STEPS", 2, ranks=2
    )
    assert len(seen("whole")) == 40
    assert seen("broken") == seen("whole")


def test_scaled_values_stay_as_the_first_launch_set_them(run):
    words = ("SOLVER.REFERENCE_WORLD_SIZE", 1, "SOLVER.IMS_PER_BATCH", 12)
    run.train(*words, *fault("SIGTERM", 6), ranks=2, expect=TERMINATED)
    run.train("--resume", *words, ranks=3)
    assert run.checkpoint()["iteration"] == 19
    assert run.checkpoint()["trainer"]["ranks"][0]["data"]["loader"]["position"] == 20 * 24
    assert [r["lr"] for r in run.metrics() if r["iteration"] == 14] == [pytest.approx(0.1)]


def test_edited_rate_length_and_momentum_take_effect_and_are_shown(run):
    run.train("SOLVER.MAX_ITER", 20)
    run.train("--resume", "SOLVER.BASE_LR", 0.02, "SOLVER.MOMENTUM", 0.5, "LOG_PERIOD", 1)
    rates = {record["iteration"]: record.get("lr") for record in run.metrics()}
    assert (rates[19], rates[20], rates[39]) == pytest.approx((0.05, 0.02, 0.002))
    groups = run.checkpoint()["trainer"]["optimizers"]["optimizer"]["state"]["param_groups"]
    assert {group["momentum"] for group in groups} == {0.5}
    assert ["SOLVER.BASE_LR", "0.05", "0.02"] in [line.split() for line in run.output.splitlines()]
    assert_rising(run)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("MODEL.ARGS.width", 8), "another model"),
        (("MODEL.ARGS.random", False), "another model"),
        (("SOLVER.OPTIMIZER", "Adam"), "SOLVER.OPTIMIZER"),
        (("SEED", 4), "SEED is 4"),
    ],
)
def test_an_edit_that_cannot_take_effect_is_refused_and_changes_nothing(run, edit, message):
    before = run.train("SOLVER.MAX_ITER", 3).contents()
    run.train("--resume", *edit, expect=2)
    assert message in run.output
    assert "Traceback" not in run.output
    assert before.items() <= run.contents().items()


@pytest.mark.parametrize(("where", "rank"), [("process", 1), ("evaluate", 0)])
def test_a_crashing_evaluator_loses_nothing_and_runs_first_on_resume(run, unbroken, where, rank):
    run.train(*fault("raise", 12, where=where, rank=rank), ranks=2, expect=1)
    assert run.latest()["iteration"] == 14
    assert run.latest()["trainer"]["pending"] == "EvalHook"
    run.train("--resume", ranks=2)
    assert_same_bits(run, unbroken(ranks=2))
    scores = [(r["iteration"], r["fit/error"]) for r in run.metrics() if "fit/error" in r]
    assert [iteration for iteration, _ in scores] == [14, 29, 40]
    assert run.checkpoints() == unbroken(ranks=2).checkpoints()


def test_a_failed_final_evaluation_is_all_that_a_resume_does(run, unbroken):
    run.train(*fault("raise", 39, where="evaluate"), ranks=2, expect=1)
    assert run.train("--resume", ranks=2).results() == unbroken(ranks=2).results()
    assert_same_bits(run, unbroken(ranks=2))


@pytest.mark.parametrize(("ranks", "shared"), [(1, "1"), (3, "1"), (3, "0")])
def test_one_ranks_request_stops_all_after_the_next_step(run, monkeypatch, ranks, shared):
    monkeypatch.setenv("HOOKLINE_SHARED_MEMORY", shared)
    run.train(*fault("stop", 16, rank=ranks - 1), ranks=ranks)
    assert run.checkpoint()["iteration"] == 17
    assert run.metrics()[-1]["fit/error"] == run.results()["clean"]["fit"]["error"]


def test_a_stop_request_outlives_a_kill_but_not_its_fulfilment(run, unbroken):
    stop = {"NAME": "Fault", "what": "stop", "at": 9, "rank": 1}
    run.train(*with_hooks(stop, stop | {"what": "raise", "where": "evaluate"}), ranks=2, expect=1)
    assert run.train("--resume", ranks=2).checkpoint()["iteration"] == 10
    assert_same_bits(run.train("--resume", ranks=2), unbroken(ranks=2))


def test_best_score_and_retention_survive_restarts(new_run):
    best = {"NAME": "BestCheckpointer", "val_metric": "fit/error", "mode": "max"}
    words = ("SOLVER.MAX_TO_KEEP", 2, "TEST.EVAL_PERIOD", 5)
    kill = {"NAME": "Fault", "what": "SIGKILL", "at": 27}
    run = new_run().train(*words, *with_hooks(best, kill), ranks=2, expect=1)
    assert run.latest()["iteration"] == 24
    run.train("--resume", *words, *with_hooks(best), ranks=2)
    scores = {r["iteration"]: r["fit/error"] for r in run.metrics() if "fit/error" in r}
    assert run.checkpoint("model_best.pth")["iteration"] == max(scores, key=scores.get) < 24
    assert run.checkpoints() == [f"model_{n}.pth" for n in ("0000029", "0000039", "best", "final")]
    assert (run.folder / "last_checkpoint").read_text() == "model_final.pth"


@pytest.mark.gpu
def test_deterministic_kernels_make_a_resume_exact_on_cuda(new_run):
    words = ("MODEL.DEVICE", "cuda", "DETERMINISTIC", True, *EVERYTHING)
    with (run := new_run()).start(*words, *fault("SIGTERM", 12)) as job:
        job.finish(TERMINATED)
    for each, resume in ((run, ["--resume"]), (reference := new_run("b"), [])):
        with each.start(*resume, *words) as job:
            job.finish()
    assert_same_bits(run, reference)
    assert all(
        weight.device == torch.device("cpu") for weight in run.checkpoint()["model"].values()
    )
