"""The hook that computes the training loss on held-out data."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from engine import comm
from engine.data import load_dataset
from engine.data.build import use_model_collate
from engine.data.evaluation_share import count_samples
from engine.data.fetching import Fetcher
from engine.data.loaders import EvaluationLoader
from engine.evaluation.held_out import WeightedMeans, forward_passes
from engine.evaluation.inference import with_progress
from engine.events import EventStorage
from engine.loop.hook_base import HOOK_REGISTRY
from engine.parallel import unwrap_model
from engine.parallel.calling import ModelLoss
from engine.parallel.objective import TOTAL, named_losses, total_of
from engine.utils import InputError, preserved_random_state

from .checks import as_positive_int, require_every_rank
from .evaluation import EvalHook
from .stateless_forward import stateless_forward

logger = logging.getLogger(__name__)

# A constant, because a detector's loss depends on its batch, and a rank's batch size varies.
DEFAULT_BATCH_SIZE = 8


@HOOK_REGISTRY.register()
class ValidationLoss(EvalHook):
    """Records the model's losses on `dataset` under `validation/`, every `period` and at the end.

    The model runs in training mode, with normalization and dropout frozen. Each batch is seeded
    by its index and runs on one rank, so the result does not depend on the number of ranks.
    Training is not affected. Batches are weighted by `loss_weight`, or else by their samples.

    Args:
        dataset: a name in `DatasetCatalog`, or a map-style data set.
        period: iterations, or epochs as in `"2 epochs"`.
        batch_size: by default `TEST.IMS_PER_BATCH`, or else 8.
        prefix: the prefix of the metrics, to tell two of these hooks apart.
    """

    def __init__(
        self,
        dataset: Any,
        period: int | str,
        batch_size: int | None = None,
        prefix: str = "validation",
    ) -> None:
        super().__init__(period, self._measure)
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise InputError(
                f"ValidationLoss's dataset is {dataset!r}. Give it a data set's name, or a "
                "map-style data set with samples: it makes the batches itself."
            )
        if isinstance(dataset, list | tuple) and isinstance(dataset[0], str):
            raise InputError(f"ValidationLoss takes one data set's name, not the list {dataset}.")
        self._dataset = dataset
        self._batch_size = batch_size and as_positive_int(self, "batch_size", batch_size)
        self.prefix = prefix

    def before_train(self) -> None:
        trainer = self.trainer
        require_every_rank(self, "each takes a share of the batches")
        losses = [objective.loss for objective in trainer.objectives]
        called = [unwrap_model(loss.model if type(loss) is ModelLoss else loss) for loss in losses]
        if trainer.loss_fn is None and called != [unwrap_model(trainer.model)]:
            raise InputError(
                "ValidationLoss measures the loss that the model returns, but this one trains by "
                "objectives. Score it with an evaluator."
            )
        mesh = trainer.strategy.mesh
        with preserved_random_state(), mesh.as_current():
            self._loader = self._build_loader()
        use_model_collate(self._loader, trainer.model)
        counts = comm.all_gather(len(self._loader) if hasattr(self._loader, "__len__") else 0)
        self._first_batch = sum(counts[:: mesh.model_size][: mesh.data_rank])

    def _build_loader(self) -> Any:
        trainer, dataset = self.trainer, self._dataset
        if isinstance(dataset, str) and hasattr(trainer, "build_test_loader"):
            cfg = trainer.cfg.clone()
            cfg.defrost()
            cfg.TEST.IMS_PER_BATCH = (
                self._batch_size or cfg.TEST.IMS_PER_BATCH or DEFAULT_BATCH_SIZE
            )
            return trainer.build_test_loader(cfg, dataset)
        dataset = load_dataset(dataset, training=False) if isinstance(dataset, str) else dataset
        fetcher = Fetcher(dataset)
        return EvaluationLoader(fetcher, batch_size=self._batch_size or DEFAULT_BATCH_SIZE)

    def _period_setting(self) -> str:
        return "the period of ValidationLoss"

    def _evaluate(self) -> None:
        results = self.trainer.results  # keep the evaluators' results
        super()._evaluate()
        self.trainer.results = results

    def _measure(self) -> dict[str, dict[str, float]]:
        with closing(self._sized_batches()) as batches:
            means = training_losses(self.trainer, batches)
        logger.info("  ".join(f"{self.prefix}/{k}: {v:.4g}" for k, v in means.items()))
        return {self.prefix: means}

    def _sized_batches(self) -> Generator[tuple[int, Any], None, None]:
        loader = self._loader
        sizes = loader.batch_sizes if isinstance(loader, EvaluationLoader) else None
        for index, batch in enumerate(with_progress(loader)):
            with preserved_random_state(seed=self._first_batch + index):
                yield sizes[index] if sizes else count_samples(batch), batch


def training_losses(trainer: Any, sized_batches: Iterator[tuple[int, Any]]) -> dict[str, float]:
    """Return each loss's mean over all ranks' batches, from passes without side effects."""
    loss, means = ModelLoss(trainer.model, trainer.loss_fn), WeightedMeans(trainer.strategy.mesh)

    def independent_batches(restore: Callable[[], None]) -> Iterator[tuple[int, Any]]:
        for sized_batch in sized_batches:
            yield sized_batch
            restore()

    with (
        torch.no_grad(),
        EventStorage(trainer.iter),  # keeps the model's own metrics out of the training metrics
        stateless_forward(trainer.model) as restore,
        trainer.precision.autocast(),
    ):
        objective, batches = trainer.objectives[0], independent_batches(restore)
        for each in forward_passes(trainer.strategy, loss, objective.loss_weight, batches):
            output = each.output  # a pipeline has computed the loss
            if trainer.strategy.runs_whole_model:
                output = loss.of_output(each.inputs, output, each.target)
            losses = named_losses(output, objective.name)
            means.add(losses | {TOTAL: total_of(losses)}, each.weight)
    return means.compute()
