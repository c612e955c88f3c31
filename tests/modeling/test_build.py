import copy

import torch
from torch import nn

from engine.config import get_cfg
from engine.modeling import META_ARCH_REGISTRY, build_model


@META_ARCH_REGISTRY.register()
def two_convolutions(cfg):
    return nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(6, 2, 1))


def test_channels_last_changes_the_layout_alone_and_gradients_arrive_in_it():
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE=two_convolutions", "MODEL.DEVICE=cpu"])
    cfg.MODEL.CHANNELS_LAST = True
    model, images = build_model(cfg), torch.randn(2, 4, 5, 5)
    plain = copy.deepcopy(model).to(memory_format=torch.contiguous_format)
    for network in (model, plain):
        # A loss on the weights themselves sends gradients in the usual layout.
        (network(images).sum() + network[1].weight.flatten().square().sum()).backward()
    assert [layer.weight.stride() for layer in model] == [(36, 1, 12, 4), (6, 1, 6, 6)]
    for layer, expected in zip(model, plain, strict=True):
        assert layer.weight.grad.stride() == layer.weight.stride()
        torch.testing.assert_close(layer.weight.grad, expected.weight.grad, rtol=1e-4, atol=1e-4)
