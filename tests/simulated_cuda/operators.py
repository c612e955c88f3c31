"""CUDA's rules for operators: one device for all inputs, its own generator, and when they wait."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import nccl
from .gpu import GPUS
from .placement import HOST, UNDECIDED, is_gpu, place_named, place_of, put, storage_of, tensors_in

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_TAKE_HOST_TENSORS = {aten._pack_padded_sequence, aten._foreach_copy_, *_COPIES, *_INDEXING}
_READ_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _Call(threading.local):
    """What the running Python call says about new tensors."""

    requested = None  # the place in its `device` argument
    default = UNDECIDED


call = _Call()


@contextmanager
def placing(requested, default=UNDECIDED):
    outer = call.requested, call.default
    call.requested, call.default = requested, default
    try:
        yield
    finally:
        call.requested, call.default = outer


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back as operators on its local tensor
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if op.namespace == "c10d":
                return nccl.run_collective(op, args, kwargs)
            for gpu in GPUS:
                gpu.finish_collectives()
            if getattr(op, "overloadpacket", aten.set_) is aten.set_:
                return op(*args, **kwargs)
            return _run(op, args, kwargs)


def _run(op, args, kwargs):
    inputs = tensors_in([*args, *kwargs.values()])
    requested = call.requested
    if (device := kwargs.get("device")) is not None and device.type == "cuda":
        requested, kwargs = place_named(device), kwargs | {"device": torch.device("cpu")}
    source = _common_place(op, inputs) if inputs else call.default
    target = requested or source
    if is_gpu(source):
        for tensor in inputs:
            if place_of(tensor) is UNDECIDED:
                put(storage_of(tensor), source)
    _wait_if_needed(op, args, kwargs, source, target)

    draws = is_gpu(target) and torch.Tag.nondeterministic_seeded in op.tags
    with target.drawing() if draws else nullcontext():
        result = op(*args, **kwargs)

    outputs = tensors_in([result])
    if op.overloadpacket is aten._pack_padded_sequence:
        outputs.pop()  # the batch sizes stay on the host
    if target is not HOST:
        known = {id(storage_of(tensor)) for tensor in inputs}
        for storage in map(storage_of, outputs):
            if id(storage) not in known and storage.device.type == "cpu":
                known.add(id(storage))
                put(storage, target)
    return result


def _common_place(op, inputs):
    """Where `op` runs. A host scalar may join tensors of any device, unless it is written."""
    written = inputs[0] if op._schema.is_mutable else None
    places = [(place_of(tensor), tensor.ndim or tensor is written) for tensor in inputs]
    binding = [p for p, counts in places if is_gpu(p) or (p is HOST and counts)]
    if len(set(binding)) > 1 and op.overloadpacket not in _TAKE_HOST_TENSORS:
        names = sorted({str(getattr(place, "device", place)) for place in binding})
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {' and '.join(names)}"
        )
    if op.overloadpacket in _INDEXING and binding[:1] == [HOST] and any(map(is_gpu, binding)):
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    if binding:
        return binding[0]
    return UNDECIDED if any(place is UNDECIDED for place, _ in places) else HOST


def _wait_if_needed(op, args, kwargs, source, target):
    packet = op.overloadpacket
    if packet in _COPIES:
        ends = (place_of(args[0]), place_of(args[1])) if packet is aten.copy_ else (source, target)
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        if HOST in ends and not non_blocking:
            for gpu in filter(is_gpu, ends):
                gpu.wait()
    elif is_gpu(source):
        if packet in _INDEXING:
            indices = tensors_in(args[1])
            waits = any(each.dtype == torch.bool or place_of(each) is HOST for each in indices)
        else:
            waits = any(tag in op.tags for tag in _READ_VALUES)
        if waits:
            source.wait()
