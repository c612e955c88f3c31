"""Top-1, top-5 and per-class accuracy."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from tabulate import tabulate

from engine import comm
from engine.data import DatasetCatalog
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator
from engine.utils import InputError

from .catalog import class_names

logger = logging.getLogger(__name__)

_TABLE_ROWS = 30


@EVALUATOR_REGISTRY.register()
class ClassificationEvaluator(DatasetEvaluator):
    """Scores the logits that a model returns for `(images, labels)` batches.

    The result is `{"classification": {"top1", "top5", "top1-<class>", ...}}`, in percent.

    Args:
        output_dir: unused, as nothing is written.
        classes: the name of each label. By default the data set's classes, or else numbers.
    """

    def __init__(
        self,
        dataset_name: str,
        output_dir: str | None = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._name = dataset_name
        self._classes = classes or _own_classes(dataset_name)
        self.reset()

    def reset(self) -> None:
        self._rows: list[torch.Tensor] = []

    def process(self, inputs: Any, outputs: torch.Tensor) -> None:
        paired = isinstance(inputs, list | tuple) and len(inputs) > 1
        if not paired or getattr(outputs, "ndim", None) != 2:
            raise InputError(
                f"To be scored on {self._name}, a model in eval mode must take (images, labels) "
                "and return one tensor of logits, of shape (images, classes)."
            )
        labels = inputs[1].to(outputs.device)
        hits = outputs.topk(min(5, outputs.shape[1])).indices == labels[:, None]
        self._rows.append(torch.stack([labels, hits[:, 0], hits.any(dim=1)], dim=1).long())

    def evaluate(self) -> dict[str, dict[str, float]]:
        parts = comm.gather(torch.cat(self._rows).tolist() if self._rows else [])
        rows = [row for part in parts for row in part]
        if not rows:
            return {}
        labels, top1, top5 = torch.tensor(rows).T
        totals, correct = labels.bincount().tolist(), labels.bincount(top1).tolist()
        names = dict(enumerate(self._classes))
        table = [
            (names.get(label, str(label)), total, 100 * correct[label] / total)
            for label, total in enumerate(totals)
            if total
        ]
        self._log(table)
        scores = {
            "top1": 100 * int(top1.sum()) / len(rows),
            "top5": 100 * int(top5.sum()) / len(rows),
        }
        return {"classification": scores | {f"top1-{name}": score for name, _, score in table}}

    def _log(self, table: list[tuple[str, int, float]]) -> None:
        title = f"Accuracy by class on {self._name}"
        if len(table) > _TABLE_ROWS:
            title += f" (the worst {_TABLE_ROWS}; results.json has all)"
            table = sorted(table, key=lambda row: row[2])[:_TABLE_ROWS]
        text = tabulate(table, ("class", "images", "top1"), floatfmt=".1f", disable_numparse=[0])
        logger.info("%s:\n%s", title, text)


def _own_classes(name: str) -> Sequence[str]:
    try:
        return class_names(name, DatasetCatalog.get(name))
    except InputError:
        return ()
