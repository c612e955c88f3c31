"""The pipeline strategy."""

import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.utils import InputError, map_tensors, to_device
from engine.utils.devices import defer_device_placement
from engine.utils.machines import world_sizes
from engine.utils.tensors import tensors_in

from ..buffers import shared_buffers
from ..calling import LossWeight
from ..objective import Losses, Objective
from ..optimizer_state import export_state, import_state, refuse_lbfgs
from ..recomputing import RecomputedInRuns
from ..shards import all_reduce_norms, as_shard
from ..strategy import StepPrecision, Strategy
from ..unused import average_gradient, used_on_any_rank
from ..weighting import WeightedLosses, Weighting
from ..wrappers import unwrap_model
from .balance import Trace, balance, trace, weight_bytes
from .groups import PipelineGroups, tensor_specs
from .partition import layers_of, place_stage
from .schedule import Schedule

logger = logging.getLogger(__name__)


class PipelineStrategy(Strategy):
    """Each rank runs some of the layers. More ranks than stages form replicas of the pipeline.

    Every rank keeps the whole module tree, with the other stages' tensors on `meta`. So names,
    attributes and the optimizer's list of parameters are those of a single process.

    Args:
        stages: 0 for one on each rank.
        chunks: the number of chunks into which a pipeline splits each micro-batch.
        schedule: `1f1b` or `gpipe`.
        sizes: the number of layers in each stage; by default they are balanced by memory.
    """

    name = "pipeline"
    sharded = True
    runs_whole_model = False
    serves_objectives = False

    def __init__(
        self, stages: int = 0, chunks: int = 4, schedule: str = "1f1b", sizes: Sequence[int] = ()
    ) -> None:
        self.stages = stages or len(sizes) or comm.get_world_size()
        self.stage = comm.get_rank() % self.stages
        self.sizes = list(sizes)
        # The numbers of ranks that these stages must suit. One rank runs no pipeline.
        self._worlds = [n for n in world_sizes() if n > 1] if stages or sizes else [self.stages]
        self._chunks, self._kind = chunks, schedule
        self._traces: dict[Any, Trace | None] = {}
        self._schedule: tuple[Any, Schedule] | None = None
        self._loss_fn: Callable[[Any, Any], Any] | None = None  # the trainer's
        self._check_settings()

    def _check_settings(self) -> None:
        if world := max((n for n in self._worlds if n % self.stages), default=0):
            has = "has" if world == comm.get_world_size() else "may, with --min-machines, have"
            raise InputError(
                f"A pipeline of {self.stages} stages needs a multiple of {self.stages} ranks, and "
                f"the job {has} {world}. Change --num-gpus or PARALLEL.PIPELINE.STAGES."
            )
        if self._kind == "1f1b" and self._chunks < self.stages:
            raise InputError(
                f"PARALLEL.PIPELINE.CHUNKS is {self._chunks}, and 1f1b needs one for each of the "
                f"{self.stages} stages. Use {self.stages} or more."
            )
        if self._chunks < self.stages and torch.__version__ < "2.11":
            raise InputError(
                f"PARALLEL.PIPELINE.CHUNKS is {self._chunks}. With fewer chunks than stages, gpipe "
                f"needs torch 2.11, and this is {torch.__version__}. Use {self.stages} or more."
            )

    # Setting up

    def building(self) -> AbstractContextManager[Any]:
        return defer_device_placement()

    def materialise(self, model: nn.Module) -> None:
        """Do nothing: `spread` initializes one layer at a time."""

    def spread(self, model: nn.Module) -> nn.Module:
        model = unwrap_model(model)
        self._model: Any = weakref.proxy(model)
        self._layers = layers_of(model, self.stages)
        self._unregistered = set(nn.ModuleList(self._layers).modules()) - set(model.modules())
        self.sizes = self.sizes or self._balance()
        fits = len(self.sizes) == self.stages and sum(self.sizes) == len(self._layers)
        if not fits or min(self.sizes) < 1:
            raise InputError(
                f"PARALLEL.PIPELINE.BALANCE is {self.sizes}. It needs {self.stages} positive "
                f"numbers, one for each stage, that add up to the {len(self._layers)} layers."
            )
        logger.info("The pipeline's stages have %s layers.", ", ".join(map(str, self.sizes)))
        bounds = [0, *itertools.accumulate(self.sizes)]
        self._span = range(bounds[self.stage], bounds[self.stage + 1])
        self._groups = PipelineGroups(self.stages, self.device)
        by_stage = [self._layers[start:stop] for start, stop in itertools.pairwise(bounds)]
        self._stages_by_parameter = place_stage(model, by_stage, self._groups)
        is_tied = any(len(stages) > 1 for stages in self._stages_by_parameter.values())
        self._has_copies = self._groups.replicas > 1 or any(comm.all_gather(is_tied))
        model.register_forward_pre_hook(_refuse_call)
        return model

    def _balance(self) -> list[int]:
        batch = self.example_batch() if self.example_batch else None
        traced = None if batch is None else self._trace(_input_and_target(batch)[0])
        if traced is None:
            logger.info("Balancing the stages by their weights alone.")
        held = [
            self.stages - stage if self._kind == "1f1b" else self._chunks
            for stage in range(self.stages)
        ]
        activations = traced.saved_bytes if traced else [0] * len(self._layers)
        return balance([weight_bytes(layer) for layer in self._layers], activations, held)

    def _trace(self, share: Any) -> Trace | None:
        """Return the trace of one chunk, given one rank's share of the inputs."""
        if not (tensors := tensors_in(share)):
            raise InputError("Under pipeline a batch's input must be, or hold, batched tensors.")
        size = len(tensors[0]) * self.stages
        sizes = [size * comm.get_world_size() // world for world in self._worlds]
        if unfit := [each for each in sizes if each % self._chunks]:
            fitting = [n for n in range(self.stages, size + 1) if math.gcd(*sizes) % n == 0]
            raise InputError(
                f"A pipeline's micro-batch of {unfit[0]} samples cannot be cut into {self._chunks} "
                f"equal chunks. Set PARALLEL.PIPELINE.CHUNKS to one of {fitting[:8]}, or change "
                "SOLVER.IMS_PER_BATCH."
            )
        key = (*tensor_specs(share), *(p.requires_grad for p in self._model.parameters()))
        if key not in self._traces:
            self._traces = {key: trace(self._layers, share, size // self._chunks)}
        return self._traces[key]

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        refuse_lbfgs(optimizer, self.name)
        return optimizer

    def activation_advice(self) -> list[str]:
        return [
            "More PARALLEL.PIPELINE.CHUNKS, with SCHEDULE 1f1b, hold fewer activations at once."
        ]

    def state_advice(self) -> list[str]:
        return ["More stages would each hold less of the model."]

    # The step

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        groups, parts = self._groups, []
        # The trainer takes the device from the weights, and a stage may have none.
        micro_batches = to_device(micro_batches, self.device)
        groups.require_same_shapes(micro_batches)
        self._sync_training_mode()
        self._loss_fn = getattr(objective.loss, "loss_fn", None)
        count, weighting = len(micro_batches) * self._chunks, None
        if weigh := objective.loss_weight:
            weights = [each for batch in micro_batches for each in self._weights(batch, weigh)]
            weighting = Weighting(weights, self.device, groups.replicas)
        factors = (
            weighting.factors if weighting else torch.full([count], 1 / count, device=self.device)
        )
        for batch, own_factors in zip(micro_batches, factors.split(self._chunks), strict=True):
            inputs, target = _input_and_target(batch)
            schedule = self._schedule_for(inputs, precision)
            joined = groups.gather_batch(inputs, 0), groups.gather_batch(target, groups.stages - 1)
            parts += schedule.run(*joined, own_factors)
        self._reduce_gradients()
        if precision.scaler:
            self._sync_overflow(precision)
        if not weighting:
            return groups.broadcast_losses(_mean_of_chunks(parts, factors, self._chunks))
        # The other stages have a weight of 0, so that the pipeline counts once in the logged mean.
        means = weighting.mean(parts if groups.is_last else [{}] * count)
        return WeightedLosses(groups.broadcast_losses(means), means.weight)

    def _weights(self, share: Any, weigh: LossWeight) -> list[Any]:
        """Return each chunk's weight on the last stage, which has the loss, and 0 on the others."""
        if (batch := self._groups.gather_batch(share, self.stages - 1)) is None:
            return [0] * self._chunks

        def chunk(index: int) -> Any:
            return map_tensors(lambda tensor: tensor.tensor_split(self._chunks)[index], batch)

        return [weigh(chunk(index)) for index in range(self._chunks)]

    def _schedule_for(self, share: Any, precision: StepPrecision) -> Schedule:
        """Return the schedule, which is rebuilt if the shapes or the trained layers change."""
        key = (tensor_specs(share), precision, [p.requires_grad for p in self._model.parameters()])
        if self._schedule is None or self._schedule[0] != key:
            model, loss_fn = self._model, self._loss_fn
            schedule = Schedule(
                *(self._kind, self._chunks, self._groups, self._layers, self._span),
                lambda output, target: (loss_fn or model.pipeline_loss)(output, target),
                precision,
                self._trace(share),
                recompute=any(isinstance(m, RecomputedInRuns) for m in model.modules()),
            )
            self._schedule = key, schedule
        return self._schedule[1]

    def _sync_training_mode(self) -> None:
        """Set the mode of layers that `pipeline_layers` created, which `model.eval()` misses."""
        for layer in self._unregistered:
            layer.training = self._model.training

    def _reduce_gradients(self) -> None:
        """Average over the replicas, and add up over the stages that share a tied weight."""
        groups, held = self._groups, self._stages_by_parameter
        if not self._has_copies:
            return
        shared = [p for p in held if p.requires_grad and groups.replicas * len(held[p]) > 1]
        parameters = list(self._model.parameters())
        flags = [parameter.grad is not None for parameter in parameters]
        used = set(
            itertools.compress(
                parameters, used_on_any_rank(flags, any(p.grad is None for p in shared))
            )
        )
        pending = [
            average_gradient(p, groups.replicas, groups.group_of(held[p]))
            for p in shared
            if p in used
        ]
        for work in pending:
            work.wait()

    def _sync_overflow(self, precision: StepPrecision) -> None:
        """Make every stage's scaler skip the step if any stage's gradients have overflowed."""
        gradients = [p.grad for p in self._stages_by_parameter if p.grad is not None]
        if not gradients:
            raise InputError(
                f"Stage {self.stage} trains nothing, so it cannot follow float16's loss scale. Use "
                "SOLVER.AMP.DTYPE bfloat16, or another PARALLEL.PIPELINE.BALANCE."
            )
        # Scaling also starts the scaler on the stages that never see a loss.
        zero_or_nan = precision.scale(self.total_norm(gradients, math.inf) * 0)
        first = next((each for each in gradients if each.numel()), gradients[0])
        first.mul_(zero_or_nan + 1)

    def total_norm(self, tensors: Sequence[torch.Tensor], p: float) -> torch.Tensor:
        counted_earlier = {
            id(w.grad) for w, stages in self._stages_by_parameter.items() if stages[0] < self.stage
        }
        own = [tensor for tensor in tensors if id(tensor) not in counted_earlier]
        norm = super().total_norm(own, p).to(self.device, torch.float32)
        return all_reduce_norms(norm, p, self._groups.group)

    # Evaluation

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        return shared_buffers(model, self.stage, self._groups.group_of([self.stage]))

    def infer(
        self, model: Callable[[Any], Any], batches: Iterable[Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Send batches from stage to stage directly, since torch's schedules need equal chunks."""
        groups, last = self._groups, self.stages - 1
        layers = nn.Sequential(*self._layers[self._span.start : self._span.stop])
        self._sync_training_mode()
        for batch in itertools.chain(batches, itertools.repeat(None)):
            busy = comm.all_gather(batch is not None)
            if not any(busy):
                return
            batch = to_device(batch, self.device)
            inputs, target = (None, None) if batch is None else _input_and_target(batch)
            owners = [stage for stage, rank in enumerate(groups.ranks) if busy[rank]]
            values = {owner: groups.transfer(inputs, owner, 0) for owner in owners}
            for owner, stage in itertools.product(owners, range(self.stages)):
                if stage:
                    values[owner] = groups.transfer(values[owner], stage - 1, stage)
                if stage == self.stage:
                    values[owner] = layers(values[owner])
            for owner in owners if self._model.training else ():
                joined = groups.transfer(target, owner, last)
                if groups.is_last:
                    loss_fn = self._loss_fn or self._model.pipeline_loss
                    values[owner] = loss_fn(values[owner], joined)
            outputs = {owner: groups.transfer(values.pop(owner), last, owner) for owner in owners}
            if batch is not None:
                yield batch, outputs[self.stage]

    # State

    def export(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: as_shard(value)
            for name, value in state.items()
            if not getattr(value, "is_meta", False)
        }

    def _device_for_buffers(self, module: nn.Module, model: nn.Module) -> torch.device:
        own = nn.ModuleList(self._layers[self._span.start : self._span.stop]).modules()
        is_outside = module not in set(nn.ModuleList(self._layers).modules())
        is_held = self._groups.is_last if is_outside else module in set(own)
        return self.device if is_held else torch.device("meta")

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return export_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        import_state(optimizer, state)


def _mean_of_chunks(parts: Sequence[Losses], factors: torch.Tensor, chunks: int) -> Losses:
    """Sum each micro-batch's chunks first. Another order would change version 0.1's logged bits."""
    means, absent = {}, factors.new_zeros(())
    for name in dict.fromkeys(itertools.chain(*parts)):
        terms = torch.stack([part.get(name, absent) for part in parts]) * factors
        means[name] = torch.stack([own.sum() for own in terms.split(chunks)]).sum()
    return means


def _input_and_target(batch: Any) -> tuple[Any, Any]:
    """Unpack `batch`. Raise unless it is a pair."""
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        size = f" of {len(batch)}" if isinstance(batch, list | tuple | dict) else ""
        raise InputError(
            f"Under pipeline a batch must be an (input, target) pair, not a {type(batch).__name__}"
            f"{size}. Each of the two may be a tensor, or a tuple or dict of tensors."
        )
    return batch[0], batch[1]


def _refuse_call(model: nn.Module, inputs: Any) -> None:
    raise InputError(
        f"Under pipeline no rank can call {type(model).__name__} by itself. On every rank, use "
        "inference_on_dataset or strategy_of(model).infer(model, batches)."
    )
