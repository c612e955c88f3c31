"""Measures each layer's memory, and splits the layers into balanced stages."""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from engine.utils import map_tensors, preserved_random_state

logger = logging.getLogger(__name__)

_COPIES_OF_A_WEIGHT = 4  # itself, its gradient and Adam's two moments


class Trace(NamedTuple):
    """The result of a forward pass through the layers on `meta`.

    Attributes:
        activations: the input of each layer, and then the last one's output.
        saved_bytes: the bytes that each layer saves for the backward pass.
    """

    activations: list[Any]
    saved_bytes: list[int]


def trace(layers: Sequence[nn.Module], inputs: Any, samples: int) -> Trace | None:
    """Run `layers` on a batch of `samples` like `inputs`. Return None if they need real values."""
    activation = map_tensors(lambda t: t.new_empty(samples, *t.shape[1:], device="meta"), inputs)
    result = Trace([activation], [])
    try:
        with torch.enable_grad(), preserved_random_state():
            for layer in layers:
                activation, kept = _run_on_meta(layer, activation)
                result.activations.append(activation)
                result.saved_bytes.append(kept)
    except Exception as error:  # a bug in the model will raise again in the real pass
        logger.info("Layer %d does not run on meta: %s", len(result.saved_bytes), error)
        return None
    return result


def _run_on_meta(layer: nn.Module, inputs: Any) -> tuple[Any, int]:
    state = {
        name: torch.empty(t.shape, dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
        for name, t in itertools.chain(layer.named_parameters(), layer.named_buffers())
    }
    weights = {tensor.untyped_storage() for tensor in state.values()}
    kept = set()

    def keep(tensor: torch.Tensor) -> None:
        kept.add(tensor.untyped_storage())

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        output = torch.func.functional_call(layer, state, (inputs,))
    return output, sum(storage.nbytes() for storage in kept - weights)


def weight_bytes(layer: nn.Module) -> int:
    """Return the bytes of `layer`'s weights, with their gradients and optimizer state."""
    return sum(
        tensor.numel()
        * tensor.element_size()
        * (_COPIES_OF_A_WEIGHT if tensor.requires_grad else 1)
        for tensor in itertools.chain(layer.parameters(), layer.buffers())
    )


def balance(
    weights: Sequence[int], activations: Sequence[int], chunks_held: Sequence[int]
) -> list[int]:
    """Return the number of layers in each stage that minimizes the largest stage's memory.

    Args:
        weights: each layer's bytes that are always allocated.
        activations: each layer's bytes for one chunk.
        chunks_held: for each stage, how many chunks it holds at once.
    """
    fixed, per_chunk = ([0, *itertools.accumulate(each)] for each in (weights, activations))

    def stage_cost(held: int) -> Callable[[int, int], int]:
        return lambda a, b: fixed[b] - fixed[a] + held * (per_chunk[b] - per_chunk[a])

    # Maps the number of layers assigned so far to the peak memory and the stage sizes.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for cost in map(stage_cost, chunks_held):
        best = {
            end: min(
                (max(peak, cost(start, end)), [*sizes, end - start])
                for start, (peak, sizes) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(weights) + 1)
        }
    return best[len(weights)][1]
