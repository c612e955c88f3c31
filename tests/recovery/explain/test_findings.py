"""`--explain` names the planted samples and the planted layer.

Unshuffled, sample i is in iteration i // 12, on rank i % ranks.
"""

import itertools
import json
import math

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from engine import SimpleTrainer, default_setup, load_config
from engine.data import TrainingSampler
from tests import planted as by_iteration
from tests.parallel.layouts import MAIN, words_of
from tests.recovery.explain.planted import network, planting, samples
from tests.runs import CUDA, fault

SKIP = ("RECOVERY.NON_FINITE", "skip")
FLOAT16 = ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16")
slow = pytest.mark.slow


def summary(found):
    return tuple(found[key] for key in ("iteration", "rank", "samples", "module", "phase"))


def incidents(run):
    return [json.loads(line) for line in (run.folder / "incidents.json").read_text().splitlines()]


@pytest.mark.parametrize(
    ("strategy", "phase"),
    [
        pytest.param(*case, marks=() if case == ("fsdp", "backward") else slow)
        for case in itertools.product(["ddp", "fsdp", "zero", "pipeline"], ["forward", "backward"])
    ],
)
def test_it_names_the_planted_sample_and_layer(run, explain, strategy, phase):
    words = (*planting(**{phase: [77]}), "PARALLEL.STRATEGY", strategy)
    words += ("PARALLEL.PIPELINE.CHUNKS", 2)
    (stop,) = incidents(run.train(*words, ranks=2, expect=1))
    assert stop["iteration"] == {"forward": 6, "backward": 7}[phase]  # a step late, for a gradient
    found = explain(stop["iteration"], *words, ranks=2)
    assert summary(found) == (6, 1, [77], "layers.2", phase)
    assert found["replay"]["first_iteration"] == 4 and found["replay"]["same_loss"]
    assert "the module layers.2" in run.output and "77 (rank 1)" in run.output


@slow
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layout", MAIN)
def test_it_names_the_sample_once_on_each_layout(run, explain, layout, phase):
    words = (*planting(**{phase: [77]}), *SKIP, *words_of(layout))
    run.train(*words, ranks=4)
    rank = 1 if layout == "hybrid" else 2  # the first of the second group
    assert summary(explain(6, *words, ranks=4)) == (6, rank, [77], "layers.2", phase)


@slow
def test_it_names_a_split_layer_that_fails_on_one_of_its_ranks(run, explain):
    words = by_iteration.planting(by_iteration.plant("nan", 3, rank=1))
    words += [*SKIP, "MODEL.ARGS.random", False, "SOLVER.MAX_ITER", 5, "PARALLEL.TENSOR.SIZE", 2]
    run.train(*words, ranks=2)
    assert explain(3, *words, ranks=2)["module"] == "layers.0"


@slow
def test_offenders_on_several_ranks_and_micro_batches_of_shuffled_data(run, explain):
    planted = {
        "input": range(0, 240, 18),
        "backward": range(1, 240, 18),
        "label": range(2, 240, 18),
    }
    words = (*planting(**{kind: list(each) for kind, each in planted.items()}), *SKIP)
    words += ("MODEL.ARGS.shuffle", True, "SOLVER.MAX_ITER", 1)
    words += ("SOLVER.IMS_PER_BATCH", 48, "SOLVER.ACCUMULATE_STEPS", 2)
    run.train(*words, ranks=2)
    batch = TrainingSampler(240, seed=3).indices(range(48)).tolist()
    expected = {(i, at % 2, at // 24) for at, i in enumerate(batch) if i % 18 < 3}
    assert len({place[1:] for place in expected}) == 4
    found = explain(0, *words, ranks=2)
    assert {(o["sample"], o["rank"], o["micro_batch"]) for o in found["offenders"]} == expected
    assert sorted(found["samples"]) == sorted(index for index, *_ in expected)


@pytest.mark.parametrize(("kind", "module"), [("input", "layers.0.inner.0"), ("label", "")])
def test_a_value_in_the_data_with_batches_of_dicts_and_their_files(
    run, explain, tmp_path, kind, module
):
    (tmp_path / "29.png").touch()
    words = (*planting(**{kind: [29]}), "MODEL.ARGS.files", tmp_path, *SKIP)
    run.train(*words)
    found = explain(2, *words)
    assert summary(found) == (2, 0, [29], module, "forward")
    assert found["files"] == [f"{tmp_path}/29.png"] and found["files"][0] in run.output


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    "options",
    [
        ("MODEL.ACTIVATION_CHECKPOINTING", True, "MODEL.BLOCKS", "[layers.?]"),
        ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "bfloat16"),
        FLOAT16,
        ("MODEL.META_ARCHITECTURE", "TwoNetworks"),
        pytest.param(
            ("MODEL.COMPILE.ENABLED", True, "MODEL.COMPILE.BACKEND", "aot_eager"), marks=slow
        ),
        pytest.param(CUDA, marks=pytest.mark.cuda),
        pytest.param((*CUDA, *FLOAT16), marks=pytest.mark.cuda),
    ],
    ids=lambda options: "-".join(map(str, options[-2:])),
)
def test_other_ways_to_train(run, explain, options, phase):
    words = (*planting(**{phase: [77]}), *options, *SKIP, "SOLVER.MAX_ITER", 8)
    run.train(*words)
    found = explain(6, *words)
    assert summary(found) == (6, 0, [77], "layers.2", phase) and found["replay"]["same_loss"]


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_gpus(run, explain, strategy):
    words = (*planting(backward=[77]), *CUDA, "PARALLEL.STRATEGY", strategy)
    run.train(*words, ranks=2, expect=1)
    assert summary(explain(7, *words, ranks=2)) == (6, 1, [77], "layers.2", "backward")


