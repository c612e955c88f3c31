"""The hook that computes the training loss on held-out data."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import torch

from engine import comm
from engine.data import load_dataset
from engine.data.build import use_model_collate
from engine.data.fetching import Fetcher
from engine.data.loaders import EvaluationLoader
from engine.evaluation.inference import with_progress
from engine.events import EventStorage
from engine.loop.hook_base import HOOK_REGISTRY
from engine.parallel import unwrap_model
from engine.utils import InputError, preserved_random_state, to_device
from engine.utils.tensors import detached_copy, tensors_in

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
    Training is not affected.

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
        self._prefix = prefix

    def before_train(self) -> None:
        trainer = self.trainer
        require_every_rank(self, "each takes a share of the batches")
        own_losses = [unwrap_model(objective.loss) for objective in trainer.objectives]
        if trainer.loss_fn is None and own_losses != [unwrap_model(trainer.model)]:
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
        fetcher = Fetcher(load_dataset(dataset) if isinstance(dataset, str) else dataset)
        return EvaluationLoader(fetcher, batch_size=self._batch_size or DEFAULT_BATCH_SIZE)

    def _evaluate(self) -> None:
        results = self.trainer.results  # keep the evaluators' results
        super()._evaluate()
        self.trainer.results = results

    def _measure(self) -> dict[str, dict[str, float]]:
        """Return each loss's mean over the samples, summing the batches in the data set's order."""
        # A temporary storage keeps the model's own metrics out of the training metrics.
        with torch.no_grad(), EventStorage(self.trainer.iter):
            own = list(self._batch_losses())
        own_values = [(size, {k: v.item() for k, v in losses.items()}) for size, losses in own]
        by_data_rank = comm.all_gather(own_values)[:: self.trainer.strategy.mesh.model_size]
        batches = [batch for part in by_data_rank for batch in part]
        terms = defaultdict(list)
        for size, losses in batches:
            for name, value in (losses | {"total_loss": sum(losses.values())}).items():
                terms[name].append(size * value)
        samples = sum(size for size, _ in batches)
        means = {name: sum(values) / samples for name, values in terms.items()}
        logger.info("  ".join(f"{self._prefix}/{k}: {v:.4g}" for k, v in means.items()))
        return {self._prefix: means}

    def _batch_losses(self) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
        """Yield the size and the losses of each of this rank's batches."""
        trainer = self.trainer
        named = dataclasses.replace(trainer.objectives[0], loss=lambda losses: losses).losses
        waiting: list[tuple[int, Any]] = []  # a strategy may read ahead of its outputs

        def inputs(restore: Callable[[], None]) -> Generator[Any, None, None]:
            for index, batch in enumerate(with_progress(self._loader), self._first_batch):
                waiting.append((self._size_of(index, batch), trainer.loss_fn and batch[1]))
                with preserved_random_state(seed=index):
                    yield batch[0] if trainer.loss_fn else batch
                restore()

        with (
            stateless_forward(trainer.model) as restore,
            trainer.precision.autocast(),
            closing(inputs(restore)) as batches,
        ):
            for _, output in trainer.strategy.infer(trainer.model, batches):
                size, target = waiting.pop(0)
                if trainer.loss_fn:
                    output = trainer.loss_fn(
                        output, to_device(target, tensors_in(output)[0].device)
                    )
                yield size, {name: detached_copy(loss) for name, loss in named(output).items()}

    def _size_of(self, index: int, batch: Any) -> int:
        loader = self._loader
        if isinstance(loader, EvaluationLoader):
            return min(loader.batch_size, len(loader.dataset) - index * loader.batch_size)
        if isinstance(batch, list) and isinstance(batch[0], Mapping):
            return len(batch)
        return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)
