"""The training loss, on held-out data."""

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
from engine.parallel import unwrap_model
from engine.utils import InputError, preserved_random_state, to_device
from engine.utils.tensors import copy_of, tensors_in

from .evaluation import EvalHook
from .frozen_training import frozen_training
from .registry import HOOK_REGISTRY
from .requirements import checked_count, require_every_rank

logger = logging.getLogger(__name__)

# Fixed, since a loss such as a detector's depends on its batch, and a rank's own size varies.
DEFAULT_BATCH_SIZE = 8


@HOOK_REGISTRY.register()
class ValidationLoss(EvalHook):
    """Records the model's losses on `dataset` under `validation/`, every `period` and at the end.

    The model runs in training mode, with normalization and dropout frozen. Each batch is seeded
    by its index and goes whole to one rank, so the result is the same on any number of them.
    Training goes on as if nothing had happened.

    Args:
        dataset: a name in `DatasetCatalog`, or a map-style data set.
        period: iterations, or epochs as in `"2 epochs"`.
        batch_size: by default `TEST.IMS_PER_BATCH`, or else 8.
        prefix: tells two of these hooks apart.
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
        self._batch_size = batch_size and checked_count(self, "batch_size", batch_size)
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
        with preserved_random_state():
            self._loader = self._build_loader()
        use_model_collate(self._loader, trainer.model)
        counts = comm.all_gather(len(self._loader) if hasattr(self._loader, "__len__") else 0)
        self._first_batch = sum(counts[: comm.get_rank()])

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
        results = self.trainer.results  # they are the evaluators', and stay so
        super()._evaluate()
        self.trainer.results = results

    def _measure(self) -> dict[str, dict[str, float]]:
        """Each loss's mean over the samples. The batches are summed in the data set's order."""
        # The model may record metrics of its own, which are not those of training.
        with torch.no_grad(), EventStorage(self.trainer.iter):
            own = list(self._batch_losses())
        own_values = [(size, {k: v.item() for k, v in losses.items()}) for size, losses in own]
        batches = [batch for part in comm.all_gather(own_values) for batch in part]
        terms = defaultdict(list)
        for size, losses in batches:
            for name, value in (losses | {"total_loss": sum(losses.values())}).items():
                terms[name].append(size * value)
        samples = sum(size for size, _ in batches)
        means = {name: sum(values) / samples for name, values in terms.items()}
        logger.info("  ".join(f"{self._prefix}/{k}: {v:.4g}" for k, v in means.items()))
        return {self._prefix: means}

    def _batch_losses(self) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
        """The size and the losses of each of this rank's batches."""
        trainer = self.trainer
        named = dataclasses.replace(trainer.objectives[0], loss=lambda losses: losses).losses
        waiting: list[tuple[int, Any]] = []  # a strategy may take a batch before it answers

        def inputs(restore: Callable[[], None]) -> Generator[Any, None, None]:
            for index, batch in enumerate(with_progress(self._loader), self._first_batch):
                waiting.append((self._size_of(index, batch), trainer.loss_fn and batch[1]))
                with preserved_random_state(seed=index):
                    yield batch[0] if trainer.loss_fn else batch
                restore()

        with (
            frozen_training(trainer.model) as restore,
            trainer.precision.autocast(),
            closing(inputs(restore)) as batches,
        ):
            for _, output in trainer.strategy.infer(trainer.model, batches):
                size, target = waiting.pop(0)
                if trainer.loss_fn:
                    output = trainer.loss_fn(
                        output, to_device(target, tensors_in(output)[0].device)
                    )
                yield size, {name: copy_of(loss) for name, loss in named(output).items()}

    def _size_of(self, index: int, batch: Any) -> int:
        loader = self._loader
        if isinstance(loader, EvaluationLoader):
            return min(loader.batch_size, len(loader.dataset) - index * loader.batch_size)
        if isinstance(batch, list) and isinstance(batch[0], Mapping):
            return len(batch)
        return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)
