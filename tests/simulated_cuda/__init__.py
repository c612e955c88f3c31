"""Simulated CUDA devices, computed on the CPU, on which unchanged CUDA code runs.

    PYTHONPATH=tests/simulated_cuda/site python tools/train_net.py ... MODEL.DEVICE cuda

That folder installs the simulation in every process that imports torch, so ranks and loader workers
have it too. There are two GPUs, or as many as `SIMULATED_GPUS` says. docs/gpus.md lists what is
simulated and what is not.
"""

from . import graphs, nccl, runtime, tensors


def install():
    runtime.install()
    tensors.install()
    nccl.install()
    graphs.install()
