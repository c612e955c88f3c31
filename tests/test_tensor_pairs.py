"""Every kind of tensor with every feature gives a plain loop's result, or is refused."""

import random
import re
from pathlib import Path

import pytest

from tests.runs import two_gpus
from tests.tensor_kinds import KINDS, Net
from tests.tensor_pairs import (
    CHOICES,
    FEATURES,
    STRATEGIES,
    assert_as_plain_loop,
    assert_plain_loop_fails,
    refusal,
)

pytestmark = pytest.mark.filterwarnings("ignore:Validating sparse tensor", "ignore:Sparse CSR")

# The key that each message must name. It must also name the tensor, which is always called `odd`.
REFUSED = {
    **{
        (kind, feature): key
        for kind in ("Sparse", "SparseByFunction")
        for feature, key in {
            "AdamW": "SOLVER.OPTIMIZER",
            "fused AdamW": "SOLVER.OPTIMIZER",
            "weight decay": "SOLVER.WEIGHT_DECAY",
        }.items()
    },
    ("Complex", "clipping by value"): "SOLVER.CLIP_GRADIENTS.CLIP_TYPE",
    ("Complex", "float16"): "SOLVER.AMP.DTYPE",
    ("Half", "float16"): "SOLVER.AMP.DTYPE",
}
WITH_DDP, UNUSED = ("ddp", "dp", "zero"), ("Unused", "UsedBySomeRanks")
# torch's own DDP and FSDP fail on these too.
REFUSED_ON_RANKS = {
    **{(k, s): "PARALLEL.DDP.FIND_UNUSED_PARAMETERS" for k in UNUSED for s in WITH_DDP},
    **{("SparseByFunction", strategy): "PARALLEL.STRATEGY" for strategy in WITH_DDP},
    **{
        (k, "fsdp", "float16"): "SOLVER.AMP.DTYPE" for k in ("Scalar", "Double", "BFloat", "Unused")
    },
}


def allowed(kind, features):
    return [feature for feature in features if feature and (kind, feature) not in REFUSED]


def on_ranks(kind, strategy, features):
    """Return `features` with those that the strategy needs, or None if it refuses the kind."""
    needed = ["find unused"] if kind in UNUSED and strategy in WITH_DDP else []
    cases = [(kind, strategy), *((kind, strategy, feature) for feature in features)]
    if not needed and any(case in REFUSED_ON_RANKS for case in cases):
        return None
    return [strategy, *needed, *allowed(kind, features)]


@pytest.mark.parametrize("kind", KINDS)
def test_one_process(kind, tmp_path):
    """Four runs have each feature once, in seeded company."""
    rng = random.Random(kind)
    rows = [rng.sample([*row, *[None] * (4 - len(row))], 4) for row in CHOICES]
    for index, features in enumerate(zip(*rows, strict=True)):
        assert_as_plain_loop(tmp_path / str(index), kind, allowed(kind, features))


# The simulated GPUs lose the device of a sparse tensor.
SPARSE = ("Sparse", "SparseByFunction", "ConstantBuffers")
ON_GPUS = [pytest.param(k, marks=[pytest.mark.gpu] * (k in SPARSE)) for k in KINDS]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ON_GPUS)
def test_one_gpu(kind, tmp_path):
    features = ["AdamW", "weight decay", "clipping by full_model", "EMA", "gradient norms"]
    assert_as_plain_loop(tmp_path, kind, allowed(kind, features), "cuda")


@pytest.mark.cuda
@two_gpus
def test_two_gpus(run_ranks, tmp_path):
    def train():
        for kind in ("UsedBySomeRanks", "Double", "Growing"):
            for strategy in ("zero", "fsdp"):
                features = on_ranks(kind, strategy, ["AdamW", "clipping by full_model", "EMA"])
                assert_as_plain_loop(tmp_path / kind / strategy, kind, features, "cuda")

    run_ranks(train, 2, device="cuda")


@pytest.mark.parametrize(("kind", "feature"), REFUSED)
def test_only_what_torch_cannot_do_is_refused(kind, feature, tmp_path):
    assert_plain_loop_fails(kind, [feature])
    message = refusal(tmp_path, kind, [feature])
    assert "layers.1.odd" in message and REFUSED[kind, feature] in message


def test_the_docs_list_the_keys_of_the_refused_pairs():
    page = (Path(__file__).parents[1] / "docs" / "tensors.md").read_text(encoding="utf-8")
    table = page.partition("## Refused pairs")[2]
    assert [key for key in (REFUSED | REFUSED_ON_RANKS).values() if key not in table] == []


def train_each(folder, strategy, cases):
    for index, (kind, wanted) in enumerate(cases):
        if features := on_ranks(kind, strategy, wanted):
            print(kind, features)  # the last one printed is the one that failed
            assert_as_plain_loop(folder / str(index), kind, features)


# zero averages its gradients with DDP, so in a quick run the two take the kinds in turn.
PARTS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


@pytest.mark.parametrize(
    ("strategy", "part"),
    [
        ("dp", "all"),
        *(pytest.param(name, "all", marks=pytest.mark.slow) for name in ("fsdp", "pipeline")),
        ("ddp", "even"),
        ("zero", "odd"),
        pytest.param("ddp", "odd", marks=pytest.mark.slow),
        pytest.param("zero", "even", marks=pytest.mark.slow),
    ],
)
def test_two_ranks(strategy, part, run_ranks, tmp_path):
    """Low precision and clipping each tensor would hide an error in the average."""
    rng = random.Random(strategy)
    always = ["weight decay", "clipping by full_model", "EMA", "gradient norms"]
    always += {"dp": ["gloo", "broadcast buffers"], "zero": ["recomputing"]}.get(strategy, [])
    cases = [
        (kind, [rng.choice([None, *CHOICES[0]]), rng.choice([None, "accumulation"]), *always])
        for kind in KINDS
        # On the CPU, dp is ddp. Its run serves to test DDP's options.
        if strategy != "dp"
        or any(True for _ in Net(kind).buffers())
        or kind in ("Complex", "Sliced")
    ]
    run_ranks(train_each, 2, tmp_path, strategy, cases[PARTS[part]])


def test_refusals_on_two_ranks(run_ranks, tmp_path):
    def messages():
        return [refusal(tmp_path, kind, features) for kind, *features in REFUSED_ON_RANKS]

    for own in run_ranks(messages, 2):
        for message, key in zip(own, REFUSED_ON_RANKS.values(), strict=True):
            assert re.search(r"layers\.[12]\.(odd|other|scalar)", message) and key in message


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_feature_under_each_strategy(kind, strategy, run_ranks, tmp_path):
    run_ranks(train_each, 2, tmp_path, strategy, [(kind, [feature]) for feature in FEATURES])
