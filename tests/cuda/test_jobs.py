"""Whole jobs on CUDA, against the same job on the CPU, on one rank, or unbroken."""

import math
import signal

import pytest
import torch

from engine import DefaultTrainer, comm, default_setup, hooks, load_config
from engine.evaluation import flatten_results_dict
from tests.parallel.layouts import words_of
from tests.planted import slow
from tests.runs import CUDA, ROOT, assert_same_bits, fault, with_hooks

pytestmark = pytest.mark.cuda

CONFIGS = sorted([*ROOT.glob("configs/examples/*.yaml"), *ROOT.glob("configs/quickstart/*.yaml")])
# Nothing that differs between devices or numbers of ranks: no dropout, BatchNorm or Nudge.
PLAIN = ("HOOKS", "[]", "MODEL.ARGS.random", False, "SOLVER.MAX_ITER", 12)
EVERY_HOOK = (
    {"NAME": "ValidationLoss", "dataset": "clean", "period": 8},
    {"NAME": "EarlyStopping", "metric": "validation/total_loss", "patience": 9},
    {"NAME": "ReduceLROnPlateau", "metric": "validation/total_loss", "patience": 1, "min_delta": 9},
    {"NAME": "EMA", "decay": 0.7},
    {"NAME": "GradNorm", "period": 5},
    {"NAME": "BestCheckpointer", "val_metric": "fit/error", "mode": "min"},
    {"NAME": "TimeLimit", "limit": "1h"},
    {"NAME": "MemoryBreakdown"},
    {"NAME": "TorchMemoryStats", "period": 10},
    {"NAME": "TorchProfiler", "enable_predicate": [2], "save_tensorboard": False},
    {"NAME": "CallbackHook"},
)


def assert_close(run, other, tolerance):
    weights, expected = run.checkpoint()["model"], other.checkpoint()["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


def test_the_quick_start_learns_and_eval_only_scores_it_the_same(train_net, run):
    words = ("--config-file", ROOT / "configs/quickstart/digits.yaml", *CUDA)
    assert "Rank 0 of 1 on cuda:0" in train_net(*words, "OUTPUT_DIR", run.folder)
    trained = run.results()
    assert trained["digits_test"]["classification"]["top1"] > 95
    for ranks in (1, 2):
        (run.folder / "results.json").unlink()
        assert run.train(*words, "--eval-only", "--resume", ranks=ranks).results() == trained


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_each_example_trains_and_evaluates_on_two_ranks(run, config):
    run.train("--config-file", config, *CUDA, "SOLVER.MAX_ITER", 6, "LOG_PERIOD", 3, ranks=2)
    scores = flatten_results_dict(run.results())
    assert scores and all(map(math.isfinite, scores.values()))
    assert run.metrics()[0]["memory/max_allocated_mb"] > 0
    assert all(weight.is_cpu for weight in run.checkpoint()["model"].values())


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_weights_are_those_of_the_cpu(run, unbroken, ranks):
    words = (*PLAIN, "SOLVER.ACCUMULATE_STEPS", 2, "SOLVER.CLIP_GRADIENTS.ENABLED", True)
    assert_close(run.train(*words, *CUDA, ranks=ranks), unbroken(*words), 1e-5)


@pytest.mark.parametrize("layout", ["tensor+fsdp", *map(slow, ["hybrid", "tensor+replicas"])])
def test_a_layout_gives_the_gpt_the_weights_of_the_cpu(run, unbroken, monkeypatch, layout):
    monkeypatch.setenv("HOOKLINE_SHARE_GPUS", "1")
    words = ("--config-file", ROOT / "configs/examples/gpt.yaml", "SOLVER.MAX_ITER", 3)
    words += ("MODEL.ARGS.WIDTH", 16, "MODEL.ARGS.DEPTH", 2, "MODEL.ARGS.CONTEXT", 8)
    words += ("SOLVER.ACCUMULATE_STEPS", 2, "DATASETS.TEST", "[]")
    run.train(*words, *CUDA, *words_of(layout), ranks=4)
    assert_close(run, unbroken(*words, "MODEL.DEVICE", "cpu"), 1e-5)


@pytest.mark.slow
def test_tensor_parallelism_in_float16_with_dropout_resumes_to_the_same_bits(new_run):
    words = (*CUDA, "DETERMINISTIC", True, "SOLVER.MAX_ITER", 25, "SOLVER.AMP.ENABLED", True)
    words += (*words_of("tensor+fsdp"), "PARALLEL.FSDP.LOW_PRECISION_GATHER", True)
    run = new_run().train(*words, *fault("raise", 22), ranks=2, expect=1)
    run.train(*words, "--resume", ranks=2)
    assert_same_bits(run, new_run("unbroken").train(*words, ranks=2))


def trainer_with_a_low_scale(args):
    """A scaler starts high, and would skip its first steps."""
    cfg = load_config(args)
    default_setup(cfg, args)
    trainer = DefaultTrainer(cfg)
    if trainer.precision.scaler:
        trainer.precision.scaler = torch.amp.GradScaler("cuda", init_scale=256)
    return trainer


def train_with_a_low_scale(args):
    trainer_with_a_low_scale(args).train()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 1e-2)])
