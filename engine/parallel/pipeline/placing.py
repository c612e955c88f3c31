"""Putting one stage's tensors on its device, and leaving only the shapes of the rest."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from ..materialising import Holders, finished_pieces, from_rank_0, own_tensors
from ..sync_batch_norm import Synchronized
from .grid import Grid


def place_stage(
    model: nn.Module, by_stage: Sequence[Sequence[nn.Module]], grid: Grid
) -> dict[nn.Parameter, list[int]]:
    """Keep this rank's part of `model`. Returns its parameters, and the stages that hold each.

    What belongs to no layer goes to the last stage, where the loss is computed.
    """
    holders = Holders(model)
    users = defaultdict(set)
    for stage, layers in enumerate(by_stage):
        for module in nn.ModuleList(layers).modules():
            users[module].add(stage)

    def stages_of(module: nn.Module, name: str) -> list[int]:
        stages = {stage for holder, _ in holders.of(module, name) for stage in users[holder]}
        return sorted(stages) or [grid.stages - 1]

    finished = set()
    for module in finished_pieces(model, holders):
        finished.add(module)
        for name, tensor in own_tensors(module).items():
            if finished.issuperset(holder for holder, _ in holders.of(module, name)):
                values = from_rank_0(tensor, grid.device)
                if grid.stage not in stages_of(module, name):
                    values = torch.empty_like(values, device="meta")
                holders.replace(module, name, values)

    stages = {
        parameter: stages_of(module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for each in [*([stage] for stage in range(grid.stages)), *stages.values()]:
        grid.group_of(each)  # all ranks must create the groups, and in one order
    for module in model.modules():
        if isinstance(module, Synchronized):
            module.process_group = grid.group_of([grid.stage])
    return {parameter: each for parameter, each in stages.items() if grid.stage in each}
