"""tools/benchmark.py's timing tasks. Nothing here depends on how fast the machine is."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from engine import default_argument_parser, load_config
from engine.benchmark import scaling
from engine.benchmark.baseline import HandWrittenLoop
from engine.benchmark.timing import speed_ratio
from engine.benchmark.trainer import BenchmarkTrainer, temporary_run

TOOL = Path(__file__).parents[2] / "tools" / "benchmark.py"
TINY = ["--config-file", "benchmark/tiny_mlp.yaml", "MODEL.DEVICE", "cpu"]

SLEEPERS = """
import time
import torch
from engine.data import DatasetCatalog
from engine.hooks import HOOK_REGISTRY
from engine import HookBase

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.zeros(64), 0

DatasetCatalog.register("slow_to_load", Slow)

@HOOK_REGISTRY.register()
class Sleeper(HookBase):
    def after_step(self):
        time.sleep(0.1)

@HOOK_REGISTRY.register()
class Quitter(HookBase):
    def after_step(self):
        self.trainer.request_stop("enough")
"""


@pytest.fixture(scope="module")
def sleepers(tmp_path_factory):
    path = tmp_path_factory.mktemp("project") / "sleepers.py"
    path.write_text(SLEEPERS)
    return ["IMPORTS", f"[{path}]"]


@pytest.fixture
def benchmark(tmp_path, monkeypatch):
    def run(*words):
        short = ["--warmup", "1", "--rounds", "3", "--iterations", "2"]
        output = tmp_path / "result.json"
        words = [TOOL, *TINY, *short, "--json", output, *words]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # on a busy machine, threads can wait longer than the sleepers
        try:
            runpy.run_path(str(TOOL))["cli"]()
        finally:
            torch.set_num_threads(threads)
        return json.loads(output.read_text())

    return run


def test_a_config_with_every_recovery_key_can_be_timed(benchmark):
    keys = ("NON_FINITE=skip", "ROLLBACKS=1", "BAD_SAMPLES=1", "OUT_OF_MEMORY=split")
    assert len(benchmark(*(f"RECOVERY.{key}" for key in keys))["rounds"]) == 3


def test_train_reports_both_loops_and_leaves_the_run_folder_alone(benchmark, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    files = {"metrics.json": "mine", "last_checkpoint": "model_final.pth", "config.yaml": "{}"}
    for name, text in files.items():
        (run / name).write_text(text)
    result = benchmark(
        "--num-gpus", 2, "--resume", "OUTPUT_DIR", run, "SOLVER.CHECKPOINT_PERIOD", 1
    )
    assert {file.name: file.read_text() for file in run.iterdir()} == files
    assert result["ranks"] == 2
    for part in (result, result["hand_written"]):
        assert part["seconds_per_iteration"] == sorted(part["rounds"])[1]
        assert part["samples_per_second"] * part["seconds_per_iteration"] == pytest.approx(64)


def twin_and_trainer(*overrides):
    with temporary_run(
        load_config(default_argument_parser().parse_args([*TINY, *overrides]))
    ) as cfg:
        trainer = BenchmarkTrainer(cfg)
        twin = HandWrittenLoop(trainer, trainer.replay_cached_batches())

        def script():
            yield 9
            return [parameter.detach().clone() for parameter in trainer.model.parameters()]

        ours = trainer.measure(script())
    for _ in range(10):
        twin.step()
    return ours, [parameter.detach() for parameter in twin.model.parameters()]


def test_the_hand_written_loop_does_the_same_work(run_ranks):
    clipped = ["SOLVER.CLIP_GRADIENTS.ENABLED=True", "SOLVER.CLIP_GRADIENTS.CLIP_VALUE=0.01"]
    for ours, theirs in run_ranks(twin_and_trainer, 2, "SOLVER.ACCUMULATE_STEPS=2", *clipped):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_eval_counts_real_samples_when_there_are_fewer_than_a_batch(benchmark):
    result = benchmark("--task", "eval", "--num-gpus", 2, "MODEL.ARGS.SAMPLES", 5)
    assert result["samples_per_second"] * result["seconds_per_iteration"] == pytest.approx(10)


def test_data_names_the_bottleneck(benchmark, sleepers, capsys):
    slow = ["DATASETS.TRAIN", "[slow_to_load]", "SOLVER.IMS_PER_BATCH", 4]
    result = benchmark("--task", "data", *sleepers, *slow)
    assert result["seconds_per_iteration"] >= 4 * 0.02
    assert "The loader is the bottleneck" in capsys.readouterr().out
    benchmark("--task", "data", *sleepers, "HOOKS", "[{NAME: Sleeper}]")
    assert "The model is the bottleneck" in capsys.readouterr().out


def test_scaling_books_each_sleep_under_its_own_part(benchmark, sleepers):
    slow = ["DATASETS.TRAIN=[slow_to_load]", "SOLVER.IMS_PER_BATCH=4", "HOOKS=[{NAME: Sleeper}]"]
    result = benchmark("--task", "scaling", "--num-gpus", 2, "--rounds", 1, *sleepers, *slow)
    assert [job["ranks"] for job in result["measured"]] == [1, 2]
    assert result["gradient_bytes"] == 4 * (65 * 64 + 65 * 10)
    for job in result["measured"]:
        assert job["seconds"]["data"] >= 2 * 0.02
        assert job["seconds"]["hooks"] >= 0.1
        assert sum(job["seconds"].values()) == pytest.approx(job["seconds_per_iteration"])


def test_the_projection_follows_the_arithmetic_and_says_what_it_is():
    alone = {"ranks": 1, "total": 3, "step": 3, "data": 0, "gradient_bytes": 2e9, "hardware": ""}
    result = scaling.summarize_jobs([alone], batch=1, gigabits=8)
    # 2 GB go round 2 * 7/8 times at 1 GB/s, and the backward pass can hide 2 s of that.
    assert result["projection"]["jobs"][0] == pytest.approx(
        {
            "ranks": 8,
            "transfer_seconds": 3.5,
            "efficiency_without_overlap": 3 / 6.5,
            "efficiency_with_overlap": 3 / 4.5,
        }
    )
    assert "Projection, not measured" in scaling.format_result(result)


def test_ratios_are_taken_within_each_round():
    assert speed_ratio([1, 10, 2], [2, 10, 8]) == {"median": 2, "min": 1, "max": 4}


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--task", "eval", "DATASETS.TEST", "[]"], 2, "DATASETS.TEST is empty"),
        (["--rounds", "0"], 2, "Use a number above 0"),
        (["--task", "scaling", "--num-machines", "2"], 2, "on one machine"),
        (["MODEL.ARGS.WIDHT", "3"], 2, "Did you mean WIDTH?"),
        (["MODEL.ARGS.DEPTH", "0"], 2, "MODEL.ARGS.DEPTH is 0"),
        (["--json", "/dev/null/result.json"], 2, "Give --json another path"),
        (["HOOKS", "[{NAME: Quitter}]"], 1, "stopped before the benchmark was over: enough"),
    ],
)
def test_what_cannot_be_measured_is_explained(benchmark, sleepers, capsys, words, code, message):
    with pytest.raises(SystemExit) as end:
        benchmark(*sleepers, *words)
    assert end.value.code == code
    assert message in capsys.readouterr().err
