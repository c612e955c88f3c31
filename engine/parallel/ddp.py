"""A whole copy of the model on every rank, with gradients averaged by torch's DDP."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from engine import comm
from engine.protocols import HasObjectives, implements
from engine.utils.devices import device_of

from .buffers import shared_buffers
from .ddp_buffers import unsendable_tensors_ignored, watch_broadcasts
from .ddp_rebuild import ReducerUpdater
from .ddp_warm_up import (
    WarmableDDP,
    average_present_gradients,
    needs_real_batch,
    unfrozen,
    warm_up_with_dummy_pass,
    warm_up_with_real_batch,
)
from .materialize import broadcast_from_rank_0
from .objective import Losses, Objective
from .optimizer_state import parameters_of
from .shared_reduce import use_shared_memory
from .sparse import explain_ddp_failure, prepare_for_ddp
from .strategy import StepPrecision, Strategy
from .unused import require_all_averaged
from .wrappers import mixed_class

_COMPRESSION_HOOKS = {
    "float16": default_hooks.fp16_compress_hook,
    "bfloat16": default_hooks.bf16_compress_hook,
}


class DDPStrategy(Strategy):
    """Data parallelism with `DistributedDataParallel`.

    Args:
        compression: the type in which gradients are sent.
        shared_memory: average the gradients of one machine's CPU ranks in shared memory.
        wrapper: a class like torch's DDP, which keeps the model as its `module`.
        options: keyword arguments for the wrapper.
    """

    name = "ddp"

    def __init__(
        self,
        *,
        compression: str = "",
        shared_memory: bool = True,
        wrapper: type = DistributedDataParallel,
        **options: Any,
    ) -> None:
        self._compression = compression
        self._shared_memory = shared_memory
        self._wrapper = wrapper
        self._options = {"gradient_as_bucket_view": True, **options}
        self._has_objectives = False
        self._networks: WeakKeyDictionary[Optimizer, nn.Module] = WeakKeyDictionary()
        self._wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        self._awaiting_warm_up: WeakSet[nn.Module] = WeakSet()
        self._needing_real_batch: WeakSet[nn.Module] = WeakSet()

    def spread(self, model: nn.Module) -> nn.Module:
        if comm.get_world_size() == 1 or _wrappers_in(model):
            return model
        has_objectives = implements(model, HasObjectives)  # inline, mypy would narrow `model`
        if not has_objectives:
            return self._wrap(model)
        self._has_objectives = True
        # Frozen parts, such as a target network, must start equal on all ranks too.
        for tensor in (*model.parameters(), *model.buffers()):
            broadcast_from_rank_0(tensor, tensor.device)
        return model

    def _wrap(self, model: nn.Module, **options: Any) -> nn.Module:
        options = self._options | options
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        if renamed and "broadcast_buffers" in options:
            options["forward_sync_buffers"] = options.pop("broadcast_buffers")
        # NCCL and the compression hooks take no sparse tensors.
        uses_nccl = device_of(model).type == "cuda" and "nccl" in dist.get_backend()
        prepare_for_ddp(model, can_send_sparse=not (self._compression or uses_nccl))
        # Without device_ids DDP leaves the inputs where they are, which suits CPUs, models that
        # span devices, and batches that the trainer has already moved.
        with unsendable_tensors_ignored(model, options):
            ddp = mixed_class(_mix_in_for(self._wrapper), self._wrapper)(model, **options)
        updater = ReducerUpdater.of(ddp, is_new=True)
        if self._compression:
            ddp.register_comm_hook(ddp.process_group, _COMPRESSION_HOOKS[self._compression])
        elif self._shared_memory and isinstance(ddp, DistributedDataParallel):
            updater.shared_memory = use_shared_memory(ddp)
        if isinstance(ddp, DistributedDataParallel):
            watch_broadcasts(ddp)
        ddp.become_transparent()
        return ddp

    def averages(self, objective: Objective) -> bool:
        modules = nn.ModuleList(objective.modules)
        reduced = modules if self._has_objectives else nn.ModuleList(_wrappers_in(modules))
        trained = {p for p in parameters_of(objective.optimizer) if p.requires_grad}
        return comm.get_world_size() == 1 or trained <= set(reduced.parameters())

    def warm_up(self, model: nn.Module) -> None:
        for ddp in _wrappers_in(model):
            self._wrappers.add(ddp)
            updater = ReducerUpdater.of(ddp)
            if needs_real_batch(ddp):
                self._awaiting_warm_up.add(ddp)
                self._needing_real_batch.add(ddp)
            elif updater.is_outdated:
                updater.update(ddp)  # this ends with a dummy pass
            elif updater.reduced:
                warm_up_with_dummy_pass(ddp, updater.reduced)

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        if self._has_objectives:
            objective = self._with_own_ddp(objective)
        if self._needing_real_batch:
            self._finish_warm_up(objective, micro_batches[0], precision)
        return self._checked_passes(objective, micro_batches, precision)

    def has_local_passes(self) -> bool:
        if comm.get_world_size() == 1:
            return True
        if self._has_objectives:  # their wrappers are built in the first step
            return self._wrapper is DistributedDataParallel and not self._options.get(
                "static_graph"
            )
        return bool(self._wrappers) and not self._needing_real_batch

    def local_passes(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        with ExitStack() as stack:
            for ddp in self._wrappers_of(objective):
                ddp.require_forward_param_sync = True  # after a failed pass the ranks differ in it
                stack.enter_context(ddp.no_sync())
            return self.forward_backward(objective, micro_batches, precision)

    def average_gradients(self, objective: Objective) -> None:
        for ddp in self._wrappers_of(objective):
            average_present_gradients(ddp)
            require_all_averaged(ddp)

    def _wrappers_of(self, objective: Objective) -> list[DistributedDataParallel]:
        modules = (self._with_own_ddp(objective) if self._has_objectives else objective).modules
        return _wrappers_in(nn.ModuleList(modules)) if self._wrappers else []

    def _checked_passes(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        try:
            losses = super().forward_backward(objective, micro_batches, precision)
        except RuntimeError as error:
            for ddp in self._wrappers if "sparse" in str(error).lower() else ():
                explain_ddp_failure(ddp, error)
            raise
        for ddp in self._wrappers or ():  # iterating costs microseconds, even over an empty set
            require_all_averaged(ddp)
        return losses

    def _with_own_ddp(self, objective: Objective) -> Objective:
        """Return `objective` with its loss computed inside a DDP wrapper of its networks.

        The model itself stays unwrapped. A network can then be called twice, through any method,
        or by another objective, and its gradients are still averaged exactly once.
        """
        if objective.optimizer not in self._networks:
            # The weights are already equal, and after a resume each rank has its own buffers.
            trained = parameters_of(objective.optimizer)
            with unfrozen(() if any(p.requires_grad for p in trained) else trained):
                networks = self._wrap(_Networks(objective.modules), init_sync=False)
            self._networks[objective.optimizer] = networks
            self.warm_up(networks)
        ddp = self._networks[objective.optimizer]
        return dataclasses.replace(
            objective, loss=lambda batch: ddp(objective.loss, batch), modules=[ddp]
        )

    def _finish_warm_up(self, objective: Objective, batch: Any, precision: StepPrecision) -> None:
        """Warm up with `batch` the wrappers that are new, or have a new reducer."""
        outdated = [ddp for ddp in self._needing_real_batch if ReducerUpdater.of(ddp).is_outdated]
        self._awaiting_warm_up |= outdated
        if not self._awaiting_warm_up:
            return
        modules = nn.ModuleList(objective.modules)
        if waiting := [ddp for ddp in _wrappers_in(modules) if ddp in self._awaiting_warm_up]:
            self._awaiting_warm_up -= waiting
            run = self._checked_passes
            warm_up_with_real_batch(modules, lambda: run(objective, [batch], precision))

    @contextmanager
    def accumulating(self, objective: Objective) -> Iterator[None]:
        with ExitStack() as stack:
            for module in objective.modules:
                stack.enter_context(getattr(module, "no_sync", nullcontext)())
            yield

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        return shared_buffers(model)


class LeanDDP(WarmableDDP):
    """Skips the profiler range of torch's `forward`, a tenth of a tiny step, if none is running."""

    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        is_watched = torch.autograd.profiler._is_profiler_enabled or torch.compiler.is_compiling()
        if is_watched or self._delay_all_reduce_all_params:
            return super().forward(*inputs, **kwargs)
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        return self._post_forward(self._run_ddp_forward(*inputs, **kwargs))


def _mix_in_for(wrapper: type) -> type:
    return LeanDDP if wrapper is DistributedDataParallel else WarmableDDP


class _Networks(nn.ModuleList):
    def forward(self, loss: Callable[[Any], Any], batch: Any) -> Any:
        return loss(batch)


def _wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def create_ddp_model(
    model: nn.Module, *, fp16_compression: bool = False, **kwargs: Any
) -> nn.Module:
    """Wrap `model` in DDP if there are several ranks. `kwargs` go to `DistributedDataParallel`.

    Unless `fp16_compression` is set, the result has no communication hook, so you may add one.
    """
    compression = "float16" if fp16_compression else ""
    return DDPStrategy(compression=compression, shared_memory=False, **kwargs).prepare(model)
