"""The process groups of a pipeline, and the communication between its stages."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError, map_tensors
from engine.utils.tensors import tensors_in


def tensor_specs(data: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and dtype of each tensor in `data`."""
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors_in(data)]


class PipelineGroups:
    """Assigns ranks to stages. Consecutive ranks form a pipeline, to keep it on one machine.

    Attributes:
        ranks: the ranks of this rank's pipeline, by stage.
        group: their process group.
    """

    def __init__(self, stages: int, device: torch.device) -> None:
        if device.type == "cuda" and "cuda:gloo" in dist.get_backend():
            raise InputError(
                "Gloo cannot send CUDA tensors from stage to stage. Give each rank a GPU of its "
                "own, without HOOKLINE_SHARE_GPUS, or use another PARALLEL.STRATEGY."
            )
        world, rank = comm.get_world_size(), comm.get_rank()
        self.stages, self.replicas, self.stage = stages, world // stages, rank % stages
        self.device = device
        pipelines = [list(range(first, first + stages)) for first in range(0, world, stages)]
        self.ranks = pipelines[rank // stages]
        self.group: Any = [comm.new_group(ranks) for ranks in pipelines][rank // stages]
        self._by_stages: dict[tuple[int, ...], Any] = {}

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def group_of(self, stages: Iterable[int]) -> dist.ProcessGroup:
        """Return the group that runs `stages` in all pipelines. All ranks make the first call."""
        key = tuple(sorted(stages))
        if key not in self._by_stages:
            ranks = [r for r in range(self.stages * self.replicas) if r % self.stages in key]
            self._by_stages[key] = comm.new_group(ranks)
        return self._by_stages[key]

    def require_same_shapes(self, batches: Any) -> None:
        """Raise if the ranks' batches differ in shape, which would crash or hang the gather."""
        everywhere = comm.all_gather(tensor_specs(batches))
        specs = [everywhere[rank] for rank in self.ranks]
        if other := next((each for each in specs if each != specs[0]), None):
            raise InputError(
                "A pipeline joins its ranks' batches, so they must have the same shapes, but it "
                f"got {[s for s, _ in specs[0]]} and {[s for s, _ in other]}. Pad or crop the "
                "samples to one size."
            )
        if any(not shape for shape, _ in specs[0]):
            raise InputError(
                "A pipeline cuts each tensor of a batch into chunks of samples, but one is a "
                "scalar. Give it a value for each sample, or keep it in the model."
            )

    def gather_batch(self, share: Any, stage: int) -> Any:
        """Concatenate each rank's `share` on `stage`. Return None on the other stages."""

        def gather(tensor: torch.Tensor) -> torch.Tensor | None:
            parts = tensor.new_empty(self.stages, *tensor.shape) if stage == self.stage else None
            places = None if parts is None else list(parts)
            dist.gather(tensor.contiguous(), places, self.ranks[stage], self.group)
            return None if parts is None else parts.flatten(0, 1)

        joined = map_tensors(gather, share)
        return joined if stage == self.stage else None

    def broadcast_losses(self, losses: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the last stage's `losses` on every rank of the pipeline."""
        # Under a fake process group, as in a memory prediction, the last stage sends no names.
        names = comm.all_gather(list(losses))[self.ranks[-1]] or ["total_loss"]
        values = (
            torch.stack(list(losses.values()))
            if self.is_last
            else torch.zeros(len(names), device=self.device)
        )
        dist.broadcast(values, self.ranks[-1], self.group)
        return dict(zip(names, values, strict=True))

    def transfer(self, data: Any, source: int, target: int) -> Any:
        """Send `data` of any shapes from stage `source` to `target`. Return None elsewhere."""
        if source == target or self.stage not in (source, target):
            return data if self.stage == target else None
        control = comm.control_group()
        if self.stage == source:
            template = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), data)
            dist.send_object_list([template], self.ranks[target], control)
            for tensor in tensors_in(data):
                dist.send(tensor.contiguous(), self.ranks[target], self.group)
            return None

        def receive(template: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(template.shape, dtype=template.dtype, device=self.device)
            dist.recv(tensor, self.ranks[source], self.group)
            return tensor

        received = [None]
        dist.recv_object_list(received, self.ranks[source], control)
        return map_tensors(receive, received[0])
