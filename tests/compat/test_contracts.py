"""What Detectron2's projects expect of its classes, in the engine itself and under the runner."""

import copy
import json
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from fvcore.common.checkpoint import Checkpointer
from fvcore.common.param_scheduler import CosineParamScheduler
from torch import nn

import engine
from engine.utils import InputError
from tests.compat.toy import (
    STEPS,
    Model,
    assert_same_weights,
    building_its_parts,
    crashed_and_resumed,
    load,
    train,
)
from tests.trainers import toy_trainer

# A loop of the subclass's own


def with_own_loop(d2, has_finally=True):
    class OwnLoop(d2.Trainer):
        def train(self):
            self.iter = self.start_iter
            with d2.events.EventStorage(self.start_iter) as self.storage:
                if not has_finally:
                    self.run_steps()
                    return self.after_train()
                try:
                    self.run_steps()
                finally:
                    self.after_train()

        def run_steps(self):
            self.before_train()
            for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                self.before_step()
                self.run_step()
                self.after_step()

    return OwnLoop


def test_an_own_loop_records_its_iteration_and_resumes_exactly(d2):
    expected = train(d2.Trainer, d2.cfg("expected"))
    own = train(with_own_loop(d2), d2.cfg("own"))
    assert load(own)["iteration"] == load(own)["trainer"]["iteration"] == STEPS - 1
    assert_same_weights(own, expected)
    assert_same_weights(crashed_and_resumed(d2, with_own_loop(d2)), expected)
    with open(os.path.join(own.cfg.OUTPUT_DIR, "metrics.json")) as file:
        assert [json.loads(line)["iteration"] for line in file] == [STEPS - 1]


@pytest.mark.parametrize("has_finally", [True, False])
def test_an_own_loop_saves_on_a_signal(d2, has_finally):
    def send(trainer):
        if trainer.iter == 4:
            signal.raise_signal(signal.SIGTERM)

    kind, handler = with_own_loop(d2, has_finally), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as end:
        train(kind, d2.cfg(), d2.engine.CallbackHook(before_step=send))
    assert end.value.code == 128 + signal.SIGTERM
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = train(kind, d2.cfg(), resume=True)
    assert resumed.start_iter == 6
    assert_same_weights(resumed, train(d2.Trainer, d2.cfg("expected")))


def test_an_own_loop_ends_on_a_hooks_request(d2):
    stop = d2.engine.CallbackHook(after_step=lambda t: t.iter == 4 and t.request_stop())
    cfg = d2.cfg()
    with pytest.raises(SystemExit) as end:
        train(with_own_loop(d2), cfg, stop)
    assert end.value.code == 0
    assert load(SimpleNamespace(cfg=cfg))["iteration"] == 5


def test_an_own_loop_starts_where_its_subclass_says(d2):
    train(d2.Trainer, d2.cfg())
    trainer, seen = with_own_loop(d2)(d2.cfg()), []
    trainer.register_hooks([d2.engine.CallbackHook(before_step=lambda t: seen.append(t.iter))])
    trainer.resume_or_load()
    trainer.start_iter, trainer.max_iter = 0, 2
    trainer.scheduler.last_epoch = 0
    trainer.train()
    assert seen == [0, 1]


# The inner trainer


def test_another_kind_of_trainer_may_hold_an_independent_one():
    class Outer(engine.TrainerBase):
        def run_step(self):
            self._trainer.train(0, 3)

    outer = Outer()
    outer._trainer = toy_trainer()
    outer.train(0, 2)
    assert (outer.iter, outer._trainer.iter) == (2, 3)


def with_scaled_steps(d2):
    class Scaled(d2.engine.SimpleTrainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.grad_scaler = torch.amp.GradScaler("cpu", init_scale=2, growth_interval=3)

        def run_step(self):
            losses = self.model(next(self._data_loader_iter))
            self.optimizer.zero_grad()
            self.grad_scaler.scale(sum(losses.values())).backward()
            self.grad_scaler.step(self.optimizer)
            self.grad_scaler.update()
            self._write_metrics(losses, 0.0)

        def state_dict(self):
            return super().state_dict() | {"grad_scaler": self.grad_scaler.state_dict()}

        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])

    return Scaled


