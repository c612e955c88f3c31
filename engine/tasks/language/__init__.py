"""Language modelling: a small GPT on any text file, scored by its perplexity."""

from .evaluator import PerplexityEvaluator
from .gpt import GPT

__all__ = ["GPT", "PerplexityEvaluator"]
