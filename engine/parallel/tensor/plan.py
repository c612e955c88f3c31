"""Which layers of a model are split, and how."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from engine import huggingface
from engine.mesh import common_divisors
from engine.protocols import HasTensorPlan, implements
from engine.utils import InputError, did_you_mean

from ..blocks import name_matches
from ..materialize import TensorOwners
from ..shards import is_dtensor
from .styles import FusedColwiseParallel

# These take and give whole activations, so their layer could also stay whole.
_SELF_CONTAINED: dict[str, Callable[[], ParallelStyle]] = {
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "colwise_rep": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_rep": lambda: RowwiseParallel(input_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}
# The names are transformers'.
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    # For a norm of each head, it does not matter which of the leading dimensions is split.
    "replicated_with_grad_allreduce": lambda: SequenceParallel(
        sequence_dim=0, use_local_output=True
    ),
    **_SELF_CONTAINED,
}
_EXAMPLE = """\
    def tensor_parallel_plan(self):
        return {"blocks.*.first_linear": "colwise", "blocks.*.second_linear": "rowwise"}"""


class Plan:
    """The style of each layer in the plans of `model` and its submodules."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {module: name for name, module in model.named_modules()}
        given = dict(_planned_layers(model))
        if not given:
            raise InputError(
                f"PARALLEL.TENSOR.SIZE needs a plan, and {type(model).__name__} has none. Use "
                f"PARALLEL.STRATEGY fsdp, which needs no plan, or add a method:\n\n{_EXAMPLE}"
            )
        owners = TensorOwners(model)
        given = {layer: each for layer, each in given.items() if not _stays_whole(layer, each)}
        self._styles = {
            layer: self._style(layer, style)
            for layer, style in given.items()
            if self._ties_allow(layer, given, owners)
        }

    def _style(self, layer: nn.Module, style: Any) -> ParallelStyle:
        if isinstance(style, ParallelStyle):
            return style
        if isinstance(style, str) and style in _STYLES:
            return _STYLES[style]()
        raise InputError(
            f"The tensor-parallel plan gives {self._names[layer]} the style {style!r}, which is "
            f"neither a ParallelStyle nor one of {', '.join(_STYLES)}. Give the model a "
            "tensor_parallel_plan() without it, or use PARALLEL.STRATEGY fsdp alone."
        )

    def _ties_allow(
        self, layer: nn.Module, given: Mapping[nn.Module, Any], owners: TensorOwners
    ) -> bool:
        """A weight cannot be split for one of its layers, and be whole for another."""
        names = [name for name, _ in layer.named_parameters(recurse=False)]
        whole = [owner for name in names for owner, _ in owners.of(layer, name)]
        whole = [owner for owner in whole if owner not in given]
        if whole and given[layer] not in list(_SELF_CONTAINED):
            raise InputError(
                f"{self._names[layer]} shares a weight with {self._names[whole[0]] or 'the model'}"
                ", and only the first is in the tensor-parallel plan. Plan both, or neither."
            )
        return not whole

    def require_size(self, size: int, world_sizes: list[int]) -> None:
        """Raise unless groups of `size` divide the ranks, and the heads or features of layers."""
        counts = {f"the {world} ranks" if world > 1 else "1 rank": world for world in world_sizes}
        counts |= dict(filter(None, map(self._units, self._styles)))
        if unfit := [what for what, count in counts.items() if count % size]:
            fitting = common_divisors(counts.values())
            raise InputError(
                f"PARALLEL.TENSOR.SIZE is {size}, which does not divide {unfit[0]}. Use {fitting}."
            )

    def _units(self, layer: nn.Module) -> tuple[str, int] | None:
        """Return what each rank needs an equal share of, if the layer's activations are split."""
        style, name = self._styles[layer], self._names[layer]
        if isinstance(style, ColwiseParallel) and style.output_layouts[0].is_shard():
            features = getattr(layer, "out_features", getattr(layer, "embedding_dim", 0))
        elif isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard():
            features = getattr(layer, "in_features", 0)
        else:
            return None
        features //= style.parts if isinstance(style, FusedColwiseParallel) else 1
        parent = self._model.get_submodule(name.partition(".base_layer")[0].rpartition(".")[0])
        width = getattr(parent, "head_dim", None)
        if isinstance(width, int) and features % width == 0:
            return f"the {features // width} heads of {name}", features // width
        return f"the {features} features of {name}", features

    def __contains__(self, layer: nn.Module) -> bool:
        return layer in self._styles

    def apply(self, layer: nn.Module, mesh: DeviceMesh, owners: TensorOwners) -> None:
        """Split `layer`, whose weights are the same on all ranks."""
        trained = {name: parameter.requires_grad for name, parameter in layer.named_parameters()}
        try:
            parallelize_module(layer, mesh, self._styles[layer], src_data_rank=None)
        except (NotImplementedError, ValueError) as error:
            kind = type(layer)
            raise InputError(
                f"{self._names[layer]}, a {kind.__module__}.{kind.__name__}, cannot be split as "
                f"the tensor-parallel plan says: {error}"
            ) from error
        for name, parameter in layer.named_parameters():
            parameter.requires_grad_(trained.get(name, True))
        for name, parameter in list(layer.named_parameters(recurse=False)):
            for owner, its_name in owners.of(layer, name):
                setattr(owner, its_name, parameter)
        if not isinstance(self._styles[layer], FusedColwiseParallel):  # its output is new anyway
            layer.register_forward_hook(_as_own_tensor)


def _as_own_tensor(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """torch's styles return a view or a pending collective, which in-place operations fail on."""
    return output.clone() if isinstance(output, torch.Tensor) and not is_dtensor(output) else output


def _planned_layers(model: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Yield the layers and styles in the plan of `model` or, if it has none, of its children."""
    # peft's wrappers pass on the attributes of their model, under whose names the plan is.
    is_own = implements(model, HasTensorPlan) and not huggingface.is_peft(model)
    plan = model.tensor_parallel_plan() if is_own else huggingface.tensor_parallel_plan(model)
    if not plan:
        for child in model.children():
            yield from _planned_layers(child)
        return
    layers, parameters = dict(model.named_modules()), dict(model.named_parameters())
    for pattern, style in plan.items():
        found = [layer for name, layer in layers.items() if name_matches(name, pattern)]
        # transformers' plans also name layers that only some of its configs have.
        if not found and (is_own or any(name_matches(name, pattern) for name in parameters)):
            raise InputError(
                f"The tensor-parallel plan of {type(model).__name__} has {pattern!r}, which fits "
                f"none of its layers.{did_you_mean(pattern, layers)}"
            )
        for layer in found:
            yield from ((each, style) for each in huggingface.layers_to_split(layer, style))


def _stays_whole(layer: nn.Module, style: Any) -> bool:
    """torch cannot split an adapter's wrapper, or an `Embedding` that has a scale of its own."""
    can_split = isinstance(layer, nn.Linear) or type(layer) is nn.Embedding
    return style in list(_SELF_CONTAINED) and not can_split
