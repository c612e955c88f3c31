import copy
import gc
import io
import multiprocessing
import os
import random
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine import comm
from engine.parallel import shared_reduce
from engine.parallel.shared_reduce import use_shared_memory

RANKS = 3  # with two, every order of summing gives the same bits


class Scaled(nn.Module):
    """The gradient of each parameter is the tensor that is passed for it."""

    def __init__(self, specs):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(n, dtype=dtype) for n, dtype in specs)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((w * g.conj()).real.sum() for w, g in pairs if g is not None)


def gradients_of(specs, rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return [torch.randn(n, dtype=dtype, generator=generator) for n, dtype in specs]


def mean_in_rank_order(tensors):
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return (sum(t.to(wide) for t in tensors) * (1 / len(tensors))).to(tensors[0].dtype)


def follows_rank_order(specs, group=None, **options):
    ddp = DistributedDataParallel(Scaled(specs), process_group=group, **options)
    served = use_shared_memory(ddp)
    ranks = dist.get_process_group_ranks(ddp.process_group)
    same = []
    for step in range(4):  # DDP regroups its buckets after the first, or second, step
        ddp.zero_grad(set_to_none=step % 2 == 0)
        ddp(gradients_of(specs, comm.get_rank(), step)).backward()
        by_parameter = zip(*(gradients_of(specs, rank, step) for rank in ranks), strict=True)
        for weight, parts in zip(ddp.parameters(), by_parameter, strict=True):
            same.append(torch.equal(weight.grad, mean_in_rank_order(parts)))
    return served and all(same)


def random_layouts():
    draw = random.Random(0)
    dtypes = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]
    sizes = [1, 2, 7, 64, 1001, 200_003]
    return [
        follows_rank_order(
            [(draw.choice(sizes), draw.choice(dtypes)) for _ in range(draw.randint(1, 6))],
            bucket_cap_mb=draw.choice([1e-5, 0.01, 25]),
            gradient_as_bucket_view=draw.random() < 0.7,
        )
        for _ in range(12)
    ]


SPECS = [(5, torch.float32), (3001, torch.float32), (40, torch.float32)]


def wrapped(**options):
    ddp = DistributedDataParallel(Scaled(SPECS), gradient_as_bucket_view=True, **options)
    assert use_shared_memory(ddp)
    return ddp


def constant(value):
    return [torch.full((n,), float(value)) for n, _ in SPECS]


def values(ddp):
    return [None if w.grad is None else w.grad.unique().tolist() for w in ddp.parameters()]


def unused_parameters():
    ddp = wrapped(find_unused_parameters=True, bucket_cap_mb=1e-5)
    first, second, _ = constant(6)
    ddp([first, second if comm.get_rank() == 1 else None, None]).backward()
    return values(ddp)


def accumulation():
    ddp = wrapped()
    for _ in range(2):
        ddp.zero_grad()
        with ddp.no_sync():
            ddp(constant(3 * comm.get_rank())).backward()
        ddp(constant(1)).backward()
    return values(ddp)


def two_modules():
    one, other = wrapped(), wrapped()
    (one(constant(3 * comm.get_rank())) + other(constant(6 * comm.get_rank()))).backward()
    return values(one), values(other)


def shared_mappings():
    gc.collect()
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:hookline" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def lifetime():
    before = len(shared_mappings())
    ddp = wrapped()
    for _ in range(2):
        ddp(constant(1)).backward()
    spans = shared_mappings()
    inside = all(any(w.grad.data_ptr() in span for span in spans) for w in ddp.parameters())
    torch.save(copy.deepcopy(ddp), io.BytesIO())
    del ddp
    return {"inside": inside, "left": len(shared_mappings()) - before}


def without_swapping():
    with mock.patch.object(shared_reduce, "_swap_memory", return_value=False):
        return follows_rank_order(SPECS, gradient_as_bucket_view=True, bucket_cap_mb=1e-5)


def subgroup():
    group = dist.new_group([1, 2])
    return comm.get_rank() == 0 or follows_rank_order(SPECS, group)


