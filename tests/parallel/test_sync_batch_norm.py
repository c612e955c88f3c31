import copy

import torch
from torch import nn

from engine import comm
from engine.parallel.sync_batch_norm import synchronize_batch_norm
from tests.parallel.training import Checks, Layers, assert_trains_as_one, random_batches, under

on_two = Checks(2)


class WithActivation(nn.BatchNorm2d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


CASES = {
    "2d": (lambda: nn.BatchNorm2d(3), (4, 4), 3),
    "unequal": (lambda: nn.BatchNorm1d(3, momentum=None), (), 1),
    "one_rank_empty": (lambda: nn.BatchNorm3d(3, affine=False), (2, 2, 2), 0),
    "no_statistics": (lambda: nn.BatchNorm1d(3, track_running_stats=False), (5,), 2),
    "subclass": (lambda: WithActivation(3), (2, 2), 3),
}


@on_two.each(*CASES)
def outputs_gradients_and_statistics_are_those_of_the_whole_batch(folder, case):
    make, shape, first = CASES[case]
    torch.manual_seed(0)
    whole = make()
    for parameter in whole.parameters():
        nn.init.normal_(parameter)
    synchronized = copy.deepcopy(whole)
    synchronize_batch_norm(synchronized)
    own = slice(first, None) if comm.get_rank() else slice(first)
    for _ in range(2):
        inputs, pull = (3 + torch.randn(6, 3, *shape)).requires_grad_(), torch.randn(6, 3, *shape)
        share = inputs.detach()[own].requires_grad_()
        wanted, found = whole(inputs), synchronized(share)
        wanted.backward(pull)
        found.backward(pull[own])
        torch.testing.assert_close((found, share.grad), (wanted[own], inputs.grad[own]))
    gradients = comm.all_gather([parameter.grad for parameter in synchronized.parameters()])
    summed = [sum(each) for each in zip(*gradients, strict=True)]
    torch.testing.assert_close(summed, [p.grad for p in whole.parameters()], atol=1e-4, rtol=0)
    torch.testing.assert_close(synchronized.state_dict(), whole.state_dict())
    torch.testing.assert_close(synchronized.eval()(inputs), whole.eval()(inputs))


def convnet():
    blocks = [
        nn.Sequential(nn.Conv2d(2, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh())
        for _ in range(2)
    ]
    return Layers(*blocks, nn.Flatten(), nn.Linear(8, 3))


@on_two.each("ddp", "zero", "fsdp")
def the_config_key_trains_as_one_process(folder, strategy):
    for recompute in (False, True):
        settings = {"MODEL.SYNC_BN": True, "MODEL.ACTIVATION_CHECKPOINTING": recompute}
        assert_trains_as_one(folder, convnet, random_batches(2, 6, 6), settings | under(strategy))


test_on_two_ranks = on_two.as_test()
