"""A byte-level GPT."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from engine.config import CfgNode
from engine.data import build_test_loader, build_train_loader
from engine.evaluation import DatasetEvaluator
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError

from ..model_args import with_defaults
from .evaluator import PerplexityEvaluator
from .layers import Block, Embedding, Head
from .text import VOCABULARY, TextWindows, load_windows, register_files

_DEFAULTS = {
    "WIDTH": 128,
    "DEPTH": 4,
    "HEADS": 4,
    "CONTEXT": 64,
    "VOCABULARY": VOCABULARY,
    "DROPOUT": 0.0,
    "META": False,
}


@META_ARCH_REGISTRY.register()
class GPT(nn.Module):
    """A decoder-only transformer that predicts the next byte of a text.

    `MODEL.ARGS` sets `DEPTH`, `WIDTH`, `HEADS`, `CONTEXT` (in bytes) and `DROPOUT`. With `META`,
    the model is built on the meta device, and the strategy initializes it to the same weights.
    A `VOCABULARY` above 256 gives it the size and cost of a model with a tokenizer.
    """

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        settings = _settings(cfg)
        width, depth = settings["WIDTH"], settings["DEPTH"]
        with torch.device("meta") if settings["META"] else nullcontext():
            self.embedding = Embedding(settings["VOCABULARY"], settings["CONTEXT"], width)
            self.blocks = nn.Sequential(
                *(Block(width, settings["HEADS"], depth, settings["DROPOUT"]) for _ in range(depth))
            )
            self.head = Head(self.embedding)

    def forward(self, batch: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the loss in training mode, and the logits of each next byte in eval mode."""
        scores = self.head(self.blocks(self.embedding(batch[0])))
        return self.pipeline_loss(scores, batch[1]) if self.training else scores

    def pipeline_layers(self) -> Sequence[nn.Module]:
        return [self.embedding, *self.blocks, self.head]

    def pipeline_loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(output.flatten(0, 1).float(), target.flatten())

    def tensor_parallel_plan(self) -> dict[str, Any]:
        from engine.parallel.tensor import FusedColwiseParallel  # slow to import

        return {
            "blocks.*.queries_keys_values": FusedColwiseParallel(parts=3),
            "blocks.*.attention_out": "rowwise",
            "blocks.*.widen": "colwise",
            "blocks.*.narrow": "rowwise",
        }

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_train_loader(cfg, dataset=_windows(cfg, cfg.DATASETS.TRAIN, train=True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, name: str) -> Any:
        return build_test_loader(cfg, name, dataset=_windows(cfg, [name], train=False))

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, name: str, output_dir: str) -> DatasetEvaluator:
        _windows(cfg, [name], train=False)  # report an unusable text before training starts
        return PerplexityEvaluator(name, output_dir)


def _windows(cfg: CfgNode, names: Sequence[str], train: bool) -> TextWindows:
    register_files(cfg.DATASETS.TEST)
    in_both = [name for name in cfg.DATASETS.TRAIN if name in cfg.DATASETS.TEST]
    return load_windows(names, in_both, _settings(cfg)["CONTEXT"], train)


def _settings(cfg: CfgNode) -> dict[str, Any]:
    settings = with_defaults(cfg.MODEL.ARGS, _DEFAULTS, "GPT")
    if settings["WIDTH"] % settings["HEADS"]:
        raise InputError(
            f"MODEL.ARGS.WIDTH is {settings['WIDTH']}, which {settings['HEADS']} heads cannot "
            "share equally. Make it a multiple of MODEL.ARGS.HEADS."
        )
    if settings["VOCABULARY"] < VOCABULARY:
        raise InputError(
            f"MODEL.ARGS.VOCABULARY is {settings['VOCABULARY']}. A text's bytes need {VOCABULARY}."
        )
    return settings
