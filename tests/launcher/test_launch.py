import os
import socket
from pathlib import Path

import pytest
import torch

from engine import comm, default_argument_parser, launch, load_config
from engine.config import get_cfg
from engine.launcher.placement import plan_placement
from engine.utils import InputError
from tests.launcher.nccl_failure import fail_as_nccl_does_then_look
from tests.runs import Job, assert_same_bits, fault, free_port


def two_machines(runs, *words, env=()):
    url = f"tcp://127.0.0.1:{free_port()}"
    return [
        run.start("--num-machines", 2, "--machine-rank", index, "--dist-url", url, *words, env=env)
        for index, run in enumerate(runs)
    ]


@pytest.mark.slow
def test_two_machines_without_a_shared_disk_restart_to_the_same_weights(
    new_run, unbroken, tmp_path
):
    # Each launcher gets its own OUTPUT_DIR, so machine 1 has to be sent rank 0's checkpoint.
    runs = [new_run("machine0"), new_run("machine1")]
    words = ("--max-restarts", 1, *fault("SIGKILL", 25, rank=1, once=str(tmp_path / "once")))
    first, second = two_machines(runs, *words, env={"HOOKLINE_SHARED_MEMORY": "0"})
    with first, second:
        assert "Training from iteration 20" in first.finish()
        assert "Rank 1 was killed" in second.finish()
    assert_same_bits(runs[0], unbroken(ranks=2))
    assert not runs[1].checkpoints()


