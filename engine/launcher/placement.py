"""Decides how many ranks a launcher starts, their devices, and the rendezvous URL."""

import os
from dataclasses import dataclass

import torch

from engine.utils import InputError
from engine.utils.devices import resolve_device

from . import slurm

SHARE_GPUS_VARIABLE = "HOOKLINE_SHARE_GPUS"


@dataclass(frozen=True)
class Placement:
    """One launcher's part of a job. There is a launcher on each machine, or in each SLURM task.

    Attributes:
        ranks: how many this launcher starts.
        device: the kind of device; empty if the job may use both CUDA and the CPU.
        first_gpu: the GPU of this launcher's first rank.
        machine: equal for the launchers of one machine.
        url: the rendezvous URL; empty if there is only one launcher.
        min_launchers: the fewest that the job goes on with; 0 without `--min-machines`.
    """

    ranks: int
    device: str
    devices_per_rank: int = 1
    first_gpu: int = 0
    launcher: int = 0
    launchers: int = 1
    machine: int = 0
    url: str = ""
    min_launchers: int = 0

    @property
    def uses_cuda(self) -> bool:
        return self.device in ("", "cuda")

    @property
    def backend(self) -> str:
        if self.uses_cuda and _ranks_share_gpus():  # NCCL refuses two ranks on one GPU
            return "cpu:gloo,cuda:gloo"
        return {"": "cpu:gloo,cuda:nccl", "cuda": "nccl"}.get(self.device, "gloo")

    def gpu_of(self, index: int) -> int:
        """Return the first GPU of this launcher's `index`-th rank."""
        return (self.first_gpu + index * self.devices_per_rank) % torch.cuda.device_count()


def plan_placement(
    devices: int,
    machines: int,
    machine: int,
    url: str | None,
    device: str | None,
    devices_per_rank: int,
    min_machines: int | None = None,
) -> Placement:
    """Return the placement for `launch`'s arguments and the enclosing `srun`, if there is one."""
    named, device = device, _device_kind(device)
    url = "" if url in (None, "auto") else str(url)
    if devices < -1:
        raise InputError(f"--num-gpus is {devices}. Use a positive number, or -1 for all GPUs.")
    if min_machines is not None:
        _check_min_machines(min_machines, machines, url)
    devices = max(torch.cuda.device_count() if devices == -1 else devices, 1)
    step = slurm.current_step() if machines == 1 or not url else None
    if step and step.has_task_per_gpu:
        devices = devices_per_rank
    ranks, spare = divmod(devices, devices_per_rank)
    if spare:
        raise InputError(
            f"--num-gpus is {devices}, which does not fill ranks of {devices_per_rank} devices. "
            "Make it a multiple of PARALLEL.DEVICES_PER_RANK."
        )

    if step:
        # SLURM may show each task only its own GPUs.
        index = 0 if torch.cuda.device_count() == devices else step.local_id
        where = (step.task, sum(step.task_counts), step.node, url or step.url())
    else:
        _check_machines(machines, machine, url)
        index = 0
        where = (machine, machines, machine, url if machines > 1 else "")
    _check_device_per_rank(named, ranks * where[1])
    first_gpu = _first_gpu(named, index, devices)
    minimum = min_machines if min_machines and machines > 1 else 0
    return Placement(ranks, device, devices_per_rank, first_gpu, *where, minimum)


def torchrun_placement(device: str | None, devices_per_rank: int) -> Placement | None:
    """Return this process's placement if torchrun or a similar tool started it, or else None."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    _check_device_per_rank(device, int(os.environ["WORLD_SIZE"]))
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    return Placement(
        ranks=1,
        device=_device_kind(device),
        devices_per_rank=devices_per_rank,
        first_gpu=_first_gpu(device, local_rank, devices_per_rank),
        launcher=rank,
        launchers=int(os.environ["WORLD_SIZE"]),
        machine=rank - local_rank,
        url="env://",
    )


def _device_kind(device: str | None) -> str:
    if device:
        return resolve_device(device).type
    return "" if torch.cuda.device_count() else "cpu"


def _check_device_per_rank(device: str | None, world_size: int) -> None:
    if world_size > 1 and device == "mps":
        raise InputError("Apple's MPS trains in one process. Use --num-gpus 1 or MODEL.DEVICE cpu.")
    if world_size > 1 and str(device).startswith("cuda:"):
        raise InputError(
            f"MODEL.DEVICE is {device}, which would put every rank on that GPU. Use cuda, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


def _first_gpu(device: str | None, index: int, needed: int) -> int:
    """Return the first GPU of a machine's `index`-th process, which needs `needed` of them."""
    present = torch.cuda.device_count()  # asks NVML, and so creates no CUDA context
    if _device_kind(device) not in ("", "cuda"):
        return 0
    first = (torch.device(device or "cuda").index or 0) + index * needed
    if present < first + needed and not _ranks_share_gpus():
        raise InputError(
            f"The job needs {first + needed} GPUs on this machine, which shows {present}. "
            "Lower --num-gpus, check CUDA_VISIBLE_DEVICES, or set MODEL.DEVICE cpu."
        )
    return first


def _ranks_share_gpus() -> bool:
    """Return whether ranks may share a GPU, as when testing several ranks on one."""
    return os.environ.get(SHARE_GPUS_VARIABLE) == "1"


def _check_machines(machines: int, machine: int, url: str) -> None:
    if not 0 <= machine < machines:
        raise InputError(
            f"--machine-rank is {machine} and --num-machines is {machines}. The first must be at "
            "least 0 and below the second."
        )
    if machines > 1 and not url:
        raise InputError(
            "A job on several machines needs --dist-url tcp://HOST:PORT, with the address of "
            "machine 0 and a free port."
        )


def _check_min_machines(minimum: int, machines: int, url: str) -> None:
    if not 1 <= minimum <= machines:
        raise InputError(
            f"--min-machines is {minimum} and --num-machines is {machines}. The first must be at "
            "least 1 and at most the second."
        )
    if machines > 1 and (not url or url.startswith("file://")):
        raise InputError(
            "--min-machines needs --dist-url tcp://HOST:PORT, with the address of machine 0 and a "
            "free port."
        )
