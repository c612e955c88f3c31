"""A job that fails once in the way that NCCL does. torchrun starts this file as a script."""

import torch.distributed as dist

from engine import comm, launch
from engine.utils.restarts import is_restart


def fail_as_nccl_does_then_look(args):
    """ProcessGroupNCCL sets the key in the store beneath all prefixes, and polls it there."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not is_restart():
        comm.synchronize()
        store.set("exception_dump", "0")
        raise RuntimeError("NCCL has failed")
    print(f"\nThe restart finds the key: {store.check(['exception_dump'])}")


if __name__ == "__main__":
    launch(fail_as_nccl_does_then_look, 2, args=(None,), device="cpu")
