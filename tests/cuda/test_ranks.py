"""Each rank keeps to its own GPU, host data keeps off the GPUs, and a hang names the right rank."""

import re

import pytest
import torch
import torch.distributed as dist

from engine import DefaultTrainer, comm, default_setup, hooks, load_config
from engine.config import get_cfg
from tests.runs import CUDA, fault, two_gpus

pytestmark = pytest.mark.cuda


def gpus_with_a_context():
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def train_and_show_contexts(args):
    from tools.train_net import main

    results = main(args)
    print(f"\nRank {comm.get_rank()} has used {gpus_with_a_context()}")
    return results


@two_gpus
def test_a_named_gpu_is_the_only_one_that_the_job_touches(run):
    words = ("MODEL.DEVICE", "cuda:1", "SOLVER.MAX_ITER", 5, "DATALOADER.NUM_WORKERS", 1)
    run.train("--max-restarts", 1, *words, main=train_and_show_contexts)  # in a new process
    assert "Rank 0 has used [1]" in run.output and "Rank 0 of 1 on cuda:1" in run.output
    assert run.metrics()[0]["memory/max_allocated_mb"] > 0


@two_gpus
@pytest.mark.parametrize("way_in", ["launch", "default_setup", "DefaultTrainer"])
def test_a_named_gpu_becomes_the_current_one(run_ranks, way_in):
    cfg = get_cfg()
    cfg.merge_from_file("benchmark/tiny_mlp.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", "cuda:1", "OUTPUT_DIR", ""])
    {
        "launch": lambda: run_ranks(lambda: None, 1, device="cuda:1"),
        "default_setup": lambda: default_setup(cfg, None),
        "DefaultTrainer": lambda: DefaultTrainer(cfg),
    }[way_in]()
    assert torch.cuda.current_device() == 1


def evaluate_to_tensors(args):
    from tests.project import SquaredError

    scored = SquaredError.evaluate

    def evaluate(self):
        results = scored(self)
        return results and {"fit": {"error": torch.tensor(results["fit"]["error"], device="cuda")}}

    SquaredError.evaluate = evaluate
    error = train_and_show_contexts(args)["fit"]["error"]
    assert error.device.index == torch.cuda.current_device()


@two_gpus
def test_results_that_hold_cuda_tensors_open_no_context_on_another_gpu(run):
    run.train(*CUDA, "SOLVER.MAX_ITER", 2, ranks=2, main=evaluate_to_tensors)
    assert "Rank 0 has used [0]" in run.output and "Rank 1 has used [1]" in run.output
    assert run.results()["clean"]["fit"]["error"] == pytest.approx(run.metrics()[-1]["fit/error"])


def exchange_tensors():
    layer = torch.nn.Linear(1, 1).cuda()
    own = {"rank": torch.full((2,), comm.get_rank(), device="cuda"), "layer": layer}
    received = [*comm.all_gather(own), *comm.gather(own), comm.broadcast(own)]
    assert all(each["layer"].weight.requires_grad for each in received)
    devices = {t.device.index for each in received for t in (each["rank"], each["layer"].weight)}
    return [each["rank"][0].item() for each in received], devices, gpus_with_a_context()


@two_gpus
def test_tensors_in_objects_arrive_on_the_receivers_gpu(run_ranks):
    assert run_ranks(exchange_tensors, 2, device="cuda") == [
        ([0, 1, 0, 1, 0], {0}, [0]),
        ([0, 1, 0], {1}, [1]),
    ]


def exchange_host_data():
    local = comm.get_local_process_group()
    torch.cuda.set_sync_debug_mode("error")  # NCCL would copy the data to the GPU and back
    rank = comm.get_rank()
    return [
        dist.get_backend(local),
        comm.all_gather(rank, local),
        comm.broadcast(rank, 1, dist.group.WORLD),
        comm.reduce_dict({"rank": torch.tensor(float(rank))})["rank"].item(),
    ]


@two_gpus
def test_host_data_does_not_travel_over_nccl(run_ranks):
    assert run_ranks(exchange_host_data, 2, device="cuda") == [["nccl", [0, 1], 1, 0.5]] * 2


def log_a_mean_over_the_ranks(args):
    def log(trainer):
        mean = comm.reduce_dict({"one": torch.ones((), device="cuda")})["one"]
        trainer.storage.put_scalar("mean", mean)  # a rank that is ahead blocks in here

    cfg = load_config(args)
    default_setup(cfg, args)
    trainer = DefaultTrainer(cfg)
    trainer.register_hooks([hooks.CallbackHook(before_step=log)])
    trainer.train()


@two_gpus
def test_a_rank_that_waits_for_a_collective_is_not_blamed_for_a_hang(run):
    words = (*CUDA, "WATCHDOG.TIMEOUT", 5, *fault("hang", 3, rank=1))
    run.train(*words, ranks=2, expect=1, main=log_a_mean_over_the_ranks)
    assert re.findall(r"Ranks? [\d, ]+: \w+", run.output) == ["Rank 1: stuck"]
    assert "in strike\n    time.sleep" in run.output


def place_and_sum():
    total = comm.reduce_dict({"one": torch.ones((), device="cuda")}, average=False)["one"]
    return torch.cuda.current_device(), total.item()


def test_more_ranks_than_gpus_are_refused_unless_they_may_share(run_ranks, monkeypatch):
    gpus = torch.cuda.device_count()
    monkeypatch.delenv("HOOKLINE_SHARE_GPUS", raising=False)
    with pytest.raises(SystemExit, match="2"):
        run_ranks(place_and_sum, gpus + 1, device="cuda")
    monkeypatch.setenv("HOOKLINE_SHARE_GPUS", "1")
    expected = [(rank % gpus, gpus + 1) for rank in range(gpus + 1)]
    assert run_ranks(place_and_sum, gpus + 1, device="cuda") == expected


def test_a_pipeline_on_a_shared_gpu_is_refused(run, monkeypatch):
    monkeypatch.setenv("HOOKLINE_SHARE_GPUS", "1")
    words = ("--config-file", "benchmark/tiny_mlp.yaml", "PARALLEL.STRATEGY", "pipeline")
    assert "without HOOKLINE_SHARE_GPUS" in run.train(*words, *CUDA, ranks=2, expect=2).output


@two_gpus
def test_the_last_line_has_the_communication_under_nccl(run):
    run.train(*CUDA, ranks=2)
    assert re.search(r"Time spent: data \d+%, compute \d+%, communication \d+%", run.output)
