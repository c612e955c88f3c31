"""Every strategy trains, evaluates and resumes as one process does."""

import pytest

from engine import comm
from tests.parallel.training import (
    GPT,
    MLP,
    SOLVER,
    assert_same_bits,
    starting_weights,
    train,
    under,
    update_error,
)

SMALL = {"mlp": MLP, "gpt": GPT}
THREE_STEPS = SOLVER | {"SOLVER.IMS_PER_BATCH": 96, "SOLVER.MAX_ITER": 3}
FULL_SIZE = {
    "mlp": {"file": MLP["file"], **THREE_STEPS, "SOLVER.BASE_LR": 0.1},
    "gpt": {"file": GPT["file"], **THREE_STEPS},
}
LAYOUTS = [("ddp", 2), ("zero", 2), ("fsdp", 2), ("pipeline", 2), ("pipeline", 4)]
SAVED = "model_0000001.pth"


def train_and_resume(root, models):
    results, ranks = {}, comm.get_world_size()
    for name, settings in models.items():
        for strategy in [strategy for strategy, size in LAYOUTS if size == ranks]:
            folder = root / f"{name}-{strategy}-{ranks}"
            trainer = train(folder, settings | under(strategy))
            losses = [value for value, _ in trainer.storage.history("total_loss").values()]
            results[name, strategy] = trainer.results, losses
            train(f"{folder}-resumed", settings | under(strategy), folder / SAVED)
    return results


def resume_on_three(root, models):
    for name, settings in models.items():
        train(root / f"{name}-fsdp-3", settings | under("fsdp"), root / f"{name}-fsdp-2" / SAVED)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(SMALL, id="small"),
        pytest.param(FULL_SIZE, id="full", marks=pytest.mark.slow),
    ],
)
def runs(request, run_ranks, tmp_path_factory):
    root, models = tmp_path_factory.mktemp("strategies"), request.param
    results = {ranks: run_ranks(train_and_resume, ranks, root, models) for ranks in (2, 4)}
    run_ranks(resume_on_three, 3, root, models)
    alone = {name: train(root / name, settings) for name, settings in models.items()}
    start = {name: starting_weights(settings) for name, settings in models.items()}
    return root, start, results, alone


@pytest.mark.parametrize(("strategy", "ranks"), [*LAYOUTS, ("fsdp", 3)])
@pytest.mark.parametrize("model", SMALL)
def test_every_update_is_that_of_one_process(runs, model, strategy, ranks):
    root, start, *_ = runs
    error = update_error(start[model], root / f"{model}-{strategy}-{ranks}", root / model)
    print(f"{model} under {strategy} on {ranks} ranks: {error:.4%}")
    assert error < 0.01


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
@pytest.mark.parametrize("model", SMALL)
def test_resumed_run_ends_with_the_same_bits(runs, model, strategy, ranks):
    folder = runs[0] / f"{model}-{strategy}-{ranks}"
    assert (folder / SAVED).is_dir() == (strategy != "ddp")
    assert_same_bits(f"{folder}-resumed", folder)


@pytest.mark.parametrize(("strategy", "ranks"), LAYOUTS)
@pytest.mark.parametrize("model", SMALL)
def test_losses_and_scores_are_those_of_one_process(runs, model, strategy, ranks):
    *_, results, alone = runs
    ((task, scores),) = alone[model].results.items()
    losses = [value for value, _ in alone[model].storage.history("total_loss").values()]
    for own in results[ranks]:
        assert own[model, strategy][0][task] == pytest.approx(scores, rel=1e-4)
        assert own[model, strategy][1] == pytest.approx(losses, rel=1e-4)
