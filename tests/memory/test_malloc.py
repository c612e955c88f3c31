"""`KEEP_FREED_MEMORY`, judged by the kernel's count of page faults."""

import platform
import resource

import pytest
import torch

from engine import default_setup
from engine.config import get_cfg


def faults_of_a_repeated_allocation(keep):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "OUTPUT_DIR", "", "KEEP_FREED_MEMORY", keep])
    default_setup(cfg, None)
    counts = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)  # 64 MiB, which are 32 pages even if they are huge ones
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("keep", [False, True])
def test_a_large_tensor_reuses_freed_pages_only_if_they_are_kept(run_ranks, keep):
    for faults in run_ranks(faults_of_a_repeated_allocation, 2, keep):
        assert (faults < 32) == keep
