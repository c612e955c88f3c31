"""Today's code offers every name, member, config key and flag that a release offered."""

import argparse

import pytest
import yaml

import engine
from engine import comm, hooks
from engine.config import get_cfg
from tests.release import surface
from tests.release.checkout import RELEASES, stored


def breaking_changes(version, folder):
    released = yaml.safe_load((stored(version) / "surface.yaml").read_text(encoding="utf-8"))
    return surface.breaking_changes(released, surface.describe(folder, released))


@pytest.mark.parametrize("version", RELEASES)
def test_the_released_surface_is_still_offered(version, tmp_path):
    changes = breaking_changes(version, tmp_path)
    assert not changes, "\n".join(["These break programs written for the release:", *changes])


def test_each_kind_of_breaking_change_is_found(monkeypatch, tmp_path):
    def edited_config():
        cfg = get_cfg()
        cfg.SOLVER.MOMENTUM = 0.5
        del cfg["LOG_PERIOD"]
        return cfg

    def rename_flag(parser, *flags, add_argument=argparse.ArgumentParser.add_argument, **options):
        flags = ["--images" if flag == "--no-pictures" else flag for flag in flags]
        return add_argument(parser, *flags, **options)

    class ReadOnlyScore(hooks.BestCheckpointer):
        def __init__(self, eval_period, checkpointer, val_metric, mode="max", file_prefix="best"):
            pass

        best_metric = property(lambda self: None)

    monkeypatch.setattr(comm, "__all__", [name for name in comm.__all__ if name != "gather"])
    monkeypatch.setattr(comm, "reduce_dict", lambda values, average=True: values)
    monkeypatch.setattr(hooks, "BestCheckpointer", ReadOnlyScore)
    monkeypatch.setattr(engine.AMPTrainer, "_write_metrics", lambda self, loss_dict: None)
    monkeypatch.setattr(surface, "get_cfg", edited_config)
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", rename_flag)

    assert {line.partition(" was ")[0] for line in breaking_changes("0.1.0", tmp_path)} >= {
        "engine.comm: gather",
        "engine.comm: reduce_dict",
        "engine.hooks: BestCheckpointer",
        "engine.hooks.BestCheckpointer: best_iter",
        "engine.hooks.BestCheckpointer: best_metric",
        "engine.AMPTrainer: _write_metrics",
        "config keys: SOLVER.MOMENTUM",
        "config keys: LOG_PERIOD",
        "tools/predict.py: --no-pictures",
    }


@pytest.mark.parametrize(
    ("was", "now", "compatible"),
    [
        ("function(a, b=1)", "function(a, b=1, c=2, *, d=3)", True),
        ("function(a, b)", "function(a, b=1, **more)", True),
        ("function(*args, **kwargs)", "function(*values, a=1, **options)", True),
        ("read-only attribute", "attribute", True),
        ("function(a, b=1)", "function(a)", False),
        ("function(a, b=1)", "function(a, b)", False),
        ("function(a, b=1)", "function(a, b=2)", False),
        ("function(a, b=1)", "function(a, c=2, b=1)", False),
        ("function(a, b=1)", "function(a, *, b=1)", False),
        ("function(a, b=1)", "function(a, /, b=1)", False),
        ("function(a, b=1)", "function(a, b=1, *, c)", False),
        ("function(a, *, b=1)", "function(a, *, c=1)", False),
        ("function(a, *args)", "function(a, b=1, *args)", False),
        ("function(a, *args)", "function(a)", False),
        ("function(a, **kwargs)", "function(a)", False),
        ("class method(cfg)", "method(cfg)", False),
        ("class attribute = 50", "class attribute = 40", False),
        ("attribute", "read-only attribute", False),
        ("attribute", "method()", False),
    ],
)
def test_a_change_is_compatible_if_every_old_use_still_works(was, now, compatible):
    assert surface.is_compatible(was, now) == compatible
