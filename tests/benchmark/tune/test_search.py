"""`--task tune`, with real jobs."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch
import yaml

from engine.benchmark.tune.memory_plans import MemoryPlans
from engine.benchmark.tune.peaks import Peaks
from engine.benchmark.tune.results import Row
from engine.benchmark.tune.time_limit import TimeLimit
from engine.config import flatten, get_cfg
from tests.runs import ROOT

QUICK = ("--iterations", 3, "--rounds", 3)
GPT = ("--config-file", "examples/gpt.yaml", "MODEL.DEVICE", "cpu")
ACCUMULATION, RECOMPUTATION = "SOLVER.ACCUMULATE_STEPS", "MODEL.ACTIVATION_CHECKPOINTING"
NO_COMPILER = ["MODEL.COMPILE.ENABLED", "refusal"]


def last_row_with(result, key):
    return next(row for row in result["candidates"][::-1] if key in row["changes"])


def first_row_with(result, key):
    return next(row for row in result["candidates"] if key in row["changes"])


def tool(name, *words, cwd):
    command = [sys.executable, ROOT / "tools" / name, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def trained_weights(folder, *words):
    folder.mkdir()
    tool("train_net.py", *words, "OUTPUT_DIR", "run", cwd=folder)
    return torch.load(folder / "run" / "model_final.pth")["model"]


def test_faults_are_rows_and_the_sound_gain_is_chosen(tune, planted, tmp_path):
    under = [
        ["MODEL.CHANNELS_LAST", "faster"],
        ["MODEL.CHANNELS_LAST", "wrong gradient"],
        ["KEEP_FREED_MEMORY", "faster"],
        ["NUM_THREADS", "fails in evaluation"],
        [ACCUMULATION, "segfault"],
        [RECOMPUTATION, "out of memory"],
        NO_COMPILER,
    ]
    children = set(psutil.Process().children(recursive=True))
    result = tune(*planted, *QUICK, "MODEL.ARGS.DROPOUT", 0.2, "NUM_THREADS", 0, under=under)
    assert result["exit"] == 0 and result["chosen"]["changes"] == {"KEEP_FREED_MEMORY": True}
    expected = {
        "MODEL.CHANNELS_LAST": (
            "another update",
            "The gradient of head.bias in backward pass 1 differs",
        ),
        ACCUMULATION: ("crashed", "Rank 0 got SIGSEGV."),
        RECOMPUTATION: ("out of memory", "planted shortage"),
        "MODEL.COMPILE.ENABLED": ("crashed", "ValueError: planted refusal"),
    }
    if len(os.sched_getaffinity(0)) > 1:
        expected["NUM_THREADS"] = ("crashed", "planted in evaluation")
    for key, (outcome, cause) in expected.items():
        row = first_row_with(result, key)
        assert row["outcome"] == outcome and cause in row["cause"] and cause in result["text"]
    left = set(psutil.Process().children(recursive=True)) - children
    assert all(each.ppid() == os.getpid() for each in left), "only the fork server may remain"

    written = flatten(yaml.safe_load(result["output"].read_text()))
    assert written.keys() == {
        *("_BASE_", "MODEL.ARGS.DROPOUT", "MODEL.ARGS.UNDER", "NUM_THREADS", "KEEP_FREED_MEMORY")
    }


@pytest.mark.slow
def test_batch_norm_gets_smaller_micro_batches_only_if_nothing_else_fits(tune, planted):
    words = [*planted, "MODEL.ARGS.BATCH_NORM", True, "--predict-world-size", 1]
    start = tune(*words)
    assert start["predicted"] and start["chosen"]["changes"] == {}
    assert "Chosen from predictions" in start["text"] and "no update checked" in start["text"]
    needed = start["chosen"]["predicted_bytes"]

    recomputing = tune(*words, "--memory-limit", f"{needed - 1}B")
    assert recomputing["chosen"]["changes"] == {RECOMPUTATION: True} and not recomputing["warnings"]

    limit = recomputing["chosen"]["predicted_bytes"] - 1
    cut = tune(*words, "--memory-limit", f"{limit}B")
    assert cut["chosen"]["changes"][ACCUMULATION] == 2
    assert cut["chosen"]["predicted_bytes"] <= limit
    assert "Warning: These settings alter the results" in cut["text"]
    assert "BatchNorm" in cut["output"].read_text()

    none = tune(*words, "--memory-limit", "1KiB")
    assert "No settings were found that work within 1.0 KiB" in none["exit"]
    assert not none["output"].exists()


def test_a_loader_with_a_fixed_batch_size_keeps_its_accumulation(tune, planted):
    words = [*planted, "MODEL.ARGS.FIXED_BATCH", 16, "--predict-world-size", 1]
    result = tune(*words, "--memory-limit", "100KiB")
    assert "the global batch would change" in first_row_with(result, ACCUMULATION)["cause"]
    assert result["exit"] and not result["output"].exists()


@pytest.mark.slow
def test_a_late_crash_undoes_only_its_own_change(tune, planted):
    under = [["MODEL.CHANNELS_LAST", "faster"], NO_COMPILER]
    under += [["KEEP_FREED_MEMORY", "faster"], ["KEEP_FREED_MEMORY", "late exit"]]
    words = [*planted, *QUICK, "HOOKS", "[{NAME: StopsAtOnce}]", "NUM_THREADS", 1]
    result = tune(*words, "MODEL.ARGS.FIXED_BATCH", 4, ACCUMULATION, 1, under=under)
    late = first_row_with(result, "KEEP_FREED_MEMORY")
    assert late["speed"] > 2 and (late["outcome"], late["cause"]) == (
        "crashed",
        "Rank 0 exited with 7.",
    )
    assert result["chosen"]["changes"] == {"MODEL.CHANNELS_LAST": True}
    assert first_row_with(result, ACCUMULATION)["outcome"] == "refused"


@pytest.mark.slow
def test_many_ranks_are_offered_every_layout_in_a_form_that_runs():
    cfg = get_cfg()
    cfg.merge_from_file(GPT[1])
    cfg.merge_from_list([*GPT[2:], "SOLVER.IMS_PER_BATCH", 16, "MODEL.ARGS.DEPTH", 8])
    with closing(Peaks(cfg, 16, TimeLimit(), scan_seconds=1)) as peaks:
        plans = MemoryPlans(cfg, 16, peaks, memory_limit=2**40)
        fitting = [plan for plan in plans.plans({}) if isinstance(peaks.predict(plan), int)]
    for key in ("FSDP.SHARD_SIZE", "TENSOR.SIZE", "PIPELINE.STAGES"):
        assert any(f"PARALLEL.{key}" in plan for plan in fitting)


def test_the_first_batches_on_a_gpu_do_not_make_a_job_fit():
    assert Row({}, predicted_bytes=24, cuda_bytes=3).peak_bytes == 24
    assert Row({}, predicted_bytes=24, measured_bytes=20, cuda_bytes=22).peak_bytes == 22


def test_a_starting_config_that_fails_ends_the_search_with_its_error(tune, planted):
    result = tune(*planted, "SEED", 2, under=[["SEED", "refusal"]])
    assert "The starting config crashed" in result["exit"] and "planted refusal" in result["exit"]
    result = tune(*planted, "--num-gpus", 3)
    assert result["exit"] == 2 and "which 3 ranks cannot share equally" in result["text"]
    assert not result["output"].exists()


def test_at_the_time_limit_the_starting_config_is_written(tune, planted):
    result = tune(*planted, "--time-limit", 2, under=[["SEED", "hang"]])
    assert result["exit"] == 0 and result["is_cut_short"] and result["chosen"]["changes"] == {}
    assert "The search ended at --time-limit" in result["output"].read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--output", ""], "needs --output FILE.yaml"),
        (["--output", "fast.json"], "Name a file that ends in .yaml"),
        (["--output", "/dev/null/fast.yaml"], "is no folder that can be written to"),
        (["--memory-limit", "much"], "is not a memory size"),
        (["--num-machines", 2], "give --predict-world-size"),
        (["--predict-world-size", 0], "Use 1 or more"),
    ],
)
def test_bad_flags_are_refused_before_the_search(tune, planted, words, message):
    result = tune(*planted, *words)
    assert result["exit"] == 2 and message in result["text"]


@pytest.mark.slow
def test_a_hang_and_a_kill_on_two_ranks_do_not_end_the_search(tune, planted):
    under = [
        ["MODEL.CHANNELS_LAST", "hang"],
        ["KEEP_FREED_MEMORY", "killed"],
        [RECOMPUTATION, "faster"],
        NO_COMPILER,
    ]
    result = tune(*planted, "--num-gpus", 2, "--time-limit", 200, *QUICK, under=under)
    assert first_row_with(result, "MODEL.CHANNELS_LAST")["outcome"] == "hung"
    assert "SIGKILL" in first_row_with(result, "KEEP_FREED_MEMORY")["cause"]
    assert result["chosen"]["changes"][RECOMPUTATION] and not result["is_cut_short"]


@pytest.mark.slow
def test_lower_precision_is_tried_only_if_allowed_and_is_checked_too(tune, planted):
    under = [["SOLVER.AMP.ENABLED", "faster"], NO_COMPILER]
    words = [*planted, *QUICK, "--num-gpus", 2, "MODEL.ARGS.BATCH_NORM", True]
    strict = tune(*words, under=under)
    assert not [r for r in strict["candidates"] if "bfloat16" in r["changes"].values()]
    assert last_row_with(strict, ACCUMULATION)["outcome"] == "alters results"

    allowed = tune(*words, "--allow-precision", "--iterations", 10, under=[*under, under[0]])
    assert allowed["chosen"]["changes"]["SOLVER.AMP.DTYPE"] == "bfloat16"
    assert 1e-4 < allowed["chosen"]["difference"] < 0.1 and "lower precision" in allowed["text"]
    assert first_row_with(allowed, "PARALLEL.DDP.COMPRESSION")["speed"]


@pytest.mark.slow
def test_smaller_micro_batches_under_batch_norm_are_measured_against_their_own_update(
    tune, planted
):
    words = [*planted, *QUICK, "MODEL.ARGS.BATCH_NORM", True]
    needed = tune(*words, "--predict-world-size", 1)["chosen"]["predicted_bytes"]
    result = tune(*words, "--memory-limit", f"{needed // 3}B", under=[NO_COMPILER])
    assert result["chosen"]["changes"][ACCUMULATION] > 1 and "BatchNorm" in result["warnings"][0]
    assert result["chosen"]["measured_bytes"] <= needed // 3


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_gpt_in_a_third_of_its_memory_makes_the_same_update(tune, tmp_path, ranks):
    """The memory task and `train_net.py` check the result. SGD keeps rounding errors small."""
    job = ["--num-gpus", ranks]

    def measured(*words):
        tool("benchmark.py", "--task", "memory", "--json", "m.json", *job, *words, cwd=tmp_path)
        found = json.loads((tmp_path / "m.json").read_text())["ranks"]
        return max(max(rank["peak_bytes"], rank["startup_peak_bytes"]) for rank in found)

    limit = measured(*GPT) // 3
    result = tune(*GPT, *job, "--memory-limit", f"{limit}B")
    tuned = ["--config-file", result["output"]]
    peak = measured(*tuned)

    steps = [*job, "SOLVER.OPTIMIZER", "SGD", "SOLVER.WARMUP_ITERS", 0, "SOLVER.BASE_LR", 0.1]
    steps += ["DATASETS.TEST", "[]", "SOLVER.MAX_ITER"]
    initial = trained_weights(tmp_path / "initial", *GPT, *steps, 1, "SOLVER.BASE_LR", 0)
    expected = trained_weights(tmp_path / "start", *GPT, *steps, 3)
    found = trained_weights(tmp_path / "fitted", *tuned, *steps, 3)
    error = max((found[k] - w).norm() / (w - initial[k]).norm() for k, w in expected.items())
    print(result["text"], f"limit {limit}, peak {peak}, worst tensor's update {error:.1e}")
    assert peak <= limit and error < 1e-3


@pytest.mark.slow
def test_a_signal_leaves_no_process_and_no_file(planted, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, ROOT / "tools/benchmark.py", "--task", "tune", *planted]
    command += ["--num-gpus", "2", "--output", tmp_path / "fast.yaml"]
    search = psutil.Popen(command, env=os.environ | {"TMPDIR": str(scratch)})
    while not list(scratch.glob("hookline-*/hookline-*")):
        assert search.poll() is None
        time.sleep(0.05)
    children = search.children(recursive=True)
    search.send_signal(signal.SIGTERM)
    assert search.wait(30) == 128 + signal.SIGTERM
    _, alive = psutil.wait_procs(children, 10)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert not list(scratch.glob("hookline-*")) and not (tmp_path / "fast.yaml").exists()


@pytest.mark.cuda
@pytest.mark.slow
def test_on_a_gpu_it_tries_the_switches_of_cuda(tune, planted):
    words = [*planted, *QUICK, "--allow-precision", "MODEL.DEVICE", "cuda"]
    result = tune(*words, under=[["CUDNN_BENCHMARK", "faster"], NO_COMPILER])
    assert result["chosen"]["changes"]["CUDNN_BENCHMARK"], result["text"]
    for key in ("SOLVER.AMP.ENABLED", "MODEL.CHANNELS_LAST", ACCUMULATION, RECOMPUTATION):
        assert first_row_with(result, key)["speed"], result["text"]
    assert last_row_with(result, "MODEL.COMPILE.MODE")["outcome"] == "crashed"
