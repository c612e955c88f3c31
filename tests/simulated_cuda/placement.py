"""Where a tensor is. To torch's C++ each one is on the CPU; its storage carries the GPU."""

import torch

from .gpu import Allocation, gpu_of

HOST = "cpu"
# Torch's C++ code asks for a new tensor "where that one is", which reaches us as a CPU tensor. Such
# a tensor, as in a backward formula or DDP's buckets, joins the first GPU tensor that it meets.
UNDECIDED = "undecided"


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's
        tensor = getattr(tensor, "elem", tensor)  # an asynchronous collective's
        if torch.nn.parameter.is_lazy(tensor):
            tensor = tensor.data
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def place_of(tensor):
    """A `GPU`, `HOST` or `UNDECIDED`."""
    return getattr(storage_of(tensor), "place", HOST)


def is_gpu(place):
    return not isinstance(place, str)


def put(storage, place):
    storage.place = place
    if is_gpu(place):
        place.open_context()
        storage.allocation = Allocation(place, storage.nbytes())


def place_named(device):
    """The place that a `device` argument means; None for one such as `meta`."""
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return gpu_of(device) if kind == "cuda" else HOST if kind == "cpu" else None


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
