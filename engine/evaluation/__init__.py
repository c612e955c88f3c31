"""Evaluators, the evaluation loop, and results."""

from .evaluator import EVALUATOR_REGISTRY, DatasetEvaluator, DatasetEvaluators
from .inference import inference_context, inference_on_dataset, scoring
from .results import flatten_results_dict, print_csv_format, verify_results

__all__ = [
    "EVALUATOR_REGISTRY",
    "DatasetEvaluator",
    "DatasetEvaluators",
    "flatten_results_dict",
    "inference_context",
    "inference_on_dataset",
    "print_csv_format",
    "scoring",
    "verify_results",
]
