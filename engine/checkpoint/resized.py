"""Buffers whose shape in a file is not the one that a new model gives them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engine import comm
from engine.parallel import Strategy
from engine.parallel.buffers import non_persistent_names
from engine.parallel.shards import StoredTensor
from engine.parallel.wrappers import plain_name

from .matching import Match

RESIZED_KEY = "resized_buffers"
Shapes = dict[str, torch.Size | None]  # a lazy buffer has none
_initial_shapes: WeakKeyDictionary[nn.Module, Shapes] = WeakKeyDictionary()


def initial_shapes(model: nn.Module) -> Shapes:
    """Return the buffers' shapes at the first call. A trainer makes one before it trains."""
    if model not in _initial_shapes:
        _initial_shapes[model] = _shapes(model)
    return _initial_shapes[model]


def _shapes(model: nn.Module) -> Shapes:
    unsaved = non_persistent_names(model)
    return {
        plain_name(model, name): None if is_lazy(buffer) else buffer.shape
        for name, buffer in model.named_buffers()
        if name not in unsaved and not buffer.is_meta
    }


class ResizedBuffers:
    """Tells a buffer that training has resized from one that belongs to another model."""

    def __init__(self, model: nn.Module, strategy: Strategy) -> None:
        self._model, self._strategy = model, strategy
        self._initial = initial_shapes(model)

    def names(self) -> list[str]:
        """Return those that were resized, set or cleared. If sharded, all ranks must call this."""
        lazy = {name for name, shape in self._initial.items() if shape is None}
        own = {name for name, _ in _shapes(self._model).items() ^ self._initial.items()} - lazy
        return sorted(set().union(*comm.all_gather(own)) if self._strategy.sharded else own)

    def adopt(self, weights: Mapping[str, Any], names: list[str], is_whole: bool) -> None:
        """Give the buffers in `names`, and the empty ones, their shapes in `weights`.

        If the file `is_whole`, one of `names` that it lacks was set to None.
        """
        buffers = self._model.named_buffers()
        empty = [plain_name(self._model, n) for n, b in buffers if not is_lazy(b) and not b.numel()]
        saved = {name: weights[name] for name in (*names, *empty) if name in weights}
        self._strategy.replace_buffers(
            self._model, dict.fromkeys(names if is_whole else ()) | saved
        )

    def with_those_that_modules_take(self, match: Match) -> Match:
        """Move into `match.state` the buffers of another shape that their modules resize for."""
        buffers = {plain_name(self._model, name) for name, _ in self._model.named_buffers()}
        offered = {k: v for k, v in match.unfit.items() if k in buffers and hasattr(v, "shape")}
        if not offered:
            return match
        tensors = {
            k: v for k, v in match.state.items() if isinstance(v, torch.Tensor | StoredTensor)
        }
        try:
            self._strategy.load_model_state(self._model, tensors | offered)
        except RuntimeError as error:  # torch lists all that it could not load
            offered = {k: v for k, v in offered.items() if f" {k}:" not in str(error)}
        match.state.update(offered)
        return replace(match, wrong_shape=[w for w in match.wrong_shape if w.key not in offered])
