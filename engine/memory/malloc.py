"""Making glibc's `malloc` keep freed memory.

By default it maps each block of 32 MiB or more anew and unmaps it when it is freed. A step that
allocates such tensors, as the gradients of a large layer are, then has a page fault for every page.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_NEVER = -1


def keep_freed_memory() -> None:
    """Serve all blocks from the heap, and never shrink it. Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
