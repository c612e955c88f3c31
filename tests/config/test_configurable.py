import pytest

from engine.config import CfgNode, configurable

CFG = CfgNode({"WIDTH": 8, "DEPTH": 2})


class Net:
    @configurable
    def __init__(self, width, depth=1, scale=1):
        self.arguments = (width, depth, scale)

    @classmethod
    def from_config(cls, cfg, factor=1):
        return {"width": cfg.WIDTH * factor, "depth": cfg.DEPTH}


def test_config_or_explicit_arguments_or_both():
    assert Net(3, scale=4).arguments == (3, 1, 4)
    assert Net(CFG).arguments == Net(cfg=CFG).arguments == (8, 2, 1)
    assert Net(CFG, 2, depth=5).arguments == Net(CFG, factor=2, depth=5).arguments == (16, 5, 1)


def test_subclass_brings_its_own_from_config():
    class Scaled(Net):
        @classmethod
        def from_config(cls, cfg, **options):
            return {**super().from_config(cfg), "scale": options["gain"]}

    assert Scaled(CFG, gain=7).arguments == (8, 2, 7)


def test_function():
    @configurable(from_config=lambda cfg: {"width": cfg.WIDTH})
    def area(width, height=2):
        return width * height

    assert (area(3), area(CFG), area(CFG, height=3)) == (6, 16, 24)
    assert area.from_config(CFG) == {"width": 8}


def test_misuse_is_explained():
    class Lacking:
        @configurable
        def __init__(self, width): ...

    with pytest.raises(AttributeError, match="from_config classmethod"):
        Lacking(CFG)
    with pytest.raises(TypeError, match="must be named cfg"):
        configurable(from_config=lambda config: {})(print)(CFG)
    with pytest.raises(TypeError, match="on a function"):
        configurable(lambda width: width)
