"""The forward and backward passes of one stage over the chunks of a micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from engine.utils import InputError, map_tensors, preserved_random_state
from engine.utils.tensors import tensors_in

from ..buffers import preserved_buffers
from ..objective import Losses, named_losses
from ..recomputing import RecomputedInRuns, may_work_in_place
from ..strategy import StepPrecision
from ..wrappers import mix_in
from .balance import Trace
from .grid import Grid

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


class _Passes(nn.Module):
    """A stage as torch's schedules want it: tensors in and tensors out, or out comes the loss.

    Attributes:
        inputs: an example of the input, for its nesting; None takes the tensors as they come.
        outputs: an example of the output, for its types; None sends them as they are.
        losses: those of each chunk so far.
        trial_comes: the next pass only serves to find the shapes, and must leave no trace.
    """

    def __init__(
        self, layers: Sequence[nn.Module], loss: Callable[..., Any] | None, precision: StepPrecision
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.inputs: Any = None
        self.outputs: Any = None
        self.losses: list[Losses] = []
        self.weight = 1.0
        self.trial_comes = False
        self._undo_trial = ExitStack()
        self._loss, self._precision = loss, precision
        self._in_place = any(map(may_work_in_place, layers[0].modules()))

    def forward(self, *tensors: torch.Tensor, labels: Any = None) -> Any:
        self._isolate_trial()
        # What a stage receives is a leaf of its graph, which autograd will not see overwritten.
        given = iter([t.clone() if self._in_place and t.requires_grad else t for t in tensors])
        nesting = self.inputs
        if nesting is None:
            nesting = tensors if len(tensors) > 1 else tensors[0]
        with self._precision.autocast():
            output = self.layers(map_tensors(lambda _: next(given), nesting))
            if self._loss is None:
                return self._outgoing(output)
            losses = named_losses(self._loss(output, labels))
        losses = {name: loss.reshape(()).float() * self.weight for name, loss in losses.items()}
        self.losses.append({name: loss.detach() for name, loss in losses.items()})
        return self._precision.scale(torch.stack(list(losses.values())).sum())

    def _isolate_trial(self) -> None:
        """Undo a trial at the next pass, once its backward is over. torch 2.14 does so itself."""
        self._undo_trial.close()
        if self.trial_comes:
            self.trial_comes = False
            self._undo_trial.enter_context(preserved_buffers(self))
            self._undo_trial.enter_context(preserved_random_state())

    def _outgoing(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Autocast does not act on meta, so the next stage expects the types without it."""
        likes = tensors_in(output if self.outputs is None else self.outputs)
        pairs = zip(tensors_in(output), likes, strict=True)
        return tuple(tensor.to(like.dtype).contiguous() for tensor, like in pairs)


class Schedule:
    """One of torch's schedules, for micro-batches of one shape.

    Args:
        span: the indices in `layers` of this stage's own.
        traced: the shapes between the layers. Without it, torch finds them in a trial pass.
        recompute: checkpoint the activations of these layers, whose own container never runs.
    """

    def __init__(
        self,
        kind: str,
        chunks: int,
        grid: Grid,
        layers: Sequence[nn.Module],
        span: range,
        loss: Callable[..., Any],
        precision: StepPrecision,
        traced: Trace | None,
        recompute: bool = False,
    ) -> None:
        self._grid, self._chunks = grid, chunks
        own = layers[span.start : span.stop]
        self._passes = passes = _Passes(own, loss if grid.is_last else None, precision)
        if recompute:
            mix_in(passes.layers, RecomputedInRuns)
        shapes: dict[str, Any] = {}
        if traced:
            total = torch.empty((), device="meta", requires_grad=True)
            passes.inputs = traced.flows[span.start]
            passes.outputs = total if grid.is_last else traced.flows[span.stop]
            shapes = {"input_args": _dense(passes.inputs), "output_args": _dense(passes.outputs)}
        elif grid.stages > 1 and dist.get_backend() == "fake":  # as when memory is predicted
            raise InputError(
                "The model's layers do not run on meta, so one stage alone cannot know the shapes "
                "that it receives. Measure the pipeline instead, with --num-gpus."
            )
        passes.trial_comes = not traced
        stage = PipelineStage(
            passes, grid.stage, grid.stages, grid.device, group=grid.group, **shapes
        )
        # torch's own scaling would divide the gradients of earlier micro-batches again.
        self._schedule = SCHEDULES[kind](stage, chunks, lambda total, _: total, scale_grads=False)

    def run(self, inputs: Any, target: Any, weight: float) -> Losses:
        """Add the gradients of `weight` times the mean loss, and return that on the last stage."""
        grid, passes = self._grid, self._passes
        passes.weight, passes.losses = weight / self._chunks, []
        if grid.is_first:
            passes.inputs = map_tensors(lambda _: torch.empty(0), inputs)
        # The target goes to the stage as an argument, where it may have any nesting.
        extra = {"labels": target} if grid.is_last else {}
        try:
            self._schedule.step(
                *tensors_in(inputs), target=torch.empty(self._chunks), return_outputs=False, **extra
            )
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError | torch.OutOfMemoryError):
                raise error.__cause__ from None
            if "can require gradients" in str(error):
                raise InputError(
                    f"Stage {grid.stage} receives integers or booleans, which torch "
                    f"{torch.__version__} cannot pass between stages. Upgrade to torch 2.13, or "
                    "split elsewhere with PARALLEL.PIPELINE.BALANCE."
                ) from error
            raise
        return add_up(passes.losses[-self._chunks :])  # a trial pass may come before the chunks


def add_up(parts: Sequence[Mapping[str, torch.Tensor]]) -> Losses:
    """The sum of each loss over `parts`."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {n: torch.stack([part[n] for part in parts if n in part]).sum() for n in names}


def _dense(flow: Any) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in tensors_in(flow))
