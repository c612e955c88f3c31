"""Keeping gloo's network threads from spinning on the cores that the ranks compute on.

Each gloo group has a thread that polls its sockets. When data arrives, Linux lets it preempt the
running thread, which often holds the lock of that very socket. The network thread then spins for
the rest of its time slice, which adds milliseconds to a collective of a few bytes.
"""

import os
from contextlib import suppress
from pathlib import Path

_THREAD_NAME = b"gloo_tcp_loop"


def stop_gloo_preempting() -> None:
    """Make the present groups' network threads wait for a free core, or for their turn on one.

    They keep their share of the processor. This does nothing on other systems than Linux, or with
    a build of torch that does not name its threads, such as conda-forge's.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has ended, or a sandbox forbids the call
            is_gloos = (thread / "comm").read_bytes().strip() == _THREAD_NAME
            if is_gloos and os.sched_getscheduler(int(thread.name)) == os.SCHED_OTHER:
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
