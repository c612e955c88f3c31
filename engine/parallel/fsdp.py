"""Parameters, gradients and optimizer state sharded over all ranks, by torch's FSDP2."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Adafactor, Adam, Optimizer

from engine import comm
from engine.utils import InputError, to_device
from engine.utils.devices import device_of
from engine.utils.placement import built_on_host

from .blocks import find_blocks
from .buffers import shared_buffers
from .materialising import Holders, finished_pieces, from_rank_0, own_tensors
from .norms import join_norms
from .objective import Losses, Objective
from .optimizer_state import export_state, import_state, parameters_of, refuse_lbfgs
from .shards import as_shard, is_dtensor, local_part
from .strategy import StepPrecision, Strategy
from .wrappers import unwrap_model


class FullySharded(Strategy):
    """Each block's parameters are gathered only while it runs.

    Args:
        blocks: patterns for `find_blocks`.
    """

    name = "fsdp"
    sharded = True
    serves_objectives = False

    def __init__(self, blocks: Sequence[str] = ()) -> None:
        self._patterns = blocks
        self._scalars: list[nn.Parameter] = []  # FSDP cannot shard these, so each rank has them

    def building(self) -> AbstractContextManager[Any]:
        return built_on_host()

    def materialise(self, model: nn.Module) -> None:
        """`spread` does this, a block at a time."""

    def spread(self, model: nn.Module) -> nn.Module:
        if isinstance(unwrap_model(model), FSDPModule):
            return model
        mesh = init_device_mesh(self.device.type, (comm.get_world_size(),))
        bare = unwrap_model(model)
        holders = Holders(bare)
        units = {bare, *(b for b in find_blocks(bare, self._patterns) if _is_closed(b, holders))}
        for module in finished_pieces(bare, holders):
            if module in units:
                scalars = self._bring_in(module, holders)
                # Left to itself the root would stay whole after a pass that has no backward.
                fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        self._scalars = [p for p in bare.parameters() if not is_dtensor(p)]
        return model

    def _bring_in(self, unit: nn.Module, holders: Holders) -> set[nn.Parameter]:
        """Put rank 0's values of what is not yet sharded on the device. Returns the scalars."""
        for module in unit.modules():
            for name, tensor in own_tensors(module).items():
                if not is_dtensor(tensor):
                    holders.replace(module, name, from_rank_0(tensor, self.device).contiguous())
        return {parameter for parameter in unit.parameters() if parameter.ndim == 0}

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        refuse_lbfgs(optimizer, self.name)
        if isinstance(optimizer, Adafactor):
            raise InputError(
                "torch's Adafactor cannot update the parts of matrices that fsdp gives it. Set "
                "PARALLEL.STRATEGY to zero or pipeline, or use another SOLVER.OPTIMIZER."
            )
        # Only Adam's fused kernel takes sharded tensors, and none takes them mixed with others.
        mixed = not all(map(is_dtensor, parameters_of(optimizer)))
        if mixed or not isinstance(optimizer, Adam):
            for group in (optimizer.defaults, *optimizer.param_groups):
                off = ("fused", "foreach") if mixed else ("fused",)
                group.update({key: False if mixed else None for key in off if key in group})
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        return optimizer

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        if precision.scaler and self._scalars:
            raise InputError(
                "Under fsdp, float16's loss scaling cannot serve a model with scalar parameters. "
                "Set SOLVER.AMP.DTYPE bfloat16."
            )
        # Gradients are reduced after every micro-batch, since holding them back would need them
        # whole.
        losses = super().forward_backward(objective, micro_batches, precision)
        for scalar in self._scalars:
            if scalar.requires_grad:  # also one that only other ranks have used
                scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
                dist.all_reduce(scalar.grad.div_(comm.get_world_size()))
        return losses

    def tensor_norms(self, tensors: Sequence[torch.Tensor], p: float) -> list[torch.Tensor]:
        norms = [_norm(local_part(tensor), p) for tensor in tensors]
        spread: dict[int, Any] = {i: each for i, each in enumerate(tensors) if is_dtensor(each)}
        if spread:
            example, whole = next(iter(spread.values())), torch.stack([norms[i] for i in spread])
            for dimension, placement in enumerate(example.placements):
                if placement.is_shard():
                    whole = join_norms(whole, p, example.device_mesh.get_group(dimension))
            for index, norm in zip(spread, whole, strict=True):
                norms[index] = norm
        return norms

    def total_norm(self, tensors: Sequence[torch.Tensor], p: float) -> torch.Tensor:
        return super().total_norm(self.tensor_norms(tensors, p), p)

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        return shared_buffers(model)

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Every rank must make every forward pass, so one that has run out repeats a batch."""
        device, batch = device_of(model), None
        for fresh in itertools.chain(batches, itertools.repeat(None)):
            busy = comm.all_gather((fresh is not None, batch is not None))
            if not any(has for has, _ in busy):
                break
            batch = batch if fresh is None else fresh
            if (False, False) in busy:
                lent = comm.broadcast(to_device(fresh, "cpu"), busy.index((True, False)))
                batch = lent if batch is None else batch
            batch = to_device(batch, device)
            output = model(batch)
            _reshard(model)
            if fresh is not None:
                yield batch, output

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: as_shard(each) if is_dtensor(each) else each for name, each in state.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return export_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        import_state(optimizer, state)


def _is_closed(block: nn.Module, holders: Holders) -> bool:
    """Whether no parameter of `block` is tied to one outside it. Such ones go to the root."""
    inside = set(block.modules())
    return all(
        holder in inside
        for module in inside
        for name, _ in module.named_parameters(recurse=False)
        for holder, _ in holders.of(module, name)
    )


def _norm(values: torch.Tensor, p: float) -> torch.Tensor:
    """A rank's shard may be empty, and the maximum norm of nothing is an error."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.numel():
        return values.new_zeros((), dtype=dtype)
    return torch.linalg.vector_norm(values, p, dtype=dtype)


def _reshard(model: Any) -> None:
    """A root that its user sharded stays whole after a forward pass."""
    if isinstance(root := unwrap_model(model), FSDPModule):
        root.reshard()
