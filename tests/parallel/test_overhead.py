"""The shortcuts past torch's Python wrappers change nothing that a user can see."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from engine import create_ddp_model
from engine.parallel.backward import run_backward
from tests.trainers import toy_trainer


@pytest.mark.parametrize("shape", [(), (1, 1)])
@pytest.mark.parametrize("only_weight", [False, True])
def test_gradients_have_the_bits_of_torchs_backward(shape, only_weight):
    model, batch = nn.Linear(3, 2), torch.randn(4, 3)
    inputs = [model.weight] if only_weight else []
    model(batch).square().sum().view(shape).backward(inputs=inputs or None)
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    run_backward(model(batch).square().sum().view(shape), inputs)
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=0, atol=0)


def test_a_tensor_subclass_sees_the_backward_call():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    run_backward(torch.ones(1, requires_grad=True).sum().as_subclass(Watched))
    assert torch.Tensor.backward in seen


@pytest.mark.parametrize(
    ("loss", "message"),
    [(torch.ones(()), "does not require grad"), (torch.tensor(1j, requires_grad=True), "real")],
)
def test_an_unusable_loss_gets_torchs_error(loss, message):
    with pytest.raises(RuntimeError, match=message):
        run_backward(loss)


def profile_and_train():
    model = create_ddp_model(nn.Linear(2, 1))
    with torch.profiler.profile() as profile:
        model(torch.ones(1, 2)).sum().backward()
    toy_trainer().train(0, 1)
    threads = Path("/proc/self/task").iterdir()
    policies = [((t / "comm").read_text(), os.sched_getscheduler(int(t.name))) for t in threads]
    return {event.name for event in profile.events()}, policies


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_profiler_sees_ddp_and_only_gloos_network_threads_stop_preempting(run_ranks):
    for events, policies in run_ranks(profile_and_train, 2):
        assert "DistributedDataParallel.forward" in events
        for name, policy in policies:
            assert (policy == os.SCHED_BATCH) == (name == "gloo_tcp_loop\n")
        if "+cu" in torch.__version__:  # conda-forge's builds do not name their threads
            assert os.SCHED_BATCH in dict(policies).values()
