"""The objects that the user passes to `fit`, and the checks on them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from engine.parallel.calling import describe
from engine.parallel.optimizer_state import parameters_of
from engine.parallel.shards import is_dtensor
from engine.protocols import HasCollate, HasObjectives, Stateful, implements
from engine.train_loop import HookBase
from engine.utils import InputError, preserved_random_state
from engine.utils.random_state import get_random_state


def _draw_seed() -> int:
    with preserved_random_state():
        return int(torch.randint(2**31, ()))


@dataclass
class FitArguments:
    """See `fit` for the first fields. The others record the state of the calling process."""

    model: nn.Module
    train: Any
    optimizer: Optimizer
    loss_fn: Callable[[Any, Any], Any] | None
    scheduler: Any
    val: Any
    metrics: Mapping[str, Any]
    batch_size: int | None
    hooks: list[HookBase]
    resume: bool

    random_state: dict[str, Any] = field(default_factory=get_random_state)
    seed: int = field(default_factory=_draw_seed)
    in_notebook: bool = field(default_factory=lambda: "ipykernel" in sys.modules)
    pid: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        self._check_model()
        self._check_optimizer()
        self._check_data()
        self._check_metrics()
        self.train, self.val = map(self._with_tensors, (self.train, self.val))

    @property
    def is_copy(self) -> bool:
        """Whether this is a rank's copy of the caller's objects."""
        return self.pid != os.getpid()

    def is_dataset(self, data: Any) -> bool:
        """Return whether `data` holds samples, for `fit` to batch. If not, it yields batches."""
        has_samples = isinstance(data, IterableDataset) or hasattr(data, "__getitem__")
        return has_samples and bool(self.batch_size) and not isinstance(data, DataLoader)

    def _with_tensors(self, data: Any) -> Any:
        """A `datasets.Dataset` gives lists by default, which torch would collate transposed."""
        gives_lists = (
            hasattr(data, "with_format") and getattr(data, "format", {}).get("type") is None
        )
        if gives_lists and self.is_dataset(data) and not implements(self.model, HasCollate):
            return data.with_format("torch")
        return data

    def _check_model(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"fit's model is {describe(self.model)}. It must be an nn.Module.")
        if any(p.is_meta or is_dtensor(p) for p in self.model.parameters()):
            raise InputError(
                "fit takes a model with whole weights, but this one is sharded or on meta. Build "
                'it on the CPU, and pass options={"PARALLEL.STRATEGY": "fsdp"} to shard it.'
            )
        if implements(self.model, HasObjectives):
            raise InputError(
                "fit has one optimizer, and this model has several objectives. Train it with "
                "DefaultTrainer."
            )

    def _check_optimizer(self) -> None:
        optimizer, scheduler = self.optimizer, self.scheduler
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"fit's optimizer is {describe(optimizer)}. Build one first, such as "
                "torch.optim.AdamW(model.parameters()), and call fit(model, train, optimizer)."
            )
        if foreign := set(parameters_of(optimizer)) - set(self.model.parameters()):
            raise InputError(
                f"{len(foreign)} of the optimizer's parameters are not the model's, so they would "
                "be neither saved nor averaged over ranks. If you have built the model again, "
                "build the optimizer again too. Make a loss with parameters a part of the model."
            )
        if scheduler is not None and not implements(scheduler, Stateful):
            raise InputError(f"fit's scheduler is {describe(scheduler)}. Use one of torch's.")
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise InputError("fit's scheduler belongs to another optimizer. Build it again.")

    def _check_data(self) -> None:
        size = self.batch_size
        if size is not None and (type(size) is not int or size < 1):
            raise InputError(f"fit's batch_size is {size!r}. Use a whole number from 1 up.")
        if size and not (self.is_dataset(self.train) or self.is_dataset(self.val)):
            raise InputError("fit's batch_size is for data sets, and a loader has its own.")
        for name, data in (("train", self.train), ("val", self.val)):
            if self.is_dataset(data) or (name == "val" and data is None):
                continue
            is_indexed = hasattr(data, "__getitem__") and not isinstance(data, list | tuple)
            is_indexed |= isinstance(data, Dataset)
            if is_indexed and not isinstance(data, IterableDataset):
                raise InputError(f"fit's {name} is a data set, so batch_size is needed.")
            if isinstance(data, str) or not isinstance(data, Iterable):
                raise InputError(f"fit's {name} is {describe(data)}, not a loader or a data set.")
        if isinstance(self.val, Iterator):
            raise InputError("fit's val is an iterator, which can be read only once. Use a list.")

    def _check_metrics(self) -> None:
        if not hasattr(self.metrics, "items") or not all(map(callable, self.metrics.values())):
            raise InputError("fit's metrics must map names to functions or torchmetrics objects.")
        if self.metrics and self.val is None:
            raise InputError("fit computes its metrics on val, which is missing.")
        if "loss" in self.metrics:
            raise InputError("fit reports the loss as `loss`. Give your metric another name.")
