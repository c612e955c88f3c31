"""Language modelling: a small GPT on any text file, scored by its perplexity."""

from .gpt import GPT
from .perplexity import PerplexityEvaluator

__all__ = ["GPT", "PerplexityEvaluator"]
