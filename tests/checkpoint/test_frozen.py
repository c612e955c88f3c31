"""`SOLVER.SAVE_FROZEN False`."""

import os
import zlib

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import comm, hooks
from engine.checkpoint import DetectionCheckpointer, PeriodicCheckpointer, frozen
from engine.checkpoint.sources import Source
from engine.data import DatasetCatalog
from engine.utils import InputError
from tests.parallel.training import (
    Checks,
    Layers,
    QuietTrainer,
    assert_same_bits,
    build,
    config,
    final,
    refusal,
    under,
)

SETTINGS = {
    "SEED": 1,
    "MODEL.DEVICE": "cpu",
    "DATASETS.TRAIN": ["frozen_tokens"],
    "DATALOADER.NUM_WORKERS": 0,
    "HOOKS": [{"NAME": "EMA", "decay": 0.5}],
    "SOLVER.SAVE_FROZEN": False,
    "SOLVER.IMS_PER_BATCH": 8,
    "SOLVER.BASE_LR": 0.1,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.MAX_ITER": 6,
    "SOLVER.CHECKPOINT_PERIOD": 2,
}
LEFT_OUT = {"layers.0.weight", "layers.2.weight", "layers.2.bias", "layers.4.weight"}
ALL = LEFT_OUT | {f"layers.{layer}.{name}" for layer in (1, 3) for name in ("weight", "bias")}


class Trainer(QuietTrainer):
    """Trains layers 1 and 3, and freezes layer 1 after two steps. Layers 0 and 4 are tied."""

    @classmethod
    def build_model(cls, cfg):
        if "frozen_tokens" not in DatasetCatalog:
            tokens = torch.arange(48) % 11
            DatasetCatalog.register("frozen_tokens", lambda: TensorDataset(tokens, tokens.flip(0)))
        linear = [nn.Linear(7, 7) for _ in range(3)]
        model = Layers(nn.Embedding(11, 7), *linear, nn.Linear(7, 11, bias=False))
        model.layers[4].weight = model.layers[0].weight.requires_grad_(False)
        model.layers[2].requires_grad_(False)
        return model

    def before_step(self):
        self.model.layers[1].requires_grad_(self.iter < 2)
        super().before_step()

    @classmethod
    def test(cls, cfg, model):
        return {"weights": {"sum": sum(p.sum().item() for p in model.parameters())}}

    evaluates = False


def run(folder, settings=(), resume=False):
    trainer = build(folder, SETTINGS | dict(settings), Trainer)
    trainer.resume_or_load(resume)
    trainer.train()
    return trainer


def go_back(folder, name="model_0000003.pth"):
    """Leave the folder as a kill after that checkpoint would, and keep the final one beside it."""
    if comm.is_main_process():
        os.makedirs(folder / "unbroken")
        os.rename(folder / "model_final.pth", folder / "unbroken" / "model_final.pth")
        (folder / "last_checkpoint").write_text(name)
    comm.synchronize()


def read(path):
    return Source(str(path)).read(str(path))


def pretrained(folder):
    """A file with other weights than the constructor's."""
    if comm.is_main_process():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(77)
        torch.save(Trainer.build_model(None).state_dict(), folder / "pretrained.pth")
    comm.synchronize()
    return {"MODEL.WEIGHTS": str(folder / "pretrained.pth")}


def check_small_and_exact(folder, settings):
    run(folder, settings)
    saved = read(folder / "model_0000003.pth")
    assert set(saved["frozen_checksums"]) == LEFT_OUT
    assert set(saved["model"]) == set(saved["trainer"]["hooks"]["EMA"]["average"]) == ALL - LEFT_OUT
    go_back(folder)
    assert run(folder, settings, resume=True).start_iter == 4
    assert set(read(folder / "model_0000005.pth")["model"]) == ALL - LEFT_OUT
    assert set(final(folder)["model"]) == ALL
    assert_same_bits(folder, folder / "unbroken")
    averages = [final(each)["trainer"]["hooks"]["EMA"] for each in (folder, folder / "unbroken")]
    torch.testing.assert_close(*(each["average"] for each in averages), rtol=0, atol=0)


@pytest.mark.parametrize("from_file", [False, True])
def test_periodic_checkpoints_lack_what_never_changed_and_resume_exactly(tmp_path, from_file):
    check_small_and_exact(tmp_path / "run", pretrained(tmp_path) if from_file else {})


