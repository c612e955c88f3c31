"""Leaving frozen parameters out of a checkpoint, and checking them when it is loaded.

A parameter is left out only while it has the values that the launch started with, from the model's
constructor or a file of weights, since the next launch can get no others.
"""

import copy
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.parallel import Strategy
from engine.parallel.shards import is_dtensor, local_part
from engine.parallel.wrappers import named_parameters
from engine.utils import report_progress

FROZEN_KEY = "frozen_checksums"
# A state may name under this key its dict of values that equal the weights until those change.
WEIGHT_COPIES_KEY = "weight_copies"
_SAMPLE_STRIDE = 251


@dataclass(frozen=True)
class LeftOut:
    """Takes the place of a left-out parameter while a file's weights are matched to a model."""

    shape: tuple[int, ...]
    checksum: int


def with_placeholders(content: Mapping[str, Any], weights: Any) -> Any:
    """Return `weights`, with a `LeftOut` for each parameter that the file `content` left out."""
    if not (records := left_out_of(content)):
        return weights
    completed = copy.copy(weights)  # with a state dict's _metadata
    completed.update(records)
    return completed


def left_out_of(content: Mapping[str, Any]) -> dict[str, LeftOut]:
    """Return the parameters that the file `content` left out, by name."""
    return {name: LeftOut(**record) for name, record in content.get(FROZEN_KEY, {}).items()}


class FrozenWeights:
    """The checksums of a model's parameters. Under a sharded strategy, all ranks make each call.

    A checksum is of the whole tensor, so it is the same under every strategy.
    """

    def __init__(self, model: nn.Module, strategy: Strategy) -> None:
        self._model, self._strategy = model, strategy
        self.initial: dict[str, int] | None = None
        self._checksums: dict[str, int] = {}
        self._fingerprints: dict[str, Any] = {}

    def record_initial(self) -> None:
        """Take the present values as those that every launch starts with."""
        self.initial = self._checksums_of(named_parameters(self._model))

    def unchanged(self) -> dict[str, int]:
        """Return the checksums of the frozen parameters that have their initial values."""
        initial, parameters = self.initial or {}, named_parameters(self._model)
        frozen = [name for name, p in parameters.items() if name in initial and not p.requires_grad]
        checksums = self._checksums_of(frozen)
        unchanged = {name: each for name, each in checksums.items() if each == initial[name]}
        # A parameter that has changed may change in each step, so it is not checked again.
        self.initial = {k: v for k, v in initial.items() if k in unchanged or k not in checksums}
        return unchanged

    def leave_out(self, content: dict[str, Any]) -> None:
        """Replace the `unchanged` parameters in a checkpoint's `content` with their checksums."""
        shapes = self._strategy.model_shapes(self._model)
        unchanged = {name: each for name, each in self.unchanged().items() if name in shapes}
        for name in unchanged:
            content["model"].pop(name, None)  # a pipeline stage has only its own
        _drop_copies(content, unchanged)
        content[FROZEN_KEY] = {
            name: {"shape": shapes[name], "checksum": each} for name, each in unchanged.items()
        }

    def continue_from(self, content: Mapping[str, Any]) -> None:
        """Leave out no more than `content` did, since this model may have been trained already."""
        if self.initial and FROZEN_KEY in content:
            self.initial = {k: v for k, v in self.initial.items() if k in content[FROZEN_KEY]}

    def differing(self, left_out: Mapping[str, LeftOut]) -> list[str]:
        """Return the names in `left_out` whose parameters have other values in the model."""
        checksums = self._checksums_of(left_out)
        return [name for name, each in left_out.items() if checksums.get(name) != each.checksum]

    def _checksums_of(self, names: Collection[str]) -> dict[str, int]:
        """Only the parameters whose fingerprints have changed are read in full."""
        parameters = {n: p for n, p in named_parameters(self._model).items() if n in names}
        held = {name: p for name, p in parameters.items() if _is_readable(p)}
        fingerprints = {name: _fingerprint(p) for name, p in held.items()}
        stale = self._on_any_rank(
            {name: None for name in held if fingerprints[name] != self._fingerprints.get(name)}
        )
        tied = dict.fromkeys(p for name, p in held.items() if name in stale)
        found = {p: _checksum(_whole(p)) for p in tied}
        self._checksums |= self._on_any_rank({n: found[p] for n, p in held.items() if p in found})
        self._fingerprints |= fingerprints
        return {name: self._checksums[name] for name in parameters if name in self._checksums}

    def _on_any_rank(self, own: dict[str, Any]) -> dict[str, Any]:
        parts = comm.all_gather(own) if self._strategy.sharded else [own]
        return {name: value for part in parts for name, value in part.items()}


def _is_readable(parameter: Any) -> bool:
    """A tensor subclass, such as a quantized weight, has no plain bytes. It is always saved."""
    if nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.is_quantized:
        return False
    return type(local_part(parameter).data) is torch.Tensor and parameter.layout == torch.strided


def _whole(parameter: Any) -> torch.Tensor:
    return parameter.detach().full_tensor() if is_dtensor(parameter) else parameter


def _fingerprint(parameter: torch.Tensor) -> tuple[int, bool, int]:
    """Return a value that is cheap to compute, and changes when `parameter` does.

    torch's version counter misses writes through `.data`, as to a momentum encoder, and those of
    fused optimizers. So each row is sampled too.
    """
    values = local_part(parameter).detach()
    stride = max(min(values.shape[1:].numel(), _SAMPLE_STRIDE), 1)
    return parameter._version, parameter.requires_grad, _checksum(values.reshape(-1)[::stride])


def _checksum(tensor: torch.Tensor) -> int:
    report_progress()
    flat = tensor.data.cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _drop_copies(state: dict[str, Any], names: Collection[str]) -> None:
    if (key := state.get(WEIGHT_COPIES_KEY)) is not None:
        state[key] = {name: value for name, value in state[key].items() if name not in names}
    for value in state.values():
        if type(value) is dict:
            _drop_copies(value, names)
