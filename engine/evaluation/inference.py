"""The evaluation loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from engine.data.build import use_model_collate
from engine.data.loaders import BatchLoader
from engine.data.workers import start_iterator
from engine.launcher.watchdog import Phase, watched_as
from engine.modeling.modes import preserved_modes
from engine.parallel import strategy_of
from engine.utils import preserved_random_state, report_progress

from .evaluator import DatasetEvaluator, DatasetEvaluators

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


@contextmanager
def inference_context(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and restore the mode of each of its modules afterwards."""
    with preserved_modes(model):
        model.eval()
        yield


def scoring() -> AbstractContextManager[None]:
    """Return a context for an evaluator's `evaluate`, in which the watchdog waits longer."""
    return watched_as(Phase.SCORING)


def inference_on_dataset(
    model: Callable[[Any], Any],
    data_loader: Iterable[Any],
    evaluator: DatasetEvaluator | Sequence[DatasetEvaluator] | None,
    callbacks: dict[str, Callable[[], None]] | None = None,
) -> dict[str, Any]:
    """Run `model` over this rank's `data_loader` and return the results of `evaluator`.

    The model runs in eval mode, without gradients, and leaves the random state untouched.

    Args:
        evaluator: one evaluator or several. With None, the model runs and the result is empty.
        callbacks: functions under `on_start`, `before_inference`, `after_inference`, `on_end`.
    """
    if evaluator is None or isinstance(evaluator, Sequence):
        evaluator = DatasetEvaluators(evaluator or [])
    strategy = strategy_of(model)
    use_model_collate(data_loader, model)
    if isinstance(data_loader, BatchLoader):
        data_loader.use_mesh(strategy.mesh)

    def call(name: str) -> None:
        if callbacks and name in callbacks:
            callbacks[name]()

    def batches() -> Iterator[Any]:
        for batch in with_progress(data_loader):
            call("before_inference")
            yield batch

    with preserved_random_state(), watched_as(Phase.STEPS):
        evaluator.reset()
        with torch.no_grad(), ExitStack() as stack:
            if isinstance(model, nn.Module):
                stack.enter_context(inference_context(model))
            call("on_start")
            for inputs, outputs in strategy.infer(model, batches()):
                call("after_inference")
                if strategy.mesh.model_rank == 0:  # the others have the same samples
                    evaluator.process(inputs, outputs)
            call("on_end")
        with scoring():
            return evaluator.evaluate() or {}


def with_progress(loader: Any) -> Iterator[Any]:
    """Yield the batches of `loader`, and report progress to the watchdog and the log."""
    try:
        total = f" of {len(loader)}"
    except TypeError:
        total = ""
    reported = time.monotonic()
    for done, batch in enumerate(start_iterator(loader)):
        report_progress()
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            logger.info("Evaluated %d%s batches.", done, total)
        yield batch
