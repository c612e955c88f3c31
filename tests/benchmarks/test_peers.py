import json
import sys

import psutil
import pytest
import torch

from benchmarks.peers import comparisons, interleaved_runs, report
from engine.config import get_cfg
from engine.modeling import build_model
from engine.utils.errors import RunError

# Implements StepTimer's protocol without torch, and reports argv[1] seconds for each step.
FAKE_RANK = """
import sys
from multiprocessing.connection import Client
extra_bytes = b"x" * int(sys.argv[2])
control = Client(sys.argv[-1], "AF_UNIX")
while True:
    control.send((control.recv() * float(sys.argv[1]), 1.0))
"""


def fake_job(name, *seconds_by_rank, extra_bytes=0):
    commands = [
        [sys.executable, "-c", FAKE_RANK, str(s), str(extra_bytes)] for s in seconds_by_rank
    ]
    return interleaved_runs.JobSpec(name, len(commands), commands)


def test_a_turn_lasts_as_long_as_its_slowest_rank_and_no_process_is_left():
    before = psutil.Process().children(recursive=True)
    results = interleaved_runs.time_interleaved(
        [fake_job("one", 0.25), fake_job("two", 0.125, 0.5)], 3, turn_seconds=4
    )
    assert {name: result.seconds for name, result in results.items()} == {
        "one": [0.25] * 3,
        "two": [0.5] * 3,
    }
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_memory_adds_up_all_ranks():
    light, heavy = (
        interleaved_runs.peak_memory(fake_job("", 1, 1, extra_bytes=n)) for n in (0, 50_000_000)
    )
    assert heavy - light == pytest.approx(100e6, rel=0.1)


def test_a_job_that_fails_is_named_with_its_output():
    broken = interleaved_runs.JobSpec(
        "broken", 1, [[sys.executable, "-c", "raise SystemExit('no luck')"]]
    )
    with pytest.raises(RunError, match=r"(?s)broken failed.*no luck"):
        interleaved_runs.startup_seconds(broken)


def test_jobs_that_did_other_work_are_not_compared():
    comparisons.require_same_update({"loop": 1.0, "peer": 1.001})
    with pytest.raises(RunError, match="same work"):
        comparisons.require_same_update({"loop": 1.0, "peer": 2.0})


def test_the_loop_and_hookline_make_the_same_update_and_are_reported(tmp_path):
    settings = comparisons.Settings(rounds=2, turn_seconds=0.01, overrides=["MODEL.DEVICE=cpu"])
    with settings.workload("tiny_mlp", 1) as work:
        specs = [work.peer(comparisons.HAND_WRITTEN, "hand_written"), work.hookline()]
        results = interleaved_runs.time_interleaved(specs, settings.rounds, settings.turn_seconds)
    theirs, ours = (result.weight_change for result in results.values())
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours > 0

    rows = comparisons.speed_rows(specs, {comparisons.HAND_WRITTEN: [3, 6], "Hookline": [2, 2]})
    result = {"comparison": "speed", "workload": work.title, "rows": rows}
    assert "2.25 (1.50 to 3.00)" in report.format_comparison(result)
    report.draw_chart([result], "a test", str(tmp_path / "chart.svg"))
    assert "2.25" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_without_peers_bfloat16_is_compared_over_gloo_too_and_with_float32():
    bfloat16 = ["MODEL.DEVICE=cpu", "SOLVER.AMP.ENABLED=True", "SOLVER.AMP.DTYPE=bfloat16"]
    settings = comparisons.Settings(1, 0.01, bfloat16, peers=False)
    with settings.workload("tiny_mlp", 2) as work:
        rows = comparisons.compare_speed(work, settings)  # it refuses unequal updates
    loop, ours, over_gloo, in_float32 = rows
    assert (ours["name"], over_gloo["name"]) == ("Hookline", "Hookline over gloo")
    for baseline, key in ((loop, "speed"), (in_float32, "speed_to_float32")):
        expected = baseline["seconds"]["median"] / ours["seconds"]["median"]
        assert ours[key]["median"] == pytest.approx(expected)
    result = {"comparison": "speed", "workload": work.title, "rows": rows}
    assert "relative to float32" in report.format_comparison(result)


@pytest.mark.slow
@pytest.mark.parametrize("compare", [comparisons.compare_speed, comparisons.compare_fit])
def test_every_job_makes_the_same_update_of_the_small_gpt(compare):
    settings = comparisons.Settings(1, 0.01, ["MODEL.DEVICE=cpu"], peers=False)
    with settings.workload("small_gpt", 1) as work:
        assert len(compare(work, settings)) == 2  # it refuses unequal updates


