"""Computes a language model's perplexity."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator

from .text import PADDING


@EVALUATOR_REGISTRY.register()
class PerplexityEvaluator(DatasetEvaluator):
    """Scores the logits that a model returns for `(input, target)` batches.

    The result is `{"language": {"perplexity", "bits_per_token"}}`.
    """

    def reset(self) -> None:
        self._losses: list[float] = []
        self._tokens = 0

    def process(self, inputs: Sequence[torch.Tensor], outputs: torch.Tensor) -> None:
        targets = inputs[1]
        losses = nn.functional.cross_entropy(
            outputs.flatten(0, 1).float(), targets.flatten(), reduction="none"
        )
        self._losses += losses.view_as(targets).sum(1).tolist()
        self._tokens += int((targets != PADDING).sum())

    def evaluate(self) -> dict[str, Any]:
        losses, tokens = zip(*comm.all_gather((self._losses, self._tokens)), strict=True)
        # An exact sum does not depend on how the samples were split over the ranks.
        mean = math.fsum(loss for own in losses for loss in own) / sum(tokens)
        perplexity = torch.tensor(mean, dtype=torch.float64).exp().item()  # inf, not an error
        return {"language": {"perplexity": perplexity, "bits_per_token": mean / math.log(2)}}
