import copy
import pickle
import random
from pathlib import Path

import fvcore.common.config
import numpy as np
import pytest
import torch
import yaml

from engine.config import CfgNode, define_key, define_section, differences, flatten, get_cfg
from engine.config.differences import ABSENT
from engine.config.keys import KEYS
from engine.utils import InputError


def overridden(*words):
    cfg = get_cfg()
    cfg.merge_from_list(words)
    return cfg


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("SOLVER.NESTEROV", "false", False),
        ("SOLVER.NESTEROV", "True", True),
        ("SOLVER.MAX_ITER", "1e4", 10000),
        ("SOLVER.MAX_ITER", "90_000", 90000),
        ("SOLVER.MAX_ITER", 1e3, 1000),
        ("SEED", "9007199254740993", 9007199254740993),
        ("SOLVER.BASE_LR", 1, 1.0),
        ("SOLVER.BASE_LR", np.float32(0.5), 0.5),
        ("SOLVER.CLIP_GRADIENTS.NORM_TYPE", "inf", float("inf")),
        ("SOLVER.WEIGHT_DECAY_NORM", "None", None),
        ("SOLVER.WEIGHT_DECAY_BIAS", "0", 0.0),
        ("SOLVER.STEPS", "600,800", (600, 800)),
        ("SOLVER.STEPS", "(600)", (600,)),
        ("SOLVER.STEPS", "[]", ()),
        ("SOLVER.STEPS", [1e2], (100,)),
        *[("OUTPUT_DIR", text, text) for text in ("2024", "1e3", "yes", "1.10", "lr=1,b=2", "[a]")],
        ("OUTPUT_DIR", Path("runs"), "runs"),
        ("MODEL.DEVICE", torch.device("cpu"), "cpu"),
        *[("MODEL.WEIGHTS", text, "") for text in ("", '""', "None")],
        ("MODEL.WEIGHTS", "w.pth?trusted=True", "w.pth?trusted=True"),
        ("PARALLEL.STRATEGY", "FSDP", "fsdp"),
        *[
            ("DATASETS.TRAIN", text, (text,))
            for text in ("cats, dogs/a.json", "(old) set (2)", "Ann's", r"D:\new\x", "2017")
        ],
        *[
            ("DATASETS.TRAIN", text, ("a b", "1e3"))
            for text in ("(a b, 1e3)", "[a b,1e3]", "('a b', \"1e3\",)", "'a b','1e3'")
        ],
        ("DATASETS.TRAIN", r'("C:\\new, 2",)', (r"C:\new, 2",)),
        ("HOOKS", "[{NAME: A, at: (1, 1e-4)}]", [{"NAME": "A", "at": (1, 0.0001)}]),
        ("HOOKS", '{"NAME":"A","to":"s3://b"}', [{"NAME": "A", "to": "s3://b"}]),
        ("TEST.EXPECTED_RESULTS", "[[bbox, AP, 3, 1e-1]]", [["bbox", "AP", 3, 0.1]]),
        ("TEST.EXPECTED_RESULTS", "[bbox, AP, 3, 1e-1]", [["bbox", "AP", 3, 0.1]]),
        ("MODEL.ARGS.new.deep", "1e-4", 0.0001),
        ("MODEL.ARGS.code", "__import__('os')", "__import__('os')"),
    ],
)
def test_overrides_take_the_type_of_their_key(key, given, expected):
    assert repr(flatten(overridden(key, given))[key]) == repr(expected)
    if isinstance(given, str):
        assert overridden(f"{key}={given}") == overridden(key, given)


def test_both_forms_mix():
    cfg = overridden("SEED=1", "LOG_PERIOD", "2", "SOLVER={GAMMA: 3}", "SEED", "-4")
    assert (cfg.SEED, cfg.LOG_PERIOD, cfg.SOLVER.GAMMA) == (-4, 2, 3.0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("SEED", "SEED has no value"),
        ("OUTPUT_DIR SOLVER.GAMMA 1", "OUTPUT_DIR has no value"),
        ("SOLVER.STEPS (1, 2)", r"after the value of SOLVER.STEPS.*quotes"),
        ("SOLVER.BASE_RL 1", "Did you mean SOLVER.BASE_LR"),
        ("SOLVR.BASE_LR 1", "Did you mean SOLVER"),
        ("SOLVER 1", "is a section"),
        ("HOOKS.0.period 1", "HOOKS is not a section"),
        ("HOOKS EMA", "NAME"),
        ("SOLVER.BASE_LR 0,1", "a number"),
        ("SOLVER.BASE_LR .nan", "a number"),
        ("SOLVER.MAX_ITER true", "whole number"),
        ("SOLVER.STEPS 30,000", "whole number"),
        ("SOLVER.STEPS (1,2", "do not match"),
        ("SOLVER.NESTEROV maybe", "true or false"),
        ("SOLVER.IMS_PER_BATCH 0", "at least 1"),
        ("PARALLEL.STRATEGY fdsp", "one of .*Did you mean fsdp"),
        ("_BASE_ a.yaml", "config file"),
    ],
)
def test_bad_overrides(words, message):
    with pytest.raises(InputError, match=message):
        overridden(*words.split())


