"""Hybrid sharding and tensor parallelism on four ranks, against one process."""

import itertools

import pytest
import torch

from engine import comm
from engine.hooks import CallbackHook, GradNorm
from engine.parallel.shards import local_part
from tests.parallel.layouts import LAYOUTS, MAIN
from tests.parallel.training import (
    GPT,
    Checks,
    assert_same_bits,
    build,
    final,
    starting_weights,
    train,
    update_error,
)

SAVED = "model_0000001.pth"
BASE = GPT | {"HOOKS": [{"NAME": "EMA", "decay": 0.5}]}
UNSCORED = BASE | {"DATASETS.TEST": ()}
DROPOUT = UNSCORED | {"MODEL.ARGS.DROPOUT": 0.3}
OTHERS = [name for name in LAYOUTS if name not in MAIN]
checks = Checks(4)


def record(folder, settings):
    """Train, and return the scores, the losses and the gradient norms."""
    trainer = build(folder, settings)
    trainer.register_hooks([GradNorm(period=1)])
    results = trainer.train()
    names = [n for n in trainer.storage.histories() if n.startswith(("grad_norm/", "total_loss"))]
    return results, {n: [v for v, _ in trainer.storage.history(n).values()] for n in names}


def record_each(root, names):
    return {name: record(root / name, BASE | LAYOUTS[name]) for name in names}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, starting_weights(BASE), record(folder, BASE)


def average_in(folder):
    return final(folder)["trainer"]["hooks"]["EMA"]["average"]


@pytest.mark.parametrize(
    "names", [MAIN, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=" ".join
)
def test_the_gpt_trains_and_scores_as_in_one_process(alone, run_ranks, tmp_path, names):
    reference, start, (results, curves) = alone
    by_rank = run_ranks(record_each, 4, tmp_path, names)
    for name in names:
        error = update_error(start, tmp_path / name, reference)
        print(f"GPT under {name}: {error:.1e}")
        assert error < 1e-4
        torch.testing.assert_close(average_in(tmp_path / name), average_in(reference))
        for own in by_rank:
            assert own[name][0]["language"] == pytest.approx(results["language"], rel=1e-5)
            torch.testing.assert_close(own[name][1], curves, rtol=1e-4, atol=0)


@checks.each("tensor+fsdp", slow=[name for name in LAYOUTS if name != "tensor+fsdp"])
def a_resume_with_dropout_gives_the_same_bits(folder, name):
    settings = DROPOUT | LAYOUTS[name]
    train(folder / "a", settings)
    assert (folder / "a" / SAVED).is_dir()
    train(folder / "b", settings, folder / "a" / SAVED)
    assert_same_bits(folder / "a", folder / "b")


def resume_from_each_other(root, layouts):
    for name, layout in layouts.items():
        train(root / name, UNSCORED | layout)
    for first, second in itertools.permutations(layouts, 2):
        settings = UNSCORED | layouts[second]
        train(root / f"{first} to {second}", settings, root / first / SAVED)


@pytest.mark.slow
def test_each_layout_resumes_from_each_other(run_ranks, tmp_path):
    plain = {name: {"PARALLEL.STRATEGY": name} for name in ("ddp", "fsdp", "pipeline")}
    layouts = {name: LAYOUTS[name] for name in (*MAIN, "tensor")} | plain
    run_ranks(resume_from_each_other, 4, tmp_path, layouts)
    folders = [f"{first} to {second}" for first, second in itertools.permutations(layouts, 2)]
    for name in MAIN:
        train(tmp_path / f"{name} to one", UNSCORED, tmp_path / name / SAVED)
        folders.append(f"{name} to one")
    train(tmp_path / "alone", UNSCORED)
    start = starting_weights(UNSCORED)
    errors = {name: update_error(start, tmp_path / name, tmp_path / "alone") for name in folders}
    print(f"{len(errors)} resumes: {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-4, errors


def dropout_masks(trainer):
    masks = []
    trainer.model.blocks[0].dropout.register_forward_hook(
        lambda _, inputs, output: masks.append((output == 0).flatten().tolist())
    )
    return masks


@checks
def a_group_shares_its_dropout_after_a_resume_from_ddp_and_a_hook_that_draws(folder):
    train(folder / "ddp", DROPOUT)
    trainer = build(folder / "tensor", DROPOUT | LAYOUTS["tensor+replicas"])
    trainer.checkpointer.load(str(folder / "ddp" / SAVED))
    trainer.start_iter, masks = 2, dropout_masks(trainer)
    if comm.is_main_process():
        trainer.register_hooks([CallbackHook(after_step=lambda _: torch.rand(5))])
    trainer.train()
    by_rank = comm.all_gather(masks)
    assert by_rank[0] == by_rank[1] != by_rank[2] == by_rank[3]

    again = build(folder / "again", DROPOUT)  # and no two ranks of ddp get one group's state
    again.checkpointer.load(str(folder / "tensor" / "model_final.pth"))
    again.start_iter, again.max_iter, masks = 4, 5, dropout_masks(again)
    again.train()
    assert len(set(map(repr, comm.all_gather(masks)))) == 4


@checks.each(*MAIN)
def each_rank_holds_its_share(folder, name):
    block = build("", GPT | LAYOUTS[name]).model.blocks[0]
    split, unsplit = {"hybrid": (2, 2), "tensor+replicas": (2, 1), "tensor+fsdp": (4, 2)}[name]
    assert local_part(block.queries_keys_values.weight).numel() == 3 * 16 * 16 // split
    assert local_part(block.narrow.weight).numel() == 4 * 16 * 16 // split
    assert local_part(block.attention_norm.weight).numel() == 16 // unsplit


SWITCHES = {
    "meta": {"MODEL.ARGS.META": True},
    "recomputed": {"MODEL.ACTIVATION_CHECKPOINTING": True},
    "compiled": {"MODEL.COMPILE.ENABLED": True, "MODEL.COMPILE.BACKEND": "eager"},
    "skipping": {"RECOVERY.NON_FINITE": "skip", "RECOVERY.OUT_OF_MEMORY": "split"},
}


@checks.each(slow=[f"{name} {switch}" for name in MAIN for switch in SWITCHES])
def a_switch_changes_no_result(folder, case):
    name, switch = case.split()
    settings = DROPOUT | LAYOUTS[name]
    train(folder / "off", settings)
    train(folder / "on", settings | SWITCHES[switch])
    assert_same_bits(folder / "on", folder / "off")


test_on_four_ranks = checks.as_test()
