"""A parallel style for a layer that computes several projections at once."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel


class FusedColwiseParallel(ColwiseParallel):
    """Splits a linear layer whose output is `parts` projections side by side.

    Each rank's output has its own slice of every projection, such as the queries, keys and values
    of its heads. The weight keeps its layout, so a rank computes other features than it needs, and
    the ranks exchange them in one all-to-all.
    """

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.parts = parts

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        parts, group = self.parts, device_mesh.get_group()
        rank, size = group.rank(), group.size()
        # The whole output has `parts * size` slices. Rank r computes `parts` consecutive ones, and
        # needs those whose index is r modulo `size`.
        receivers = [(rank * parts + index) % size for index in range(parts)]
        senders = [(part * size + rank) // parts for part in range(parts)]
        order = sorted(range(parts), key=receivers.__getitem__)
        counts = [[ranks.count(other) for other in range(size)] for ranks in (receivers, senders)]

        def exchange(_: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            slices = output.chunk(parts, -1)
            received = _AllToAll.apply(torch.stack([slices[i] for i in order]), *counts, group)
            return torch.cat(received.unbind(), -1)

        module = super()._apply(module, device_mesh)
        module.register_forward_hook(exchange)
        return module


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.reverse = received, sent, group
        return _all_to_all(values, sent, received, group)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _all_to_all(gradients[0].contiguous(), *ctx.reverse), None, None, None


def _all_to_all(values: torch.Tensor, sent: list[int], received: list[int], group: Any) -> Any:
    result = torch.empty_like(values)
    dist.all_to_all_single(result, values, received, sent, group)
    return result
