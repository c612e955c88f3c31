"""How a batch is passed to a model, and how the model's loss is obtained."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from engine import huggingface
from engine.protocols import WeighsLoss, implements
from engine.utils import InputError, map_tensors, to_device

from .wrappers import unwrap_model

LossWeight = Callable[[Any], torch.Tensor | float]


def call_model(model: Any, batch: Any) -> Any:
    """Return `model(batch)` or, for a Hugging Face model and a mapping, `model(**batch)`."""
    keywords = huggingface.keywords_for(unwrap_model(model), batch)
    return model(batch) if keywords is None else model(**keywords)


@dataclass
class ModelLoss:
    """Computes the loss of a batch: the model's own, or `loss_fn(output, target)`."""

    model: nn.Module
    loss_fn: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        self._bare = unwrap_model(self.model)
        self._is_huggingface = huggingface.is_huggingface(self._bare)

    def __call__(self, batch: Any) -> Any:
        inputs, target = self.split(batch)
        output = call_model(self.model, inputs) if self._is_huggingface else self.model(inputs)
        return self.of_output(inputs, output, target)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Return the model's input and the target. Without `loss_fn`, the input is the batch."""
        if self.loss_fn is None:
            return batch, None
        if self._is_huggingface and isinstance(batch, Mapping) and "labels" in batch:
            return huggingface.split_labels(self._bare, batch)
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise InputError(
                f"With loss_fn, a batch must be an (input, target) pair, not {describe(batch)}. "
                "For other batches, let the model's forward(batch) return the loss."
            )
        return batch[0], batch[1]

    def of_output(self, inputs: Any, output: Any, target: Any) -> Any:
        """Return the loss, or a dict of losses, given the model's `output` for `inputs`."""
        if self.loss_fn is not None:
            return self.loss_fn(for_torch_module(self.loss_fn, output), target)
        if self._is_huggingface and huggingface.keywords_for(self._bare, inputs) is not None:
            output = huggingface.loss_of(output, inputs)
        if type(self.model) is nn.DataParallel:  # it returns each GPU's loss
            return map_tensors(torch.mean, output)
        return output

    def default_weight(self) -> LossWeight | None:
        """Return the model's `loss_weight` or, for a Hugging Face model, a count of labels."""
        if weight := own_loss_weight(self._bare):
            return weight
        if self._is_huggingface:
            return functools.partial(huggingface.count_labels, self._bare)
        return None


@contextmanager
def inputs_hidden_from_hooks(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Hide the model's inputs from the forward pre-hooks that are prepended in the block.

    FSDP's hook would move the tensors that a batch keeps on the CPU, and fails on a data class
    that has an unset field.
    """

    def hide(_: nn.Module, *inputs: Any) -> Any:
        return (SimpleNamespace(inputs=to_device(inputs, device)),), {}

    options = {"prepend": True, "with_kwargs": True}
    model.register_forward_pre_hook(lambda _, args, kwargs: args[0].inputs, **options)
    yield
    model.register_forward_pre_hook(hide, **options)


def own_loss_weight(model: object) -> LossWeight | None:
    """Many models keep a coefficient or a layer under the name `loss_weight`, which is not one."""
    if implements(model, WeighsLoss) and not isinstance(model.loss_weight, nn.Module):
        return model.loss_weight if callable(model.loss_weight) else None
    return None


def for_torch_module(function: object, output: Any) -> Any:
    """Return a `ModelOutput`'s logits for one of torch's or torchmetrics' functions."""
    if not huggingface.is_model_output(output):
        return output
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return output.logits if module.startswith(("torch.", "torchmetrics.")) else output


def describe(value: object) -> str:
    """Return a few words on the type and the size of `value`, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"
