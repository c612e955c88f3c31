"""Sharding of parameters, gradients and optimizer state over the ranks, with torch's FSDP2."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Adafactor, Adam, Optimizer, SparseAdam

from engine import comm
from engine.mesh import Mesh, common_divisors
from engine.utils import InputError, map_tensors, to_device
from engine.utils.devices import defer_device_placement, device_of
from engine.utils.errors import first_few
from engine.utils.layouts import is_strided
from engine.utils.machines import world_sizes

from .blocks import find_blocks
from .buffers import shared_buffers
from .calling import call_model, inputs_hidden_from_hooks
from .fsdp_gradients import REDUCES_UNUSED, GradientTracker
from .half_weights import convert_inputs
from .materialize import TensorOwners, broadcast_from_rank_0, direct_tensors, initialized_modules
from .objective import Losses, Objective
from .optimizer_state import export_state, import_state, parameters_of, refuse_lbfgs, unfuse
from .shards import all_reduce_norms, as_shard, is_dtensor, local_part, sharding_groups
from .strategy import StepPrecision, Strategy, norm_of
from .wrappers import named_parameters, unwrap_model

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class FSDPStrategy(Strategy):
    """Shards the model, and gathers each block's parameters only while the block runs.

    Args:
        mesh: with a `shard_size`, each group of that many ranks holds a copy of the model.
        blocks: patterns for `find_blocks`.
        gather_dtype: the type of the gathered parameters; by default their own.
    """

    name = "fsdp"
    sharded = True
    serves_objectives = False
    takes_dtensors = True

    def __init__(
        self,
        mesh: Mesh | None = None,
        blocks: Sequence[str] = (),
        gather_dtype: torch.dtype | None = None,
    ) -> None:
        self.mesh = mesh or Mesh()
        self._patterns, self._gather_dtype = blocks, gather_dtype
        self._gradients = GradientTracker()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._replicated: dict[str, nn.Parameter] = {}
        self._defers_all_reduce = False

    def building(self) -> AbstractContextManager[Any]:
        return defer_device_placement()

    def materialise(self, model: nn.Module) -> None:
        """Do nothing: `spread` initializes one block at a time."""

    def spread(self, model: nn.Module) -> nn.Module:
        if not isinstance(bare := unwrap_model(model), FSDPModule):
            self._shard_model(bare)
            named = named_parameters(bare).items()
            self._replicated = {name: p for name, p in named if p in self._gradients.replicated}
        return model

    def _shard_model(self, model: nn.Module) -> None:
        _require_shard_size(self.mesh)
        mesh, owners = self.mesh.device_mesh(self.device.type), TensorOwners(model)
        data = mesh[tuple(name for name in mesh.mesh_dim_names or () if name != "model")]
        # An older torch would lose the sum of a block that the last micro-batch does not run.
        self._defers_all_reduce = data.ndim > 1 and REDUCES_UNUSED
        policies = self._units(model, owners)
        for module in initialized_modules(model, owners):
            self._split(module, mesh, owners)
            if module in policies:
                self._broadcast_unit(module, owners)
                is_root = module is model
                with inputs_hidden_from_hooks(model, self.device) if is_root else nullcontext():
                    self._shard(module, data, policies[module])

    def _units(
        self, model: nn.Module, owners: TensorOwners
    ) -> dict[nn.Module, MixedPrecisionPolicy]:
        """Return the modules whose parameters are gathered together, each with its types."""
        blocks = [b for b in find_blocks(model, self._patterns) if _is_self_contained(b, owners)]
        if not self._gather_dtype:
            return dict.fromkeys([model, *blocks], MixedPrecisionPolicy())
        # Every pass needs autocast, also in evaluation. On the CPU, that leaves out the norms.
        model.forward = torch.autocast(self.device.type, self._gather_dtype)(model.forward)
        convert_inputs((m for m in model.modules() if isinstance(m, _NORMS)), self._gather_dtype)
        low = MixedPrecisionPolicy(self._gather_dtype, torch.float32, cast_forward_inputs=False)
        # BatchNorm's weights must have the type of its statistics.
        norms = [m for m in model.modules() if getattr(m, "running_mean", None) is not None]
        return dict.fromkeys([model, *blocks], low) | dict.fromkeys(norms, MixedPrecisionPolicy())

    def _split(self, module: nn.Module, mesh: DeviceMesh, owners: TensorOwners) -> None:
        """Apply tensor parallelism to `module`, which has just got its values."""

    def _shard(self, unit: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
        gradients = self._gradients
        gradients.replicated |= _unshardable([p for p in unit.parameters() if p not in gradients])
        # By default the root stays unsharded after a pass that has no backward.
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=True,
            mp_policy=policy,
            ignored_params={*gradients.replicated},
        )
        gradients.add_unit(unit)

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
        self._refuse_unsupported(optimizer)
        if optimizer not in self._optimizers:  # a subclass's step may not call `forward_backward`
            self._optimizers.add(optimizer)
            optimizer.register_step_pre_hook(lambda *_: self.finish_gradients())
        # Only Adam's fused kernel takes sharded tensors, and none takes them mixed with others.
        mixed = not all(map(is_dtensor, parameters_of(optimizer)))
        if mixed or not isinstance(optimizer, Adam):
            unfuse(optimizer)
        for group in (optimizer.defaults, *optimizer.param_groups) if mixed else ():
            group.update({"foreach": False} if "foreach" in group else {})
        return optimizer

    def _refuse_unsupported(self, optimizer: Optimizer) -> None:
        refuse_lbfgs(optimizer, self.name)
        if isinstance(optimizer, Adafactor):
            raise InputError(
                f"torch's Adafactor cannot update the parts of matrices that {self.name} gives it. "
                "Use another SOLVER.OPTIMIZER, or a whole model under zero or pipeline."
            )
        if isinstance(optimizer, SparseAdam):
            raise InputError(
                f"{self.name} shards only dense gradients, and SparseAdam takes only sparse ones. "
                "Set PARALLEL.STRATEGY to ddp or zero, or use another SOLVER.OPTIMIZER."
            )
        is_muon = any("ns_steps" in group for group in optimizer.param_groups)
        if is_muon and (self.mesh.model_size > 1 or self.mesh.replicas > 1):
            raise InputError(
                "torch's Muon cannot update matrices under hybrid sharding or tensor parallelism. "
                "Leave out PARALLEL.FSDP.SHARD_SIZE and PARALLEL.TENSOR.SIZE, or use another "
                "SOLVER.OPTIMIZER."
            )

    def state_advice(self) -> list[str]:
        if self.mesh.replicas == 1:
            return ["More ranks would each hold less of the model."]
        return ["PARALLEL.STRATEGY fsdp with PARALLEL.FSDP.SHARD_SIZE 0 shards over all ranks."]

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        trained = [n for n, p in self._replicated.items() if p.requires_grad and p.numel()]
        if precision.scaler and trained:
            raise InputError(
                f"{self.name} cannot shard {first_few(trained)}, and float16's loss scaling does "
                "not support such parameters beside sharded ones. Set SOLVER.AMP.DTYPE bfloat16, "
                "or give AMPTrainer precision=torch.bfloat16."
            )
        if self._replicated:  # one that was frozen may have joined the optimizer
            self.distribute_optimizer(objective.optimizer)
        # Gradients are reduced after every micro-batch, since deferring that keeps them unsharded.
        losses = super().forward_backward(objective, micro_batches, precision)
        self.finish_gradients()
        return losses

    def finish_gradients(self) -> None:
        self._gradients.finish()

    @contextmanager
    def accumulating(self, objective: Objective) -> Iterator[None]:
        """Reduce within each replica, but leave the average of the replicas to the last pass."""
        roots: list[Any] = [unwrap_model(module) for module in objective.modules]
        with ExitStack() as stack:
            for root in roots if self._defers_all_reduce else ():
                root.set_requires_all_reduce(False)
                stack.callback(root.set_requires_all_reduce, True)
            yield

    def tensor_norms(self, tensors: Sequence[torch.Tensor], p: float) -> list[torch.Tensor]:
        norms = [_norm(local_part(tensor), p) for tensor in tensors]
        by_group = defaultdict(list)
        for index, tensor in enumerate(tensors):
            for group in sharding_groups(tensor):
                by_group[group].append(index)
        for group, indices in by_group.items():
            joined = all_reduce_norms(torch.stack([norms[i] for i in indices]), p, group)
            for index, norm in zip(indices, joined, strict=True):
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
                yield batch, map_tensors(self._widened, output) if self._gather_dtype else output

    def _widened(self, output: torch.Tensor) -> torch.Tensor:
        """Evaluators expect float32, whatever the type of the gathered weights."""
        return output.float() if output.dtype == self._gather_dtype else output

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: as_shard(each) if is_dtensor(each) else each for name, each in state.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return export_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        import_state(optimizer, state)


def _require_shard_size(mesh: Mesh) -> None:
    counts = [world // mesh.model_size for world in world_sizes() if world > 1]
    if unfit := [count for count in counts if count % (mesh.shard_size or count)]:
        what = "tensor-parallel groups" if mesh.model_size > 1 else "ranks"
        raise InputError(
            f"PARALLEL.FSDP.SHARD_SIZE is {mesh.shard_size}, which does not divide the number of "
            f"{what}, {unfit[-1]}. Use {common_divisors(counts)}. The default, 0, is all."
        )


def _is_self_contained(block: nn.Module, owners: TensorOwners) -> bool:
    """Return False if a parameter of `block` is tied to one outside. The root then shards it."""
    inside = set(block.modules())
    return all(
        owner in inside
        for module in inside
        for name, _ in module.named_parameters(recurse=False)
        for owner, _ in owners.of(module, name)
    )


def _unshardable(own: Sequence[nn.Parameter]) -> set[nn.Parameter]:
    """Return the scalar, empty, complex and sparse parameters, and trained ones of a rarer type."""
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
