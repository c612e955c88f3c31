"""The tensor-parallel strategy."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from engine import comm
from engine.mesh import Mesh
from engine.utils.machines import world_sizes
from engine.utils.random_state import get_random_state, set_random_state

from ..fsdp import FSDPStrategy
from ..materialize import TensorOwners, broadcast_in_place
from ..objective import Losses, Objective, total_of
from ..optimizer_state import parameters_of
from ..shards import is_dtensor, local_part
from ..strategy import StepPrecision
from ..sync_batch_norm import Synchronized
from ..wrappers import named_parameters, unwrap_model
from .agreement import require_same_batches, require_same_gradients, require_same_loss
from .plan import Plan
from .recognition import has_fsdp, is_split, ranks_of


class TensorParallelStrategy(FSDPStrategy):
    """Splits the planned layers over each group of consecutive ranks, which get the same samples.

    FSDP averages the gradients over the groups. With a `mesh.shard_size` of 1 it shards nothing, so
    the groups are replicas. A model that the user has split needs no plan.
    """

    def __init__(self, mesh: Mesh, *args: Any) -> None:
        super().__init__(mesh, *args)
        self.name = "ddp+tensor" if mesh.shard_size == 1 else "fsdp+tensor"
        self._plan: Plan | None = None
        self._unsplit: dict[str, nn.Parameter] | None = None  # known once the model is set up
        self._steps = 0

    @functools.cached_property
    def _host_group(self) -> dist.ProcessGroup:
        return self.mesh.new_model_group("gloo")

    def prepare(
        self, model: nn.Module, example_batch: Callable[[], Any] | None = None
    ) -> nn.Module:
        if not any(map(is_dtensor, model.parameters())):
            self._plan = Plan(unwrap_model(model))
            self._plan.require_size(self.mesh.model_size, world_sizes())
        return super().prepare(model, example_batch)

    def spread(self, model: nn.Module) -> nn.Module:
        bare = unwrap_model(model)
        self._set_up(bare, applies_fsdp=not has_fsdp(bare))
        return model

    def adopt(self, model: nn.Module, optimizer: Optimizer) -> None:
        if self._unsplit is None:  # FSDP would replace the parameters that the optimizer holds
            self._set_up(unwrap_model(model), applies_fsdp=False)
        self.distribute_optimizer(optimizer)

    def _set_up(self, model: nn.Module, applies_fsdp: bool) -> None:
        self._gradients.group = data_group = self.mesh.new_data_group()
        for module in model.modules():
            if isinstance(module, Synchronized):  # or it would count each sample several times
                module.process_group = data_group
        if not self._plan:
            self._equalize_copies(model, data_group)
        if applies_fsdp:
            self._shard_model(model)
        else:
            self._gradients.add_replicated(model, set(filter(self._is_copied, model.parameters())))
        named = named_parameters(model).items()
        self._replicated = {name: p for name, p in named if p in self._gradients.replicated}
        self._unsplit = {name: p for name, p in named if not is_split(p, self.mesh)}
        self._plan = None  # it refers to the model
        self.share_random_state()

    def _is_copied(self, parameter: Any) -> bool:
        """Return whether each group has a copy of `parameter` that FSDP does not know of."""
        return ranks_of(parameter) in ([], list(self.mesh.model_ranks))

    def _equalize_copies(self, model: nn.Module, data_group: dist.ProcessGroup) -> None:
        """Each rank may have initialized the user's model from a seed of its own."""
        model_group = self.mesh.new_model_group()
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_meta or tensor.device.type != self.device.type:
                continue  # `_shard_model` broadcasts it
            if not is_split(tensor, self.mesh):
                broadcast_in_place(
                    local_part(tensor).detach(), self.mesh.model_ranks[0], model_group
                )
            if self._is_copied(tensor):
                broadcast_in_place(local_part(tensor).detach(), self.mesh.model_rank, data_group)

    def _split(self, module: nn.Module, mesh: DeviceMesh, owners: TensorOwners) -> None:
        if self._plan and module in self._plan:
            self._broadcast_unit(module, owners)
            self._plan.apply(module, mesh["model"], owners)

    def averages(self, objective: Objective) -> bool:
        return self._unsplit is not None

    def state_advice(self) -> list[str]:
        more = "A larger PARALLEL.TENSOR.SIZE divides the planned layers among more ranks."
        return [more, *super().state_advice()]

    def activation_advice(self) -> list[str]:
        return ["A larger PARALLEL.TENSOR.SIZE divides the activations inside the planned layers."]

    def share_random_state(self) -> None:
        first = self.mesh.model_ranks[0]
        set_random_state(comm.broadcast(get_random_state(), first, self._host_group))

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        # The checks wait for the device, so they run in a launch's steps 1, 2, 4, 8 and so on.
        self._steps += 1
        checks = self._steps.bit_count() == 1 and dist.get_backend() != "fake"
        if checks:
            require_same_batches(micro_batches, self._host_group)
        losses = super().forward_backward(objective, micro_batches, precision)
        if checks:
            require_same_loss(total_of(losses), self._host_group)
            unsplit = (self._unsplit or {}).items()
            gradients = {name: p.grad for name, p in unsplit if p.grad is not None}
            require_same_gradients(gradients, self._host_group)
        if precision.scaler:
            self._sync_overflow(objective)
        return losses

    def _sync_overflow(self, objective: Objective) -> None:
        """The scaler combines overflows only over the ranks that shard its first gradient."""
        gradients = [p.grad for p in parameters_of(objective.optimizer) if p.grad is not None]
        one_or_nan = self.total_norm(gradients, math.inf) * 0 + 1
        for gradient in gradients[:1]:
            local_part(gradient).mul_(one_or_nan)

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        def checked() -> Iterator[Any]:
            self.share_random_state()
            for batch in itertools.chain(batches, [None]):  # one rank may have more
                require_same_batches(batch, self._host_group)
                if batch is not None:
                    yield batch

        return super().infer(model, checked())
