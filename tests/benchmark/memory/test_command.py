import json
import random
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

from engine import default_argument_parser
from engine.benchmark import memory
from engine.benchmark.memory.batch_size_search import largest_within
from engine.benchmark.memory.batches import resized
from engine.benchmark.memory.measure import measure
from engine.benchmark.memory.results import MemoryReport
from engine.benchmark.memory.tables import render
from engine.memory.usage import CATEGORIES
from engine.modeling import META_ARCH_REGISTRY
from engine.tasks.synthetic import SyntheticMLP
from tests.runs import two_gpus

TINY = "--config-file benchmark/tiny_mlp.yaml MODEL.DEVICE cpu"


@META_ARCH_REGISTRY.register()
class PicksByValue(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.layer = nn.Linear(cfg.MODEL.ARGS.WIDTH, cfg.MODEL.ARGS.WIDTH)
        Path(cfg.OUTPUT_DIR, "written by the model").touch()

    def forward(self, batch):
        scores = self.layer(batch[0])
        return scores[scores.sum(1).nonzero()].sum()


@META_ARCH_REGISTRY.register()
class ReadsValuesInALayer(SyntheticMLP):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.layers[1].register_forward_hook(lambda _, __, output: output / output.max().item())


@META_ARCH_REGISTRY.register()
class HasConstants(SyntheticMLP):
    """Llama's rotary frequencies are such buffers, which the trainer watches for changes."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.register_buffer("small", torch.ones(4), persistent=False)
        self.register_buffer("large", torch.frombuffer(bytearray(2**20), dtype=torch.int64), False)
        self.register_buffer("empty", torch.ones(0), persistent=False)


@pytest.fixture
def benchmark_memory(tmp_path):
    """Run the command in this process, and return its JSON."""

    def run(words):
        parser = default_argument_parser()
        parser.add_argument("--json", default=str(tmp_path / "memory.json"))
        memory.add_arguments(parser)
        memory.run(parser.parse_args(shlex.split(words)))
        return json.loads((tmp_path / "memory.json").read_text())

    return run


@pytest.mark.slow
def test_the_tool_reports_a_pipeline_and_leaves_the_run_folder_alone(train_net, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "metrics.json").write_text("earlier")
    output = train_net(
        *f"--task memory {TINY} --num-gpus 2 --chunks 4 --output-shape [32]".split(),
        *("--input-shape", "[32, 64]", "--dtype", "torch.long", "OUTPUT_DIR", run),
        *("--json", tmp_path / "out.json", "--plot", tmp_path / "step.png"),
        tool="benchmark.py",
    )
    ranks = json.loads((tmp_path / "out.json").read_text())["ranks"]
    assert [(rank["rank"], rank["stage"]) for rank in ranks] == [(0, 0), (1, 1)]
    for rank in ranks:
        assert tuple(rank["at_peak"]) == CATEGORIES
        assert sum(rank["at_peak"].values()) == rank["peak_bytes"] < rank["rss_bytes"]
        assert rank["step_seconds"] > 0
    assert sum(rank["at_peak"]["parameters"] for rank in ranks) == 4 * (65 * 64 + 65 * 10)
    assert "Measured memory: pipeline on 2 ranks, batch 32" in output and "layers.0" in output
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    assert [(file.name, file.read_text()) for file in run.iterdir()] == [
        ("metrics.json", "earlier")
    ]


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not(benchmark_memory):
    limit = 2**20
    report = benchmark_memory(f"{TINY} --predict-world-size 2 --memory-limit 1MiB")
    fits = {fit["strategy"]: fit for fit in report["fits"]}
    assert list(fits) == ["ddp", "zero", "fsdp", "pipeline"]
    assert all(0.98 * limit < fit["peak_bytes_at_largest"] <= limit for fit in fits.values())
    largest = fits["ddp"]["largest_batch"]
    reports = [
        benchmark_memory(f"{TINY} --num-gpus 2 SOLVER.IMS_PER_BATCH {batch}")
        for batch in (largest, largest + 8)
    ]
    assert reports[0]["ranks"][0]["peak_bytes"] <= limit < reports[1]["ranks"][0]["peak_bytes"]


def test_a_tensor_parallel_group_is_predicted_with_the_groups_batch(benchmark_memory):
    gpt = "--config-file examples/gpt.yaml MODEL.ARGS.DEPTH 1 PARALLEL.TENSOR.SIZE 2 "
    gpt += "SOLVER.IMS_PER_BATCH 6 MODEL.DEVICE cpu --predict-world-size 4"
    synthetic = "--input-shape 6x64 --input-dtype int64 --output-shape 6x64"
    real, made_up = (benchmark_memory(each)["ranks"][0] for each in (gpt, f"{gpt} {synthetic}"))
    assert made_up["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.01)


def test_a_strategy_that_refuses_or_never_fits_says_so(benchmark_memory, capsys):
    report = benchmark_memory(f"{TINY} --predict-world-size 5 --memory-limit 1KiB")
    assert [fit["largest_batch"] for fit in report["fits"]] == [0] * 4
    assert report["fits"][-1]["peak_bytes"] is None  # three layers make no five stages
    output = capsys.readouterr().out
    assert "even the smallest batch needs over 1.0 KiB" in output
    assert "cannot share a batch of 64 equally, so this is for one of 65" in output


def test_non_persistent_buffers_need_no_real_tensors(benchmark_memory):
    model = f"{TINY} MODEL.META_ARCHITECTURE HasConstants"
    assert benchmark_memory(f"{model} --predict-world-size 2")["notes"] == []


def test_shapes_that_depend_on_the_data_fall_back_to_real_tensors(benchmark_memory, tmp_path):
    model = (
        f"{TINY} MODEL.META_ARCHITECTURE PicksByValue --input-shape 256x64 OUTPUT_DIR {tmp_path}"
    )
    predicted = benchmark_memory(f"{model} --predict-world-size 1 --memory-limit 8MiB")
    assert "fell back to real tensors" in predicted["notes"][0]
    measured = benchmark_memory(model)["ranks"][0]["peak_bytes"]
    assert predicted["ranks"][0]["peak_bytes"] == pytest.approx(measured, rel=0.01)
    largest = predicted["fits"][0]["largest_batch"]
    peak = benchmark_memory(f"{model} --input-shape {largest}x64")["ranks"][0]["peak_bytes"]
    assert peak == pytest.approx(8 * 2**20, rel=0.05)
    assert [file.name for file in tmp_path.iterdir()] == ["memory.json"]


@pytest.mark.slow
def test_start_up_is_warned_of_unless_the_model_is_built_on_meta(benchmark_memory):
    job = (
        "--config-file examples/gpt.yaml --predict-world-size 32 MODEL.DEVICE cpu "
        "MODEL.ARGS.DEPTH 8 MODEL.ARGS.CONTEXT 4 PARALLEL.STRATEGY fsdp"
    )
    assert "start-up peaks" in benchmark_memory(job)["warnings"][0]
    assert "start-up" not in str(benchmark_memory(f"{job} MODEL.ARGS.META True")["warnings"])


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without GPUs")
def test_a_gpu_recipe_is_predicted_without_a_gpu(benchmark_memory):
    report = benchmark_memory(f"{TINY} --predict-world-size 8 MODEL.DEVICE cuda")
    assert "There is no GPU here" in report["notes"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--predict-world-size 0", "Use 1 or more"),
        ("--memory-limit 24", "with a unit"),
        ("--chunks 0", "Use 1 or more"),
        ("--chunks 2 PARALLEL.STRATEGY fsdp", "--chunks is for pipelines"),
        ("--dtype long", "need --input-shape"),
        ("--input-shape [4,-1]", "sizes above 0"),
        ("--input-shape []", "sizes above 0"),
        ("--input-shape [4,64] --output-shape [5]", "the same number"),
        ("--input-shape [4,64] --dtype flaot32", "Did you mean float32"),
        ("--input-shape [4,63]", "failed on synthetic samples, with inputs [63]"),
        ("--input-shape [4,63] --predict-world-size 2", "failed on synthetic samples"),
        (
            "--predict-world-size 2 --chunks 2 MODEL.META_ARCHITECTURE ReadsValuesInALayer",
            "Measure the pipeline instead",
        ),
        ("--plot step.txt", "End the name in .png"),
        ("--plot /dev/null/step.png", "Give --plot another path"),
        (
            "--predict-world-size 1 MODEL.META_ARCHITECTURE PicksByValue MODEL.ARGS.WIDTH 4000000 "
            "--input-shape [1,4000000]",
            "real ones would take over",
        ),
    ],
)
def test_bad_input_is_named(benchmark_memory, capsys, words, message):
    with pytest.raises(SystemExit) as end:
        benchmark_memory(f"{TINY} {words}")
    assert end.value.code == 2 and message in capsys.readouterr().err


def test_the_search_finds_the_exact_batch_in_few_tries():
    draw = random.Random(0)
    for _ in range(500):
        lines = [(draw.randrange(10**6), draw.choice([0, 1, 50, 3000])) for _ in range(3)]
        lines.append((0, 1000))
        limit, tried = draw.randrange(3 * 10**6), []

        def peak(n, lines=lines, tried=tried):
            tried.append(n)
            return max(fixed + n * slope for fixed, slope in lines)

        found = largest_within(peak, limit, draw.randrange(1, 500), draw.choice([1, 1000]))
        assert len(tried) <= 8
        assert peak(found + 1) > limit and (found == 0 or peak(found) <= limit)


def test_batches_are_resized_whatever_their_form():
    pair = resized([torch.ones(2, 2), torch.ones(2)], 2, 5)
    assert [part.shape for part in pair] == [(5, 2), (5,)]
    samples = resized([{"image": torch.ones(2, 4), "id": 0}, {"image": None, "id": 1}], 2, 3)
    assert [sample["id"] for sample in samples] == [0, 1, 0]
    fields = resized({"names": ["a", "b", "c"], "x": torch.arange(3), "t": torch.ones(())}, 3, 2)
    assert (fields["names"], fields["x"].tolist(), fields["t"].shape) == (["a", "b"], [0, 1], ())


def test_cudas_figures_and_another_ranks_gpu_are_shown(config):
    (rank,) = measure(config("benchmark/tiny_mlp.yaml")).ranks
    rank.cuda, rank.foreign_gpus = {"allocated_bytes": 1, "reserved_bytes": 2}, {3: 2**21}
    text = render(MemoryReport("ddp", 1, 64, False, [rank]))
    assert "reserved (CUDA)" in text
    assert "Rank 0 holds 2.0 MiB and a CUDA context on cuda:3, another rank's GPU" in text


@pytest.mark.gpu
def test_on_a_gpu_the_allocator_and_the_prediction_agree_with_the_tracker(benchmark_memory):
    job = "--config-file benchmark/deep_mlp.yaml MODEL.DEVICE cuda SOLVER.OPTIMIZER AdamW"
    (measured,) = benchmark_memory(job)["ranks"]
    (predicted,) = benchmark_memory(f"{job} --predict-world-size 1")["ranks"]
    assert measured["peak_bytes"] <= measured["allocated_bytes"] <= measured["reserved_bytes"]
    assert predicted["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "job",
    [
        "benchmark/gpt.yaml MODEL.ARGS.DEPTH 4 SOLVER.IMS_PER_BATCH 4",
        "benchmark/resnet50.yaml MODEL.ARGS.CLASSES 10 SOLVER.IMS_PER_BATCH 64",
    ],
    ids=["gpt", "resnet50"],
)
def test_the_prediction_is_near_max_memory_allocated(benchmark_memory, job):
    job = f"--config-file {job} MODEL.DEVICE cuda"
    before = torch.cuda.memory_allocated()
    (measured,) = benchmark_memory(job)["ranks"]
    (predicted,) = benchmark_memory(f"{job} --predict-world-size 1")["ranks"]
    # The allocator also counts the workspaces of cuBLAS and cuDNN, which no operator returns.
    assert predicted["peak_bytes"] == pytest.approx(measured["allocated_bytes"] - before, rel=0.1)


@pytest.mark.cuda
@two_gpus
def test_a_tensor_on_another_ranks_gpu_is_found(config, run_ranks):
    def stray(cfg):
        torch.ones(1, device="cuda:0")
        return measure(cfg)

    cfg = config("benchmark/tiny_mlp.yaml", "MODEL.DEVICE cuda")
    ranks = run_ranks(stray, 2, cfg, device="cuda")[0].ranks
    assert [list(rank.foreign_gpus) for rank in ranks] == [[], [0]]
