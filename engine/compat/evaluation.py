"""Detectron2's evaluation loop, with the watchdog told what it is doing."""

from collections.abc import MutableSequence
from typing import Any

from detectron2.evaluation import DatasetEvaluators
from detectron2.evaluation import inference_on_dataset as their_inference

from engine.evaluation import scoring
from engine.utils import report_progress


def inference_on_dataset(
    model: Any, data_loader: Any, evaluator: Any, *args: Any, **kwargs: Any
) -> Any:
    if evaluator is None or isinstance(evaluator, MutableSequence):
        evaluator = DatasetEvaluators(evaluator or [])
    return their_inference(model, data_loader, _Watched(evaluator), *args, **kwargs)


class _Watched:
    def __init__(self, evaluator: Any) -> None:
        self._evaluator = evaluator

    def reset(self) -> None:
        self._evaluator.reset()

    def process(self, inputs: Any, outputs: Any) -> None:
        report_progress()
        self._evaluator.process(inputs, outputs)

    def evaluate(self) -> Any:
        with scoring():
            return self._evaluator.evaluate()
