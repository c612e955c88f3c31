"""Data parallelism over several GPUs in one process, with torch's DataParallel."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.utils import InputError, to_device
from engine.utils.devices import device_of

from .calling import LossWeight, call_model
from .ddp import DDPStrategy
from .objective import Losses, Objective
from .splitting import count_samples, sample_dimension, split_batch
from .strategy import StepPrecision
from .weighting import weighted_mean
from .wrappers import Transparent

logger = logging.getLogger(__name__)


class DataParallel(Transparent, nn.DataParallel):
    """torch's DataParallel, which also splits lists of samples and averages the losses."""

    def __init__(self, module: nn.Module, device_ids: Sequence[int] | None, dim: int = 0) -> None:
        nn.DataParallel.__init__(self, module, device_ids, dim=dim)
        self.batch_dim = dim
        self.share_sizes: list[int] = []  # of the latest batch
        self.share_weights: list[Any] = []
        self.weigh_share: LossWeight | None = None
        self.become_transparent()

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        batch, *rest = inputs or [kwargs]  # a Hugging Face model's batch is its keywords
        shares = split_batch(batch, len(device_ids), self.batch_dim)
        self.share_sizes = [count_samples(share, self.batch_dim) for share in shares]
        weigh = self.weigh_share if self.training else None
        self.share_weights = list(map(weigh, shares)) if weigh else []
        devices = [torch.device(self.src_device_obj.type, index) for index in device_ids]
        placed = [
            to_device(((share, *rest), kwargs or {}) if inputs else ((), share), device)
            for share, device in zip(shares, devices, strict=False)
        ]
        return tuple(zip(*placed, strict=True))

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> Any:
        """Pass the autocast dtype to the threads. torch passes only whether it is enabled."""
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def run(replica: nn.Module, *args: Any, **named: Any) -> Any:
            with torch.autocast("cuda", dtype) if enabled else nullcontext():
                return replica(*args, **named)

        calls: Any = [functools.partial(run, replica) for replica in replicas]
        return super().parallel_apply(calls, inputs, kwargs)

    def gather(self, outputs: Any, output_device: Any) -> Any:
        device = torch.device(self.src_device_obj.type, output_device)
        outputs, weights = to_device((list(outputs), self.share_weights), device)
        return join_outputs(outputs, self.share_sizes, self.batch_dim, weights)


class DataParallelStrategy(DDPStrategy):
    """DataParallel over each rank's GPUs, with DDP between the ranks if there are several.

    Args:
        devices: the GPUs to use, in a job of one rank; by default the rank's own.
        devices_per_rank: the number of GPUs that each rank has.
        batch_dim: the dimension along which tensors are split.
    """

    name = "dp"
    serves_objectives = False

    def __init__(
        self,
        devices: Sequence[int] = (),
        devices_per_rank: int = 1,
        batch_dim: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._devices, self._devices_per_rank = list(devices), devices_per_rank
        self.batch_dim = batch_dim

    def spread(self, model: nn.Module) -> nn.Module:
        if self.device.type != "cuda":
            logger.info("dp splits batches over GPUs only. On %s it changes nothing.", self.device)
            return super().spread(model)
        devices = self._chosen_devices()
        model.to(torch.device("cuda", devices[0]))
        return super().spread(DataParallel(model, devices, self.batch_dim))

    def _chosen_devices(self) -> list[int]:
        present, first = torch.cuda.device_count(), torch.cuda.current_device()
        if self._devices and comm.get_world_size() > 1:
            raise InputError(
                "PARALLEL.DP.DEVICES would give every rank the same GPUs. Run one rank, or leave "
                "it empty and set PARALLEL.DEVICES_PER_RANK."
            )
        if absent := [index for index in self._devices if not 0 <= index < present]:
            raise InputError(
                f"PARALLEL.DP.DEVICES has {absent[0]}, but the GPUs are 0 to {present - 1}."
            )
        return self._devices or list(range(first, first + self._devices_per_rank))

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        # With a `loss_fn`, the loss is computed once, from the joined output.
        if not getattr(objective.loss, "loss_fn", None):
            for module in objective.modules[0].modules():
                if isinstance(module, DataParallel):
                    module.weigh_share = objective.loss_weight
        return super().forward_backward(objective, micro_batches, precision)

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        if (wrapper := next((m for m in modules if isinstance(m, DataParallel)), None)) is None:
            yield from super().infer(model, batches)
            return
        for batch in batches:
            batch = to_device(batch, device_of(model))
            yield batch, call_model(wrapper, batch)


def join_outputs(
    outputs: Sequence[Any], sizes: Sequence[int], batch_dim: int = 0, weights: Sequence[Any] = ()
) -> Any:
    """Concatenate the outputs for batches of these `sizes`, and average scalars such as losses.

    The average is weighted by `weights`, or else by the sizes.
    """

    def join(parts: Sequence[Any]) -> Any:
        return join_outputs(parts, sizes, batch_dim, weights)

    first = outputs[0]
    if isinstance(first, torch.Tensor):
        if first.ndim:
            return torch.cat(list(outputs), sample_dimension(first, batch_dim))
        return weighted_mean(outputs, weights or sizes)
    if isinstance(first, Mapping):
        return {key: join([output[key] for output in outputs]) for key in first}
    if isinstance(first, list) and [len(each) for each in outputs] == list(sizes):
        return list(itertools.chain(*outputs))
    if isinstance(first, list | tuple):
        fields = [join(each) for each in zip(*outputs, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    return first
