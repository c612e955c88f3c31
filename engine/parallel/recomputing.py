"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from engine.utils.random_state import snapshot_generators
from engine.utils.tensors import tensors_in

from .blocks import find_blocks
from .buffers import settings_of
from .wrappers import mix_in

logger = logging.getLogger(__name__)

_PASS_THROUGH = (nn.Identity, nn.Flatten, nn.Unflatten, nn.Dropout)


class Recomputed(nn.Module):
    """A mix-in for a block whose inner activations are recomputed instead of kept."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _recomputed(super().forward, self, *args, **kwargs)


class RecomputedInRuns(nn.Sequential):
    """A mix-in that checkpoints a sequence of single layers in segments.

    Checkpointing each layer would save nothing, since it keeps its input. Segments of about the
    square root of the length use the least memory.
    """

    def forward(self, input: Any) -> Any:
        layers, length = list(self), math.isqrt(len(self))
        # An in-place layer would overwrite the input from which its segment is recomputed.
        starts = [0]
        for index, layer in enumerate(layers):
            if index - starts[-1] >= length and not may_work_in_place(layer):
                starts.append(index)
        for start, stop in itertools.pairwise([*starts, len(layers)]):
            part = nn.Sequential(*layers[start:stop])
            input = part(input) if may_work_in_place(part[0]) else _recomputed(part, part, input)
        return input


def recompute_activations(model: nn.Module, patterns: Sequence[str] = ()) -> None:
    """Make the blocks of `model` recompute their activations. Names and results do not change."""
    blocks = [
        b for b in find_blocks(model, patterns) if patterns or any(True for _ in b.children())
    ]
    sequences = [m for m in model.modules() if type(m) is nn.Sequential and len(m) >= 4]
    for module in blocks or sequences:
        mix_in(module, Recomputed if blocks else RecomputedInRuns)
    if not blocks and not sequences:
        logger.warning(
            "MODEL.ACTIVATION_CHECKPOINTING has no effect: the model repeats no layers. Name the "
            "modules to recompute in MODEL.BLOCKS."
        )


def _recomputed(forward: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    states: list[_StateBeforeForward] = []

    def run(*inputs: Any) -> Any:
        # Checked in here, since a graph break in the block makes all of `checkpoint` run eagerly.
        if torch.compiler.is_compiling():  # the compiler takes care of buffers and random state
            return forward(*inputs, **kwargs)
        is_first_pass = not states
        if is_first_pass:
            states.append(_StateBeforeForward(block, tensors_in((inputs, kwargs))))
        with states[0].recording() if is_first_pass else states[0]:
            return forward(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def may_work_in_place(layer: nn.Module) -> bool:
    """Return whether `layer` overwrites its input, or passes it to a layer that might."""
    return getattr(layer, "inplace", False) or isinstance(layer, _PASS_THROUGH)


class _StateBeforeForward:
    """A context that gives `block` the buffers and random state from before its forward pass.

    Dropout then draws the same mask, BatchNorm's statistics are updated once, and spectral norm
    finds the same vectors. It is entered once for each backward pass, and a gradient penalty has
    several. torch itself restores only the generators of the CPU and of the positional tensors'
    devices.
    """

    def __init__(self, block: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        self._block = block
        devices = {tensor.device for tensor in (*inputs, *block.parameters())}
        attributes = [value for module in block.modules() for value in vars(module).values()]
        generators = [value for value in attributes if isinstance(value, torch.Generator)]
        self._snapshot_generators = functools.partial(snapshot_generators, devices, generators)
        self._before: dict[tuple[nn.Module, str], Any] = {}

    def _state(self) -> dict[tuple[nn.Module, str], Any]:
        """Return the buffers and the attributes beside them, such as the size of a cached table."""
        return {
            (module, name): value
            for module in self._block.modules()
            if module._buffers
            for name, value in (*module._buffers.items(), *settings_of(module).items())
        }

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the old values of only the buffers that change, since a mask may be large."""
        noted = {place: (v, _version(v), _copy(v)) for place, v in self._state().items()}
        self._rewind_generators = self._snapshot_generators()
        yield
        for place, (value, version, copy) in noted.items():
            if getattr(*place) is not value or _version(value) != version:
                self._before[place] = copy

    def __enter__(self) -> None:
        self._own = self._state()
        for place, value in self._own.items():
            setattr(*place, _copy(self._before.get(place, value)))
        self._restore_generators = self._snapshot_generators()
        self._rewind_generators()

    def __exit__(self, *_: object) -> None:
        for place, value in self._own.items():
            setattr(*place, value)
        self._restore_generators()


def _version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) else 0


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
