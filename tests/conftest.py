import functools
import gc
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

# By default, torch's idle threads spin, on cores that the other test processes need. OpenMP reads
# this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import cloudpickle
import pytest
import torch

from engine import comm, launch
from engine.launcher import processes
from tests.runs import PYTHONPATH, SIMULATED, Run

ROOT = Path(__file__).parents[1]
# A loader that the garbage collector frees waits this long for each worker, by default 5 s.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.2
# Hundreds of jobs are forked from one fork server, and would each import these.
processes._PRELOADED[-1:-1] = [
    *("torch.distributed.checkpoint", "torch.distributed.optim", "torch.distributed.pipelining"),
    "torch.utils.tensorboard",
]


# The workers of pytest-xdist have no main script, so `launch` would treat them as notebooks.
sys.modules["__main__"].__spec__ = ModuleSpec("pytest.__main__", None)


def pytest_collection_finish():
    """Collecting the tests imports every library, and each full `gc` pass would visit them all."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("detectron2") and not find_spec("detectron2"):
            item.add_marker(pytest.mark.skip(reason="needs Detectron2; see `make test-detectron2`"))
        if item.get_closest_marker("gpu") and (SIMULATED or not torch.cuda.device_count()):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        if item.get_closest_marker("cuda") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs CUDA; `make test-cuda` simulates it"))


@pytest.fixture(autouse=True)
def _cuda_as_it_was(request, monkeypatch):
    """Lets two ranks share a single GPU, and undoes a job's process-wide settings."""
    if not any(map(request.node.get_closest_marker, ("cuda", "gpu"))):
        yield
        return
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("HOOKLINE_SHARE_GPUS", "1")
    # cuBLAS reads this once, and a later test in this process may ask for DETERMINISTIC.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Without TF32 in convolutions, results can be compared with the CPU's.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.set_device(0)


def _run_and_store(pickled_call, folder):
    function, args = pickle.loads(pickled_call)
    Path(folder, str(comm.get_rank())).write_bytes(cloudpickle.dumps(function(*args)))


@pytest.fixture(scope="session")
def run_ranks():
    """`run_ranks(function, n, *args)`: what `function(*args)` returns on each of n CPU ranks.

    The ranks come from the session's fork server, so after the first call they start at once.
    One rank runs in this process. A failed job raises SystemExit with its exit code.
    """

    def run(function, ranks, *args, device="cpu", **options):
        with tempfile.TemporaryDirectory() as folder:
            call = cloudpickle.dumps((function, args))
            launch(_run_and_store, ranks, args=(call, folder), device=device, **options)
            files = sorted(Path(folder).iterdir(), key=lambda file: int(file.name))
            return [pickle.loads(file.read_bytes()) for file in files]

    return run


@pytest.fixture(scope="session")
def train_net():
    """`train_net(*words)`: run tools/train_net.py as a user would. It costs several seconds."""

    def run(*words, tool="train_net.py", expect=0, env=(), **options):
        done = subprocess.run(
            [sys.executable, ROOT / "tools" / tool, *map(str, words)],
            env={**os.environ, "PYTHONPATH": PYTHONPATH, **dict(env)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        assert done.returncode == expect, done.stdout
        return done.stdout

    return run


@pytest.fixture
def new_run(tmp_path):
    """`new_run(name)`: a `Run` of the test project in a folder of its own."""
    return lambda name="run": Run(tmp_path / name)


@pytest.fixture
def run(new_run):
    return new_run()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """`unbroken(*words, ranks=n)`: a finished `Run` to compare with, made once."""

    @functools.cache
    def train(*words, ranks=1):
        return Run(tmp_path_factory.mktemp("unbroken") / "run").train(*words, ranks=ranks)

    return train


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """`default_setup` points the logger at a run's files, which later tests must not write to."""
    logger = logging.getLogger("engine")
    handlers, propagate = logger.handlers[:], logger.propagate
    yield
    logger.handlers[:], logger.propagate = handlers, propagate
