import copy
import random
import threading
import weakref

import pytest
import torch
from torch import nn

from engine.memory import MemoryTracker

CPU = torch.device("cpu")
WIDTH, BATCH = 256, 32
ROW = WIDTH * 4
WEIGHTS = 4 * (WIDTH + 1) * ROW


def mlp():
    torch.manual_seed(0)
    pairs = [(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def step(model, optimizer, batch=BATCH, device="cpu"):
    optimizer.zero_grad()
    model(torch.ones(batch, WIDTH, device=device)).sum().backward()
    optimizer.step()


def tracked_step(model, optimizer, **options):
    step(model, optimizer, **options)
    with MemoryTracker(model, optimizer) as tracker:
        step(model, optimizer, **options)
    return tracker.peaks


@pytest.mark.parametrize(
    ("kind", "options", "state"),
    [
        (torch.optim.SGD, {}, 0),
        (torch.optim.SGD, {"momentum": 0.9}, WEIGHTS),
        (torch.optim.AdamW, {"fused": True}, 2 * WEIGHTS + 8 * 4),  # and a step count for each
    ],
)
def test_parameters_and_optimizer_state_match_arithmetic(kind, options, state):
    model = mlp()
    usage = tracked_step(model, kind(model.parameters(), **options))[CPU]
    assert usage.at_peak["parameters"] == usage.highest["gradients"] == WEIGHTS
    assert usage.at_peak["optimizer"] == state
    assert sum(usage.at_peak.values()) == usage.peak_bytes


def test_the_phase_of_the_peak_follows_what_is_large():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    assert tracked_step(model, optimizer, batch=1)[CPU].phase == "optimizer"
    assert tracked_step(model, optimizer, batch=2048)[CPU].phase == "backward"
    with MemoryTracker(model) as tracker, torch.no_grad():
        model(torch.ones(BATCH, WIDTH))
    assert tracker.peaks[CPU].phase == "forward"


def test_activations_go_to_the_module_that_made_them():
    model = nn.Sequential(nn.Linear(8, 1000), nn.Sequential(nn.Linear(1000, 10), nn.Linear(10, 2)))
    with MemoryTracker(model) as tracker:
        model(torch.ones(5, 8))
    expected = [("0 (Linear)", 20000), ("1.0 (Linear)", 200), ("1.1 (Linear)", 40)]
    assert list(tracker.peaks[CPU].activations_by_module.items()) == expected


def test_tied_weights_count_once_and_buffers_apart():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = model[0].weight
    model.append(nn.BatchNorm1d(8, affine=False))
    with MemoryTracker(model) as tracker:
        pass
    held = tracker.peaks[CPU].at_peak
    assert (held["parameters"], held["buffers"]) == (8 * 8 * 4, 2 * 8 * 4 + 8)


def test_sparse_gradients_and_lazy_modules():
    model = nn.Sequential(nn.Embedding(1000, 16, sparse=True), nn.LazyLinear(1, bias=False))
    with MemoryTracker(model) as tracker:
        model(torch.tensor([1, 2, 3])).sum().backward()
    highest = tracker.peaks[CPU].highest
    assert highest["parameters"] == 1001 * 16 * 4
    assert 3 * 16 * 4 < highest["gradients"] < 1000


@pytest.mark.parametrize("seed", range(5))
def test_peak_of_random_allocations_views_resizes_and_frees(seed):
    draw, live, peak = random.Random(seed), [], 0
    with MemoryTracker() as tracker:
        for _ in range(200):
            action = draw.random()
            if action < 0.4 or not live:
                live.append(torch.empty(draw.randrange(1, 999), dtype=torch.uint8))
            elif action < 0.5:
                live.append(draw.choice(live).view(-1))
            elif action < 0.6:
                draw.choice(live).resize_(draw.randrange(1, 2999))
            else:
                live.pop(draw.randrange(len(live)))
            peak = max(
                peak, sum({t.data_ptr(): t.untyped_storage().nbytes() for t in live}.values())
            )
    assert tracker.peaks[CPU].peak_bytes == peak


def test_a_storage_that_is_emptied_and_filled_again_as_by_fsdp():
    with MemoryTracker() as tracker:
        gathered = torch.empty(1000)
        gathered.untyped_storage().resize_(0)
        other = torch.empty(500)
        gathered.untyped_storage().resize_(3000)
    held = tracker.peaks[CPU].at_peak
    assert (held["communication"], held["other"]) == (3000, other.nbytes)


def test_data_sets_and_borrowed_memory_are_not_counted():
    dataset, borrowed = torch.ones(1000, 10), torch.frombuffer(bytearray(4000), dtype=torch.int32)
    with MemoryTracker() as tracker:
        borrowed[:10].add_(1)
        batch = dataset[:5].clone()
    assert tracker.peaks[CPU].peak_bytes == batch.nbytes


def test_reset_forgets_the_peak_but_not_what_is_held():
    with MemoryTracker() as tracker:
        kept = torch.empty(100)
        torch.empty(10000)
        assert tracker.peaks[CPU].peak_bytes == 40400
        tracker.reset()
    assert tracker.peaks[CPU].peak_bytes == kept.nbytes


def test_a_forward_pass_on_another_thread_is_seen_as_under_data_parallel():
    model, batch = nn.Linear(8, 1000), torch.ones(5, 8)
    with MemoryTracker(model) as tracker:
        thread = threading.Thread(target=model, args=(batch,))
        thread.start()
        thread.join()
    assert tracker.peaks[CPU].highest["activations"] == 20000


def test_tracking_changes_no_result_and_keeps_no_tensor_alive():
    plain, tracked = mlp(), mlp()
    step(plain, torch.optim.Adam(plain.parameters()))
    with MemoryTracker(tracked):
        step(tracked, torch.optim.Adam(tracked.parameters()))
        gone = weakref.ref(torch.ones(3).untyped_storage())
        assert gone() is None
    assert all(map(torch.equal, plain.parameters(), tracked.parameters()))


def test_an_error_leaves_nothing_behind():
    model, resize = mlp(), torch.UntypedStorage.resize_
    with pytest.raises(RuntimeError, match="shapes"), MemoryTracker(model) as tracker:
        model(torch.ones(1, 3))
    before = copy.deepcopy(tracker.peaks)
    model(torch.ones(BATCH, WIDTH)).sum().backward()
    assert tracker.peaks == before
    assert torch.UntypedStorage.resize_ is resize
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.filterwarnings("ignore:.*when there are global hooks")
def test_a_compiled_model_is_tracked_eagerly_and_compiled_afterwards():
    graphs, model = [], nn.Linear(8, 1000)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with MemoryTracker(compiled) as tracker:
        compiled(torch.ones(5, 8))
    assert tracker.peaks[CPU].activations_by_module == {"(Linear)": 20000}
    assert not graphs
    compiled(torch.ones(5, 8))
    assert graphs


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="models and optimizers"):
        MemoryTracker(mlp().parameters())
    with MemoryTracker() as tracker, pytest.raises(RuntimeError, match="already"):
        tracker.__enter__()


@pytest.mark.cuda
def test_each_device_has_its_own_peak_and_cuda_agrees():
    model = mlp().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step(model, optimizer, 4096, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with MemoryTracker(model, optimizer) as tracker:
        on_host = torch.ones(1000)
        step(model, optimizer, 4096, "cuda")
    usage = tracker.peaks[torch.device("cuda", torch.cuda.current_device())]
    growth = usage.peak_bytes - sum(usage.timeline[0].held)
    assert growth == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.05)
    assert tracker.peaks[CPU].peak_bytes >= on_host.nbytes
