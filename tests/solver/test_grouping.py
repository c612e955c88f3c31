"""Which parameters get which settings, in a new run and in a resumed one."""

import copy
import logging

import pytest
import torch
from torch import nn

from engine import SimpleTrainer, hooks
from engine.solver import build_lr_scheduler, build_optimizer
from engine.solver.layers import is_norm_layer
from engine.tasks.language.gpt import GPT
from engine.utils import InputError
from tests.parallel import training
from tests.parallel.training import config, random_batches
from tests.release.checkout import ROOT, extract, is_in_history, run_python

BATCHES = random_batches(5, steps=1)


def layer(name, *shape, child=None):
    def forward(self, x):
        return x * self.weight

    module = type(name, (nn.Module,), {"forward": forward})()
    module.weight, module.child = nn.Parameter(torch.ones(shape)), child
    return module


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        *(
            (layer(name, 4), True)
            for name in (
                *("LlamaRMSNorm", "T5LayerNorm", "LayerNorm", "RmsNorm2d", "EvoNorm2dB0"),
                *("FrozenBatchNorm2d", "Qwen3NextRMSNormGated", "LayerNormalization"),
            )
        ),
        (layer("GlobalResponseNorm", 1, 1, 1, 4), True),
        (layer("BatchNormAct2d", 4, child=nn.ReLU()), True),
        (layer("CohereLayerNorm", 2, 4), True),
        (layer("PreNorm", 4, child=nn.Linear(4, 4)), False),
        (layer("WeightNormConv", 4, 4, 3), False),
        (layer("NormedLinear", 4), False),
        (layer("NormalPrior", 4), False),
        (layer("LayerScale", 4), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_normalization_layers_are_found_by_their_class_names(module, expected):
    assert is_norm_layer(module) == expected


def settings_by_name(model, optimizer, *keys):
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    return {
        n: tuple(groups[p][k] for k in keys) for n, p in model.named_parameters() if p in groups
    }


def muons(model):
    optimizer = build_optimizer(config({"SOLVER.OPTIMIZER": "Muon"}), model)
    return {
        n for n, member in settings_by_name(model, optimizer, "member").items() if member == (0,)
    }


def test_muon_gets_only_hidden_matrices():
    plain = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    assert muons(plain) == {"1.weight", "2.weight"}
    head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    named = nn.ModuleDict(
        {"classifier": head, "box_head": nn.Linear(4, 4), "body": nn.Linear(4, 4)}
    )
    assert muons(named) == {"classifier.0.weight", "body.weight"}
    gpt = GPT(config(training.GPT))
    assert muons(gpt) == {n for n, p in gpt.named_parameters() if "blocks" in n and p.ndim == 2}


@pytest.mark.slow
def test_a_llama_has_its_norms_embeddings_and_head_found():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    decays = settings_by_name(model, build_optimizer(config({}), model), "weight_decay")
    assert {n for n in decays if decays[n] == (0,)} == {n for n in decays if "norm" in n}
    assert muons(model) == {name for name in decays if "_proj" in name}


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 4), layer("MyRMSNorm", 4), nn.Linear(4, 4), nn.Linear(4, 3)]
    return training.Layers(*layers)


def rows(*given):
    return {"SOLVER.PARAM_GROUPS": list(given)}


def test_each_field_comes_from_the_first_row_that_has_it():
    model = network()
    settings = {"SOLVER.BASE_LR": 1, "SOLVER.WEIGHT_DECAY": 0.5, "SOLVER.BIAS_LR_FACTOR": 2}
    text = (
        "[{PATTERN: layers.0, LR_FACTOR: 1e-1}, {PATTERN: '*.bias', WEIGHT_DECAY: 0},"
        " {PATTERN: '^layers\\.[01]', LR_FACTOR: 3, WEIGHT_DECAY: 0.25}]"
    )
    optimizer = build_optimizer(config(settings | {"SOLVER.PARAM_GROUPS": text}), model)
    assert settings_by_name(model, optimizer, "lr", "weight_decay") == {
        "layers.0.weight": (0.1, 0.25),
        "layers.0.bias": (0.2, 0),
        "layers.1.weight": (3, 0.25),
        **{f"layers.{index}.weight": (1, 0.5) for index in (2, 3)},
        **{f"layers.{index}.bias": (2, 0) for index in (2, 3)},
    }


def test_a_pattern_matches_whole_parts_of_a_name():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(12)))
    optimizer = build_optimizer(config(rows({"PATTERN": "1.*", "LR_FACTOR": 0})), model)
    rates = settings_by_name(model, optimizer, "lr")
    assert [name for name in rates if rates[name] == (0,)] == ["1.weight"]


def test_with_several_networks_patterns_match_the_whole_models_names(tmp_path):
    settings = {"file": "examples/gan_digits.yaml", "MODEL.DEVICE": "cpu", "SOLVER.BASE_LR": 1}
    trainer = training.build(tmp_path, settings | rows({"PATTERN": "generator", "LR_FACTOR": 3}))
    rates = {o.name: {g["lr"] for g in o.optimizer.param_groups} for o in trainer.objectives}
    assert sorted(map(sorted, rates.values())) == [[1], [3]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([{"PATTERN": "layres", "LR_FACTOR": 1}], "matches no parameter. Did you mean layers"),
        ([{"PATTERN": "(", "LR_FACTOR": 1}], "matches no parameter"),
        ([{"PATTERN": "bias", "lr_factor": 1}], "Did you mean LR_FACTOR"),
        ([{"PATTERN": "bias"}], "Give it a PATTERN, and an LR_FACTOR"),
        ([{"LR_FACTOR": 1}], "Give it a PATTERN"),
        ([{"PATTERN": "bias", "WEIGHT_DECAY": -1}], "from 0 up"),
        ([{"PATTERN": "bias", "LR_FACTOR": "half"}], "from 0 up"),
        ([{"PATTERN": "*", "LR_FACTOR": 1}, {"PATTERN": "bias", "LR_FACTOR": 2}], "no effect"),
    ],
)
def test_a_wrong_row_is_bad_input(given, message):
    with pytest.raises(InputError, match=message):
        build_optimizer(config(rows(*given)), network())


