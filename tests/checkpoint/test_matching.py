import itertools
import random
from collections import OrderedDict

import pytest
import torch
from torch import nn

from engine.checkpoint.matching import match_weights
from engine.utils import InputError


def network(classes=3):
    layers = OrderedDict(body=nn.Linear(4, 5), norm=nn.BatchNorm1d(5), head=nn.Linear(5, classes))
    return nn.Sequential(layers)


def wrap(model, prefix):
    for name in reversed(prefix.split(".")[:-1]):
        model = nn.ModuleDict({name: model})
    return model


def match(model, weights, **options):
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    return match_weights(shapes, weights, source="w.pth", **options)


def paired(ours, theirs, **options):
    """The file's key that each key of the model gets."""
    weights = {key: key for key in theirs}
    return dict(match_weights(dict.fromkeys(ours), weights, source="w.pth", **options).state)


PREFIXES = [
    "",
    "module.",
    "_orig_mod.",
    "module._orig_mod.",
    "_orig_mod.module.",
    "model._orig_mod.",
]


@pytest.mark.parametrize(("in_model", "in_file"), list(itertools.product(PREFIXES, repeat=2)))
def test_prefixes_on_either_side(in_model, in_file):
    ours, theirs = network(), network()
    model = wrap(ours, in_model)
    found = match(model, wrap(theirs, in_file).state_dict())
    model.load_state_dict(found.state, strict=True)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert found.table() == ""
    assert found.state._metadata[f"{in_model}norm"] == {"version": 2}


def test_real_children_called_module_survive_any_wrapping():
    rng = random.Random(0)
    for _ in range(200):
        paths = (rng.choices(["module", "model", "a"], k=rng.randrange(4)) for _ in range(8))
        keys = sorted({".".join([*path, "weight"]) for path in paths})
        prefix = rng.choice(PREFIXES[:5])
        compiled = {key: prefix + key.replace("a.", "a._orig_mod.") for key in keys}
        assert paired(keys, reversed(compiled.values())) == compiled
        assert paired(compiled.values(), keys) == {new: key for key, new in compiled.items()}


def test_networks_wrapped_one_by_one():
    assert paired(["g.w", "d.w"], ["d.module.w", "g.module.w"]) == {
        "g.w": "g.module.w",
        "d.w": "d.module.w",
    }


def test_part_of_a_model_with_a_child_called_module():
    assert paired(["w", "module.w"], ["module.w"]) == {"module.w": "module.w"}


def test_lightning_module_with_other_children():
    found = match(network(), {**wrap(network(), "model.").state_dict(), "loss.w": torch.ones(3)})
    assert (found.missing, found.unexpected) == ([], ["loss.w"])


def test_other_head_is_left_out_and_listed():
    model, theirs = network(3), network(10)
    found = match(model, theirs.state_dict())
    assert model.load_state_dict(found.state, strict=False).missing_keys == [
        "head.weight",
        "head.bias",
    ]
    assert torch.equal(model.body.weight, theirs.body.weight)
    assert found.wrong_shape == [("head.weight", (10, 5), (3, 5)), ("head.bias", (10,), (3,))]
    assert (found.missing, found.unexpected) == ([], [])
    assert "file (10, 5), model (3, 5)" in found.table()


def test_value_that_is_no_tensor_is_a_wrong_shape():
    found = match(network(), {**network().state_dict(), "head.bias": "none"})
    assert found.wrong_shape == [("head.bias", None, (3,))]


def test_batch_counter_is_not_missed():
    weights = {k: v for k, v in network().state_dict().items() if "tracked" not in k}
    assert match(network(), weights).missing == []


def test_suffixes_take_the_longest_and_whole_parts():
    ours = ["net.conv.w", "net.res.conv.w", "net.deconv.w"]
    assert paired(ours, ["module.conv.w", "module.res.conv.w"], by_suffix=True) == {
        "net.conv.w": "module.conv.w",
        "net.res.conv.w": "module.res.conv.w",
    }


def test_suffix_that_fits_two_keys_is_refused():
    with pytest.raises(InputError, match=r"ambiguous.*conv\.w fits both a\.conv\.w and b\.conv\.w"):
        paired(["a.conv.w", "b.conv.w"], ["conv.w"], by_suffix=True)


def test_shape_settles_a_shared_suffix():
    shapes = {"stem.conv.w": (2,), "head.conv.w": (3,)}
    found = match_weights(shapes, {"conv.w": torch.ones(2)}, by_suffix=True, source="w.pth")
    assert (list(found.state), found.missing) == (["stem.conv.w"], ["head.conv.w"])


def test_no_match_shows_both_sides():
    with pytest.raises(InputError, match=r"(?s)w\.pth.*fc\.weight.*body\.weight.*architecture"):
        match(network(), wrap(nn.Linear(2, 2), "fc.").state_dict())
    with pytest.raises(InputError, match="matching_heuristics=True"):
        match(wrap(network(), "backbone."), network().state_dict())
    with pytest.raises(InputError, match="none of their shapes"):
        match(nn.BatchNorm1d(2), nn.BatchNorm1d(3).state_dict())


def test_table_of_hundreds_of_keys_is_short_and_counts_them_all():
    ours = ["w", *(f"blocks.{n}.{part}.weight" for n in range(200) for part in ("attn", "mlp"))]
    theirs = ["w", *(f"blob{n}" for n in range(300))]
    table = match_weights(dict.fromkeys(ours), dict.fromkeys(theirs), source="w.pth").table()
    rows = table.splitlines()[2:]
    assert len(rows) < 20
    assert sum(int(row.split()[-1]) for row in rows) == 700
    assert "blocks.*.attn.weight" in table
