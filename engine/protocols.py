"""The optional methods and attributes that the engine looks for on users' objects.

No class needs to inherit from these protocols. The engine checks for them with `implements`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeGuard, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

P = TypeVar("P")


def implements(value: object, protocol: type[P]) -> TypeGuard[P]:
    """Return whether `value` has every member of `protocol`. A member that is None is absent.

    `isinstance` cannot be used: it ignores `__getattr__`, which DDP's wrapper and proxies rely on.
    """
    kind: type = protocol
    for name in _members(kind):  # noqa: SIM110  (`all` is slower, and loaders call this per batch)
        if getattr(value, name, None) is None:
            return False
    return True


@functools.cache
def _members(protocol: type) -> list[str]:
    return [name for name in (*vars(protocol), *protocol.__annotations__) if name[0] != "_"]


# Models


class HasCollate(Protocol):
    """A model or a data set that turns a list of samples into a batch."""

    collate_fn: Callable[[list[Any]], Any]


class HasMetadata(Protocol):
    """A model with plain values, such as class names, to store in each checkpoint."""

    checkpoint_metadata: Mapping[str, Any]


class WeighsLoss(Protocol):
    def loss_weight(self, batch: Any) -> Any:
        """Return how many terms the mean loss has on `batch`, such as its tokens."""


class HasObjectives(Protocol):
    """A model of several networks, each with its own loss and optimizer."""

    def objectives(self, build_optimizer: Callable[[nn.Module], Optimizer]) -> Any:
        """Return the `Objective`s, in the order in which they run."""


class HasPipelineLayers(Protocol):
    """A model that can be split into pipeline stages."""

    def pipeline_layers(self) -> Iterable[nn.Module]:
        """Return the layers. Each takes the output of the previous one."""

    def pipeline_loss(self, output: Any, target: Any) -> Any:
        """Return the loss, or a dict of losses, for the last layer's output."""


class HasTensorPlan(Protocol):
    """A model whose layers can be split over the ranks."""

    def tensor_parallel_plan(self) -> Mapping[str, Any]:
        """Return "colwise", "rowwise" or a `ParallelStyle` for each pattern of module names."""


# Model classes, which may define their task's loaders and evaluator


class BuildsTrainLoader(Protocol):
    def build_train_loader(self, cfg: Any) -> Any: ...


class BuildsTestLoader(Protocol):
    def build_test_loader(self, cfg: Any, dataset_name: str) -> Any: ...


class BuildsEvaluator(Protocol):
    def build_evaluator(self, cfg: Any, dataset_name: str, output_dir: str) -> Any: ...


class ConfiguresFromCheckpoint(Protocol):
    def configure_from_checkpoint(self, cfg: Any, metadata: dict[str, Any]) -> None:
        """Complete `cfg` from a checkpoint's metadata, before `--eval-only` builds the model."""


# Data sets, samplers and loaders


class FetchesBatches(Protocol):
    def fetch_batch(self, indices: torch.Tensor, random: Any) -> Any:
        """Return a whole batch, drawing random numbers only from the `CounterRandom`."""


class DeclaresDeterminism(Protocol):
    """A data set that needs no seeding for each sample, if `deterministic` is true."""

    deterministic: bool


class HasSplits(Protocol):
    """An entry of `DatasetCatalog` that stands for both a training and a validation split."""

    def select_split(self, training: bool) -> Callable[[], Any]:
        """Return the function that loads one of them."""


class DeclaresShard(Protocol):
    """A data set that holds only this rank's samples, if `is_shard` is true."""

    is_shard: bool


class HasEpochSize(Protocol):
    """An endless loader with `epoch_size` samples in each epoch, over all ranks."""

    epoch_size: int


class SetsEpoch(Protocol):
    def set_epoch(self, epoch: int) -> None: ...


# Metrics


class AccumulatesMetric(Protocol):
    """A metric with state, as torchmetrics has them. `compute` combines the ranks' states."""

    def update(self, output: Any, target: Any, /) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...


# Objects in a checkpoint


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> None: ...


class GathersState(Protocol):
    """An object whose state differs between ranks, such as a trainer."""

    def gather_state_dict(self) -> Any:
        """Return the state of all ranks on rank 0. All ranks must call this."""


class ScattersState(Protocol):
    def scatter_state_dict(self, state_dict: Any) -> Any:
        """Return what `load_state_dict` should get on this rank, given a gathered state."""


class ReviewsState(Protocol):
    def review_state_dict(self, state_dict: Any) -> None:
        """Raise if the state cannot be loaded. This runs before anything is loaded."""
