"""`launch`, which starts a job on one machine or several, under torchrun or under SLURM."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from engine.utils import InputError, exit_on_bad_input
from engine.utils.console import is_interactive, tolerant_console
from engine.utils.current_run import closing_runs
from engine.utils.launch_record import removing_launch_record

from . import slurm
from .calls import can_import_main
from .placement import plan_placement, torchrun_placement
from .rank import Job, is_in_job, run_single_rank, run_under_torchrun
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
    min_machines: int | None = None,
    device: str | None = None,
    devices_per_rank: int = 1,
    hang_timeouts: Timeouts | None = None,
    import_main: bool | None = None,
) -> Any:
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
        min_machines: go on with as few as this many machines, always with machine 0, and take back
            those that return. By default it is taken from `args[0]` too.
        device: `cuda`, `mps` or `cpu`; by default CUDA if it is available.
        devices_per_rank: how many of the GPUs each rank gets.
        hang_timeouts: the watchdog's, until `default_setup` or a trainer sets them.
        import_main: whether new ranks import the main script again, which then needs a `__main__`
            guard. If not, each gets its own copy of `main_func`, `args`, what the caller has
            registered and torch's switches. By default they import it, unless they cannot, as in
            a notebook.

    Returns:
        What `main_func` returned on rank 0. It is None on the other machines, in the other tasks
        of SLURM or torchrun, and if it cannot be pickled. Tensors from another process arrive on
        the CPU.
    """
    if max_restarts is None:
        max_restarts = getattr(args[0], "max_restarts", 0) if args else 0
    if min_machines is None and args:
        min_machines = getattr(args[0], "min_machines", None)
    if is_interactive():  # IPython would follow a job's failure with advice on how to quit
        warnings.filterwarnings("ignore", "To exit: use", UserWarning)
    job = Job(main_func, tuple(args), timeout, hang_timeouts or Timeouts())
    with (
        exit_on_bad_input(),
        removing_launch_record(),
        nullcontext() if is_rank() else closing_runs(),
    ):
        if max_restarts < 0:
            raise InputError(f"--max-restarts is {max_restarts}. Use 0 or more.")
        if placement := torchrun_placement(device, devices_per_rank):
            if max_restarts:
                raise InputError("Under torchrun, give --max-restarts to torchrun itself.")
            if min_machines is not None:
                raise InputError("Under torchrun, use its --nnodes MIN:MAX, not --min-machines.")
            return run_under_torchrun(job, placement)
        placement = plan_placement(
            *(num_gpus_per_machine, num_machines, machine_rank, dist_url),
            *(device, devices_per_rank, min_machines),
        )
        if placement.launchers * placement.ranks > 1 or max_restarts:
            from .supervisor import supervise  # torch's elastic agent takes time to import

            if import_main is None:
                import_main = can_import_main(main_func)
            return supervise(job, placement, max_restarts, import_main)
        try:
            return run_single_rank(job, placement)
        except SystemExit as end:
            slurm.requeue_after_time_limit(end.code)
            raise


def is_rank() -> bool:
    """Return whether this process is a rank of a `launch`, even the only one, or of any group."""
    return is_in_job() or dist.is_initialized()
