"""Activation checkpointing: keeping only a block's input, and running it again for backward."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .blocks import find_blocks
from .wrappers import mix_in

logger = logging.getLogger(__name__)


class Recomputed(nn.Module):
    """A mix-in for a block whose inner activations are recomputed instead of kept."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        options: dict[str, Any] = {"use_reentrant": False}
        if not torch.compiler.is_compiling():  # a compiled graph changes its buffers only once
            options["context_fn"] = lambda: (nullcontext(), scratch_buffers(self))
        return checkpoint(super().forward, *args, **options, **kwargs)


def recompute_activations(model: nn.Module, patterns: Sequence[str] = ()) -> None:
    """Have the blocks of `model` recompute their activations. Names and results do not change."""
    blocks = find_blocks(model, patterns)
    if not patterns:  # a single layer keeps its input in any case
        blocks = [block for block in blocks if any(True for _ in block.children())]
    for block in blocks:
        mix_in(block, Recomputed)
    if not blocks:
        logger.warning(
            "MODEL.ACTIVATION_CHECKPOINTING has no effect: the model repeats no block of several "
            "layers. Group its layers into modules, or name the modules in MODEL.BLOCKS."
        )


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Within this, `model` updates copies of its buffers, such as BatchNorm's statistics."""
    own = [(m, *named) for m in model.modules() for named in m.named_buffers(recurse=False)]
    for module, name, buffer in own:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in own:
            setattr(module, name, buffer)
