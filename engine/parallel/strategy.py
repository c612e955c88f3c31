"""The interface between the training step and the ways to spread a model."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.utils import InputError, map_tensors, to_device
from engine.utils.devices import device_of
from engine.utils.tensors import copy_of

from .materialising import is_on_meta, materialise
from .objective import Losses, Objective
from .optimizer_state import parameters_of
from .shards import Stored, is_dtensor, own_part
from .wrappers import plain_name, unwrap_model


class StepPrecision(Protocol):
    """What a strategy needs of `engine.solver.Precision`."""

    scaler: Any

    def autocast(self) -> AbstractContextManager[Any]: ...

    def scale(self, loss: torch.Tensor) -> torch.Tensor: ...


class Strategy:
    """The whole model in one process. Subclasses spread it, and override what that changes.

    Under a `sharded` strategy no rank has the whole model, so every rank must make each call.

    Attributes:
        device: where `prepare` puts a model that is not there yet.
        changes: what `prepare` first does to the model, in place.
        example_batch: returns a training batch, or None, for a strategy that measures the model.
    """

    name = "single"
    sharded = False
    runs_whole_model = True  # whether calling the model on a rank runs all of its layers
    serves_objectives = True  # whether the model may have several networks and optimizers

    device = torch.device("cpu")
    changes: Sequence[Callable[[nn.Module], None]] = ()
    example_batch: Callable[[], Any] | None = None

    # Setting up

    def building(self) -> AbstractContextManager[Any]:
        """The context in which to construct the model."""
        return nullcontext()

    def prepare(
        self, model: nn.Module, example_batch: Callable[[], Any] | None = None
    ) -> nn.Module:
        """Spread `model`, and return what to train. Build the optimizer afterwards."""
        bare = unwrap_model(model)
        several = hasattr(bare, "objectives")
        if several and not self.serves_objectives:
            raise InputError(
                f"{type(bare).__name__} trains several networks, which {self.name} cannot do. Set "
                "PARALLEL.STRATEGY to ddp or zero."
            )
        for change in self.changes:
            change(bare)
        self.materialise(bare)
        # Each network gets an optimizer of its own, which must find the strategy.
        _STRATEGIES.update(dict.fromkeys(bare.modules() if several else [bare], self))
        self.example_batch = example_batch
        try:
            return self.spread(model)
        finally:
            self.example_batch = None

    def materialise(self, model: nn.Module) -> None:
        """Give values to a model that was built on `meta`."""
        if is_on_meta(model):
            materialise(model, self.device)

    def spread(self, model: nn.Module) -> nn.Module:
        """Wrap, shard or split `model`."""
        return model

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer to use in place of `optimizer`. Its own result comes back unchanged."""
        return optimizer

    def checked(self, objectives: Iterable[Objective]) -> list[Objective]:
        """`objectives`, unless one would let the ranks' weights drift apart."""
        objectives = list(objectives)
        if apart := [objective.name for objective in objectives if not self.averages(objective)]:
            raise InputError(
                f"The gradients of {apart[0]!r} would not be averaged over the ranks. "
                "Its modules must hold all of its optimizer's parameters, and be either wrapped by "
                "create_ddp_model or part of a model that has an objectives method."
            )
        return objectives

    def averages(self, objective: Objective) -> bool:
        """Whether the gradients of all that `objective` updates are averaged over the ranks."""
        return self.sharded or comm.get_world_size() == 1

    def warm_up(self, model: nn.Module) -> None:
        """Do whatever would make the first step differ from later ones. All ranks call this."""

    # The step

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        """Leave in `.grad` the mean gradient over all micro-batches of all ranks.

        Returns this rank's mean losses, detached and still on the device.
        """
        count = len(micro_batches)
        # One of several objectives may pass through the others' networks, but updates its own.
        trained = parameters_of(objective.optimizer) if objective.name else ()
        only = [parameter for parameter in trained if parameter.requires_grad] or None
        means: Losses = {}
        for number, batch in enumerate(micro_batches, 1):
            with self._keeping_gradients(objective) if number < count else nullcontext():
                with precision.autocast():
                    losses = objective.losses(batch)
                if count > 1:
                    losses = {name: loss / count for name, loss in losses.items()}
                total = functools.reduce(operator.add, losses.values())
                precision.scale(total).backward(inputs=only)
            for name, loss in losses.items():
                means[name] = means[name] + loss.detach() if name in means else copy_of(loss)
        return means

    @contextmanager
    def _keeping_gradients(self, objective: Objective) -> Iterator[None]:
        """`accumulating`, after which the gradients are safe from the next micro-batch's passes.

        Autograd keeps a parameter's first gradient without copying it, and that of a CUDA graph
        lies in memory that the next replay overwrites.
        """
        first = [p for p in parameters_of(objective.optimizer) if p.grad is None and p.is_cuda]
        with self.accumulating(objective):
            yield
        for parameter in first:
            if parameter.grad is not None and not is_dtensor(parameter):
                parameter.grad = parameter.grad.clone()

    def accumulating(self, objective: Objective) -> AbstractContextManager[Any]:
        """A context for the forward and backward passes whose gradients stay on this rank."""
        return nullcontext()

    def tensor_norms(self, tensors: Sequence[torch.Tensor], p: float) -> list[torch.Tensor]:
        """The p-norm of each gradient, whole, even where this rank holds only a part of it."""
        return [torch.linalg.vector_norm(_values(tensor), p) for tensor in tensors]

    def total_norm(self, tensors: Sequence[torch.Tensor], p: float) -> torch.Tensor:
        """The p-norm of all the model's gradients, given those that this rank holds."""
        return nn.utils.get_total_norm([_values(tensor) for tensor in tensors], p)

    # Evaluation

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within this, all ranks hold the model that a checkpoint would. All ranks call it."""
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
            yield batch, network(batch)

    # State

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Tensors that lie on the ranks as the parameters do, in the form that checkpoints join.

        A hook that returns this from `state_dict` must be `same_on_all_ranks`. It gets the joined
        values back, under any strategy, and passes them to `restore`.
        """
        return dict(state)

    def restore(self, tensors: Mapping[str, torch.Tensor], saved: Mapping[str, Any]) -> None:
        """Copy into `tensors` this rank's part of what was exported under the same names."""
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                tensor.detach().copy_(own_part(saved[name], tensor))

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        """The weights under the names that they have in the bare model, as `export` gives them."""
        model = unwrap_model(model)
        state = model.state_dict()
        plain = OrderedDict(self.export({plain_name(model, k): v for k, v in state.items()}))
        versions = getattr(state, "_metadata", {})
        plain.__dict__["_metadata"] = {plain_name(model, key): v for key, v in versions.items()}
        return plain

    def model_shapes(self, model: nn.Module) -> dict[str, tuple[int, ...] | None]:
        """The whole shape of each entry of `model_state`; None where any value will do."""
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
            (key, own_part(state[name], present[key]))
            for name, key in names.items()
            if name in state and not getattr(present[key], "is_meta", False)
        )
        renamed.__dict__["_metadata"] = getattr(present, "_metadata", None)
        model.load_state_dict(renamed, strict=False)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        def read(value: Any) -> Any:
            return own_part(value) if isinstance(value, Stored) else value

        optimizer.load_state_dict(map_tensors(lambda tensor: tensor, state, read))


_STRATEGIES: "WeakKeyDictionary[nn.Module, Strategy]" = WeakKeyDictionary()


def strategy_of(model: object) -> Strategy:
    """The strategy that prepared `model`, or the one that suits the way its user wrapped it."""
    from .build import recognise_strategy

    if not isinstance(model, nn.Module):
        return Strategy()
    return _STRATEGIES.get(unwrap_model(model)) or recognise_strategy(model)


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _has_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
