"""Analyzes memory after an out-of-memory error, without any tracking beforehand."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel.backward import run_backward

from .storages import module_names, storages_by_category, storages_of
from .torch_internals import flatten_tensors, saved_for_backward

# Only CUDA's caching allocator has an exception type. The others raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = (
    "DefaultCPUAllocator",
    "out of memory",
    "std::bad_alloc",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
)


@dataclass(frozen=True)
class PostMortem:
    """A device's memory at the moment of an error.

    Attributes:
        held: bytes by category. `other`, the rest of the allocated memory, is known only on CUDA.
        module: the innermost module that was running, if any.
    """

    held: dict[str, int]
    phase: str
    module: str


def allocator_error(error: BaseException) -> BaseException | None:
    """The out-of-memory error that is `error` or its cause; pipeline stages wrap their errors."""
    for each in (error.__cause__, error):
        if isinstance(each, torch.OutOfMemoryError | MemoryError) or (
            isinstance(each, RuntimeError) and any(m in str(each) for m in _OUT_OF_MEMORY_MESSAGES)
        ):
            return each
    return None


def post_mortem(
    error: BaseException, owners: Sequence[nn.Module | Optimizer], device: torch.device
) -> PostMortem:
    """Count what `owners` hold on `device`, and the activations in `error`'s stack frames."""
    errors = filter(None, (error, error.__cause__))
    frames = [frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__)]
    found = storages_by_category(owners) | {"activations": list(storages_of(_activations(frames)))}
    counted: set[int] = set()
    held = dict.fromkeys(found, 0)
    for category, storages in found.items():
        for storage, place in storages:
            if place == device and id(storage) not in counted:
                counted.add(id(storage))
                held[category] += storage.nbytes()
    if device.type == "cuda":
        held["other"] = max(torch.cuda.memory_allocated(device) - sum(held.values()), 0)

    selves = [frame.f_locals.get("self") for frame in frames]
    names = {k: v for o in owners if isinstance(o, nn.Module) for k, v in module_names(o).items()}
    running = [names[id(each)] for each in selves if id(each) in names]
    return PostMortem(held, _phase(frames, selves), running[-1] if running else "")


def _phase(frames: list[FrameType], selves: list[object]) -> str:
    starts = torch.autograd.backward.__code__, run_backward.__code__
    if any(frame.f_code in starts for frame in frames):
        return "backward"
    if any(isinstance(each, nn.Module) for each in selves):
        return "forward"
    return "optimizer" if any(isinstance(each, Optimizer) for each in selves) else "outside"


def _activations(frames: Iterable[FrameType]) -> Iterator[torch.Tensor]:
    """The frames' local tensors that have a `grad_fn`, and all that their graphs have saved."""
    variables = [value for frame in frames for value in frame.f_locals.values()]
    shallow = [v for v in variables if isinstance(v, torch.Tensor | tuple)]  # a list may be huge
    results = [tensor for tensor in flatten_tensors(*shallow) if tensor.grad_fn]
    yield from results
    pending = [tensor.grad_fn for tensor in results]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield from saved_for_backward(node)
            pending += [earlier for earlier, _ in node.next_functions]