@pytest.mark.slow
def test_torchrun_gives_the_same_weights_also_after_its_own_restart(run, unbroken, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with run.start(*fault("raise", 25, once=str(tmp_path / "once")), before=torchrun) as job:
        assert "Training from iteration 20" in job.finish()
    assert_same_bits(run, unbroken(ranks=2))


def test_a_restart_does_not_find_the_failure_that_nccl_recorded(run):
    run.train("--max-restarts", 1, ranks=2, main=fail_as_nccl_does_then_look)
    assert run.output.count("The restart finds the key: False") == 2


@pytest.mark.slow
def test_nor_does_a_restart_by_torchrun():
    script = Path(__file__).with_name("nccl_failure.py")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    with Job([*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", script]) as job:
        assert job.finish().count("The restart finds the key: False") == 2


@pytest.mark.slow
def test_under_torchrun_only_rank_0_gets_the_result(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, engine\n"
        "result = engine.launch(lambda: 'done', 1, device='cpu')\n"
        "print(f'Rank {os.environ[\"RANK\"]} has {result}.')"
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with Job([*torchrun, f"--master-port={free_port()}", script]) as job:
        output = job.finish()
    assert "Rank 0 has done." in output and "Rank 1 has None." in output


def test_nccls_key_has_the_name_that_the_launcher_deletes():
    header = (
        Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    )
    if not header.exists():
        pytest.skip("this build of torch keeps no NCCL header in its package")
    assert 'kStoreDumpKey = "exception_dump"' in header.read_text()


def default_device_on_a_mac():
    torch.backends.mps.is_available = lambda: True
    return get_cfg().MODEL.DEVICE


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without GPUs")
def test_on_a_mac_several_ranks_train_on_the_cpu(run, run_ranks, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    words = ("--config-file", "benchmark/tiny_mlp.yaml", "SOLVER.MAX_ITER", 2)
    assert load_config(default_argument_parser().parse_args([])).MODEL.DEVICE == "mps"
    assert "Rank 0 of 8 on cpu" in run.train(*words, ranks=8).output
    assert run_ranks(default_device_on_a_mac, 2, device=None) == ["cpu", "cpu"]
    run.train(*words, "MODEL.DEVICE", "mps", ranks=2, expect=2)
    assert "Apple's MPS trains in one process" in run.output


def collectives():
    rank = comm.get_rank()
    local = comm._LOCAL_PROCESS_GROUP
    reduced = comm.reduce_dict({"b": torch.tensor(1.0 * rank), "a": torch.tensor(2.0)})
    return {
        "place": (rank, comm.get_world_size(), comm.get_local_rank(), comm.get_local_size()),
        "local": local and torch.distributed.get_process_group_ranks(local),
        "all": comm.all_gather({"rank": rank}),
        "gathered": comm.gather(rank * [0], dst=comm.get_world_size() - 1),
        "seed": comm.shared_random_seed(),
        "reduced": {name: float(value) for name, value in reduced.items()},
        "own_number": torch.rand(1).item(),
    }


@pytest.mark.parametrize("size", [1, 3])
def test_collectives(run_ranks, size):
    results = run_ranks(collectives, size)
    for rank, result in enumerate(results):
        assert result["place"] == (rank, size, rank, size)
        assert result["local"] == ([0, 1, 2] if size == 3 else None)
        assert result["all"] == [{"rank": each} for each in range(size)]
        assert result["gathered"] == ([n * [0] for n in range(size)] if rank == size - 1 else [])
        assert result["seed"] == results[0]["seed"]
        assert result["reduced"] == {"a": 2, "b": (size - 1) / 2}
    assert len({result["own_number"] for result in results}) == size


def leave_loose_ends(folder):
    import atexit
    import logging.handlers
    import tempfile

    global unclosed, scratch
    scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=folder)
    log = logging.FileHandler(f"{folder}/log{comm.get_rank()}")
    logging.getLogger("mine").addHandler(logging.handlers.MemoryHandler(100, target=log))
    logging.getLogger("mine").warning("held back")
    unclosed = open(f"{folder}/open{comm.get_rank()}", "w")  # noqa: SIM115
    unclosed.write("buffered")
    atexit.register(Path(folder, f"exit{comm.get_rank()}").touch)


def test_a_rank_ends_as_a_program_does(run_ranks, tmp_path):
    run_ranks(leave_loose_ends, 2, tmp_path)
    assert (tmp_path / "open1").read_text() == "buffered"
    assert (tmp_path / "exit1").exists()
    assert (tmp_path / "log1").read_text() == "held back\n"
    assert not list(tmp_path.glob("scratch*"))


def test_a_rank_does_not_run_the_finalizers_that_it_inherits(run_ranks):
    def torchs_finalizers():
        import weakref

        entries = weakref.finalize._registry.values()
        return {entry.atexit for entry in entries if entry.func.__module__ == "torch.library"}

    assert run_ranks(torchs_finalizers, 2) == [{False}, {False}]


def test_one_rank_runs_in_this_process_and_its_exception_passes_through():
    pids = []
    launch(lambda: pids.append(os.getpid()), 1, device="cpu")
    assert pids == [os.getpid()]
    with pytest.raises(ZeroDivisionError):
        launch(lambda: 1 / 0, 1, device="cpu")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--num-machines", 2), "--dist-url tcp://HOST:PORT"),
        (("--num-machines", 2, "--machine-rank", 2), "--machine-rank is 2"),
        (("--num-machines", 2, "--dist-url", "tcp://127.0.0.1"), "Use tcp://HOST:PORT"),
        (("MODEL.DEVICE", "cuda:99"), "torch finds"),
        (("MODEL.DEVICE", "gpu"), "Use cuda, mps or cpu"),
        (("PARALLEL.DEVICES_PER_RANK", 2), "multiple of PARALLEL.DEVICES_PER_RANK"),
    ],
)
def test_a_launch_that_cannot_work_is_bad_input(run, words, message):
    assert message in run.train(*words, expect=2).output


def test_a_taken_port_is_bad_input(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        run.train("--num-machines", 2, "--dist-url", url, expect=2)
    assert "Cannot listen on port" in run.output


def test_gpus_are_counted_and_dealt_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    placement = plan_placement(-1, 1, 0, "auto", "cuda", 2)
    assert (placement.ranks, placement.backend) == (2, "nccl")
    assert plan_placement(8, 1, 0, "auto", "cpu", 1).backend == "gloo"
    with pytest.raises(InputError, match="needs 8 GPUs on this machine, which shows 4"):
        plan_placement(8, 1, 0, "auto", None, 1)


def touched_gpus():
    torch.ones(1, device="cuda")
    comm.reduce_dict({"x": torch.ones((), device="cuda")})
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


@pytest.mark.cuda
def test_each_rank_touches_only_its_own_gpu(run_ranks):
    count = torch.cuda.device_count()
    touched = run_ranks(touched_gpus, count, device="cuda", max_restarts=1)
    assert touched == [[rank] for rank in range(count)]
