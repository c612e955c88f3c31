"""Short training runs, many of which share one launch of the ranks."""

import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from engine import DefaultTrainer, SimpleTrainer, comm
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.parallel import build_strategy
from engine.solver import build_optimizer, build_precision
from engine.utils import InputError, seed_all_rng

CONFIGS = Path(__file__).parents[2] / "configs"
# Accumulation and clipping are on, and the limit is low enough to act at every step.
SOLVER = {
    "SOLVER.IMS_PER_BATCH": 48,
    "SOLVER.ACCUMULATE_STEPS": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.CHECKPOINT_PERIOD": 2,
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "full_model",
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.1,
    "PARALLEL.PIPELINE.STAGES": 2,
    "TEST.EVAL_PERIOD": 0,
    "MODEL.DEVICE": "cpu",
}
MLP = {
    "file": "benchmark/deep_mlp.yaml",
    **SOLVER,
    "SOLVER.BASE_LR": 0.5,
    "MODEL.ARGS.WIDTH": 13,
    "MODEL.ARGS.DEPTH": 4,
    "MODEL.ARGS.SAMPLES": 49,
    "MODEL.ARGS.ACTIVATION": "Tanh",
}
GPT = {
    "file": "examples/gpt.yaml",
    **SOLVER,
    "MODEL.ARGS.WIDTH": 16,
    "MODEL.ARGS.DEPTH": 2,
    "MODEL.ARGS.CONTEXT": 8,
    "TEST.IMS_PER_BATCH": 3000,
}


def under(strategy):
    return {"PARALLEL.STRATEGY": strategy}


class QuietTrainer(DefaultTrainer):
    def build_writers(self):
        return []


def config(settings):
    settings, cfg = dict(settings), get_cfg()
    if file := settings.pop("file", None):
        cfg.merge_from_file(CONFIGS / file)
    cfg.merge_from_list([item for pair in settings.items() for item in pair])
    return cfg


def build(folder, settings, trainer=QuietTrainer):
    cfg = config(settings | {"OUTPUT_DIR": str(folder)})
    seed_all_rng(cfg.SEED + comm.get_rank())
    return trainer(cfg)


def train(folder, settings, resume_from=None, trainer=QuietTrainer):
    """Run to the end, from the start or from a checkpoint. Returns the finished trainer."""
    trainer = build(folder, settings, trainer)
    if resume_from:
        trainer.checkpointer.load(str(resume_from))
        trainer.start_iter = trainer.iter + 1
    trainer.train()
    return trainer


def starting_weights(settings):
    return build("", settings).model.state_dict()


def final(folder):
    return torch.load(Path(folder, "model_final.pth"), weights_only=True)


def refusal(function, *args):
    """The message with which a rank refuses `function(*args)`."""
    with pytest.raises(InputError) as caught:
        function(*args)
    return str(caught.value)


def update_error(start, folder, reference):
    """The largest error of any tensor's update, as a share of that update in `reference`."""
    found, wanted = final(folder)["model"], final(reference)["model"]
    assert found.keys() == wanted.keys() == start.keys()
    errors = [(found[k] - wanted[k]).norm() / (wanted[k] - start[k]).norm() for k in start]
    return torch.stack(errors).max().item()