def refusal(model, batch):
    ddp = DistributedDataParallel(model)
    served = use_shared_memory(ddp)
    ddp(batch).sum().backward()
    return served, next(ddp.parameters()).grad.to_dense().flatten().tolist()


def refusals():
    batch = torch.tensor([3.0 * comm.get_rank()])
    found = {
        "sparse": refusal(nn.Embedding(3, 1, sparse=True), torch.tensor([comm.get_rank()] * 3))
    }
    with mock.patch("os.posix_fallocate", side_effect=OSError("No space left on device")):
        found["short"] = refusal(nn.Linear(1, 1), batch)
    with mock.patch.dict(os.environ, HOOKLINE_SHARED_MEMORY=str(int(comm.get_rank() != 2))):
        found["unreachable"] = refusal(nn.Linear(1, 1), batch)
    return found


def every_case():
    return {
        "layouts": random_layouts(),
        "complex": follows_rank_order([(9, torch.complex64)], gradient_as_bucket_view=True),
        "static_graph": follows_rank_order(SPECS, static_graph=True, bucket_cap_mb=1e-5),
        "without_swapping": without_swapping(),
        "subgroup": subgroup(),
        "unused": unused_parameters(),
        "accumulation": accumulation(),
        "two_modules": two_modules(),
        "lifetime": lifetime(),
        **refusals(),
    }


@pytest.fixture(scope="module")
def results(run_ranks):
    by_rank = run_ranks(every_case, RANKS)
    assert all(other == by_rank[0] for other in by_rank)
    return by_rank[0]


def test_any_bucket_layout_and_dtype_gives_the_bits_of_a_sum_in_rank_order(results):
    assert results["layouts"] == [True] * 12


@pytest.mark.parametrize("case", ["complex", "static_graph", "without_swapping", "subgroup"])
def test_special_set_ups_give_the_same_bits(results, case):
    assert results[case]


def test_a_parameter_that_some_ranks_or_all_skip(results):
    assert results["unused"] == [[6], [2], None]


def test_accumulated_gradients_are_averaged_once(results):
    assert results["accumulation"] == [[4]] * 3


def test_two_modules_in_one_backward_pass_keep_apart(results):
    assert results["two_modules"] == ([[3]] * 3, [[6]] * 3)


def test_gradients_live_in_the_shared_memory_which_goes_with_the_module(results):
    """Fails if torch's private `_swap_data_ptr_` moves. torch 2.11 does not have it yet."""
    assert results["lifetime"] == {"inside": torch.__version__ >= "2.13", "left": 0}


@pytest.mark.parametrize(
    ("case", "gradient"), [("sparse", [1, 1, 1]), ("short", [3]), ("unreachable", [3])]
)
def test_gloo_takes_over_where_shared_memory_cannot_serve(results, case, gradient):
    assert results[case] == (False, gradient)


def step_until_rank_1_goes(rank, folder, how):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # more ranks than cores
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ddp = wrapped(process_group=dist.new_group(timeout=timedelta(seconds=2)))
    for _ in range(2):
        ddp(constant(1)).backward()
    if rank == 1:
        os.kill(os.getpid(), how)
    wall, cpu = time.monotonic(), time.thread_time()
    try:
        ddp(constant(1)).backward()
    except dist.DistError as error:
        busy = (time.thread_time() - cpu) / (time.monotonic() - wall)
        (folder / "verdict").write_text(f"{error}|{busy}")


@pytest.mark.parametrize(
    ("how", "message"),
    [(signal.SIGKILL, "Rank 1 ended while"), (signal.SIGSTOP, "Rank 1 did not arrive within 2 s")],
)
def test_a_lost_rank_is_named_by_one_that_slept_meanwhile(tmp_path, how, message):
    context = multiprocessing.get_context("forkserver")
    ranks = [
        context.Process(target=step_until_rank_1_goes, args=(r, tmp_path, how)) for r in (0, 1)
    ]
    for rank in ranks:
        rank.start()
    ranks[0].join(120)
    for rank in ranks:
        rank.kill()
    error, busy = (tmp_path / "verdict").read_text().split("|")
    assert message in error
    assert float(busy) < 0.2
