"""The base class of evaluators, and their registry."""

from collections.abc import Iterable
from typing import Any

from engine import comm
from engine.utils import InputError, Registry

EVALUATOR_REGISTRY = Registry("evaluator")


class DatasetEvaluator:
    """Scores a model on a data set. Each rank has one, which sees only that rank's samples.

    A registered evaluator is built as `Evaluator(dataset_name, output_dir)`.
    """

    def __init__(self, dataset_name: str = "", output_dir: str | None = None) -> None:
        self.dataset_name = dataset_name
        self.output_dir = output_dir

    def reset(self) -> None:
        """Clear the accumulated state. Called before each evaluation."""

    def process(self, inputs: Any, outputs: Any) -> None:
        """Accumulate one batch and the model's output for it. A rank may get no batch at all."""

    def evaluate(self) -> dict[str, Any] | None:
        """Return `{task: {metric: value}}`. Use `comm.gather` to combine the ranks' state.

        Every rank calls this, and only rank 0's result is used.
        """


class DatasetEvaluators(DatasetEvaluator):
    """Runs several evaluators in one pass over the data, and merges their results."""

    def __init__(self, evaluators: Iterable[DatasetEvaluator]) -> None:
        super().__init__()
        self._evaluators = list(evaluators)

    def reset(self) -> None:
        for evaluator in self._evaluators:
            evaluator.reset()

    def process(self, inputs: Any, outputs: Any) -> None:
        for evaluator in self._evaluators:
            evaluator.process(inputs, outputs)

    def evaluate(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for evaluator in self._evaluators:
            own = evaluator.evaluate()
            if own and comm.is_main_process():
                if shared := results.keys() & own.keys():
                    raise InputError(f"Two evaluators both report {sorted(shared)}. Rename one.")
                results |= own
        return results
