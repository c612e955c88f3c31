"""Cutting a batch into smaller ones."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from engine.utils import InputError, map_tensors
from engine.utils.containers import attributes_of, rebuilt

from .objective import Losses, Objective


def _holds_samples(value: Any, outermost: bool) -> bool:
    """Return whether `value` lists samples, and not fields as in `[inputs, labels]`."""
    if not isinstance(value, list | tuple | deque) or hasattr(value, "_fields") or not value:
        return False
    if outermost or isinstance(value, tuple):
        return not any(isinstance(item, torch.Tensor | list | tuple) for item in value)
    return True


def _map_fields(
    function: Callable[[Any], Any], batch: Any, size: int = 0, outermost: bool = True
) -> Any:
    """Return a copy of `batch` with `function` applied to each tensor and list of samples."""
    if isinstance(batch, PackedSequence):
        raise InputError(
            "A PackedSequence cannot be split. Pad the sequences, and pack them in the model."
        )
    if _holds_samples(batch, outermost) or (isinstance(batch, torch.Tensor) and batch.ndim):
        return function(batch)
    if type(batch) in (list, tuple):
        return type(batch)(_map_fields(function, field, size, False) for field in batch)
    if type(batch) is dict:
        return {key: _map_fields(function, field, size, False) for key, field in batch.items()}

    def is_field(value: Any) -> bool:
        """Here a list may also be a setting, hold batched tensors, or be a `ChainMap`'s maps."""
        if type(value) is not list or not value:
            return isinstance(value, PackedSequence)
        if all(isinstance(item, Mapping) and item.keys() == value[0].keys() for item in value):
            return True
        return len(value) == size and all(isinstance(item, str | int | float) for item in value)

    def visit(value: Any) -> Any:
        is_split = value.ndim if isinstance(value, torch.Tensor) else is_field(value)
        return _map_fields(function, value, size, False) if is_split else value

    return map_tensors(visit, batch, visit, is_opaque=is_field)


def sample_dimension(tensor: torch.Tensor, batch_dim: int) -> int:
    return min(batch_dim, tensor.ndim - 1)  # labels have no time dimension before their batch's


def count_samples(batch: Any, batch_dim: int = 0) -> int:
    """Return the number of samples in `batch`. Raise if its fields differ in size."""
    sizes: set[int] = set()

    def measure(field: Any) -> None:
        is_tensor = isinstance(field, torch.Tensor)
        sizes.add(field.shape[sample_dimension(field, batch_dim)] if is_tensor else len(field))

    _map_fields(measure, batch)
    if len(sizes) != 1:
        raise InputError(
            f"A batch whose parts have the sizes {sorted(sizes)} cannot be split. Lists must have "
            f"the samples as their items, and tensors along dimension {batch_dim}, which under dp "
            "is PARALLEL.DP.BATCH_DIM."
        )
    return sizes.pop()


def split_batch(batch: Any, parts: int, batch_dim: int = 0) -> list[Any]:
    """Split `batch` into at most `parts` batches, none of them empty."""
    size = count_samples(batch, batch_dim)
    parts = max(min(parts, size), 1)

    def share(start: int, stop: int) -> Any:
        return _map_fields(
            lambda field: (
                field.narrow(sample_dimension(field, batch_dim), start, stop - start)
                if isinstance(field, torch.Tensor)
                else rebuilt(field, dict(enumerate([*field][start:stop])), attributes_of(field))
            ),
            batch,
            size,
        )

    bounds = [size * part // parts for part in range(parts + 1)]
    return list(itertools.starmap(share, itertools.pairwise(bounds)))


def take_samples(batch: Any, positions: Sequence[int], batch_dim: int = 0) -> Any:
    """Return a batch of the samples at `positions`, which may repeat."""

    def take(field: Any) -> Any:
        if isinstance(field, torch.Tensor):
            index = torch.tensor(positions, device=field.device)
            return field.index_select(sample_dimension(field, batch_dim), index)
        return rebuilt(field, dict(enumerate(field[p] for p in positions)), attributes_of(field))

    return _map_fields(take, batch, count_samples(batch, batch_dim))


def split_micro_batches(
    objective: Objective, micro_batches: Sequence[Any], parts: Sequence[int], batch_dim: int = 0
) -> tuple[Objective, list[Any]]:
    """Cut each micro-batch into its `parts`. Returns an objective with the same mean on them."""
    cut = [split_batch(*pair, batch_dim) for pair in zip(micro_batches, parts, strict=True)]
    pieces, factors = list(itertools.chain(*cut)), {}
    for own in cut:
        sizes = [count_samples(piece, batch_dim) for piece in own]
        for piece, size in zip(own, sizes, strict=True):
            factors[id(piece)] = size * len(pieces) / (sum(sizes) * len(cut))
    if objective.loss_weight or set(factors.values()) == {1}:
        return objective, pieces

    def weighted_loss(piece: Any) -> Losses:
        return {name: loss * factors[id(piece)] for name, loss in objective.losses(piece).items()}

    return dataclasses.replace(objective, loss=weighted_loss), pieces
