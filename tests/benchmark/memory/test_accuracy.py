"""Measurements against torch's profiler and arithmetic, and predictions against measurements."""

import gc
import itertools
import json
import os
import subprocess
import sys
import time

import pytest
import torch

from engine import DefaultTrainer
from engine.benchmark.memory.measure import measure
from engine.benchmark.memory.predict import Predictor
from engine.events import EventStorage
from engine.memory.fake_process_group import fake_process_group
from tests.parallel.layouts import LAYOUTS, words_of

DEEP_MLP, GPT, CNN = "benchmark/deep_mlp.yaml", "examples/gpt.yaml", "benchmark/resnet18.yaml"
STRATEGIES = ["ddp", "zero", "fsdp", "pipeline"]
WIDTH, DEPTH = 256, 16
WEIGHTS = DEPTH * (WIDTH + 1) * WIDTH * 4
SMALL_MLP = (
    f"MODEL.ARGS.WIDTH {WIDTH} MODEL.ARGS.DEPTH {DEPTH} SOLVER.IMS_PER_BATCH 64 "
    "SOLVER.OPTIMIZER AdamW PARALLEL.PIPELINE.CHUNKS 8"
)
SMALL_GPT = "MODEL.ARGS.DEPTH 2 SOLVER.IMS_PER_BATCH 8 PARALLEL.PIPELINE.CHUNKS 2"
# A child's ru_maxrss starts at its parent's size, so a small process stands in for pytest.
PEAK_KIB_OF = (
    "import resource, subprocess, sys; subprocess.check_output(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_each(configs):
    return {name: measure(cfg) for name, cfg in configs.items()}


def profiled_peak(cfg):
    """The most that torch's allocator had handed out in the third step, with no tracker about."""
    cfg = cfg.clone()
    cfg.merge_from_list(["OUTPUT_DIR", "", "DATASETS.TEST", []])
    loader = DefaultTrainer.build_train_loader(cfg)  # so that the data set is not counted

    class Trainer(DefaultTrainer):
        build_train_loader = classmethod(lambda *_: loader)

    gc.collect()  # or what an earlier profile allocated would be subtracted from this one
    with torch.profiler.profile(profile_memory=True) as profile, EventStorage() as storage:
        trainer = Trainer(cfg)
        trainer.storage = storage
        trainer.run_step()
        trainer.run_step()
        with torch.profiler.record_function("third step"):
            trainer.run_step()
    events = profile.profiler.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "third step")
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    totals = itertools.accumulate(size for _, size in changes)
    return max(total for (at, _), total in zip(changes, totals, strict=True) if at >= start)


def worst_error(cfg, measured):
    """How far the prediction is from any of the ranks that it stands for."""
    predictor = Predictor(cfg, measured.world_size)
    predicted = {rank.stage: rank.usage.peak_bytes for rank in predictor.report().ranks}
    assert not predictor.real_tensors, predictor.notes
    errors = [predicted[rank.stage] / rank.usage.peak_bytes - 1 for rank in measured.ranks]
    return max(errors, key=abs)


@pytest.fixture(scope="module")
def configs(config):
    overrides = {name: f"PARALLEL.STRATEGY {name}" for name in STRATEGIES}
    overrides["gpipe"] = "PARALLEL.STRATEGY pipeline PARALLEL.PIPELINE.SCHEDULE gpipe"
    overrides["splitting"] = "RECOVERY.OUT_OF_MEMORY split"
    overrides["with everything"] = (
        "SOLVER.AMP.ENABLED True SOLVER.ACCUMULATE_STEPS 2 MODEL.ACTIVATION_CHECKPOINTING True "
        "SOLVER.CLIP_GRADIENTS.ENABLED True PARALLEL.DDP.COMPRESSION bfloat16 "
        "MODEL.BLOCKS OrthogonalLinear"
    )
    made = {name: config(DEEP_MLP, f"{SMALL_MLP} {each}") for name, each in overrides.items()}
    made["with everything"].HOOKS = [{"NAME": "EMA"}]
    return made | {"gpt": config(GPT, f"{SMALL_GPT} PARALLEL.STRATEGY fsdp MODEL.ARGS.META True")}


