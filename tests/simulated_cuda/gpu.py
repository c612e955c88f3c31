"""The state of the simulated GPUs: contexts, generators, memory and queued work."""

import os
import threading
import time
import warnings
from contextlib import contextmanager

import torch

SYNC_MESSAGE = "called a synchronizing CUDA operation"  # as torch's sync debug mode words it
_BLOCK_BYTES = 512  # CUDA's caching allocator rounds up to this


class GPU:
    """One device. Its operators run at once; only sleeps and collectives finish later."""

    def __init__(self, index):
        self.index = index
        self.device = torch.device("cuda", index)
        self.has_context = False
        self.generator = torch.Generator()
        self.allocated = self.peak = 0
        self.busy_until = 0.0
        self.collectives = []

    def open_context(self):
        if process.forked_after_init:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        self.has_context = torch.cuda._initialized = True

    def finish_collectives(self):
        for work in list(self.collectives):
            work.wait()
        self.collectives.clear()

    def wait(self, until=None):
        """Block the host until the queued work is done, and report that in sync debug mode."""
        if process.sync_debug_mode == "error":
            raise RuntimeError(SYNC_MESSAGE)
        if process.sync_debug_mode == "warn":
            warnings.warn(SYNC_MESSAGE, stacklevel=2)
        self.finish_collectives()
        time.sleep(max((until or self.busy_until) - time.perf_counter(), 0))

    @contextmanager
    def drawing(self):
        """Within the block, CPU kernels draw from this GPU's generator."""
        host = torch.default_generator
        host_state = host.get_state()
        host.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(host.get_state())
            host.set_state(host_state)


class Allocation:
    """Memory on a GPU, which is counted for as long as this object lives."""

    def __init__(self, gpu, size):
        self.gpu, self.size = gpu, -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        gpu.allocated += self.size
        gpu.peak = max(gpu.peak, gpu.allocated)

    def __del__(self):
        self.gpu.allocated -= self.size


class _Process:
    sync_debug_mode = "default"
    forked_after_init = False


class _Thread(threading.local):
    current = 0  # as in CUDA, a new thread starts on the first GPU


process, thread = _Process(), _Thread()
_COUNT = int(os.environ.get("SIMULATED_GPUS", 2))
GPUS = [GPU(index) for index in range(_COUNT * (os.environ.get("CUDA_VISIBLE_DEVICES") != ""))]


def gpu_of(device=None):
    """The GPU that an index, a name or a device means; by default the current one."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = thread.current if index is None else index
    if not 0 <= index < len(GPUS):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return GPUS[index]
