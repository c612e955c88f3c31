"""Splits a model into stages, and leaves the other stages' tensors on `meta`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from engine.protocols import HasPipelineLayers, implements
from engine.utils import InputError

from ..materialize import TensorOwners, broadcast_from_rank_0, direct_tensors, initialized_modules
from ..sync_batch_norm import Synchronized
from .groups import PipelineGroups

_EXAMPLE = """\
    def pipeline_layers(self):                # each takes the output of the one before
        return [self.embedding, *self.blocks, self.head]

    def pipeline_loss(self, output, target):  # for batches of (input, target)
        return nn.functional.cross_entropy(output, target)"""


def layers_of(model: nn.Module, stages: int) -> list[nn.Module]:
    """Return `model.pipeline_layers()`. Raise if they cannot be split into `stages` stages."""
    kind = type(model).__name__
    own = set(model.parameters())
    if not implements(model, HasPipelineLayers):
        raise InputError(
            f"{kind} cannot be split into stages: it needs pipeline_layers and pipeline_loss. Use "
            f"PARALLEL.STRATEGY fsdp, which needs neither, or add methods like these:\n\n{_EXAMPLE}"
        )
    offered = model.pipeline_layers()
    layers: list[Any] = list(offered) if isinstance(offered, Iterable) else [None]
    if not all(isinstance(layer, nn.Module) for layer in layers):
        raise InputError(f"{kind}.pipeline_layers() must return a list of modules:\n\n{_EXAMPLE}")
    if len(layers) < stages:
        raise InputError(
            f"{kind}.pipeline_layers() returns {len(layers)} layers, too few for {stages} stages. "
            "Return smaller layers, or lower PARALLEL.PIPELINE.STAGES."
        )
    for index, layer in enumerate(layers):
        if not own.issuperset(layer.parameters()):
            raise InputError(
                f"Layer {index} of {kind}.pipeline_layers() has parameters that {kind} lacks, so "
                "they would be neither trained nor saved. Create the layer in __init__."
            )
    return layers


def place_stage(
    model: nn.Module, by_stage: Sequence[Sequence[nn.Module]], groups: PipelineGroups
) -> dict[nn.Parameter, list[int]]:
    """Keep this rank's part of `model`. Return its parameters, with the stages that hold each.

    Tensors that belong to no layer go to the last stage, which computes the loss.
    """
    owners = TensorOwners(model)
    users = defaultdict(set)
    for stage, layers in enumerate(by_stage):
        for module in nn.ModuleList(layers).modules():
            users[module].add(stage)

    def stages_of(module: nn.Module, name: str) -> list[int]:
        stages = {stage for owner, _ in owners.of(module, name) for stage in users[owner]}
        return sorted(stages) or [groups.stages - 1]

    finished = set()
    for module in initialized_modules(model, owners):
        finished.add(module)
        for name, tensor in direct_tensors(module).items():
            if finished.issuperset(owner for owner, _ in owners.of(module, name)):
                values = broadcast_from_rank_0(tensor, groups.device)
                if groups.stage not in stages_of(module, name):
                    values = torch.empty_like(values, device="meta")
                owners.replace(module, name, values)

    stages = {
        parameter: stages_of(module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for each in [*([stage] for stage in range(groups.stages)), *stages.values()]:
        groups.group_of(each)  # all ranks must create the groups, and in one order
    for module in model.modules():
        if isinstance(module, Synchronized):
            module.process_group = groups.group_of([groups.stage])
    return {parameter: each for parameter, each in stages.items() if groups.stage in each}