@pytest.fixture(scope="module")
def measured(configs, run_ranks):
    return run_ranks(measure_each, 2, configs)[0]


@pytest.mark.parametrize(("file", "overrides"), [(DEEP_MLP, SMALL_MLP), (GPT, SMALL_GPT)])
def test_the_measured_peak_is_the_profilers(config, file, overrides):
    cfg = config(file, overrides)
    assert measure(cfg).ranks[0].usage.peak_bytes == pytest.approx(profiled_peak(cfg), rel=0.02)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp"])
def test_a_ranks_measured_peak_is_the_profilers(configs, measured, strategy):
    """The profiler misses what gloo's threads free, so it watches a rank that has no peers."""
    with fake_process_group(0, 2):
        profiled = profiled_peak(configs[strategy])
    assert measured[strategy].ranks[0].usage.peak_bytes == pytest.approx(profiled, rel=0.02)


@pytest.mark.parametrize(
    ("strategy", "parameters", "moments", "step_counts"),
    [
        ("ddp", WEIGHTS, 2 * WEIGHTS, 2 * DEPTH),
        ("zero", WEIGHTS, WEIGHTS, DEPTH),
        ("fsdp", WEIGHTS // 2, WEIGHTS, 2 * DEPTH),
        ("pipeline", WEIGHTS // 2, WEIGHTS, DEPTH),
    ],
)
def test_state_matches_arithmetic(measured, strategy, parameters, moments, step_counts):
    assert [rank.rank for rank in measured[strategy].ranks] == [0, 1]
    for rank in measured[strategy].ranks:
        assert rank.usage.at_peak["parameters"] == parameters
        assert rank.usage.at_peak["optimizer"] == moments + 4 * step_counts


def test_splitting_holds_the_gradients_beside_the_buckets(measured):
    splitting, ddp = (measured[name].ranks[0].usage.peak_bytes for name in ("splitting", "ddp"))
    assert 0.7 * WEIGHTS < splitting - ddp <= WEIGHTS


def test_zero_lowers_the_peak_and_fsdp_lowers_it_further(measured):
    ddp, zero, fsdp = (measured[name].ranks[0].usage for name in STRATEGIES[:3])
    assert ddp.peak_bytes > 1.2 * zero.peak_bytes > 1.4 * fsdp.peak_bytes
    assert fsdp.at_peak["communication"] > 0


def test_1f1b_holds_two_chunks_where_gpipe_holds_eight(measured):
    one_by_one, gpipe = (measured[name].ranks[0].usage.highest for name in ("pipeline", "gpipe"))
    assert one_by_one["activations"] < gpipe["activations"] / 2


def test_a_hooks_copy_of_the_weights_is_counted(measured):
    assert measured["with everything"].ranks[0].usage.at_peak["other"] >= WEIGHTS


def test_a_save_under_sharding_joins_one_tensor_at_a_time_on_rank_0(measured):
    first, second = measured["fsdp"].ranks
    assert first.save_bytes - second.save_bytes == pytest.approx(WIDTH * WIDTH * 4, rel=0.01)


@pytest.mark.parametrize("name", [*STRATEGIES, "with everything", "gpt"])
def test_the_prediction_is_the_measurement(configs, measured, name):
    assert abs(worst_error(configs[name], measured[name])) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("file", [DEEP_MLP, GPT, CNN])
def test_predictions_for_every_strategy_and_model(config, run_ranks, file, ranks):
    configs = {s: config(file, f"SOLVER.OPTIMIZER AdamW PARALLEL.STRATEGY {s}") for s in STRATEGIES}
    measured = run_ranks(measure_each, ranks, configs)[0]
    errors = {name: worst_error(cfg, measured[name]) for name, cfg in configs.items()}
    print(file, ranks, {name: f"{error:+.2%}" for name, error in errors.items()})
    assert max(map(abs, errors.values())) < 0.05


LEAN = (
    "SOLVER.AMP.ENABLED True PARALLEL.FSDP.LOW_PRECISION_GATHER True MODEL.ARGS.META True "
    "SOLVER.ACCUMULATE_STEPS 2 MODEL.ACTIVATION_CHECKPOINTING True SOLVER.IMS_PER_BATCH 8"
)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["", LEAN], ids=["whole", "lean"])
def test_predictions_for_the_layouts_of_a_mesh(config, run_ranks, overrides):
    """This needs an idle machine: a gloo thread that waits for a core frees its buffers late."""
    configs = {name: config(GPT, " ".join([overrides, *words_of(name)])) for name in LAYOUTS}
    measured = run_ranks(measure_each, 4, configs)[0]
    errors = {name: worst_error(cfg, measured[name]) for name, cfg in configs.items()}
    print("FIG", {name: f"{error:+.2%}" for name, error in errors.items()})
    assert max(map(abs, errors.values())) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("file", [DEEP_MLP, GPT, CNN])
def test_measurements_of_whole_models_against_the_profiler(config, file):
    cfg = config(file, "SOLVER.OPTIMIZER AdamW")
    error = measure(cfg).ranks[0].usage.peak_bytes / profiled_peak(cfg) - 1
    print(file, f"{error:+.2%}")
    assert abs(error) < 0.02


def predict_on_1024_ranks(request, tmp_path, overrides):
    """Return rank 0's prediction, and the bytes of memory that making it took."""
    words = (
        f"--task memory --config-file {GPT} --predict-world-size 1024 {overrides} "
        "MODEL.ARGS.CONTEXT 2048 SOLVER.IMS_PER_BATCH 1024 MODEL.DEVICE cpu --json"
    )
    root, started = request.config.rootpath, time.monotonic()
    command = [sys.executable, root / "tools/benchmark.py", *words.split(), tmp_path / "out.json"]
    env = {**os.environ, "PYTHONPATH": str(root)}
    kib = int(subprocess.check_output([sys.executable, "-c", PEAK_KIB_OF, *command], env=env))
    print(f"{time.monotonic() - started:.1f} s, {kib / 2**20:.2f} GiB")
    (rank,) = json.loads((tmp_path / "out.json").read_text())["ranks"]
    return rank, kib * 1024


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_seven_billion_parameters_on_1024_ranks(request, tmp_path, strategy):
    size = "MODEL.ARGS.WIDTH 4096 MODEL.ARGS.DEPTH 35 MODEL.ARGS.HEADS 32"
    rank, used = predict_on_1024_ranks(request, tmp_path, f"{size} PARALLEL.STRATEGY {strategy}")
    assert used < 2e9
    shards = 1024 if strategy == "fsdp" else 1
    assert rank["at_peak"]["parameters"] * shards / 4 == pytest.approx(7.06e9, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "shards"),
    [
        ("PARALLEL.STRATEGY fsdp PARALLEL.FSDP.SHARD_SIZE 64", 64),
        ("PARALLEL.TENSOR.SIZE 8", 8),
        ("PARALLEL.STRATEGY fsdp PARALLEL.TENSOR.SIZE 8", 1024),
        ("PARALLEL.STRATEGY fsdp PARALLEL.TENSOR.SIZE 8 PARALLEL.FSDP.SHARD_SIZE 16", 128),
    ],
)
def test_seventy_billion_parameters_on_1024_ranks(request, tmp_path, layout, shards):
    size = "MODEL.ARGS.WIDTH 8192 MODEL.ARGS.DEPTH 87 MODEL.ARGS.HEADS 64 MODEL.ARGS.META True"
    rank, used = predict_on_1024_ranks(request, tmp_path, f"{size} {layout}")
    assert used < 4 * 2**30
    assert rank["at_peak"]["parameters"] * shards / 4 == pytest.approx(70.1e9, rel=0.01)
