"""Compares the training data of a resumed run with what its checkpoint has recorded."""

import logging
import math
from collections.abc import Iterable, Sized
from dataclasses import asdict, dataclass
from typing import Any

from engine.checkpoint.classes import require_same_classes
from engine.data.summaries import DatasetSummary
from engine.protocols import HasEpochSize, implements

logger = logging.getLogger(__name__)


@dataclass
class TrainingData:
    """What a checkpoint records of the training data. None stands for an unknown value.

    Attributes:
        classes: empty if the model names its classes itself.
        first_iteration: where the run would have begun, had all its epochs been of this length.
    """

    samples: int | None
    classes: list[str]
    steps_per_epoch: float | None
    first_iteration: float = 0.0

    @classmethod
    def of(
        cls, loader: Any, steps_per_epoch: float | None, datasets: Iterable[DatasetSummary]
    ) -> "TrainingData":
        dataset = getattr(loader, "dataset", None)
        if implements(loader, HasEpochSize):
            samples: int | None = int(loader.epoch_size)
        else:
            samples = len(dataset) if steps_per_epoch and isinstance(dataset, Sized) else None
        classes = dict.fromkeys(name for each in datasets for name in each.classes)
        return cls(samples, list(classes), steps_per_epoch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def continue_from(self, trainer_state: dict[str, Any], max_epochs: float) -> None:
        """Refuse other classes, and keep the saved number of epochs if their length has changed."""
        saved = TrainingData(**trainer_state.get("training_data") or asdict(_UNKNOWN))
        require_same_classes(saved.classes, self.classes, "the training data")
        steps, done = self.steps_per_epoch, trainer_state.get("iteration", -1) + 1
        self.first_iteration = saved.first_iteration
        if not steps:
            return
        if saved.steps_per_epoch:
            epochs = (done - saved.first_iteration) / saved.steps_per_epoch
            changed = saved.steps_per_epoch != steps
        else:  # version 0.1 recorded only the whole epochs
            epochs = trainer_state.get("finished_epochs", math.inf)
            changed = epochs + 1 <= max_epochs and done >= self.length(max_epochs)
        if changed:
            self.first_iteration = done - epochs * steps
        resized = None not in (saved.samples, self.samples) and saved.samples != self.samples
        if not (resized or (changed and max_epochs)):
            return
        sizes = f"The training data has {self.samples} samples, and had {saved.samples}. "
        logger.warning(
            "%sAn epoch now takes %.4g iterations. The run goes on from epoch %.4g, and %s.",
            *(sizes if resized else "", steps, epochs),
            f"its {max_epochs:g} epochs end after iteration {self.length(max_epochs) - 1}"
            if max_epochs
            else "keeps its SOLVER.MAX_ITER",
        )

    def length(self, epochs: float) -> int:
        """Return the number of iterations in a run of `epochs`."""
        return math.ceil(round(self.first_iteration + epochs * (self.steps_per_epoch or 0), 6))


_UNKNOWN = TrainingData(None, [], None)
