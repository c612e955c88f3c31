"""The rules of CUDA that the other tests rely on. On a real GPU, these check the simulation."""

import pickle

import pytest
import torch
import torch.distributed as dist

from tests.runs import two_gpus

pytestmark = pytest.mark.cuda


def on_gpu(*shape):
    return torch.ones(*shape, device="cuda")


def test_only_a_scalar_may_join_tensors_of_another_device():
    assert (on_gpu(2) + torch.ones(())).is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(2) + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        on_gpu(2).numpy()


def test_gradients_return_to_the_device_of_their_tensor():
    host, device = torch.ones(4, requires_grad=True), on_gpu(4).requires_grad_()
    (host.cuda()[1:] * device[:3]).cpu().sum().backward()
    assert host.grad.is_cpu and device.grad.is_cuda
    assert (host.grad.tolist(), device.grad.tolist()) == ([0, 1, 1, 1], [1, 1, 1, 0])


def test_the_gpu_has_a_generator_of_its_own():
    torch.manual_seed(0)
    host_state = torch.get_rng_state()
    drawn = torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(drawn.cpu(), torch.rand(4))


def test_cudas_autocast_acts_on_the_gpu_alone():
    with torch.autocast("cuda"):
        assert (on_gpu(2, 2) @ on_gpu(2, 2)).dtype == torch.float16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (on_gpu(2, 2) @ on_gpu(2, 2)).dtype == torch.float32


WAITS = {
    "item": lambda values: values.sum().item(),
    "tolist": lambda values: values.tolist(),
    "cpu": lambda values: values.cpu(),
    "if": lambda values: bool(values[0]),
    "mask": lambda values: values[values > 0],
    "nonzero": lambda values: values.nonzero(),
    "blocking copy": lambda values: torch.ones(2).cuda(),
    "tensor from a list": lambda values: torch.tensor([1.0], device="cuda"),
}


@pytest.mark.parametrize("operation", WAITS)
def test_sync_debug_mode_finds_a_wait(operation):
    values, pinned = on_gpu(2), torch.ones(2).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    assert pinned.is_pinned() and (values + pinned.cuda(non_blocking=True)).is_cuda
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        WAITS[operation](values)


def test_memory_is_counted_while_a_tensor_lives():
    before = torch.cuda.memory_allocated()
    values = on_gpu(1024)
    assert torch.cuda.memory_allocated() == before + 4096
    del values
    assert torch.cuda.memory_allocated() == before


@two_gpus
def test_a_pickled_tensor_returns_to_its_own_gpu():
    assert pickle.loads(pickle.dumps(torch.ones(2, device="cuda:1"))).device.index == 1


def reduce_on_the_host():
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(2))
    return dist.get_backend()


@two_gpus
def test_nccl_refuses_host_tensors(run_ranks):
    assert run_ranks(reduce_on_the_host, 2, device="cuda") == ["nccl"] * 2