def test_ddp_in_mixed_precision_stays_near_float32(run, unbroken, dtype, tolerance):
    mixed = ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype)
    run.train(*PLAIN, *CUDA, *mixed, ranks=2, main=train_with_a_low_scale)
    assert_close(run, unbroken(*PLAIN), tolerance)
    with pytest.raises(AssertionError):
        assert_close(run, unbroken(*PLAIN), 1e-6)


def overflow_on_rank_1(args):
    from tests.project import cues

    trainer, weights = trainer_with_a_low_scale(args), []

    def look(trainer):
        weights.append(trainer.model.layers[0].weight.detach().clone())
        if (trainer.iter, comm.get_rank()) == (1, 1):
            cues["loss_factor"] = 1e6

    trainer.register_hooks([hooks.CallbackHook(before_step=look)])
    trainer.train()
    assert [torch.equal(*weights[step : step + 2]) for step in range(3)] == [False, True, False]


def test_an_overflow_on_one_rank_skips_the_step_on_both(run):
    words = (*PLAIN, *CUDA, "SOLVER.MAX_ITER", 4, "SOLVER.AMP.ENABLED", True)
    run.train(*words, "SOLVER.CLIP_GRADIENTS.ENABLED", True, ranks=2, main=overflow_on_rank_1)
    assert run.checkpoint()["trainer"]["precision"]["scale"] == 128


def test_sync_batch_norm_on_two_ranks_is_batch_norm_on_one(new_run):
    words = ("HOOKS", "[]", "MODEL.ARGS.dropout", 0.0, "SOLVER.MAX_ITER", 8, *CUDA)
    alone = new_run("alone").train(*words)
    assert any("running_var" in name for name in alone.checkpoint()["model"])
    assert_close(new_run().train(*words, "MODEL.SYNC_BN", True, ranks=2), alone, 1e-4)


def with_every_hook(args):
    cfg = load_config(args)
    default_setup(cfg, args)
    trainer = DefaultTrainer(cfg)
    built_in = {kind for _, kind in hooks.HOOK_REGISTRY if kind.__module__.startswith("engine.")}
    assert built_in <= set().union(*comm.all_gather({type(hook) for hook in trainer.hooks}))
    trainer.resume_or_load(args.resume)
    trainer.train()


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_every_built_in_hook_a_resumed_run_ends_with_the_same_bits(new_run, ranks):
    words = (*CUDA, "DETERMINISTIC", True, "SOLVER.MAX_ITER", 20, "SOLVER.AMP.ENABLED", True)
    words += ("SOLVER.OPTIMIZER", "AdamW", "SOLVER.BASE_LR", 0.01, "SOLVER.ACCUMULATE_STEPS", 2)
    words += ("TEST.PRECISE_BN.ENABLED", True, "TEST.PRECISE_BN.NUM_ITER", 2)
    words += ("DATALOADER.NUM_WORKERS", 1, "MODEL.ACTIVATION_CHECKPOINTING", True)
    stop = {"NAME": "Fault", "what": "SIGTERM", "at": 10}
    options = {"ranks": ranks, "main": with_every_hook}
    unbroken = new_run("unbroken").train(*words, *with_hooks(*EVERY_HOOK), **options)
    run = new_run()
    run.train(*words, *with_hooks(*EVERY_HOOK, stop), expect=128 + signal.SIGTERM, **options)
    run.train("--resume", *words, *with_hooks(*EVERY_HOOK), **options)

    assert_same_bits(run, unbroken)
    assert run.results() == unbroken.results()
    assert "Peak memory on cuda:0" in run.output and "The learning rate is now" in run.output
    assert (run.folder / "profiler-trace-iter2.json").exists()
    scored = new_run("scored").train(
        *("--eval-only", *words, "MODEL.WEIGHTS", run.folder / "model_final.pth"),
        *with_hooks(*EVERY_HOOK),
    )
    assert scored.results() == run.results()


def test_a_restart_after_a_kill_ends_with_the_same_bits(new_run, tmp_path):
    words = (*CUDA, "DETERMINISTIC", True, "SOLVER.MAX_ITER", 25)
    kill = fault("SIGKILL", 22, rank=1, once=str(tmp_path / "once"))
    run = new_run().train("--max-restarts", 1, *words, *kill, ranks=2)
    assert "Restarting (1 of 1)" in run.output
    assert_same_bits(run, new_run("unbroken").train(*words, ranks=2))


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=" to ".join)
def test_a_run_goes_on_on_the_other_kind_of_device(run, unbroken, devices):
    run.train(*PLAIN, "MODEL.DEVICE", devices[0], "SOLVER.MAX_ITER", 6)
    run.train("--resume", *PLAIN, "MODEL.DEVICE", devices[1])
    assert_close(run, unbroken(*PLAIN), 1e-5)