def test_mistyped_read_suggests_and_still_suits_hasattr():
    cfg = get_cfg()
    assert isinstance(cfg, fvcore.common.config.CfgNode)
    with pytest.raises(InputError, match=r"Did you mean SOLVER\.BASE_LR"):
        _ = cfg.SOLVER.BASE_RL
    with pytest.raises(KeyError, match=r"Did you mean SOLVER\.BASE_LR"):
        cfg["BASE_LR"]
    assert not hasattr(cfg.SOLVER, "BASE_RL")
    assert getattr(cfg, "NOTHING", 3) == cfg.get("NOTHING", 3) == 3


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("BASE_RL", "BASE_LR"),
        ("base_lr", "BASE_LR"),
        ("MAX_ITERS", "MAX_ITER"),
        ("IMGS_PER_BACH", "IMS_PER_BATCH"),
    ],
)
def test_mistyped_assignment_is_refused(name, meant):
    cfg = get_cfg().clone()
    with pytest.raises(InputError, match=rf"Did you mean SOLVER\.{meant}\?"):
        setattr(cfg.SOLVER, name, 1)
    with pytest.raises(InputError, match=rf"Did you mean SOLVER\.{meant}\?"):
        setattr(cfg, meant, 1)
    cfg.SOLVER[name] = 1
    assert getattr(cfg.SOLVER, name) == 1


def test_projects_add_their_own_keys():
    cfg = get_cfg()
    for name in ("WEIGHT_DECAY_EMBED", "WEIGHT_DECAY_D", "BACKBONE_MULTIPLIER", "MIN_ITER"):
        setattr(cfg.SOLVER, name, 0.1)
    cfg.DATASET = CfgNode()
    mine = cfg.MY = CfgNode()
    mine.LOSS1, mine.LOSS2, mine.DEPTH, mine.NAME, mine.TAGS, mine.ANY = (
        1.0,
        2.0,
        3,
        "a",
        ("a",),
        None,
    )
    cfg.merge_from_list(["MY.LOSS1=2", "MY.DEPTH=1e1", "MY.NAME=1e3", "MY.TAGS=7", "MY.ANY=1e-1"])
    assert repr([*mine.values()]) == "[2.0, 2.0, 10, '1e3', ('7',), 0.1]"
    with pytest.raises(InputError, match=r"MY\.DEPTH must be a whole number"):
        cfg.merge_from_list(["MY.DEPTH", "deep"])
    with pytest.raises(InputError, match=r"Did you mean MY\.DEPTH"):
        mine.DEPHT = 1


def test_assignments_are_checked():
    cfg = get_cfg()
    cfg.DATASETS.TRAIN = "mine"
    cfg.MODEL.ARGS = {"a": {"b": 1}}
    cfg.merge_from_list(["MODEL.ARGS.a.c", "2"])
    assert (cfg.DATASETS.TRAIN, cfg.MODEL.ARGS.a) == (("mine",), {"b": 1, "c": 2})
    with pytest.raises(InputError, match="at least 1"):
        cfg.SOLVER.IMS_PER_BATCH = 0
    with pytest.raises(InputError, match="saved as YAML"):
        cfg.HOOKS = [{"NAME": object()}]
    assert get_cfg().HOOKS is not get_cfg().HOOKS


def test_tree_of_ones_own_is_not_held_to_the_engines_keys():
    cfg = CfgNode({"SEED": "any", "SOLVER": {"MAX_ITER": 1}})
    cfg.merge_from_list(["SEED", "other", "SOLVER.MAX_ITER", "2"])
    assert cfg == {"SEED": "other", "SOLVER": {"MAX_ITER": 2}}


def test_frozen_deprecated_renamed_and_computed_keys_as_in_fvcore():
    cfg = get_cfg()
    cfg.register_deprecated_key("SOLVER.OLD")
    cfg.register_renamed_key("OLDER", "SEED")
    cfg.freeze()
    with pytest.raises(AttributeError, match="immutable"):
        cfg.clone().SOLVER.GAMMA = 1
    cfg.COMPUTED_X = 1
    cfg.merge_from_list(["SOLVER.OLD", 1, "SEED", 2])
    with pytest.raises(KeyError, match="renamed"):
        cfg.merge_from_list(["OLDER", 1])
    cfg.defrost()
    cfg.SOLVER.GAMMA = 1
    assert (cfg.COMPUTED_X, cfg.SEED, cfg.SOLVER.GAMMA, "OLD" in cfg.SOLVER) == (1, 2, 1.0, False)


