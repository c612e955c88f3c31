"""Sharding of parameters, gradients and optimizer state over all ranks, with torch's FSDP2."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Adafactor, Adam, Optimizer, SparseAdam

from engine import comm
from engine.utils import InputError, to_device
from engine.utils.devices import defer_device_placement, device_of
from engine.utils.errors import first_few
from engine.utils.layouts import is_strided

from .blocks import find_blocks
from .buffers import shared_buffers
from .calling import call_model, inputs_hidden_from_hooks
from .fsdp_gradients import GradientTracker
from .materialize import TensorOwners, broadcast_from_rank_0, direct_tensors, initialized_modules
from .objective import Losses, Objective
from .optimizer_state import export_state, import_state, parameters_of, refuse_lbfgs, unfuse
from .shards import all_reduce_norms, as_shard, is_dtensor, local_part
from .strategy import StepPrecision, Strategy, norm_of
from .wrappers import named_parameters, unwrap_model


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
        self._gradients = GradientTracker()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._replicated: dict[str, nn.Parameter] = {}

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
                self._broadcast_unit(module, owners)
                is_root = module is bare
                with inputs_hidden_from_hooks(bare, self.device) if is_root else nullcontext():
                    self._shard(module, mesh)
        self._replicated = {n: p for n, p in named_parameters(bare).items() if not is_dtensor(p)}
        return model

    def _shard(self, unit: nn.Module, mesh: Any) -> None:
        replicated = {*self._gradients.replicated}
        replicated |= _unshardable(p for p in unit.parameters() if p not in replicated)
        # By default the root stays unsharded after a pass that has no backward.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=replicated)
        self._gradients.add_unit(unit)

    def _broadcast_unit(self, unit: nn.Module, owners: TensorOwners) -> None:
        """Put rank 0's values of the unsharded tensors on the device."""
        for module in unit.modules():
            for name, tensor in direct_tensors(module).items():
                if not is_dtensor(tensor):
                    values = broadcast_from_rank_0(tensor, self.device)
                    owners.replace(
                        module, name, values.contiguous() if is_strided(values) else values
                    )

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        refuse_lbfgs(optimizer, self.name)
        if isinstance(optimizer, Adafactor):
            raise InputError(
                "torch's Adafactor cannot update the parts of matrices that fsdp gives it. Set "
                "PARALLEL.STRATEGY to zero or pipeline, or use another SOLVER.OPTIMIZER."
            )
        if isinstance(optimizer, SparseAdam):
            raise InputError(
                "fsdp shards only dense gradients, and SparseAdam takes only sparse ones. Set "
                "PARALLEL.STRATEGY to ddp or zero, or use another SOLVER.OPTIMIZER."
            )
        if optimizer not in self._optimizers:  # a subclass's step may not call `forward_backward`
            self._optimizers.add(optimizer)
            optimizer.register_step_pre_hook(lambda *_: self._gradients.finish())
        # Only Adam's fused kernel takes sharded tensors, and none takes them mixed with others.
        mixed = not all(map(is_dtensor, parameters_of(optimizer)))
        if mixed or not isinstance(optimizer, Adam):
            unfuse(optimizer)
        for group in (optimizer.defaults, *optimizer.param_groups) if mixed else ():
            group.update({"foreach": False} if "foreach" in group else {})
        return optimizer

    def state_advice(self) -> list[str]:
        return ["More ranks would each hold less of the model."]

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        trained = [n for n, p in self._replicated.items() if p.requires_grad and p.numel()]
        if precision.scaler and trained:
            raise InputError(
                f"fsdp cannot shard {first_few(trained)}, and float16's loss scaling does "
                "not support such parameters beside sharded ones. Set SOLVER.AMP.DTYPE bfloat16."
            )
        if self._replicated:  # one that was frozen may have joined the optimizer
            self.distribute_optimizer(objective.optimizer)
        # Gradients are reduced after every micro-batch, since deferring that keeps them unsharded.
        losses = super().forward_backward(objective, micro_batches, precision)
        self._gradients.finish()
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


def _unshardable(parameters: Iterable[nn.Parameter]) -> set[nn.Parameter]:
    """Return the scalar, empty, complex and sparse parameters, and trained ones of a rarer type."""
    own = [parameter for parameter in parameters if not is_dtensor(parameter)]
    found = {p for p in own if not (p.ndim and p.numel()) or p.is_complex() or not is_strided(p)}
    if torch.__version__ < "2.13":  # its FSDP fails on integers
        found |= {p for p in own if not p.is_floating_point()}
    trained = [p for p in own if p.requires_grad and p not in found]
    sizes = Counter[torch.dtype]()
    for parameter in trained:
        sizes[parameter.dtype] += parameter.nbytes
    return found | {p for p in trained if p.dtype != max(sizes, key=sizes.__getitem__)}


def _norm(values: torch.Tensor, p: float) -> torch.Tensor:
    """The ranks add up powers of these, so half precision is not enough."""
    if not values.numel() or values.is_complex():
        return norm_of(values, p)
    return torch.linalg.vector_norm(
        values, p, dtype=torch.promote_types(values.dtype, torch.float32)
    )


def _reshard(model: Any) -> None:
    """Reshard the root, which stays unsharded after a forward pass if the user sharded it."""
    if isinstance(root := unwrap_model(model), FSDPModule):
        root.reshard()
