"""Short training runs, many of which share one launch of the ranks."""

from pathlib import Path

import pytest
import torch

from engine import DefaultTrainer, comm
from engine.config import get_cfg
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
