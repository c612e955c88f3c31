"""`launch` returns rank 0's result, and ranks that do not import the script get what they need."""

import multiprocessing
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from engine import comm, launch
from engine.launcher.api import is_rank
from tests.runs import PYTHONPATH


def by_value(function, *args, ranks=2, device="cpu", **options):
    return launch(function, ranks, args=args, device=device, import_main=False, **options)


def describe_rank():
    return {"rank": comm.get_rank(), "is_rank": is_rank(), "tensor": torch.arange(3)}


@pytest.mark.parametrize(("ranks", "import_main"), [(1, None), (2, True)])
def test_launch_returns_rank_0s_result(ranks, import_main):
    result = launch(describe_rank, ranks, device="cpu", import_main=import_main)
    assert (result["rank"], result["is_rank"], result["tensor"].tolist()) == (0, True, [0, 1, 2])
    assert not is_rank()


def test_the_result_is_that_of_the_attempt_that_succeeded():
    def main():
        attempt = os.environ["HOOKLINE_RESTART_COUNT"]
        if (attempt, comm.get_rank()) == ("0", 1):
            raise RuntimeError("the first attempt fails")
        return "a longer result, of the first attempt" * 1000 if attempt == "0" else "second"

    assert by_value(main, max_restarts=1) == "second"


def test_a_result_that_cannot_be_pickled_is_none_with_a_warning(capsys):
    assert by_value(lambda: {"lock": threading.Lock()}) is None
    assert "cannot pickle '_thread.lock' object (result['lock'])" in capsys.readouterr().err


def test_what_cannot_be_pickled_is_named(capsys):
    model = nn.Linear(1, 1)
    model.guard = threading.Lock()
    for main, args, place in [
        (print, (1, model), "(args[1].guard)"),
        (lambda: model, (), "(main_func -> model.guard)"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            by_value(main, *args)
        assert place in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        launch(lambda: None, 2, device="cpu", import_main=True)
    assert "pass import_main=False" in capsys.readouterr().err


def test_each_rank_trains_its_own_copy_as_the_caller_would():
    class Scaled(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1, momentum=0.9)
            self.scale = 3.0

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= self.scale
            super().step()

    model = nn.Sequential(weight_norm(nn.Linear(2, 2)), nn.Linear(2, 2)).share_memory()
    model[1].weight.register_hook(lambda gradient: -gradient)
    optimizer = Scaled(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: model[1].bias.grad.zero_().tolist() and None)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    loader = DataLoader(torch.rand(6, 2), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    view = model[1].weight.detach()[0]

    def train():
        steps = []
        with (
            warnings.catch_warnings(),
            register_optimizer_step_post_hook(lambda *_: steps.append(1)),
        ):
            warnings.filterwarnings("error", ".*lr_scheduler.*")
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                scheduler.step()
        assert steps and view.equal(model[1].weight[0])
        return comm.all_gather(model.state_dict())

    of_ranks = by_value(train)
    torch.testing.assert_close(of_ranks, train() * 2, rtol=0, atol=0)


def test_a_queue_among_the_arguments_is_shared():
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    by_value(lambda queue: queue.put(comm.get_rank()), queue)
    assert {queue.get(), queue.get()} == {0, 1}


def test_launch_works_outside_the_main_thread():
    results = []
    for ranks in (1, 2):
        thread = threading.Thread(
            target=lambda n: results.append(by_value(comm.get_world_size, ranks=n)), args=[ranks]
        )
        thread.start()
        thread.join()
    assert results == [1, 2]


@pytest.mark.slow
def test_a_result_of_several_gigabytes_arrives():
    result = by_value(lambda: comm.is_main_process() and torch.arange(600_000_000))
    assert result.nbytes > 2**32 and result[-1] == len(result) - 1


@pytest.mark.cuda
def test_the_callers_gpu_tensors_go_to_each_ranks_own_gpu():
    count = torch.cuda.device_count()

    def main(model):
        touched = [i for i in range(count) if torch._C._cuda_hasPrimaryContext(i)]
        return comm.all_gather((model.weight.device.index, touched)), model.weight

    model = nn.Linear(2, 2).cuda()
    places, weight = by_value(main, model, ranks=count, device="cuda", max_restarts=1)
    assert places == [(rank, [rank]) for rank in range(count)]
    assert weight.is_cpu and weight.equal(model.weight.cpu())


UNGUARDED = """
import sys
from engine import comm, launch
from engine.data import DatasetCatalog

print("The script runs.", flush=True)
DatasetCatalog.register("mine", lambda: [7])
def main():
    return comm.all_gather(DatasetCatalog.get("mine"))
print(launch(main, 2, device="cpu", import_main=IMPORT_MAIN), flush=True)
launch(lambda: sys.exit(3), 2, device="cpu", import_main=IMPORT_MAIN)
"""


@pytest.mark.parametrize(
    ("arguments", "import_main"),
    [
        (["script.py"], False),
        (["-c", "import script"], False),
        (["-m", "script"], False),
        (["-m", "package"], None),
        (["-c", UNGUARDED.replace("IMPORT_MAIN", "None")], None),
        (["-"], None),
    ],
    ids=["script", "import", "module", "package", "command", "stdin"],
)
@pytest.mark.slow
def test_a_program_without_a_guard_runs_once(tmp_path, arguments, import_main):
    source = UNGUARDED.replace("IMPORT_MAIN", str(import_main))
    (tmp_path / "package").mkdir()
    for name in ("script.py", "package/__main__.py"):
        (tmp_path / name).write_text(source)
    done = subprocess.run(
        [sys.executable, *arguments],
        input=source,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": PYTHONPATH},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 3, done.stderr
    assert done.stdout.count("The script runs.") == done.stdout.count("[[7], [7]]") == 1