def test_the_overflow_of_a_loss_scale_is_no_fault(run, explain):
    words = (*planting(huge_label=[5]), *FLOAT16, "SOLVER.MAX_ITER", 2)
    run.train(*words)
    found = explain(0, *words)
    assert found["phase"] is None and found["samples"] == [5] and "overflow" in found["notes"][0]


@pytest.mark.parametrize(
    ("kind", "ranks", "strategy"),
    [
        ("huge_input", 1, "ddp"),
        ("huge_label", 1, "ddp"),
        pytest.param("huge_label", 2, "fsdp", marks=slow),
        pytest.param("huge_label", 2, "pipeline", marks=slow),
    ],
)
def test_a_spike_names_the_samples_that_stand_out(run, explain, kind, ranks, strategy):
    words = (*planting(**{kind: [73, 80]}), "PARALLEL.STRATEGY", strategy, "SOLVER.MAX_ITER", 7)
    words += ("PARALLEL.PIPELINE.CHUNKS", 2)
    run.train(*words, ranks=ranks)
    found = explain(6, *words, ranks=ranks)
    assert sorted(found["samples"]) == [73, 80] and found["phase"] is None
    assert found["replay"]["same_loss"]
    norms = [layer["grad_norm"] for layer in found["largest_layers"]]
    assert norms == sorted(norms, reverse=True) and len(norms) == 5
    if kind == "huge_label":
        assert found["module"] == "layers.4"


def test_weights_that_a_hook_spoils_blame_no_sample(run, explain):
    words = (*planting(), "HOOKS", "[{NAME: SpoilWeights, at: 5}]")
    run.train(*words, expect=1)
    assert summary(explain(6, *words)) == (5, None, [], "layers.3", "update")


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_fault_of_one_rank_in_a_split_step_names_the_rank_and_no_sample(run, explain, strategy):
    memory = by_iteration.plant("memory", 3, 4, rank=1, fits=3)
    nan = by_iteration.plant("nan", 4, phase="backward", rank=1, layer=1)
    words = (*by_iteration.planting(memory, nan), *SKIP, "RECOVERY.OUT_OF_MEMORY", "split")
    words += ("PARALLEL.STRATEGY", strategy, "SOLVER.IMS_PER_BATCH", 8, "SOLVER.MAX_ITER", 6)
    run.train(*words, ranks=2)
    found = explain(4, *words, ranks=2)
    assert summary(found) == (4, 1, [], "layers.4", "backward") and found["replay"]["same_loss"]


def test_a_fault_that_does_not_recur_blames_no_sample(run, explain, tmp_path):
    words = (*fault("nan", 2, once=str(tmp_path / "once")), "SOLVER.MAX_ITER", 4)
    run.train(*words, expect=1)
    found = explain(2, *words)  # the replay has no fault
    assert found["phase"] is None and found["replay"]["same_loss"] is False
    (tmp_path / "once").unlink()
    found = explain(2, *words)  # the replay has it, but only in the step's first pass
    assert summary(found) == (2, 0, [], None, "forward") and "did not recur" in run.output


class Batches(torch.nn.Module):
    """Takes the forms of batch that `COLLATE` makes. Its mask is infinite in every step."""

    def __init__(self):
        super().__init__()
        self.mask, self.layers = torch.nn.Threshold(1, -math.inf), network()

    def forward(self, batch):
        inputs, targets = (torch.stack([*each]) for each in batch[:2])
        return self.mask(inputs).exp().sum() + (self.layers(inputs) - targets).square().mean()


COLLATE = {
    "zipped": lambda pairs: tuple(zip(*pairs, strict=True)),
    "ragged": lambda pairs: [*default_collate(pairs), torch.zeros(5)],
}


@pytest.mark.parametrize("form", COLLATE)
def test_the_batches_of_a_users_collate_function(run, explain, form):
    def main(args):
        default_setup(load_config(args), args)
        loader = DataLoader(samples({"forward": [10]}), 7, collate_fn=COLLATE[form])
        optimizer = torch.optim.SGD((model := Batches()).parameters(), 0.1)
        SimpleTrainer(model, loader, optimizer).train(0, 2)

    run.train(main=main, expect=1)
    found = explain(1, main=main)
    if form == "ragged":
        assert found["samples"] == [] and "cannot be cut" in run.output
        assert found["offenders"][0]["batch"] == [*range(7, 14)]
    else:
        assert found["samples"] == [10]
    assert found["module"] == "layers.2"