def test_pickled_layers_are_not_given_to_another_version_of_python(tmp_path):
    other = tmp_path / "python"
    other.write_text("#!/bin/sh\nprintf cpython-27")
    other.chmod(0o755)
    settings = comparisons.Settings(overrides=["MODEL.DEVICE", "cpu"])
    with settings.workload("small_gpt", 1) as gpt, settings.workload("tiny_mlp", 1) as mlp:
        assert gpt.loads_in(sys.executable) and mlp.loads_in(other) and not gpt.loads_in(other)


def test_each_cpu_model_runs_on_two_ranks_and_on_one_and_has_a_panel(tmp_path):
    workloads = comparisons.default_workloads("speed", gpus=0)
    models = ("deep_mlp", "resnet18", "small_gpt", "tiny_mlp")
    assert set(workloads) == {f"{model}:{ranks}" for model in models for ranks in (1, 2)}
    rows = comparisons.speed_rows([fake_job("Hookline")], {"Hookline": [1]})
    results = [{"comparison": "speed", "workload": name, "rows": rows} for name in workloads[:7]]
    report.draw_chart(results, "a test", str(tmp_path / "chart.svg"))
    assert all(name in (tmp_path / "chart.svg").read_text() for name in workloads[:7])


SMALL = {
    "gpt": "MODEL.ARGS.WIDTH=24 MODEL.ARGS.DEPTH=2 MODEL.ARGS.CONTEXT=8 MODEL.ARGS.VOCABULARY=300",
    "resnet50": (
        "MODEL.ARGS.SIZE=32 SOLVER.IMS_PER_BATCH=16 SOLVER.BASE_LR=1e-6 SOLVER.AMP.ENABLED=False"
    ),
}


def test_the_gpu_workloads_have_their_published_sizes():
    for name, millions in (("resnet50", 25.6), ("gpt", 124.4)):
        cfg = get_cfg()
        cfg.merge_from_file(f"benchmark/{name}.yaml")
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build_model(cfg).parameters())
        assert round(parameters / 1e6, 1) == millions
        assert (cfg.SOLVER.AMP.ENABLED, cfg.SOLVER.AMP.DTYPE) == (True, "bfloat16")
    on_cpu = comparisons.default_workloads("speed", gpus=0)
    assert comparisons.default_workloads("speed", gpus=1) == ["resnet50:1", "gpt:1", *on_cpu]


@pytest.mark.cuda
def test_on_a_gpu_the_loop_and_hookline_make_the_same_update_of_the_gpt():
    settings = comparisons.Settings(overrides=["MODEL.DEVICE=cuda", *SMALL["gpt"].split()])
    with settings.workload("gpt", 1) as work:
        specs = [work.peer(comparisons.HAND_WRITTEN, "hand_written"), work.hookline()]
        theirs, ours = (
            result.weight_change
            for result in interleaved_runs.time_interleaved(specs, 1, 0.01).values()
        )
    assert ours == pytest.approx(theirs, rel=0.01) and ours > 0


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", SMALL)
def test_on_gpus_every_job_makes_the_same_update(name, ranks):
    settings = comparisons.Settings(1, 0.01, ["MODEL.DEVICE=cuda", *SMALL[name].split()])
    with settings.workload(name, ranks) as work:
        rows = comparisons.compare_speed(work, settings)  # it refuses unequal updates
    assert {comparisons.HAND_WRITTEN, "Hookline"} < {row["name"] for row in rows}


@pytest.mark.slow
@pytest.mark.cuda
def test_on_a_gpu_the_switches_are_compared_with_the_loop_that_has_them_too():
    settings = comparisons.Settings(1, 0.01, ["MODEL.DEVICE=cuda", *SMALL["gpt"].split()])
    with settings.workload("gpt", 1) as work:
        rows = comparisons.compare_switches(work, settings)
    names = {row["name"] for row in rows}
    assert {"defaults", "CUDA graphs", "hand-written loop, all switches"} < names
    assert not names & {"bfloat16", "TF32", "channels-last"}  # they cannot affect this workload
    assert {row["baseline"] for row in rows} == {comparisons.HAND_WRITTEN}


@pytest.mark.slow
def test_every_installed_peer_takes_part(train_net, tmp_path):
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")
    words = ["--workloads", "tiny_mlp:2", "--rounds", 1, "--json", tmp_path / "peers.json"]
    train_net(*words, tool="compare_peers.py")
    speed, memory = json.loads((tmp_path / "peers.json").read_text())["results"]
    for result in (speed, memory):
        assert {"Hookline", "Lightning", "Accelerate"} < {row["name"] for row in result["rows"]}