def launch(settings, earlier=None):
    common = {"SOLVER.BASE_LR": 0.5, "SOLVER.WARMUP_ITERS": 0, "SOLVER.WEIGHT_DECAY": 0.25}
    cfg, model = config(common | {"SOLVER.STEPS": [1], "SOLVER.GAMMA": 0.5} | settings), network()
    trainer = SimpleTrainer(model, BATCHES, build_optimizer(cfg, model))
    trainer.register_hooks([hooks.LRScheduler(None, build_lr_scheduler(cfg, trainer.optimizer))])
    if earlier:
        trainer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    start = trainer.finished_iter + 1
    trainer.train(start, start + 2)
    return trainer


def in_use(trainer, name):
    return settings_by_name(trainer.model, trainer.optimizer, "lr", "weight_decay")[name]


def test_each_distinct_rate_is_logged_and_an_edit_of_a_row_takes_effect():
    first = launch(rows({"PATTERN": "layers.0", "LR_FACTOR": 0.5}))
    rates = {name: each[0] for name, each in first.storage.latest().items() if name[:2] == "lr"}
    assert rates == {"lr": 0.25, "lr/layers.0": 0.125}
    edited = launch(rows({"PATTERN": "layers.0", "LR_FACTOR": 2, "WEIGHT_DECAY": 0}), first)
    assert (in_use(edited, "layers.0.bias"), in_use(edited, "layers.2.bias")) == (
        (0.5, 0),
        (0.25, 0.25),
    )
    removed = launch({}, edited)
    assert len(removed.optimizer.param_groups) == 3
    assert in_use(removed, "layers.0.bias") == in_use(removed, "layers.2.bias") == (0.25, 0.25)


def test_an_edit_that_would_split_a_group_gets_a_warning_and_changes_nothing(caplog):
    logging.getLogger("engine").addHandler(caplog.handler)
    trainer = launch({})
    for _ in range(2):
        caplog.clear()
        trainer = launch(rows({"PATTERN": "layers.0", "LR_FACTOR": 2}), trainer)
        assert "so they keep its lr" in caplog.text
        assert [g["lr"] for g in trainer.optimizer.param_groups] == [0.25, 0.25]


SCRIPT = """
import sys, torch
from torch import nn
from engine import SimpleTrainer, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.solver import build_lr_scheduler, build_optimizer

class MyRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
    def forward(self, x):
        return x * self.weight

folder, start, stop = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for name in ("SGD", "AdamW", "Muon", "LBFGS"):
    for loop in ("trainer", "cosine", "own")[: 1 if name == "LBFGS" else 3]:
        torch.manual_seed(0)
        layers = nn.Embedding(5, 4), MyRMSNorm(), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 5)
        model, batch = nn.Sequential(*layers), (torch.arange(5), torch.arange(5).flip(0))
        cfg = get_cfg()
        cfg.merge_from_list(["SOLVER.OPTIMIZER", name, "SOLVER.WEIGHT_DECAY", 0.1])
        cfg.merge_from_list(["SOLVER.BIAS_LR_FACTOR", 2, "SOLVER.WARMUP_ITERS", 9])
        optimizer, loss = build_optimizer(cfg, model), nn.functional.cross_entropy
        trainer = None if loop == "own" else SimpleTrainer(model, [batch], optimizer, loss_fn=loss)
        scheduler = build_lr_scheduler(cfg, optimizer) if loop != "cosine" else (
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9))
        saved = {"trainer": trainer} if trainer else {"optimizer": optimizer, "lr": scheduler}
        if trainer:
            trainer.register_hooks([hooks.LRScheduler(optimizer, scheduler)])
        checkpointer = DetectionCheckpointer(model, f"{folder}/{name}-{loop}", **saved)
        checkpointer.resume_or_load("", resume=start > 0)
        if trainer:
            trainer.train(start, stop)
        for _ in range(start, stop) if not trainer else ():
            optimizer.zero_grad()
            loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
            scheduler.step()
        checkpointer.save("model_final")
"""


@pytest.mark.slow
def test_a_run_of_the_release_resumes_with_its_groups_and_its_bits(tmp_path, tmp_path_factory):
    def run(code, folder, start, stop):
        run_python(code, "-c", SCRIPT, tmp_path / folder, start, stop, cwd=tmp_path)

    if not is_in_history("0.1.0"):
        pytest.skip("needs the release's commit")
    release = extract("0.1.0", tmp_path_factory.mktemp("release"))
    run(release, "unbroken", 0, 9)
    run(release, "resumed", 0, 3)
    run(ROOT, "resumed", 3, 6)
    run(ROOT, "resumed", 6, 9)
    folders = [path.name for path in (tmp_path / "unbroken").iterdir()]
    assert len(folders) == 10
    for name in folders:
        weights = [
            training.final(tmp_path / each / name)["model"] for each in ("resumed", "unbroken")
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0, msg=name)