def test_a_subclass_builds_an_inner_trainer_with_a_gradient_scaler(d2):
    expected = train(d2.Trainer, d2.cfg("expected"))  # scaling by a power of two changes no bit
    resumed = crashed_and_resumed(d2, building_its_parts(d2, with_scaled_steps(d2)))
    assert_same_weights(resumed, expected)
    assert resumed._trainer.grad_scaler.get_scale() == 2 * 2 ** (STEPS // 3)
    assert resumed.storage.history("loss").values() == expected.storage.history("loss").values()


def test_a_subclass_replaces_the_inner_trainer(d2):
    class Replacing(d2.Trainer):
        def __init__(self, cfg):
            super().__init__(cfg)
            old = self._trainer
            self._trainer = with_scaled_steps(d2)(old.model, old.data_loader, old.optimizer)

    resumed = crashed_and_resumed(d2, Replacing)
    assert resumed._trainer.grad_scaler.get_scale() == 2 * 2 ** (STEPS // 3)
    assert_same_weights(resumed, train(d2.Trainer, d2.cfg("expected")))


def test_a_subclass_steps_and_saves_through_the_inner_trainer(d2):
    class Reading(d2.Trainer):
        def run_step(self):
            self._trainer.iter = self.iter
            if self.iter % 2:
                return self._trainer.run_step()
            losses = self._trainer.model(next(self._trainer._data_loader_iter))
            self._trainer.optimizer.zero_grad()
            losses["loss"].backward()
            self._trainer._write_metrics(losses, 0.0)
            self._trainer.optimizer.step()

        def state_dict(self):
            return super().state_dict() | {"_trainer": self._trainer.state_dict()}

        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self._trainer.load_state_dict(state_dict["_trainer"])

    assert_same_weights(crashed_and_resumed(d2, Reading), train(d2.Trainer, d2.cfg("expected")))


def test_a_subclass_restarts_the_iterator_of_its_loader(d2):
    class Restarting(d2.Trainer):
        def __init__(self, cfg):
            super().__init__(cfg)
            self._trainer._data_loader_iter = iter(self.data_loader)

    resumed = crashed_and_resumed(d2, Restarting)
    assert resumed.data_loader.position == 4 * STEPS
    assert_same_weights(resumed, train(d2.Trainer, d2.cfg("expected")))


def test_a_checkpointer_may_be_given_the_inner_trainer(d2):
    class Inner(building_its_parts(d2, d2.engine.SimpleTrainer)):
        def build_hooks(self):
            folder = self.cfg.OUTPUT_DIR
            kind = d2.checkpoint.DetectionCheckpointer
            self.checkpointer = kind(self.model, folder, trainer=self._trainer)
            return super().build_hooks()

    assert_same_weights(crashed_and_resumed(d2, Inner), train(d2.Trainer, d2.cfg("expected")))


def test_the_last_evaluations_results_can_be_read(d2):
    class Tested(d2.Trainer):
        @classmethod
        def test(cls, cfg, model):
            return {"task": {"score": model.layers[0].bias.sum().item()}}

    trainer = Tested(d2.cfg())
    assert not hasattr(trainer, "_last_eval_results")
    trainer.train()
    assert trainer._last_eval_results == Tested.test(None, trainer.model)


# The checkpointer


def test_a_checkpointer_overrides_how_a_file_is_read(d2, tmp_path):
    class FromJSON(d2.checkpoint.DetectionCheckpointer):
        def _load_file(self, filename):
            if not filename.endswith(".json"):
                return super()._load_file(filename) | {"read_by": "the base class"}
            with open(filename) as file:
                return {"model": {k: torch.tensor(v) for k, v in json.load(file).items()}}

    (tmp_path / "weights.json").write_text('{"weight": [[3.0]], "bias": [4.0]}')
    model, other = nn.Linear(1, 1), nn.Linear(1, 1)
    checkpointer = FromJSON(model, str(tmp_path / "run"))
    checkpointer.resume_or_load(str(tmp_path / "weights.json"))
    assert model(torch.tensor([2.0])).item() == 10
    checkpointer.save("model_0000000")
    assert FromJSON(other, str(tmp_path / "run")).resume_or_load("")["read_by"] == "the base class"
    assert other(torch.tensor([2.0])).item() == 10


def test_a_damaged_file_is_found_before_an_override_reads_it(d2, tmp_path):
    class Unchecked(d2.checkpoint.DetectionCheckpointer):
        def _load_file(self, filename):
            return torch.load(filename)

    checkpointer = Unchecked(nn.Linear(99, 99), str(tmp_path))
    checkpointer.save("weights")
    content = bytearray((tmp_path / "weights.pth").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        checkpointer.load(str(tmp_path / "weights.pth"))


def test_a_checkpointer_overrides_how_weights_are_loaded(d2, tmp_path):
    class IntoStudent(d2.checkpoint.DetectionCheckpointer):
        def _load_model(self, checkpoint):
            checkpoint["model"] = {f"student.{k}": v for k, v in checkpoint["model"].items()}
            return super()._load_model(checkpoint)

    trained = nn.Linear(2, 2)
    torch.save({"model": trained.state_dict()}, tmp_path / "weights.pth")
    pair = nn.ModuleDict({"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)})
    IntoStudent(pair).load(str(tmp_path / "weights.pth"))
    assert torch.equal(pair["student"].weight, trained.weight)
    assert not torch.equal(pair["teacher"].weight, trained.weight)


SCHEDULERS = {
    "step": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3),
    "lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n),
    "fvcore": lambda _: CosineParamScheduler(1, 0),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("how", ["fvcore's", "optimizer first", "trainer first"])
def test_an_optimizer_under_its_own_name_comes_back_as_saved(d2, how, scheduler):
    def build(name, rate):
        cfg, model = d2.cfg(name), Model()
        os.makedirs(cfg.OUTPUT_DIR, exist_ok=True)
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=rate)
        trainer = d2.engine.SimpleTrainer(model, d2.Trainer.build_train_loader(cfg), optimizer)
        saved = [("sgd", optimizer), ("trainer", trainer)][:: -1 if how == "trainer first" else 1]
        kind = Checkpointer if how == "fvcore's" else d2.checkpoint.DetectionCheckpointer
        checkpointer = kind(model, cfg.OUTPUT_DIR, **dict(saved))
        schedule = d2.engine.LRScheduler(scheduler=SCHEDULERS[scheduler](optimizer))
        trainer.register_hooks([schedule, d2.engine.PeriodicCheckpointer(checkpointer, 4)])
        return trainer, checkpointer, os.path.join(cfg.OUTPUT_DIR, "model_0000003.pth")

    first, _, path = build("first", 0.1)
    first.train(0, STEPS)
    second, checkpointer, _ = build("second", 0.7)
    checkpointer.load(path)
    assert second.optimizer.state_dict()["param_groups"] == torch.load(path)["sgd"]["param_groups"]
    second.train(second.iter + 1, STEPS)
    assert_same_weights(second, first)


def test_an_optimizer_that_clips_is_not_clipped_again(d2):
    class Halving(torch.optim.SGD):
        def step(self, closure=None):
            parameters = [p for group in self.param_groups for p in group["params"]]
            norm = nn.utils.get_total_norm([p.grad for p in parameters])
            nn.utils.clip_grad_norm_(parameters, norm.item() / 2)
            return super().step(closure)

    class Clipping(d2.Trainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return Halving(model.parameters(), 0.05)

    clip = ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 1e-3)
    assert_same_weights(train(Clipping, d2.cfg("on", *clip)), train(Clipping, d2.cfg("off")))


# States that Detectron2 wrote


@pytest.mark.parametrize("layout", ["flat", "nested", "without an optimizer"])
def test_a_state_of_detectron2s_resumes(d2, layout, caplog):
    """The state is that of a loop written by hand, in the layouts of Detectron2's trainers."""
    cfg, model = d2.cfg(), Model()
    model.layers[1].p = 0.0
    optimizer = d2.Trainer.build_optimizer(cfg, model)
    scheduler = d2.Trainer.build_lr_scheduler(cfg, optimizer)
    loader = d2.Trainer.build_train_loader(cfg)
    for iteration, batch in zip(range(STEPS), loader, strict=False):
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()
        scheduler.step()
        if iteration == 4:
            weights, of_optimizer = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            schedule = {"base_lrs": scheduler.base_lrs, "last_epoch": scheduler.last_epoch}
    step = {"iteration": 4, "optimizer": of_optimizer}
    state = {"iteration": 4, "hooks": {"LRScheduler": schedule}}
    state |= {"flat": step, "nested": {"_trainer": step}}.get(layout, {})
    os.makedirs(cfg.OUTPUT_DIR)
    content = {"model": weights, "trainer": state, "iteration": 4}
    torch.save(content, os.path.join(cfg.OUTPUT_DIR, "model_0000004.pth"))
    with open(os.path.join(cfg.OUTPUT_DIR, "last_checkpoint"), "w") as file:
        file.write("model_0000004.pth")

    trainer = d2.Trainer(d2.cfg())
    trainer.model.layers[1].p = 0.0
    engine.utils.setup_logger(enable_propagation=True)
    trainer.resume_or_load(resume=True)
    trainer.train()
    assert trainer.start_iter == 5 and trainer.data_loader.position == 4 * STEPS
    assert trainer.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    if layout == "without an optimizer":
        assert "no optimizer state" in caplog.text
    else:
        assert_same_weights(trainer, SimpleNamespace(model=model))


# Names


def test_names_are_where_projects_import_them(d2):
    assert d2.engine.hooks.HookBase is d2.engine.HookBase is engine.HookBase
    assert d2.engine.EvalHook is d2.engine.hooks.EvalHook
    assert d2.defaults.create_ddp_model is d2.engine.create_ddp_model
    assert d2.engine.DefaultPredictor is d2.defaults.DefaultPredictor


def test_a_writer_reads_the_images_and_histograms(d2):
    with d2.events.EventStorage(3):
        storage = d2.events.get_event_storage()
        storage.put_image("input", torch.ones(3, 2, 2))
        storage.put_histogram("weights", torch.arange(4.0))
        storage.put_scalar("score", 2)
    assert storage._latest_scalars == {"score": (2, storage._iter)}
    assert storage._history["score"]._data == [(2, 3)]
    assert [(name, at) for name, _, at in storage._vis_data] == [("input", 3)]
    assert [(each["tag"], each["max"]) for each in storage._histograms] == [("weights", 3)]


def test_a_subclass_of_the_evaluation_hook_overrides_the_evaluation(d2):
    class Negated(d2.engine.EvalHook):
        def _do_eval(self):
            self.trainer.storage.put_scalar("negated", -self._func(), smoothing_hint=False)

    trainer = train(d2.Trainer, d2.cfg(), Negated(4, lambda: 2.0))
    assert trainer.storage.history("negated").values() == [(-2, 3), (-2, 7), (-2, STEPS)]
