"""NCCL, over gloo. It refuses host tensors, and an all-reduce returns before it has finished."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work, _create_work_from_future
from torch.distributed import distributed_c10d as c10d

from .gpu import GPUS, gpu_of
from .placement import HOST, is_gpu, place_of, tensors_in

_new_group = c10d._new_process_group_helper
_device_for_objects = c10d._get_object_coll_device
_backends = {}  # what each group was asked to be, by its name
_POINT_TO_POINT = (torch.ops.c10d.send.default, torch.ops.c10d.recv_.default)


def new_group(size, rank, ranks, backend, *args, **kwargs):
    group, store = _new_group(size, rank, ranks, backend.replace("nccl", "gloo"), *args, **kwargs)
    if store is not None:  # this rank is a member
        c10d._world.pg_map[group] = (backend, store)
        _backends[group.group_name] = backend
    return group, store


def device_for_objects(group=None):
    return gpu_of().device if dist.get_backend(group) == "nccl" else _device_for_objects(group)


def run_collective(op, args, kwargs):
    boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
    backend = _backends.get(dist.ProcessGroup.unbox(boxed).group_name, "")
    places = {place_of(tensor) for tensor in tensors_in(args)}
    gpu = next(filter(is_gpu, places), None)
    if backend == "nccl" and HOST in places:
        raise RuntimeError("No backend type associated with device type cpu")
    if gpu and "nccl" not in backend and op in _POINT_TO_POINT:
        raise RuntimeError("Gloo cannot send or receive CUDA tensors.")
    for each in GPUS:
        each.finish_collectives()
    result = op(*args, **kwargs)
    if not (gpu and "nccl" in backend and op is torch.ops.c10d.allreduce_.default):
        return result
    # The host goes on, and blocks at whichever operator comes next.
    tensors, work = result
    gpu.collectives.append(Work.unbox(work))
    queued = torch.futures.Future()
    queued.set_result(tensors)
    return tensors, _create_work_from_future(queued).boxed()


def install():
    c10d._new_process_group_helper = new_group
    c10d._get_object_coll_device = device_for_objects
