"""`torch.cuda` and `torch.accelerator`, answered from the simulated GPUs."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from .gpu import GPUS, gpu_of, process, thread

_CYCLES_PER_SECOND = 1e9
_SEED_OFFSET = 0x5EED  # a GPU's numbers differ from the CPU's under the same seed
_HostGenerator = torch.Generator


class Stream:
    """All streams of a GPU share one queue, so a missing wait between two of them goes unseen."""

    def __init__(self, device=None, priority=0):
        self.gpu = gpu_of(device)
        self.gpu.open_context()
        self.device = self.gpu.device

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        self.gpu.wait()


class Event:
    def __init__(self, enable_timing=False):
        self._enable_timing = enable_timing

    def record(self, stream=None):
        self._gpu = (stream or Stream()).gpu
        self._time = max(time.perf_counter(), self._gpu.busy_until)

    def wait(self, stream=None):
        pass

    def query(self):
        return time.perf_counter() >= self._time

    def synchronize(self):
        self._gpu.wait(until=self._time)

    def elapsed_time(self, end):
        if not (self._enable_timing and end._enable_timing and self.query() and end.query()):
            raise RuntimeError("Both events must be timed and completed to give an elapsed time.")
        return 1000 * (end._time - self._time)


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)

    def __call__(cls, device="cpu"):
        return _HostGenerator()


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """A CPU generator, whichever device is asked for."""


def set_device(device):
    thread.current = gpu_of(device).index
    gpu_of().open_context()


def current_device():
    torch.cuda._initialized = True
    return thread.current


def exchange_device(index):
    """What `torch.cuda.device` enters and leaves with."""
    if index < 0:
        return index
    previous, thread.current = thread.current, gpu_of(index).index
    return previous


def sleep(cycles):
    gpu = gpu_of()
    gpu.busy_until = max(gpu.busy_until, time.perf_counter()) + cycles / _CYCLES_PER_SECOND


def seed(gpus, value):
    for gpu in gpus:
        gpu.generator.manual_seed(value ^ _SEED_OFFSET)


def reset_peak_memory_stats(device=None):
    gpu = gpu_of(device)
    gpu.peak = gpu.allocated


def properties(device=None):
    gpu_of(device)
    return SimpleNamespace(name="simulated GPU", total_memory=80 * 2**30, major=9, minor=0)


def install():
    shared = {
        "is_available": lambda: bool(GPUS),
        "device_count": lambda: len(GPUS),
        "current_stream": Stream,
        "synchronize": lambda device=None: Stream(device).synchronize(),
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": current_device,
        "set_device_index": set_device,
    }
    cuda = {
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: nullcontext(),
        "_lazy_init": current_device,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "_sleep": sleep,
        "current_device": current_device,
        "set_device": set_device,
        "get_device_properties": properties,
        "is_current_stream_capturing": lambda: False,
        "set_sync_debug_mode": lambda mode: setattr(process, "sync_debug_mode", mode),
        "manual_seed": lambda value: seed([gpu_of()], value),
        "manual_seed_all": lambda value: seed(GPUS, value),
        "get_rng_state": lambda device=None: gpu_of(device).generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu_of(device).generator.set_state(state),
        "memory_allocated": lambda device=None: gpu_of(device).allocated,
        "memory_reserved": lambda device=None: gpu_of(device).peak,
        "max_memory_allocated": lambda device=None: gpu_of(device).peak,
        "max_memory_reserved": lambda device=None: gpu_of(device).peak,
        "memory_summary": lambda device=None: f"{gpu_of(device).allocated} bytes are allocated.",
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "empty_cache": lambda: None,
    }
    vars(torch.cuda).update(shared | cuda)
    vars(torch.accelerator).update(shared | accelerator)
    torch._C._cuda_hasPrimaryContext = lambda index: gpu_of(index).has_context
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    torch.Generator = Generator
    os.register_at_fork(
        after_in_child=lambda: setattr(process, "forked_after_init", torch.cuda._initialized)
    )
