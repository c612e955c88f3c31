"""Which rank runs which stage, and how batches travel between them."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError, map_tensors
from engine.utils.tensors import tensors_in


def forms_of(data: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each tensor in `data`."""
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors_in(data)]


class Grid:
    """Consecutive ranks form one pipeline, which keeps it within a machine where it fits.

    Attributes:
        ranks: those of this rank's pipeline, by stage.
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
        self._groups: dict[tuple[int, ...], Any] = {}

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def group_of(self, stages: Iterable[int]) -> dist.ProcessGroup:
        """The ranks that run `stages`, in all pipelines. All ranks must make the first call."""
        key = tuple(sorted(stages))
        if key not in self._groups:
            ranks = [r for r in range(self.stages * self.replicas) if r % self.stages in key]
            self._groups[key] = comm.new_group(ranks)
        return self._groups[key]

    def require_same_forms(self, batches: Any) -> None:
        """Shares of different shapes would crash or hang the collective that joins them."""
        everywhere = comm.all_gather(forms_of(batches))
        forms = [everywhere[rank] for rank in self.ranks]
        if other := next((each for each in forms if each != forms[0]), None):
            raise InputError(
                "A pipeline joins its ranks' batches, so they must have the same shapes, but it "
                f"got {[s for s, _ in forms[0]]} and {[s for s, _ in other]}. Pad or crop the "
                "samples to one size."
            )

    def join(self, share: Any, stage: int) -> Any:
        """On `stage`, the shares of all of the pipeline's ranks as one batch; elsewhere None."""

        def gather(tensor: torch.Tensor) -> torch.Tensor | None:
            parts = tensor.new_empty(self.stages, *tensor.shape) if stage == self.stage else None
            places = None if parts is None else list(parts)
            dist.gather(tensor.contiguous(), places, self.ranks[stage], self.group)
            return None if parts is None else parts.flatten(0, 1)

        joined = map_tensors(gather, share)
        return joined if stage == self.stage else None

    def share_losses(self, losses: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The last stage's `losses`, on every rank of the pipeline."""
        # No last stage answers a rank that stands in for a job, as when memory is predicted.
        names = comm.all_gather(list(losses))[self.ranks[-1]] or ["total_loss"]
        values = (
            torch.stack(list(losses.values()))
            if self.is_last
            else torch.zeros(len(names), device=self.device)
        )
        dist.broadcast(values, self.ranks[-1], self.group)
        return dict(zip(names, values, strict=True))

    def hand_over(self, data: Any, source: int, target: int) -> Any:
        """On stage `target`, the `data` of stage `source`, whatever its shapes; elsewhere None."""
        if source == target or self.stage not in (source, target):
            return data if self.stage == target else None
        control = comm.control_group()
        if self.stage == source:
            outline = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), data)
            dist.send_object_list([outline], self.ranks[target], control)
            for tensor in tensors_in(data):
                dist.send(tensor.contiguous(), self.ranks[target], self.group)
            return None

        def receive(outline: torch.Tensor) -> torch.Tensor:
            tensor = torch.empty(outline.shape, dtype=outline.dtype, device=self.device)
            dist.recv(tensor, self.ranks[source], self.group)
            return tensor

        box = [None]
        dist.recv_object_list(box, self.ranks[source], control)
        return map_tensors(receive, box[0])
