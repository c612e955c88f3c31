"""Image classification: class folders, IDX files and the digits, with any network by name."""

from . import catalog  # noqa: F401  (registers the data sets)
from .evaluator import ClassificationEvaluator
from .model import ImageClassifier

__all__ = ["ClassificationEvaluator", "ImageClassifier"]
