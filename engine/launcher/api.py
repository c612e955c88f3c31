"""`launch`, which starts a job on one machine or several, under torchrun or under SLURM."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from engine.utils import InputError, exit_on_bad_input
from engine.utils.console import tolerant_console
from engine.utils.launch_record import removing_launch_record

from . import slurm
from .placement import plan_placement, torchrun_placement
from .rank import Job, run_single_rank, run_under_torchrun
from .watchdog import Timeouts

# The watchdog detects hangs. A rank may have to wait for hours while another one evaluates.
DEFAULT_TIMEOUT = timedelta(hours=24)


@tolerant_console()
def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: timedelta = DEFAULT_TIMEOUT,
    *,
    max_restarts: int | None = None,
    device: str | None = None,
    devices_per_rank: int = 1,
    hang_timeouts: Timeouts | None = None,
) -> None:
    """Run `main_func(*args)` once for each device, with `engine.comm` set up.

    A job of one rank without restarts runs in this process. Otherwise `main_func` and `args` must
    pickle, and a failure raises `SystemExit` with the job's exit code once it has been reported.

    Args:
        num_gpus_per_machine: the GPUs to use, or -1 for all; without GPUs, the CPU ranks to start.
        machine_rank: this machine's index. Machine 0 hosts the rendezvous.
        dist_url: `tcp://host:port` of machine 0, `file://path` or `env://`. One machine needs none.
        timeout: how long a collective may wait.
        max_restarts: how often to start the ranks again after a crash, a kill or a hang. By default
            it is taken from `args[0]`, if that came from `default_argument_parser`.
        device: `cuda`, `mps` or `cpu`; by default CUDA if it is available.
        devices_per_rank: how many of the GPUs each rank gets.
        hang_timeouts: the watchdog's, until `default_setup` or a trainer sets them.
    """
    if max_restarts is None:
        max_restarts = getattr(args[0], "max_restarts", 0) if args else 0
    job = Job(main_func, tuple(args), timeout, hang_timeouts or Timeouts())
    with exit_on_bad_input(), removing_launch_record():
        if max_restarts < 0:
            raise InputError(f"--max-restarts is {max_restarts}. Use 0 or more.")
        if placement := torchrun_placement(device, devices_per_rank):
            if max_restarts:
                raise InputError("Under torchrun, give --max-restarts to torchrun itself.")
            return run_under_torchrun(job, placement)
        placement = plan_placement(
            num_gpus_per_machine, num_machines, machine_rank, dist_url, device, devices_per_rank
        )
        if placement.launchers * placement.ranks > 1 or max_restarts:
            from .supervisor import supervise  # torch's elastic agent takes time to import

            return supervise(job, placement, max_restarts)
        try:
            run_single_rank(job, placement)
        except SystemExit as end:
            slurm.requeue_after_time_limit(end.code)
            raise
