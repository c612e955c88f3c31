"""What Python sees of a tensor on a simulated GPU: its device, transfers, pinning and autocast."""

from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .gpu import gpu_of
from .operators import Operators, placing
from .placement import HOST, UNDECIDED, is_gpu, place_named, place_of, put, storage_of, tensors_in

_Base = torch._C.TensorBase
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_group_on_host = torch._C._group_tensors_by_device_and_dtype
_make_wrapper_subclass = Tensor._make_wrapper_subclass
_run_backward = torch.autograd._engine_run_backward


class Functions(TorchFunctionMode):
    """Tells `Operators` what only the Python call knows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        from_cpp = isinstance(function, torch._ops.OpOverload)  # on its way to `Operators`
        if from_cpp or function.__name__ in ("__get__", "__set__", "device", "_parse_to"):
            return function(*args, **kwargs)
        gpu = next(filter(is_gpu, map(place_of, tensors_in([*args, *kwargs.values()]))), None)
        requested = None if kwargs.get("device") is None else place_named(kwargs["device"])
        if requested:
            kwargs = kwargs | {"device": "cpu"}
            if function in _FROM_DATA or function is Tensor.new_tensor:
                return _from_data(function, args, kwargs, requested)
        if gpu and function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            raise TypeError(f"can't convert {gpu.device} device type tensor to numpy.")
        if gpu and function is Tensor.tolist:
            gpu.wait()
        with placing(requested, UNDECIDED if gpu else HOST), _autocast() if gpu else nullcontext():
            result = function(*args, **kwargs)
        if gpu and not requested:
            for tensor in tensors_in([result]):
                fresh = function in (Tensor.__deepcopy__, Tensor.new_tensor)
                if place_of(tensor) is (HOST if fresh else UNDECIDED):
                    put(storage_of(tensor), gpu)
        return result


def _from_data(function, args, kwargs, place):
    requires_grad = kwargs.pop("requires_grad", False)
    tensor = function(*args, **kwargs).to(getattr(place, "device", place))
    return tensor.requires_grad_() if requires_grad else tensor


@contextmanager
def _autocast():
    """CUDA's autocast settings, applied by the CPU's autocast, which has its own operator lists."""
    outer = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cuda"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", outer[0])
        torch.set_autocast_dtype("cpu", outer[1])


def device(tensor):
    place = place_of(tensor)
    with torch._C.DisableTorchFunction():
        return place.device if is_gpu(place) else _Base.device.__get__(tensor)


def _to_on_host(*args, **kwargs):
    with torch._C.DisableTorchFunction():  # a mode would be handed `to` below, and call it again
        return _Base.to(*args, **kwargs)


def to(tensor, *args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], str | int | torch.device):
        named, args = args[0], args[1:]
    else:
        named = kwargs.pop("device", None)
    if named is None:
        return _to_on_host(tensor, *args, **kwargs)
    source, target = tensor.device, place_named(named)
    if target is None or source == getattr(target, "device", torch.device("cpu")):
        return _to_on_host(tensor, "cpu" if target else named, *args, **kwargs)
    with placing(target):
        moved = _to_on_host(tensor, "cpu", *args, **kwargs | {"copy": True})
    if moved.grad_fn:
        moved.grad_fn.register_hook(lambda gradients, _: (gradients[0].to(source),))
    return moved


def cuda(tensor, device=None, non_blocking=False):
    return tensor.to(gpu_of(device).device, non_blocking=non_blocking)


def pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor; only dense CPU tensors can be pinned")
    if tensor.is_pinned():
        return tensor
    gpu_of().open_context()
    pinned = tensor.clone()
    storage_of(pinned).pinned = True
    return pinned


def record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' on the 'CPU' backend.")


def group_by_device_and_dtype(lists, with_indices=False):
    """Optimizers and gradient norms group their tensors in C++, which sees only the CPU."""
    grouped = {}
    for device in dict.fromkeys(tensor.device for tensor in lists[0]):
        chosen = [index for index, tensor in enumerate(lists[0]) if tensor.device == device]
        own = [[tensors[index] for index in chosen] if tensors else [] for tensors in lists]
        for (_, dtype), (tensors, indices) in _group_on_host(own, with_indices).items():
            grouped[device, dtype] = tensors, [chosen[index] for index in indices]
    return grouped


def run_backward(*args, **kwargs):
    """`Functions` is off while it handles `backward`, but hooks and recomputation need it."""
    with Functions():
        return _run_backward(*args, **kwargs)


def make_wrapper_subclass(*args, **kwargs):
    """The result of an asynchronous collective takes its device from the tensor that it wraps."""
    if torch.device(kwargs.get("device") or "cpu").type == "cuda":
        kwargs["device"] = "cpu"
    return _make_wrapper_subclass(*args, **kwargs)


def _location_tag(storage):
    place = getattr(storage, "place", HOST)
    return str(place.device) if is_gpu(place) else None


def _restore_location(storage, location):
    if not location.startswith("cuda"):
        return None
    restored = storage.clone()
    put(restored, gpu_of(location))
    return restored


def install():
    Tensor.device = property(device)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to, Tensor.cuda, Tensor.cpu = to, cuda, lambda tensor: tensor.to("cpu")
    Tensor.pin_memory, Tensor.record_stream = pin_memory, record_stream
    Tensor.is_pinned = lambda tensor: hasattr(storage_of(tensor), "pinned")
    Tensor._make_wrapper_subclass = staticmethod(make_wrapper_subclass)
    torch._C._group_tensors_by_device_and_dtype = group_by_device_and_dtype
    torch.autograd._engine_run_backward = run_backward
    torch.serialization.register_package(0, _location_tag, _restore_location)
    Operators().__enter__()
    Functions().__enter__()
