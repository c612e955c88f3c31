"""The forward and backward passes of one stage over the chunks of a micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from engine.utils import InputError, map_tensors, preserved_random_state
from engine.utils.tensors import tensors_in

from ..buffers import preserved_buffers
from ..objective import Losses, named_losses, total_of
from ..recomputing import RecomputedInRuns, may_work_in_place
from ..strategy import StepPrecision
from ..weighting import weighted
from ..wrappers import mix_in
from .balance import Trace
from .groups import PipelineGroups

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


class _StageModule(nn.Module):
    """A stage in the form that torch's schedules need: tensors in, and tensors or the loss out.

    Attributes:
        inputs: an example that gives the input's nesting. None leaves the tensors flat.
        outputs: an example that gives the output's dtypes. None leaves them unchanged.
        losses: the losses of each chunk so far.
        infers_shapes: the next pass is torch's shape inference, so its side effects are undone.
    """

    def __init__(
        self, layers: Sequence[nn.Module], loss: Callable[..., Any] | None, precision: StepPrecision
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.inputs: Any = None
        self.outputs: Any = None
        self.losses: list[Losses] = []
        self.infers_shapes = False
        self._undo_inference = ExitStack()
        self._loss, self._precision = loss, precision
        self._in_place = any(map(may_work_in_place, layers[0].modules()))

    def forward(self, *tensors: torch.Tensor, labels: Any = None, factor: Any = None) -> Any:
        if self.infers_shapes and self.inputs is None:  # torch 2.14 passes uninitialized memory
            for tensor in tensors:
                tensor.data.zero_()
        self._isolate_shape_inference()
        # A stage's input is a leaf of its graph, and autograd forbids changing a leaf in place.
        given = iter([t.clone() if self._in_place and t.requires_grad else t for t in tensors])
        nesting = self.inputs
        if nesting is None:
            nesting = tensors if len(tensors) > 1 else tensors[0]
        with self._precision.autocast():
            output = self.layers(map_tensors(lambda _: next(given), nesting))
            if self._loss is None:
                return self._cast_outputs(output)
            losses = named_losses(self._loss(output, labels))
        losses = {name: loss.reshape(()).float() for name, loss in losses.items()}
        self.losses.append({name: loss.detach().to(factor.device) for name, loss in losses.items()})
        return self._precision.scale(weighted(total_of(losses), factor.reshape(())))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Hide them from torch 2.14, which restores them too, but fails if one is resized."""
        return iter(())

    def _isolate_shape_inference(self) -> None:
        """Undo shape inference at the next pass, after its backward."""
        self._undo_inference.close()
        if self.infers_shapes:
            self.infers_shapes = False
            self._undo_inference.enter_context(preserved_buffers(self))
            self._undo_inference.enter_context(preserved_random_state())

    def _cast_outputs(self, output: Any) -> tuple[torch.Tensor, ...]:
        """Cast to the dtypes that the next stage expects, traced on meta without autocast."""
        likes = tensors_in(output if self.outputs is None else self.outputs)
        pairs = zip(tensors_in(output), likes, strict=True)
        return tuple(tensor.to(like.dtype).contiguous() for tensor, like in pairs)


class Schedule:
    """One of torch's schedules, for micro-batches of one shape.

    Args:
        span: the indices in `layers` of this stage's layers.
        traced: the shapes between the layers. Without it, torch infers them in an extra pass.
        recompute: checkpoint the activations of these layers, whose own container never runs.
    """

    def __init__(
        self,
        kind: str,
        chunks: int,
        groups: PipelineGroups,
        layers: Sequence[nn.Module],
        span: range,
        loss: Callable[..., Any],
        precision: StepPrecision,
        traced: Trace | None,
        recompute: bool = False,
    ) -> None:
        self._groups, self._chunks = groups, chunks
        own = layers[span.start : span.stop]
        self._module = module = _StageModule(own, loss if groups.is_last else None, precision)
        if recompute:
            mix_in(module.layers, RecomputedInRuns)
        shapes: dict[str, Any] = {}
        if traced:
            total = torch.empty((), device="meta", requires_grad=True)
            module.inputs = traced.activations[span.start]
            module.outputs = total if groups.is_last else traced.activations[span.stop]
            shapes = {"input_args": _dense(module.inputs), "output_args": _dense(module.outputs)}
        elif groups.stages > 1 and dist.get_backend() == "fake":  # as when memory is predicted
            raise InputError(
                "The model's layers do not run on meta, so one stage alone cannot know the shapes "
                "that it receives. Measure the pipeline instead, with --num-gpus."
            )
        module.infers_shapes = not traced
        stage = PipelineStage(
            module, groups.stage, groups.stages, groups.device, group=groups.group, **shapes
        )
        # torch's own scaling would divide the gradients of earlier micro-batches again.
        self._schedule = SCHEDULES[kind](stage, chunks, lambda total, _: total, scale_grads=False)

    def run(self, inputs: Any, target: Any, factors: torch.Tensor) -> list[Losses]:
        """Add the gradients of each chunk's loss times its factor. The last stage gets losses."""
        groups, module = self._groups, self._module
        module.losses = []
        if groups.is_first:
            module.inputs = map_tensors(lambda _: torch.empty(0), inputs)
        # The target goes to the stage as an argument, where it may have any nesting.
        extra = {"labels": target, "factor": factors} if groups.is_last else {}
        try:
            self._schedule.step(
                *tensors_in(inputs), target=torch.empty(self._chunks), return_outputs=False, **extra
            )
        except RuntimeError as error:
            if isinstance(error.__cause__, InputError | torch.OutOfMemoryError):
                raise error.__cause__ from None
            if "can require gradients" in str(error):
                raise InputError(
                    f"Stage {groups.stage} receives integers or booleans, which torch "
                    f"{torch.__version__} cannot pass between stages. Upgrade to torch 2.13, or "
                    "split elsewhere with PARALLEL.PIPELINE.BALANCE."
                ) from error
            raise
        return module.losses[-self._chunks :]  # without that of shape inference


def _dense(data: Any) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in tensors_in(data))