on_two_ranks = Checks(2)
test_on_two_ranks = on_two_ranks.as_test()


@on_two_ranks.each("ddp", "zero", "fsdp", "pipeline")
def resume_exactly_and_refuse_other_weights(folder, strategy):
    settings = under(strategy) | pretrained(folder)
    check_small_and_exact(folder / "run", settings)
    if comm.is_main_process():
        (folder / "run" / "last_checkpoint").write_text("model_0000003.pth")
    comm.synchronize()
    assert "layers.2.weight" in refusal(run, folder / "run", under(strategy), True)
    build(folder / "run", SETTINGS | settings | under("ddp"), Trainer).resume_or_load()


def test_a_resume_names_the_frozen_weights_that_differ(tmp_path):
    run(tmp_path)
    go_back(tmp_path)
    trainer = build(tmp_path, SETTINGS, Trainer)
    trainer.model.layers[2].weight.data[3, 4] += 1e-6
    with pytest.raises(InputError, match=r"leaves out: layers\.2\.weight\. Resume with"):
        trainer.resume_or_load()


def test_a_finished_run_that_is_made_longer_keeps_small_checkpoints(tmp_path):
    settings = pretrained(tmp_path)
    run(tmp_path / "run", settings)
    run(tmp_path / "run", settings | {"SOLVER.MAX_ITER": 8}, resume=True)
    assert set(read(tmp_path / "run" / "model_0000007.pth")["frozen_checksums"]) == LEFT_OUT


def test_initial_weights_that_the_first_launch_moved_are_found(tmp_path):
    run(tmp_path)
    settings = {"MODEL.WEIGHTS": str(tmp_path / "model_final.pth"), "SEED": 2}
    settings |= {"SOLVER.MAX_EPOCHS": 1}
    run(tmp_path, settings)
    go_back(tmp_path)
    run(tmp_path, settings, resume=True)
    assert_same_bits(tmp_path, tmp_path / "unbroken")


def test_evaluation_and_new_runs_complete_the_file_or_refuse_it(tmp_path):
    folder, weights = tmp_path / "run", pretrained(tmp_path)
    run(folder, weights)

    def evaluate(more, resume):
        more = {"OUTPUT_DIR": str(folder), "DATASETS.TEST": ["frozen_tokens"], **more}
        return Trainer.evaluate(config(SETTINGS | more), resume)

    whole = evaluate({}, resume=True)
    go_back(folder, "model_0000005.pth")
    assert evaluate(weights, resume=True) == whole
    periodic = {"MODEL.WEIGHTS": str(folder / "model_0000005.pth")}
    assert "layers.0.weight" in refusal(evaluate, periodic, False)
    assert "layers.0.weight" in refusal(run, tmp_path / "new", periodic)

    run(tmp_path / "seeded")
    periodic = {"MODEL.WEIGHTS": str(tmp_path / "seeded" / "model_0000005.pth")}
    loaded = run(tmp_path / "new", periodic | {"SOLVER.MAX_ITER": 0}).model.state_dict()
    torch.testing.assert_close(loaded, final(tmp_path / "seeded")["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.mul_(0.99),
        lambda weight: weight.data[17].add_(1),
        lambda weight: weight[17, 5].add_(1),
        lambda weight: setattr(weight, "data", weight.data + 1),
    ],
)
def test_a_frozen_parameter_that_changes_without_an_optimizer_is_saved(tmp_path, change):
    model = nn.Linear(600, 40).requires_grad_(False)
    checkpointer = DetectionCheckpointer(model, tmp_path, save_frozen=False)
    checkpointer.resume_or_load("", resume=False)
    change(model.weight)
    PeriodicCheckpointer(checkpointer, 1).step(0)
    assert list(read(tmp_path / "model_0000000.pth")["model"]) == ["weight"]


def test_saves_and_evaluations_do_not_read_the_frozen_weights_again(tmp_path, monkeypatch):
    trainer = build(tmp_path, SETTINGS, Trainer)
    trainer.register_hooks([hooks.EvalHook(1, dict)])
    trainer.resume_or_load(False)
    sizes, crc32 = [], zlib.crc32

    class Counting:
        crc32 = staticmethod(lambda data: sizes.append(len(data)) or crc32(data))

    monkeypatch.setattr(frozen, "zlib", Counting)
    trainer.train()
    assert sizes
    assert sizes.count(7 * 7 * 4) == 1  # layer 1, once it is frozen
    assert 11 * 7 * 4 not in sizes
