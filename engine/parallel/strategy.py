"""The base class of the parallelism strategies."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from engine import comm
from engine.mesh import Mesh
from engine.protocols import HasObjectives, implements
from engine.utils import InputError, map_tensors, to_device
from engine.utils.devices import device_of
from engine.utils.layouts import is_expanded
from engine.utils.tensors import detached_copy

from .backward import run_backward
from .buffers import set_buffer
from .calling import call_model
from .materialize import direct_tensors, is_on_meta, materialize
from .objective import Losses, Objective, total_of
from .optimizer_state import parameters_of, trained_parameters
from .shards import StoredTensor, is_dtensor, read_local_part
from .support import require_distributable
from .weighting import Weighting, equal_mean, weighted
from .wrappers import plain_name, unwrap_model

_AVERAGING = nullcontext()


class StepPrecision(Protocol):
    """The part of `engine.solver.Precision` that a strategy uses."""

    scaler: Any

    def autocast(self) -> AbstractContextManager[Any]: ...

    def scale(self, loss: torch.Tensor) -> torch.Tensor: ...


class Strategy:
    """How a model is distributed over the ranks. This base class keeps it whole, in one process.

    Attributes:
        sharded: no rank has the whole model or its whole state, so all ranks must make each call.
        runs_whole_model: calling the model on one rank runs all of its layers.
        serves_objectives: the model may have several networks and optimizers.
        takes_dtensors: the user may have distributed the model's parameters already.
        batch_dim: the dimension of a batch's tensors that holds the samples.
        mesh: which ranks get different samples.
        device: where `prepare` puts the model.
        changes: functions that `prepare` first applies to the model, in place.
        example_batch: during `spread`, returns a training batch. It is None if there is none.
    """

    name = "single"
    sharded = False
    runs_whole_model = True
    serves_objectives = True
    takes_dtensors = False
    batch_dim = 0

    mesh = Mesh()
    device = torch.device("cpu")
    changes: Sequence[Callable[[nn.Module], None]] = ()
    example_batch: Callable[[], Any] | None = None

    # Setting up

    def building(self) -> AbstractContextManager[Any]:
        """Return the context in which to construct the model."""
        return nullcontext()

    def prepare(
        self, model: nn.Module, example_batch: Callable[[], Any] | None = None
    ) -> nn.Module:
        """Distribute `model`, and return the module to train. Build the optimizer afterwards."""
        bare = unwrap_model(model)
        has_objectives = implements(bare, HasObjectives)
        if has_objectives and not self.serves_objectives:
            raise InputError(
                f"{type(bare).__name__} trains several networks, which {self.name} cannot do. Set "
                "PARALLEL.STRATEGY to ddp or zero."
            )
        if comm.get_world_size() > 1:
            require_distributable(bare, self.name, self.sharded, self.takes_dtensors)
        for change in self.changes:
            change(bare)
        self.materialise(bare)
        # With objectives, `build_optimizer` is called on the model's networks.
        for module in bare.modules() if has_objectives else [bare]:
            record_strategy(module, self)
        self.example_batch = example_batch
        try:
            return self.spread(model)
        finally:
            self.example_batch = None

    def materialise(self, model: nn.Module) -> None:
        """Initialize a model that was built on the `meta` device."""
        if is_on_meta(model):
            materialize(model, self.device)

    def spread(self, model: nn.Module) -> nn.Module:
        """Wrap, shard or split `model`."""
        return model

    def adopt(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Complete the setup of a model that the user has distributed, and of its optimizer."""

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Return the optimizer to use in place of `optimizer`. A second call changes nothing."""
        return optimizer

    def checked(self, objectives: Iterable[Objective]) -> list[Objective]:
        """Return `objectives` as a list. Raise if the gradients of one would not be averaged."""
        objectives = list(objectives)
        if local := [objective.name for objective in objectives if not self.averages(objective)]:
            raise InputError(
                f"The gradients of {local[0]!r} would not be averaged over the ranks. "
                "Its modules must hold all of its optimizer's parameters, and be either wrapped by "
                "create_ddp_model or part of a model that has an objectives method."
            )
        return objectives

    def averages(self, objective: Objective) -> bool:
        """Return whether all gradients that `objective` uses are averaged over the ranks."""
        return self.sharded or comm.get_world_size() == 1

    def warm_up(self, model: nn.Module) -> None:
        """Do the setup that would make the first step differ from later ones, on all ranks."""

    def activation_advice(self) -> list[str]:
        """Return the strategy's settings that would reduce the memory of the activations."""
        return []

    def state_advice(self) -> list[str]:
        """Return the settings that would reduce the memory of weights and optimizer state."""
        size = comm.get_world_size()
        ranks = f"the {size} ranks" if size > 1 else "several ranks (--num-gpus)"
        zero = f"PARALLEL.STRATEGY zero divides the optimizer's state among {ranks}."
        fsdp = f"PARALLEL.STRATEGY fsdp divides parameters, gradients and that state among {ranks}."
        return [fsdp] if self.sharded else [zero, fsdp]

    # The step

    def share_random_state(self) -> None:
        """Give the ranks with the same samples one random state, for augmentation and dropout.

        All ranks call this before each step, since a hook on one of them may have drawn numbers.
        """

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        """Compute, into `.grad`, the mean gradient over all micro-batches of all ranks.

        Returns this rank's mean losses, detached and still on the device. Both means are weighted
        by the objective's `loss_weight`, if it has one.
        """
        count, weighting = len(micro_batches), None
        if objective.loss_weight:
            weights = [objective.loss_weight(batch) for batch in micro_batches]
            weighting = Weighting(weights, device_of(objective.modules[0]))
        # An objective's loss may call other objectives' networks, which must get no gradients.
        only = trained_parameters(objective.optimizer) if objective.name else ()
        by_batch = []
        for index, batch in enumerate(micro_batches):
            with self._accumulating_safely(objective) if index + 1 < count else _AVERAGING:
                with precision.autocast():
                    losses = objective.losses(batch)
                total = total_of(losses)
                if weighting:
                    total = weighted(total, weighting.factors[index])
                elif count > 1:
                    total = total / count
                run_backward(precision.scale(total), only)
            by_batch.append({name: _kept(loss) for name, loss in losses.items()})
        return weighting.mean(by_batch) if weighting else equal_mean(by_batch)

    def has_local_passes(self) -> bool:
        """Return whether `local_passes` works, so that a rank can fail without harm to the rest."""
        return comm.get_world_size() == 1 and not self.sharded

    def local_passes(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        """Like `forward_backward`, but leave the ranks' average to `average_gradients`."""
        return self.forward_backward(objective, micro_batches, precision)

    def average_gradients(self, objective: Objective) -> None:
        """Average the gradients of `local_passes` over the ranks."""

    @contextmanager
    def _accumulating_safely(self, objective: Objective) -> Iterator[None]:
        """Enter `accumulating`, and afterwards copy the gradients that are new.

        Autograd keeps a parameter's first gradient without copying it, and that of a CUDA graph
        is in memory that the next replay overwrites.
        """
        first = [p for p in parameters_of(objective.optimizer) if p.grad is None and p.is_cuda]
        with self.accumulating(objective):
            yield
        for parameter in first:
            if parameter.grad is not None and not is_dtensor(parameter):
                parameter.grad = parameter.grad.clone()

    def accumulating(self, objective: Objective) -> AbstractContextManager[Any]:
        """Return a context in which gradients accumulate without being averaged."""
        return nullcontext()

    def finish_gradients(self) -> None:
        """Complete the average, after backward passes that `forward_backward` has not run."""

    def tensor_norms(self, tensors: Sequence[torch.Tensor], p: float) -> list[torch.Tensor]:
        """Return the p-norm of each whole gradient, even if this rank holds only a shard."""
        return [norm_of(tensor, p) for tensor in tensors]

    def total_norm(self, tensors: Sequence[torch.Tensor], p: float) -> torch.Tensor:
        """Return the p-norm of all the model's gradients, given those on this rank."""
        return nn.utils.get_total_norm([v for v in map(_values, tensors) if v.numel()], p)

    # Evaluation

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context in which all ranks use the buffers that a checkpoint would hold."""
        return nullcontext()

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each of this rank's batches with its output. Ranks may have unequal numbers.

        The output is what the model returns in its present mode: in training mode, the losses.
        """
        device = device_of(model)
        network = unwrap_model(model) if isinstance(model, nn.Module) else model
        for batch in batches:
            batch = to_device(batch, device) if isinstance(model, nn.Module) else batch
            yield batch, call_model(network, batch)

    # State

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Convert tensors that are distributed like the parameters into a checkpoint's shards.

        A hook that returns the result from `state_dict` must be `same_on_all_ranks`. On a resume,
        under any strategy, it passes what it gets back to `restore`.
        """
        return dict(state)

    def restore(self, tensors: Mapping[str, torch.Tensor], saved: Mapping[str, Any]) -> None:
        """Copy into `tensors` this rank's part of what was exported under the same names."""
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                tensor.detach().copy_(read_local_part(saved[name], tensor))

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        """Return the exported weights, under their names in the unwrapped model."""
        model = unwrap_model(model)
        state = model.state_dict()
        known = {plain_name(model, k): v for k, v in state.items() if not is_lazy(v)}
        plain = OrderedDict(self.export(known))
        versions = getattr(state, "_metadata", {})
        plain.__dict__["_metadata"] = {plain_name(model, key): v for key, v in versions.items()}
        return plain

    def model_shapes(self, model: nn.Module) -> dict[str, tuple[int, ...] | None]:
        """Return the whole shape of each entry of `model_state`, or None if it has none."""
        model = unwrap_model(model)
        return {
            plain_name(model, key): tuple(value.shape) if _has_shape(value) else None
            for key, value in model.state_dict(keep_vars=True).items()
        }

    def load_model_state(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Load whole tensors for some or all of the names in `model_shapes`."""
        model = unwrap_model(model)
        present = model.state_dict(keep_vars=True)
        names = {plain_name(model, key): key for key in present}
        renamed = OrderedDict(
            (key, read_local_part(state[name], present[key]))
            for name, key in names.items()
            if name in state and not getattr(present[key], "is_meta", False)
        )
        renamed.__dict__["_metadata"] = getattr(present, "_metadata", None)
        for key in renamed:
            if (
                _has_shape(tensor := present[key])
                and not is_dtensor(tensor)
                and is_expanded(tensor)
            ):
                tensor.data = tensor.data.contiguous()  # torch cannot copy into it
        model.load_state_dict(renamed, strict=False)

    def replace_buffers(self, model: nn.Module, saved: Mapping[str, Any]) -> None:
        """Give buffers the `saved` values, of any shape or None. A missing buffer is added."""
        model = unwrap_model(model)
        modules = {plain_name(model, name): module for name, module in model.named_modules()}
        for name, value in saved.items():
            path, _, attribute = name.rpartition(".")
            if (module := modules.get(path)) is None:
                continue
            if value is None and attribute in module._buffers:
                setattr(module, attribute, None)
            elif value is not None and (
                attribute in module._buffers or not hasattr(module, attribute)
            ):
                device = self._device_for_buffers(module, model)
                set_buffer(module, attribute, read_local_part(value).to(device))

    def _device_for_buffers(self, module: nn.Module, model: nn.Module) -> torch.device:
        return device_of(module if direct_tensors(module) else model)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        def read(value: Any) -> Any:
            return read_local_part(value) if isinstance(value, StoredTensor) else value

        optimizer.load_state_dict(map_tensors(lambda tensor: tensor, state, read))


class _PreparedBy:
    """Records on a module which strategy prepared it. Copies and pickles do not keep it."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # it is false, and `torch.load(weights_only=True)` allows it


def record_strategy(module: nn.Module, strategy: Strategy) -> None:
    """Make `prepared_by` return `strategy` for the unwrapped `module`."""
    vars(module)["_prepared_by"] = _PreparedBy(strategy)


def prepared_by(model: nn.Module) -> Strategy | None:
    """Return the strategy whose `prepare` was called on `model`, if any."""
    record = vars(unwrap_model(model)).get("_prepared_by")
    return record.strategy if record else None


def _kept(loss: torch.Tensor) -> torch.Tensor:
    """Nothing overwrites a loss that was just computed on the CPU, so it needs no copy."""
    return loss.detach() if loss.is_cpu and loss.grad_fn else detached_copy(loss)


def norm_of(gradient: torch.Tensor, p: float) -> torch.Tensor:
    """Return the p-norm. torch's own raises for a sparse tensor, and for an empty one's maximum."""
    values = _values(gradient)
    return torch.linalg.vector_norm(values if values.numel() else values.new_zeros(1), p)


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_lazy(value)
