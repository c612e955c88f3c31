"""Runs a hook with a toy model on real CPU ranks, for use in your own tests."""

import pickle
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import comm
from engine.checkpoint import DetectionCheckpointer
from engine.data import TrainingSampler, TrainLoader
from engine.data.fetching import Fetcher
from engine.evaluation import inference_context
from engine.hooks import EvalHook, Priority
from engine.launcher import launch
from engine.parallel import create_ddp_model, unwrap_model
from engine.train_loop import HookBase, SimpleTrainer
from engine.utils import InputError, preserved_random_state

__all__ = ["HookRun", "run_hook"]

_BATCH_SIZE = 4
_EPOCH_LENGTH = 5


@dataclass
class HookRun:
    """The outcome of `run_hook` on one rank.

    Attributes:
        hook: this rank's copy of the hook, or of the list of hooks, without its trainer.
        metrics: each metric's values by iteration, up to the last thousand.
        weights: the model's `state_dict`.
        iterations: the number of iterations that ran.
        stop_reason: the argument of `request_stop`, if that ended the run.
    """

    hook: Any
    metrics: dict[str, dict[int, float]]
    weights: dict[str, torch.Tensor]
    iterations: int
    stop_reason: str | None


def run_hook(
    hook: HookBase | Sequence[HookBase],
    *,
    ranks: int = 1,
    iterations: int = 10,
    resume_at: int | None = None,
) -> list[HookRun]:
    """Train a toy model with a copy of `hook` on each rank. Return each rank's outcome.

    The model is a seeded regression with BatchNorm and dropout. An epoch has 5 iterations, and
    after each the run is evaluated as `toy/error`. An exception on any rank is raised here.

    Args:
        hook: one hook or several. The originals are not modified.
        resume_at: crash the run before this iteration, and resume it from a checkpoint with a
            fresh copy of `hook`. A hook that saves all of its state gives the same outcome.
    """
    if ranks < 1 or (resume_at is not None and not 0 < resume_at < iterations):
        raise InputError("run_hook needs ranks of 1 or more, and 0 < resume_at < iterations.")
    with tempfile.TemporaryDirectory() as name, preserved_random_state():
        folder = Path(name)
        arguments = (cloudpickle.dumps(hook), iterations, resume_at, folder)
        try:
            launch(_run_rank, ranks, args=arguments, device="cpu")
        except SystemExit as end:
            raise _first_error(folder, end) from None
        return [pickle.loads((folder / f"{rank}.run").read_bytes()) for rank in range(ranks)]


def _first_error(folder: Path, end: SystemExit) -> BaseException:
    """Return the earliest error. Later ones follow from the loss of the rank that raised it."""
    for file in sorted(folder.glob("*.error"))[:1]:
        text, pickled = pickle.loads(file.read_bytes())
        with suppress(Exception):  # not every exception can be rebuilt
            error = pickle.loads(pickled)
            error.__notes__ = [*getattr(error, "__notes__", ()), text]
            return error
        return RuntimeError(text)
    return RuntimeError(f"The ranks ended with exit code {end.code}; see their output.")


def _run_rank(hook: bytes, iterations: int, resume_at: int | None, folder: Path) -> None:
    rank = comm.get_rank()
    try:
        try:
            outcome = _train(pickle.loads(hook), iterations, folder, crash_at=resume_at)
        except _Crash:
            outcome = _train(pickle.loads(hook), iterations, folder, resume=True)
        (folder / f"{rank}.run").write_bytes(cloudpickle.dumps(outcome))
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        record = pickle.dumps((f"On rank {rank}:\n{traceback.format_exc()}", pickled))
        (folder / f"{time.time_ns()}-{rank}.error").write_bytes(record)
        raise


def _train(
    hook: Any, iterations: int, folder: Path, crash_at: int | None = None, resume: bool = False
) -> HookRun:
    hooks = list(hook) if isinstance(hook, Sequence) else [hook]
    trainer = _toy_trainer()
    checkpointer = DetectionCheckpointer(trainer.model, str(folder), trainer=trainer)
    trainer.register_hooks([*hooks, _CrashBefore(crash_at, checkpointer)])
    if resume:
        checkpointer.resume_or_load("")
    trainer.train(trainer.finished_iter + 1, iterations)

    for each in hooks:
        each.trainer = None
    histories = trainer.storage.histories().items()
    metrics = {name: {at: value for value, at in history.values()} for name, history in histories}
    weights = dict(unwrap_model(trainer.model).state_dict())
    return HookRun(hook, metrics, weights, trainer.finished_iter + 1, trainer.stop_reason)


def _toy_trainer() -> SimpleTrainer:
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1)
    )
    inputs = torch.randn(_BATCH_SIZE * _EPOCH_LENGTH * comm.get_world_size(), 3)
    targets = inputs.sum(dim=1, keepdim=True)
    torch.manual_seed(1 + comm.get_rank())

    @torch.no_grad()
    def evaluate() -> dict[str, Any]:
        with inference_context(network):
            return {"toy": {"error": nn.functional.mse_loss(network(inputs), targets).item()}}

    sampler = TrainingSampler(len(inputs), seed=0)
    loader = TrainLoader(Fetcher(TensorDataset(inputs, targets)), sampler, batch_size=_BATCH_SIZE)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)
    trainer = SimpleTrainer(create_ddp_model(network), loader, optimizer, loss_fn=nn.MSELoss())
    trainer.register_hooks([EvalHook(_EPOCH_LENGTH, evaluate)])
    return trainer


class _Crash(Exception):
    """The crash that `resume_at` asks for."""


class _CrashBefore(HookBase):
    """Saves and then crashes, after all other hooks have finished the step before `iteration`."""

    priority = Priority.WRITER + 1

    def __init__(self, iteration: int | None, checkpointer: DetectionCheckpointer) -> None:
        self._iteration = iteration
        self._checkpointer = checkpointer

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self._iteration:
            self._checkpointer.save_together("model_crashed")
            raise _Crash("the crash that run_hook's resume_at asks for")
