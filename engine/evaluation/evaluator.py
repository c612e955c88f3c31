"""What scores a model's outputs."""

from collections.abc import Iterable
from typing import Any

from engine import comm
from engine.utils import InputError, Registry

EVALUATOR_REGISTRY = Registry("evaluator")


class DatasetEvaluator:
    """Scores a model on a data set. Each rank has one, and it sees only that rank's share.

    A registered evaluator is built as `Evaluator(dataset_name, output_dir)`.
    """

    def __init__(self, dataset_name: str = "", output_dir: str | None = None) -> None:
        self.dataset_name = dataset_name
        self.output_dir = output_dir

    def reset(self) -> None:
        """Forget all that was processed. Called before each evaluation."""

    def process(self, inputs: Any, outputs: Any) -> None:
        """Take in one batch and the model's output for it. A rank may get no batch at all."""

    def evaluate(self) -> dict[str, Any] | None:
        """Combine the ranks' findings, with `comm.gather`, into `{task: {metric: value}}`.

        Every rank calls this, and only rank 0's answer counts.
        """


class DatasetEvaluators(DatasetEvaluator):
    """Several evaluators over one pass through the data."""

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
