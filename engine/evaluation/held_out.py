"""A model's losses on held-out batches, averaged as those of training are."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from engine import comm
from engine.mesh import Mesh
from engine.parallel import Strategy
from engine.parallel.calling import LossWeight, ModelLoss
from engine.utils import to_device
from engine.utils.devices import device_of
from engine.utils.tensors import detached_copy, tensors_in


class ForwardPass(NamedTuple):
    """One batch and the model's output for it. `weight` is its `loss_weight`, or else `size`."""

    batch: Any
    inputs: Any
    target: Any
    output: Any
    size: int
    weight: Any


def forward_passes(
    strategy: Strategy,
    loss: ModelLoss,
    loss_weight: LossWeight | None,
    sized_batches: Iterable[tuple[int, Any]],
) -> Iterator[ForwardPass]:
    """Run the model on each batch, which comes with its number of samples. All ranks must call."""
    waiting: deque[ForwardPass] = deque()  # a strategy may read ahead of its outputs

    def inputs() -> Iterator[Any]:
        for size, batch in sized_batches:
            batch = to_device(batch, device_of(loss.model))
            weight = loss_weight(batch) if loss_weight else size
            waiting.append(ForwardPass(batch, *loss.split(batch), None, size, weight))
            yield waiting[-1].inputs if strategy.runs_whole_model else batch  # it splits a pair

    for _, output in strategy.infer(loss.model, inputs()):
        waited = waiting.popleft()
        # The output of a model that spans devices is not where its input was.
        target = waited.target
        if target is not None and (tensors := tensors_in(output)):
            target = to_device(target, tensors[0].device)
        yield waited._replace(output=output, target=target)


class WeightedMeans:
    """The means of per-batch values over all ranks. The values stay on the device until then."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._batches: list[tuple[Any, dict[str, torch.Tensor]]] = []

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        copies = {name: detached_copy(torch.as_tensor(value)) for name, value in values.items()}
        self._batches.append((weight, copies))

    def compute(self) -> dict[str, float]:
        """Return the means, summing the batches in the ranks' order. All ranks must call this."""
        own = [(float(w), {k: v.item() for k, v in values.items()}) for w, values in self._batches]
        by_data_rank = comm.all_gather(own)[:: self._mesh.model_size]
        # The mean of a batch with no terms, such as one without labels, is NaN.
        batches = [batch for part in by_data_rank for batch in part if batch[0]]
        terms = defaultdict(list)
        for weight, values in batches:
            for name, value in values.items():
                terms[name].append(weight * value)
        total = sum(weight for weight, _ in batches)
        return {name: sum(values) / total for name, values in terms.items()}
