"""Trains a kind of tensor with some features, in Hookline and in a plain loop."""

import copy
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from engine import DefaultTrainer, SimpleTrainer, comm, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.evaluation import inference_context
from engine.modeling.build import place_model
from engine.solver import build_optimizer, build_precision
from engine.utils import InputError
from tests.parallel.training import config, final, own_shares
from tests.tensor_kinds import Net, batches, with_dense_gradients

SEED, STEPS, RATE, DECAY, AVERAGING = 3, 4, 0.2, 0.1, 0.6
# At the default scale, a rank's half of a batch may overflow where the whole batch does not.
LOSS_SCALE = 1024.0
LIMITS = {"value": 0.01, "norm": 0.02, "full_model": 0.05}  # low enough to act at every step


def _clipping(kind):
    settings = {"ENABLED": True, "CLIP_TYPE": kind, "CLIP_VALUE": LIMITS[kind]}
    return {f"SOLVER.CLIP_GRADIENTS.{key}": value for key, value in settings.items()}


# A large eps keeps Adam from magnifying the rounding of gradients that are nearly 0.
_ADAMW = {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.OPTIMIZER_ARGS.eps": 0.1}
_FUSED = {"SOLVER.OPTIMIZER_ARGS.fused": True}
# A run takes at most one feature of each row. Every run is also evaluated, saved and resumed.
CHOICES = [
    {"AdamW": _ADAMW, "fused SGD": _FUSED, "fused AdamW": _ADAMW | _FUSED},
    {"weight decay": {"SOLVER.WEIGHT_DECAY": DECAY}},
    {f"clipping by {kind}": _clipping(kind) for kind in LIMITS},
    {
        name: {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": name}
        for name in ("bfloat16", "float16")
    },
    {"accumulation": {"SOLVER.ACCUMULATE_STEPS": 2}},
    {"EMA": {}},
    {"gradient norms": {}},
]
STRATEGIES = {
    name: {"PARALLEL.STRATEGY": name} for name in ("ddp", "dp", "zero", "fsdp", "pipeline")
}
FEATURES = {name: settings for row in CHOICES for name, settings in row.items()}
_OTHERS = {
    "find unused": {"PARALLEL.DDP.FIND_UNUSED_PARAMETERS": True},
    "gloo": {"PARALLEL.DDP.SHARED_MEMORY": False},
    "broadcast buffers": {"PARALLEL.DDP.BROADCAST_BUFFERS": True},
    "recomputing": {"MODEL.ACTIVATION_CHECKPOINTING": True, "MODEL.BLOCKS": ["layers.*"]},
}
_BASE = {
    "SOLVER.BASE_LR": RATE,
    "SOLVER.WEIGHT_DECAY": 0,
    "PARALLEL.PIPELINE.BALANCE": [2, 2],
    "PARALLEL.PIPELINE.CHUNKS": 2,
}
TRAINING, (HELD_OUT,) = batches(1, STEPS), batches(2, 1)


def plain_loop(name, features, device="cpu", change=lambda model: model):
    """Returns the first and last weights, their average, the last outputs and the norms."""
    torch.manual_seed(SEED)
    model = change(Net(name)).to(device)
    with torch.no_grad():
        model.eval()([each.to(device) for each in HELD_OUT])  # initializes lazy layers
    start, trained = copy.deepcopy(model.state_dict()), list(model.parameters())
    decay = DECAY * ("weight decay" in features)
    if {"AdamW", "fused AdamW"} & {*features}:
        optimizer = torch.optim.AdamW(trained, RATE, eps=0.1, weight_decay=decay, foreach=False)
    else:
        optimizer = torch.optim.SGD(trained, RATE, 0.9, weight_decay=decay, foreach=False)
    low = next((getattr(torch, each) for each in ("bfloat16", "float16") if each in features), None)
    scaler = torch.amp.GradScaler(device, LOSS_SCALE, enabled=low == torch.float16)
    average = [
        p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in trained
    ]
    norms = []
    for batch in TRAINING:
        optimizer.zero_grad()
        with torch.autocast(device, low, enabled=bool(low)):
            loss = model.train()([each.to(device) for each in batch])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        used = [p for p in trained if p.grad is not None]
        norms.append(max(p.grad.to_dense().abs().max().item() for p in used if p.numel()))
        if "clipping by value" in features:
            nn.utils.clip_grad_value_(used, LIMITS["value"])
        for parameter in used if "clipping by norm" in features else ():
            nn.utils.clip_grad_norm_(parameter, LIMITS["norm"])
        if "clipping by full_model" in features:
            nn.utils.clip_grad_norm_(used, LIMITS["full_model"])
        scaler.step(optimizer)
        scaler.update()
        average = [
            AVERAGING * a + (1 - AVERAGING) * p.data for a, p in zip(average, trained, strict=True)
        ]
    end = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for parameter, values in zip(trained, average, strict=True):
            if "EMA" in features and parameter.requires_grad:
                parameter.copy_(values)
        outputs = model.eval()([each.to(device) for each in HELD_OUT])
    return start, end, model.state_dict(), outputs, norms


class Trainer(SimpleTrainer):
    """Has the parts that `DefaultTrainer` builds, without the run folder, to save time."""

    def __init__(self, folder, name, features, device):
        chosen = [(FEATURES | STRATEGIES | _OTHERS)[feature] for feature in features]
        settings = (
            _BASE | {"MODEL.DEVICE": device} | {k: v for each in chosen for k, v in each.items()}
        )
        cfg = config(settings)
        count = cfg.SOLVER.ACCUMULATE_STEPS
        loader = [
            list(part)
            for x, y in own_shares(TRAINING)
            for part in zip(x.chunk(count), y.chunk(count), strict=True)
        ]

        class Parts(DefaultTrainer):
            build_model = staticmethod(lambda cfg: place_model(cfg, Net(name)))
            build_train_loader = staticmethod(lambda cfg: loader)

        torch.manual_seed(SEED + comm.get_rank())
        model = Parts.prepare_model(cfg, training=True)
        optimizer, precision = build_optimizer(cfg, model), build_precision(cfg)
        if precision.scaler:
            precision.scaler = torch.amp.GradScaler(device, LOSS_SCALE)
        super().__init__(model, loader, optimizer, accumulate_steps=count, precision=precision)
        self.checkpointer = DetectionCheckpointer(model, folder, trainer=weakref.proxy(self))
        self.register_hooks(
            [
                hooks.EMA(AVERAGING) if "EMA" in features else None,
                hooks.GradNorm("inf", period=1) if "gradient norms" in features else None,
                hooks.CallbackHook(after_step=Trainer.evaluate_and_save),
            ]
        )

    def evaluate_and_save(self):
        if self.iter not in (1, STEPS - 1):
            return
        # The ranks take each other's ids, which need other parts of a cache.
        batch = own_shares([[each.flip(0) for each in HELD_OUT]])
        with torch.no_grad(), ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.around_evaluation())
            stack.enter_context(inference_context(self.model))
            stack.enter_context(self.strategy.evaluation(self.model))
            ((_, own),) = self.strategy.infer(self.model, batch)
        self.outputs = torch.cat(comm.all_gather(own.cpu())).flip(0)
        self.checkpointer.save_together("model_final" if self.is_last_step else "model_0000001")


def assert_as_plain_loop(folder, name, features, device="cpu"):
    """Also resumes from the middle, which must end with the same bits."""
    trainer = Trainer(folder / "whole", name, features, device)
    trainer.train(0, STEPS)
    # The dense gradient is the right answer where torch cannot clip the sparse one.
    start, end, average, outputs, norms = plain_loop(name, features, device, with_dense_gradients)
    is_rough = name in ("Half", "BFloat") or {"bfloat16", "float16"} & {*features}
    tolerance = 0.08 if is_rough else 1e-3
    saved = final(folder / "whole")
    _assert_same_update(start, saved["model"], end, tolerance)
    torch.testing.assert_close(trainer.outputs, outputs.cpu(), atol=tolerance / 2, rtol=0)
    if "EMA" in features:  # as the docs export it
        exported = saved["model"] | saved["trainer"]["hooks"]["EMA"]["average"]
        _assert_same_update(start, exported, average, tolerance)
    if "gradient norms" in features:
        logged = [value for value, _ in trainer.storage.history("grad_norm/total").values()]
        assert logged == pytest.approx(norms, rel=tolerance)

    resumed = Trainer(folder / "resumed", name, features, device)
    resumed.checkpointer.load(str(folder / "whole" / "model_0000001.pth"), strict=True)
    resumed.train(2, STEPS)
    states = [
        [each["model"], each["trainer"]["optimizers"]["optimizer"]["state"]["state"], outputs]
        for each, outputs in (
            (final(folder / "resumed"), resumed.outputs),
            (saved, trainer.outputs),
        )
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def _assert_same_update(start, found, wanted, tolerance):
    """Each tensor's error is measured against the largest change of that tensor."""
    assert found.keys() == wanted.keys()
    for key in [key for key in wanted if not key.endswith("ranks_own")]:
        got, right = (each[key].cpu().to_dense().to(torch.cdouble) for each in (found, wanted))
        assert got.shape == right.shape, key
        if right.numel():
            first = start[key].cpu().to_dense().to(right) if start[key].shape == right.shape else 0
            update, error = (right - first).abs().max(), (got - right).abs().max()
            assert error <= tolerance * update + 1e-7, f"{key} is off by {error} in {update}"


def assert_plain_loop_fails(name, features, device="cpu"):
    with pytest.raises((RuntimeError, ValueError)):
        plain_loop(name, features, device)


def refusal(folder, name, features, device="cpu"):
    """Returns the message, which must come before the first update."""
    steps = []
    with pytest.raises(InputError) as caught:
        trainer = Trainer(folder, name, features, device)
        trainer.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
        trainer.train(0, STEPS)
    assert not steps
    return str(caught.value)