def assert_same_bits(folder, other):
    """In the weights and in the optimizers' state."""
    states = [
        [each["model"], [o["state"]["state"] for o in each["trainer"]["optimizers"].values()]]
        for each in (final(folder), final(other))
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


class CountingDDP(torch.nn.parallel.DistributedDataParallel):
    """A wrapper for `PARALLEL.DDP.WRAPPER` that counts its forward passes."""

    calls = 0

    def forward(self, *args):
        self.calls += 1
        return super().forward(*args)


class Checks:
    """Functions that every rank runs, all in one launch, and that pytest reports one by one.

    `@checks.each(*cases)` runs a function as `function(folder, case)`, and `@checks` without one.
    The cases in `each`'s argument `slow` are marked so. Only the selected checks are run.
    """

    def __init__(self, ranks):
        self.ranks, self.calls, self.slow = ranks, {}, set()

    def __call__(self, function):
        self.calls[function.__name__] = function, ()
        return function

    def each(self, *cases, slow=()):
        def add(function):
            for case in (*cases, *slow):
                self.calls[f"{function.__name__}-{case}"] = function, (case,)
            self.slow |= {f"{function.__name__}-{case}" for case in slow}
            return function

        return add

    def as_test(self):
        outcomes = []
        names = [pytest.param(n, marks=[pytest.mark.slow] * (n in self.slow)) for n in self.calls]

        @pytest.mark.parametrize("name", names)
        def test(name, request, run_ranks, tmp_path_factory):
            if not outcomes:
                items = [item for item in request.session.items if item.function is test]
                selected = {item.callspec.params["name"] for item in items}
                calls = {name: call for name, call in self.calls.items() if name in selected}
                outcomes.append(dict.fromkeys(calls, "the launch failed"))
                root, patience = tmp_path_factory.mktemp("checks"), timedelta(seconds=90)
                outcomes[:] = run_ranks(_run_checks, self.ranks, calls, root, timeout=patience)
            failures = [own[name] for own in outcomes if own[name]]
            assert not failures, failures[0]

        return test


def _run_checks(calls, root):
    failures = dict.fromkeys(calls, "")
    for name, (function, case) in calls.items():
        try:
            function(root / name, *case)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(failures[name])  # all that is left of it, if the other ranks now hang
        comm.synchronize()
    return failures


def random_batches(*shape, classes=3, steps=3, size=12):
    """Whole batches, the same on every rank."""
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, *shape, generator=generator),
            torch.randint(classes, (size,), generator=generator),
        )
        for _ in range(steps)
    ]


def own_shares(batches, model_size=1):
    rank, ranks = comm.get_rank() // model_size, comm.get_world_size() // model_size
    return [[field.tensor_split(ranks)[rank] for field in batch] for batch in batches]


class Layers(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, batch):
        output = self.layers(batch[0])
        return self.pipeline_loss(output, batch[1]) if self.training else output

    def pipeline_layers(self):
        return list(self.layers)

    def pipeline_loss(self, output, target):
        return torch.nn.functional.cross_entropy(output, target)


def perceptron():
    nn = torch.nn
    return Layers(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def simple_trainer(make_model, batches, settings):
    """Each rank builds its model from a seed of its own, as in a real run."""
    cfg = config(
        {"MODEL.DEVICE": "cpu", "SOLVER.BASE_LR": 0.1, "PARALLEL.PIPELINE.CHUNKS": 2} | settings
    )
    torch.manual_seed(comm.get_rank())
    model = build_strategy(cfg).prepare(make_model())
    optimizer = build_optimizer(cfg, model)
    shares = own_shares(batches, cfg.PARALLEL.TENSOR.SIZE)
    return SimpleTrainer(model, shares, optimizer, precision=build_precision(cfg))


def whole_weights(model, folder):
    DetectionCheckpointer(model, folder).save_together("model_final")
    return final(folder)["model"]


def by_hand(make_model, batches, settings=()):
    """The weights after a plain loop over the whole batches, in this process alone."""
    cfg = config({"SOLVER.BASE_LR": 0.1, **dict(settings)})
    torch.manual_seed(0)
    model = make_model()
    optimizer = build_optimizer(cfg, model)
    for batch in batches:
        optimizer.zero_grad()
        losses = model(batch)
        (sum(losses.values()) if isinstance(losses, dict) else losses).backward()
        optimizer.step()
    return model.state_dict()


def assert_trains_as_one(folder, make_model, batches, settings, reference=None, tolerance=1e-5):
    trainer = simple_trainer(make_model, batches, settings)
    trainer.train(0, len(batches))
    wanted = by_hand(reference or make_model, batches, settings)
    found = whole_weights(trainer.model, folder)
    torch.testing.assert_close(dict(found), dict(wanted), atol=tolerance, rtol=0, check_dtype=False)
    return trainer
