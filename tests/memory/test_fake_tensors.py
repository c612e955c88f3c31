import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from engine import comm, create_ddp_model
from engine.memory import MemoryTracker
from engine.memory.fake_process_group import fake_process_group
from engine.memory.fake_tensors import FakeLargeTensors, is_fake

CPU = torch.device("cpu")


def test_a_model_larger_than_the_machine_trains():
    width = 2**20
    assert width**2 * 4 > psutil.virtual_memory().total
    with FakeLargeTensors(), MemoryTracker() as tracker:
        model = nn.Linear(width, width, bias=False).to(torch.bfloat16).float()
        nn.init.trunc_normal_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, fused=True)
        tracker.watch(model, optimizer)
        model(torch.ones(1, width)).sum().backward()
        optimizer.step()
    held = tracker.peaks[CPU].at_peak
    assert held["parameters"] == held["gradients"] == held["optimizer"] == width**2 * 4


def test_a_model_on_meta_gets_no_real_storage():
    with FakeLargeTensors():
        layer = nn.Linear(2**20, 2**20, device="meta").to_empty(device="cpu")
        assert is_fake(layer.weight) and is_fake(
            torch.full_like(layer.bias.to("meta"), 1, device=CPU)
        )


def test_a_view_shares_the_storage_and_has_the_layout_of_a_real_one():
    def views(tensor):
        return [tensor.t(), tensor.view(-1)[5:], tensor[:, 3:].detach(), tensor.permute(1, 0)[1:]]

    with FakeLargeTensors():
        fake = torch.empty(300, 200)
        found = views(fake)
    for view, real in zip(found, views(torch.empty(300, 200)), strict=True):
        assert is_fake(view) and view.untyped_storage() is fake.untyped_storage()
        assert (view.shape, view.stride(), view.storage_offset(), view.device) == (
            *(real.shape, real.stride(), real.storage_offset(), real.device),
        )


def test_small_tensors_and_labels_keep_their_values():
    labels = torch.arange(100_000) % 7
    with FakeLargeTensors():
        assert torch.linspace(0, 1, 3).tolist() == [0, 0.5, 1]
        assert (labels + 1).max().item() == len(labels.unique()) == 7
        assert is_fake(torch.zeros(1000, 1000))


def test_once_built_a_model_cannot_read_fake_values():
    with FakeLargeTensors() as fake_mode:
        fake_mode.building = False
        with pytest.raises(RuntimeError, match="_local_scalar_dense"):
            bool(torch.zeros(1000, 1000).any())


@pytest.mark.parametrize("compression", [False, True])
def test_one_process_stands_in_for_a_rank_of_ddp(compression):
    with FakeLargeTensors(), fake_process_group(5, 512), MemoryTracker() as tracker:
        assert (comm.get_rank(), comm.get_world_size()) == (5, 512)
        model = create_ddp_model(nn.Linear(1000, 1000, bias=False), fp16_compression=compression)
        tracker.watch(model)
        tracker.reset()
        model(torch.ones(1, 1000)).sum().backward()
    assert tracker.peaks[CPU].highest["communication"] >= 2_000_000 * compression
    assert (
        tracker.peaks[CPU].highest["gradients"] == 2 * 4_000_000
    )  # the bucket, and one on its way
    assert not dist.is_initialized()


@pytest.mark.parametrize(("rows", "chunks"), [(64, 8), (10, 4), (3, 8), (0, 2)])
def test_a_fake_tensors_chunks_have_the_shapes_of_a_real_ones(rows, chunks):
    expected = [piece.shape for piece in torch.chunk(torch.empty(5, rows), chunks, 1)]
    with FakeLargeTensors(), fake_process_group(0, 2):
        assert [piece.shape for piece in torch.chunk(torch.empty(5, rows), chunks, 1)] == expected
