"""What a model offers so that it can be split, and what its batches must be."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from engine.utils import InputError

_EXAMPLE = """\
    def pipeline_layers(self):                # each takes the output of the one before
        return [self.embedding, *self.blocks, self.head]

    def pipeline_loss(self, output, target):  # for batches of (input, target)
        return nn.functional.cross_entropy(output, target)"""


def layers_of(model: nn.Module, stages: int) -> list[nn.Module]:
    """The layers that `model` offers. A model that cannot be split in `stages` is bad input."""
    kind = type(model).__name__
    offer: Any = model
    if lacking := [n for n in ("pipeline_layers", "pipeline_loss") if not hasattr(model, n)]:
        raise InputError(
            f"{kind} cannot be split into stages: it has no {' or '.join(lacking)}. Use "
            f"PARALLEL.STRATEGY fsdp, which needs neither, or add methods like these:\n\n{_EXAMPLE}"
        )
    offered = offer.pipeline_layers()
    layers: list[Any] = list(offered) if isinstance(offered, Iterable) else [None]
    if not all(isinstance(layer, nn.Module) for layer in layers):
        raise InputError(f"{kind}.pipeline_layers() must return a list of modules:\n\n{_EXAMPLE}")
    if len(layers) < stages:
        raise InputError(
            f"{kind}.pipeline_layers() returns {len(layers)} layers, too few for {stages} stages. "
            "Offer smaller layers, or lower PARALLEL.PIPELINE.STAGES."
        )
    own = set(model.parameters())
    for index, layer in enumerate(layers):
        if not own.issuperset(layer.parameters()):
            raise InputError(
                f"Layer {index} of {kind}.pipeline_layers() has parameters that {kind} lacks, so "
                "they would be neither trained nor saved. Create the layer in __init__."
            )
    return layers


def as_pair(batch: Any) -> tuple[Any, Any]:
    """The input and the target in `batch`."""
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, list | tuple | dict) else ""
        raise InputError(
            f"Under pipeline a batch must be an (input, target) pair, not a {type(batch).__name__}"
            f"{size}. Each of the two may be a tensor, or a tuple or dict of tensors."
        )
    return batch[0], batch[1]
