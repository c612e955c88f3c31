"""Sharding of parameters, gradients and optimizer state over all ranks, with torch's FSDP2."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Adafactor, Adam, Optimizer

from engine import comm
from engine.utils import InputError, to_device
from engine.utils.devices import defer_device_placement, device_of

from .blocks import find_blocks
from .buffers import shared_buffers
from .calling import call_model, inputs_hidden_from_hooks
from .materialize import TensorOwners, broadcast_from_rank_0, direct_tensors, initialized_modules
from .objective import Losses, Objective
from .optimizer_state import export_state, import_state, parameters_of, refuse_lbfgs
from .shards import all_reduce_norms, as_shard, is_dtensor, local_part
from .strategy import StepPrecision, Strategy
from .wrappers import unwrap_model


class FSDPStrategy(Strategy):
    """Shards the model, and gathers each block's parameters only while the block runs.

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
        return defer_device_placement()

    def materialise(self, model: nn.Module) -> None:
        """Do nothing: `spread` initializes one block at a time."""

    def spread(self, model: nn.Module) -> nn.Module:
        if isinstance(unwrap_model(model), FSDPModule):
            return model
        mesh = self.mesh.device_mesh(self.device.type)["data"]
        bare = unwrap_model(model)
        owners = TensorOwners(bare)
        units = {
            bare,
            *(b for b in find_blocks(bare, self._patterns) if _is_self_contained(b, owners)),
        }
        for module in initialized_modules(bare, owners):
            if module in units:
                scalars = self._broadcast_unit(module, owners)
                # By default the root stays unsharded after a pass that has no backward.
                with (
                    inputs_hidden_from_hooks(bare, self.device) if module is bare else nullcontext()
                ):
                    fully_shard(
                        module, mesh=mesh, reshard_after_forward=True, ignored_params=scalars
                    )
        self._scalars = [p for p in bare.parameters() if not is_dtensor(p)]
        return model

    def _broadcast_unit(self, unit: nn.Module, owners: TensorOwners) -> set[nn.Parameter]:
        """Put rank 0's values of the unsharded tensors on the device, and return the scalars."""
        for module in unit.modules():
            for name, tensor in direct_tensors(module).items():
                if not is_dtensor(tensor):
                    owners.replace(
                        module, name, broadcast_from_rank_0(tensor, self.device).contiguous()
                    )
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

    def state_advice(self) -> list[str]:
        return ["More ranks would each hold less of the model."]

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        if precision.scaler and self._scalars:
            raise InputError(
                "Under fsdp, float16's loss scaling does not support scalar parameters. "
                "Set SOLVER.AMP.DTYPE bfloat16."
            )
        if self._scalars:  # one that was frozen may have joined the optimizer
            self.distribute_optimizer(objective.optimizer)
        # Gradients are reduced after every micro-batch, since deferring that keeps them unsharded.
        losses = super().forward_backward(objective, micro_batches, precision)
        for scalar in self._scalars:
            if scalar.requires_grad:  # even if only other ranks have used it
                scalar.grad = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
                dist.all_reduce(scalar.grad.div_(comm.get_world_size()))
        return losses

    def tensor_norms(self, tensors: Sequence[torch.Tensor], p: float) -> list[torch.Tensor]:
        norms = [_norm(local_part(tensor), p) for tensor in tensors]
        sharded: dict[int, Any] = {i: each for i, each in enumerate(tensors) if is_dtensor(each)}
        if sharded:
            example, whole = next(iter(sharded.values())), torch.stack([norms[i] for i in sharded])
            for dimension, placement in enumerate(example.placements):
                if placement.is_shard():
                    whole = all_reduce_norms(whole, p, example.device_mesh.get_group(dimension))
            for index, norm in zip(sharded, whole, strict=True):
                norms[index] = norm
        return norms

    def total_norm(self, tensors: Sequence[torch.Tensor], p: float) -> torch.Tensor:
        return super().total_norm(self.tensor_norms(tensors, p), p)

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        return shared_buffers(model)

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """All ranks must join each forward pass, so a rank with no batches left repeats one."""
        device, batch = device_of(model), None
        for fresh in itertools.chain(batches, itertools.repeat(None)):
            busy = comm.all_gather((fresh is not None, batch is not None))
            if not any(has for has, _ in busy):
                break
            batch = batch if fresh is None else fresh
            if (False, False) in busy:
                filler = comm.broadcast(to_device(fresh, "cpu"), busy.index((True, False)))
                batch = filler if batch is None else batch
            batch = to_device(batch, device)
            output = call_model(model, batch)
            _reshard(model)
            if fresh is not None:
                yield batch, output

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: as_shard(each) if is_dtensor(each) else each for name, each in state.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return export_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        import_state(optimizer, state)


def _is_self_contained(block: nn.Module, owners: TensorOwners) -> bool:
    """Return False if a parameter of `block` is tied to one outside. The root then shards it."""
    inside = set(block.modules())
    return all(
        owner in inside
        for module in inside
        for name, _ in module.named_parameters(recurse=False)
        for owner, _ in owners.of(module, name)
    )


def _norm(values: torch.Tensor, p: float) -> torch.Tensor:
    """Return the norm of a shard. It may be empty, and torch's infinity norm then raises."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.numel():
        return values.new_zeros((), dtype=dtype)
    return torch.linalg.vector_norm(values, p, dtype=dtype)


def _reshard(model: Any) -> None:
    """Reshard the root, which stays unsharded after a forward pass if the user sharded it."""
    if isinstance(root := unwrap_model(model), FSDPModule):
        root.reshard()