def merged(other):
    cfg = get_cfg()
    cfg.merge_from_other_cfg(other)
    return cfg


@pytest.mark.parametrize("last", ["MAX_ITER", "MAX_EPOCHS"])
def test_length_set_last_wins_by_any_route_and_survives_copies(load, write, last):
    first = "MAX_EPOCHS" if last == "MAX_ITER" else "MAX_ITER"
    write("base.yaml", f"SOLVER: {{{last}: 5, {first}: 5}}")
    assigned, indexed, updated = (overridden(f"SOLVER.{first}=5") for _ in range(3))
    setattr(assigned.SOLVER, last, 5)
    indexed.SOLVER[last] = 5
    updated.SOLVER.update({last: 5})
    from_file = load(f"_BASE_: base.yaml\nSOLVER: {{{last}: 5}}")
    plain = merged(CfgNode(CfgNode.load_yaml_with_base("mine.yaml")))
    listed = overridden(f"SOLVER.{first}=5", f"SOLVER.{last}=5")
    for cfg in (assigned, indexed, updated, from_file, plain, listed):
        assert (5 if last == "MAX_EPOCHS" else 0) == cfg.SOLVER.MAX_EPOCHS
    copies = [cfg.clone(), copy.copy(cfg), pickle.loads(pickle.dumps(cfg)), merged(cfg)]
    copies += [
        load(cfg.dump()),
        load(cfg.dump(sort_keys=True)),
        merged(CfgNode.load_cfg(cfg.dump())),
    ]
    assert all(other == cfg for other in copies)


PIECES = ["1e3", "007", "yes", "None", "~", "inf", "a", " ", ",", ": ", "#", "'", '"', "\\", "\n"]
PIECES += ["(", ")", "[", "]", "{", "}", "é", "\xa0", r"C:\new", ".", "-", "<<", "1", "*", "="]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(4)))


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.4:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        keyed = {rng.choice([random_text(rng), n, n + 0.5]): item for n, item in enumerate(items)}
        return rng.choice([items, tuple(items), keyed])
    numbers = [rng.randrange(-9, 10**20), 10.0 ** rng.randrange(-30, 30), float("-inf")]
    return rng.choice([None, rng.random() < 0.5, rng.choice(numbers), *[random_text(rng)] * 3])


def test_dump_is_plain_yaml_that_loads_back_equal(load):
    rng = random.Random(0)
    for _ in range(25):
        cfg = get_cfg()
        cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS = random_text(rng), random_text(rng)
        cfg.DATASETS.TRAIN = [random_text(rng) for _ in range(rng.randrange(4))]
        cfg.HOOKS = [{"NAME": random_text(rng), "x": random_value(rng)}]
        cfg.MODEL.ARGS = {random_text(rng): random_value(rng) for _ in range(20)}
        text = cfg.dump()
        again = load(text)
        assert again == cfg == yaml.safe_load(text)
        assert again.dump() == text  # equality alone would take 1 for True


@pytest.mark.parametrize("text", [".é", "..\n x", "a:\tb", 'a:"é', "C:\\é", ".\x7f"])
def test_escapes_in_a_dump_are_not_taken_for_a_windows_path(text):
    cfg = CfgNode({text: text})
    assert CfgNode.load_cfg(cfg.dump()) == yaml.safe_load(cfg.dump()) == {text: text}


def test_defined_keys_reach_old_and_new_configs():
    old, calls = get_cfg(), iter(range(100))
    define_key("MY.SIZES", (1,), "Sizes.", items=int, minimum=1)
    define_key("MY.FRESH", lambda: next(calls), "Another in each config.")
    define_section("MY.EXTRA", "Anything.")
    assert get_cfg().MY.FRESH != get_cfg().MY.FRESH
    old.merge_from_list(["MY.SIZES", "[2, 3e0]", "MY.EXTRA.a.b", "1"])
    assert (old.MY.SIZES, old.MY.EXTRA.a.b) == ((2, 3), 1)
    with pytest.raises(InputError, match=r"Each element of MY\.SIZES must be at least 1"):
        old.MY.SIZES = (0,)


@pytest.mark.parametrize("name", ["SEED", "SOLVER", "SEED.X", "MY..X", "MY X"])
def test_clashing_definition_is_refused(name):
    before = dict(KEYS)
    with pytest.raises(InputError, match=name):
        define_key(name, 123, "")
    assert before == KEYS


def test_differences():
    old = {"A": {"B": [1, [2]], "C": 1, "N": float("nan")}, "GONE": None}
    new = CfgNode({"A": {"B": (1, (2,)), "C": 2, "N": float("nan")}, "NEW": {"X": 0}})
    assert differences(old, new) == [("A.C", 1, 2), ("GONE", None, ABSENT), ("NEW.X", ABSENT, 0)]
    assert old != new
