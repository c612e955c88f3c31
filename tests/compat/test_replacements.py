"""What the runner's trainers, hooks, loaders and checkpointer do beyond the engine's own."""

import collections
import itertools
import os
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import engine
from engine.compat.job import job
from engine.utils import InputError
from tests.compat.toy import (
    SAMPLES,
    STEPS,
    Crash,
    Model,
    assert_same_weights,
    augment,
    building_its_parts,
    crashed_and_resumed,
    load,
    train,
)

pytestmark = [pytest.mark.detectron2, pytest.mark.parametrize("d2", ["runner"], indirect=True)]


class Average(engine.HookBase):
    """A project's own average of one weight."""

    value = 0.0

    def after_step(self):
        self.value = 0.5 * self.value + 0.5 * self.trainer.model.layers[0].bias[0].item()

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


# Hooks


def test_hooks_run_in_the_order_of_their_registration(d2):
    cfg, average, seen = d2.cfg(), Average(), []
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = d2.engine.SimpleTrainer(model, d2.Trainer.build_train_loader(cfg), optimizer)
    trainer.register_hooks(
        [
            d2.engine.EvalHook(1, lambda: seen.append(("before", average.value))),
            average,
            d2.engine.EvalHook(1, lambda: seen.append(("after", average.value))),
        ]
    )
    trainer.train(0, 2)
    assert seen[0] == ("before", 0) and seen[1][0] == "after" and seen[1][1] != 0


def test_a_hook_after_the_checkpointer_finds_its_file_and_resumes_exactly(d2):
    found = []

    def look(trainer):
        found.append(os.path.exists(f"{trainer.cfg.OUTPUT_DIR}/model_{trainer.iter:07d}.pth"))

    expected = train(
        d2.Trainer, d2.cfg("expected"), Average(), engine.CallbackHook(after_step=look)
    )
    assert [at for at, exists in enumerate(found) if exists] == [3, 7]
    with pytest.raises(RuntimeError, match="planted"):
        train(d2.Trainer, d2.cfg(), Average(), Crash(6))
    resumed = train(d2.Trainer, d2.cfg(), Average(), resume=True)
    assert resumed.hooks[-1].value == expected.hooks[-2].value


def test_an_evaluation_keeps_the_periodic_checkpoint_of_its_step(d2):
    cfg = d2.cfg("run", "TEST.EVAL_PERIOD", 2)
    assert checkpoints_of(train(d2.Trainer, cfg)) == ["0000003", "0000007", "final"]


def test_a_hook_with_a_loader_of_its_own_resumes_exactly(d2):
    class Nudging(d2.Trainer):
        def build_hooks(self):
            batches = iter(self.build_train_loader(self.cfg))

            def nudge(trainer):
                trainer.model.layers[0].bias.data += next(batches)[0]["x"].sum() / 100

            return [*super().build_hooks(), d2.engine.CallbackHook(after_step=nudge)]

    assert_same_weights(crashed_and_resumed(d2, Nudging), train(Nudging, d2.cfg("expected")))


def test_a_loader_inside_a_wrapper_resumes_exactly(d2):
    class Wrapping(d2.Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return (batch[::-1] for batch in super().build_train_loader(cfg))

    assert_same_weights(crashed_and_resumed(d2, Wrapping), train(Wrapping, d2.cfg("expected")))


def test_the_best_value_outlasts_a_resume(d2):
    class Selecting(d2.Trainer):
        def build_hooks(self):
            score = d2.engine.EvalHook(2, lambda: {"score": -abs(self.iter - 1)})
            best = d2.engine.BestCheckpointer(2, self.checkpointer, "score", file_prefix="top")
            return [*super().build_hooks(), score, best]

    resumed = crashed_and_resumed(d2, Selecting, at=5)
    assert load(resumed, "top.pth")["iteration"] == 1
    assert resumed.checkpointer.get_checkpoint_file().endswith("model_final.pth")


def test_a_checkpoint_hook_with_its_own_step_is_asked(d2):
    class Odd(d2.engine.PeriodicCheckpointer):
        def step(self, iteration):
            if iteration == 2:
                self.checkpointer.save("odd", iteration=iteration)

    trainer = d2.Trainer(d2.cfg())
    trainer.register_hooks([Odd(trainer.checkpointer, 99)])
    trainer.train()
    assert load(trainer, "odd.pth")["iteration"] == 2


def test_a_printer_subclass_has_detectron2s_members(d2):
    lines = []

    class Printer(d2.events.CommonMetricPrinter):
        def write(self):
            lines.append(self._get_eta(d2.events.get_event_storage()))

    train(d2.Trainer, d2.cfg(), d2.engine.PeriodicWriter([Printer(STEPS)], STEPS))
    assert lines[0] == "0:00:00"


def checkpoints_of(trainer):
    return sorted(name[6:-4] for name in os.listdir(trainer.cfg.OUTPUT_DIR) if ".pth" in name)


def test_files_that_a_project_saves_at_an_evaluation_are_kept(d2):
    class Noting(d2.engine.PeriodicCheckpointer):
        def step(self, iteration):
            super().step(iteration, note="mine")

    class Replacing(d2.Trainer):
        def build_hooks(self):
            timer, schedule, _, *rest = filter(None, super().build_hooks())
            return [timer, schedule, Noting(self.checkpointer, 4), *rest]

    def save(trainer):
        if trainer.iter == 5:
            trainer.checkpointer.save("model_0000005")

    cfg = d2.cfg("run", "TEST.EVAL_PERIOD", 2)
    trainer = train(Replacing, cfg, d2.engine.CallbackHook(after_step=save))
    assert checkpoints_of(trainer) == ["0000003", "0000005", "0000007", "final"]
    assert load(trainer, "model_0000007.pth")["note"] == load(trainer)["note"] == "mine"


def test_the_final_file_has_the_weights_from_before_the_later_hooks(d2):
    def swap(trainer):
        if trainer.iter == STEPS - 1:
            trainer.model.layers[0].bias.data.zero_()

    cfg = d2.cfg("run", "TEST.EVAL_PERIOD", 2)
    trainer = train(d2.Trainer, cfg, d2.engine.CallbackHook(after_step=swap))
    assert load(trainer)["model"]["layers.0.bias"].all()


def test_a_hook_that_is_taken_from_the_list_is_no_longer_called(d2):
    class Once(engine.HookBase):
        calls = 0

        def after_step(self):
            self.calls += 1
            self.trainer._hooks.remove(self)

    train(d2.Trainer, d2.cfg(), hook := Once())
    assert hook.calls == 1


def test_a_scheduler_subclass_has_detectron2s_members(d2):
    rates = []

    class Reading(d2.engine.LRScheduler):
        def after_step(self):
            rates.append(self._optimizer.param_groups[self._best_param_group_id]["lr"])

    trainer = train(d2.Trainer, d2.cfg(), Reading())
    assert rates[:-1] == [rate for rate, _ in trainer.storage.history("lr").values()[1:]]


# The step


def test_a_projects_attributes_stay_apart_from_hooklines(d2):
    class Naming(d2.Trainer):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.epoch, self.results, self.hooks, self.strategy = 0, [], "mine", "entropy"

        def run_step(self):
            self.epoch += 1
            self.results.append(self.iter)
            self.error = self.accumulate_steps = 3
            super().run_step()

    trainer = train(Naming, d2.cfg("run", "TEST.EVAL_PERIOD", 4))
    assert (trainer.epoch, trainer.results, trainer.hooks) == (STEPS, [*range(STEPS)], "mine")
    assert load(trainer)["trainer"]["finished_epochs"] == 4 * STEPS // len(SAMPLES)
    assert_same_weights(trainer, train(d2.Trainer, d2.cfg("expected")))


def test_a_step_for_detectron2s_later_source_finds_its_members(d2):
    class Later(d2.engine.AMPTrainer):
        def run_step(self):
            assert not (self.zero_grad_before_forward or self.async_write_metrics)
            with torch.autocast("cpu", self.precision):
                losses = self.model(next(self._data_loader_iter))
            self.optimizer.zero_grad()
            self.grad_scaler.scale(losses["loss"]).backward()
            self._write_metrics(losses, 0.0, iter=self.iter)
            self.grad_scaler.step(self.optimizer)

    expected = train(d2.Trainer, d2.cfg("expected", "SOLVER.AMP.ENABLED", True))
    assert_same_weights(train(building_its_parts(d2, Later), d2.cfg()), expected)


def test_a_trainer_with_its_own_step_may_have_several_optimizers(d2):
    class Alternating(d2.engine.SimpleTrainer):
        def run_step(self):
            self.model.zero_grad()
            self.model(next(self._data_loader_iter))["loss"].backward()
            self.optimizer[self.iter].step()

    loader, model = d2.Trainer.build_train_loader(d2.cfg()), Model()
    before = [layer.bias.clone() for layer in model.layers[::2]]
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model.layers[::2]]
    Alternating(model, loader, optimizers).train(0, 1)
    changed = [not torch.equal(a, b.bias) for a, b in zip(before, model.layers[::2], strict=True)]
    assert changed == [True, False]
    with pytest.raises(InputError, match="needs one optimizer"):
        d2.engine.SimpleTrainer(model, loader, optimizers).train(0, 1)


def test_an_evaluation_puts_all_modules_back_into_training_mode(d2):
    hook = d2.engine.CallbackHook(after_step=lambda t: t.iter == 1 and t.model.layers[1].eval())
    assert train(d2.Trainer, d2.cfg(), hook).model.layers[1].training


def by_hand(d2, cfg, model):
    optimizer = d2.Trainer.build_optimizer(cfg, model)
    scheduler = d2.Trainer.build_lr_scheduler(cfg, optimizer)
    loader = d2.Trainer.build_train_loader(cfg)
    loader.seeds_generators = False
    model.train()
    for batch in itertools.islice(loader, STEPS):
        optimizer.zero_grad()
        sum(model(batch).values()).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def test_all_losses_are_summed_and_all_modules_train(d2):
    class Totalling(Model):
        def __init__(self):
            super().__init__()
            self.layers.insert(1, nn.BatchNorm1d(8).requires_grad_(False).eval())

        def forward(self, batch):
            losses = super().forward(batch)
            return losses | {"total_loss": 2 * losses["loss"]}

    d2.Trainer.build_model = staticmethod(lambda cfg: Totalling())
    trained = train(d2.Trainer, d2.cfg()).model.state_dict()
    torch.testing.assert_close(trained, by_hand(d2, d2.cfg(), Totalling()), rtol=0, atol=0)


def test_an_override_of_write_metrics_alone_is_called(d2):
    class Prefixing(d2.engine.SimpleTrainer):
        def _write_metrics(self, loss_dict, data_time):
            d2.engine.SimpleTrainer.write_metrics(loss_dict, data_time, "mine/")

    names = train(building_its_parts(d2, Prefixing), d2.cfg()).storage.histories()
    assert "mine/loss" in names and "loss" not in names


def test_a_checkpointer_without_the_trainer_resumes_exactly(d2):
    class Listing(building_its_parts(d2, d2.engine.SimpleTrainer, names_the_trainer=False)):
        def resume_or_load(self, resume):
            extras = self.checkpointer.resume_or_load("", resume=resume)
            self.start_iter = extras.get("iteration", -1) + 1

    assert_same_weights(crashed_and_resumed(d2, Listing), train(d2.Trainer, d2.cfg("expected")))


def test_mixed_precision_has_a_scaler_and_takes_hooklines_type(d2):
    amp = ("SOLVER.AMP.ENABLED", True)
    assert not train(d2.Trainer, d2.cfg("bfloat16", *amp))._trainer.grad_scaler.is_enabled()
    scaled = train(d2.Trainer, d2.cfg("float16", *amp, "SOLVER.AMP.DTYPE", "float16"))
    assert load(scaled)["trainer"]["precision"]["scale"] == scaled._trainer.grad_scaler.get_scale()


# Hookline's keys


def without_dropout(cfg):
    model = Model()
    model.layers[1].p = 0.0
    return model


@pytest.mark.parametrize(
    "keys",
    [
        ("SOLVER.ACCUMULATE_STEPS", 2),
        ("MODEL.ACTIVATION_CHECKPOINTING", True, "MODEL.BLOCKS", "[Linear]"),
        ("MODEL.COMPILE.ENABLED", True, "MODEL.COMPILE.BACKEND", "eager"),
    ],
)
def test_a_key_that_saves_time_or_memory_makes_the_same_updates(d2, keys):
    d2.Trainer.build_model = staticmethod(without_dropout)
    expected = train(d2.Trainer, d2.cfg("expected")).model.state_dict()
    cfg = d2.cfg("run", *keys)
    trainer = train(d2.Trainer, cfg)
    job.settings.require_applied()
    torch.testing.assert_close(trainer.model.state_dict(), expected)
    assert trainer.data_loader.batch_size == 4 // job.settings.cfg.SOLVER.ACCUMULATE_STEPS
    assert keys[0].split(".")[1] not in cfg.dump()


def test_accumulation_is_refused_for_a_step_that_would_take_one_micro_batch(d2):
    class Own(d2.Trainer):
        def run_step(self):
            self.model(next(self._trainer._data_loader_iter))["loss"].backward()

    train(Own, d2.cfg("run", "SOLVER.ACCUMULATE_STEPS", 2))
    with pytest.raises(InputError, match="ACCUMULATE_STEPS has no effect"):
        job.settings.require_applied()


def test_a_projects_own_key_stays_its_own(d2):
    cfg = d2.cfg()
    cfg.SOLVER.OPTIMIZER, cfg.LOG_PERIOD = "SGD", 1
    cfg.merge_from_list(["SOLVER.OPTIMIZER", "ADAMW", "LOG_PERIOD", 7, "WATCHDOG.TIMEOUT=5"])
    assert (cfg.SOLVER.OPTIMIZER, cfg.LOG_PERIOD) == ("ADAMW", 7)
    assert job.settings.given == {"WATCHDOG.TIMEOUT": "5"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (("PARALLEL.STRATEGY", "fsdp"), "cannot be set for a Detectron2 script.*PARALLEL.DDP"),
        (("LOG_PERIOD", "often"), "LOG_PERIOD"),
    ],
)
def test_a_bad_key_is_refused(d2, keys, message):
    with pytest.raises(InputError, match=message):
        d2.cfg("run", *keys)


def test_eval_only_takes_the_average_of_hooklines_ema(d2):
    ema = ("HOOKS", "[{NAME: EMA, decay: 0.5}]")
    trainer = train(d2.Trainer, d2.cfg("run", *ema))
    cfg, model = d2.cfg("run", *ema), Model()
    job.evaluates_only = True
    d2.checkpoint.DetectionCheckpointer(model, cfg.OUTPUT_DIR).resume_or_load("")
    average = load(trainer)["trainer"]["hooks"]["EMA"]["average"]
    torch.testing.assert_close(model.state_dict(), average, rtol=0, atol=0)
    assert not torch.equal(model.layers[0].bias, trainer.model.layers[0].bias)


# Loaders


def first_epoch(loader):
    batches = itertools.islice(loader, loader.epoch_size // loader.batch_size)
    return [[round(sample["x"] * 7) for sample in batch] for batch in batches]


def build_loader(**options):
    from detectron2.data import build_detection_train_loader

    options = {"mapper": dict, "total_batch_size": 2} | options
    return build_detection_train_loader(SAMPLES, **options)


def test_each_of_detectron2s_samplers_gives_its_own_samples(d2):
    from detectron2.data import samplers

    for sampler in (
        samplers.TrainingSampler(14),
        samplers.RandomSubsetTrainingSampler(14, 6 / 14),
        samplers.RepeatFactorTrainingSampler(torch.tensor([3.0, 1.0] * 7)),
    ):
        loader = build_loader(sampler=sampler)
        theirs = collections.Counter(itertools.islice(sampler, loader.epoch_size))
        assert collections.Counter(itertools.chain(*first_epoch(loader))) == theirs


def test_batches_are_grouped_by_aspect_ratio(d2):
    mixed = [batch for batch in first_epoch(build_loader()) if len({n % 2 for n in batch}) > 1]
    assert len(mixed) == 1  # seven wide images leave one over


def test_a_sampler_of_the_projects_own_keeps_detectron2s_loader(d2):
    from detectron2.data import samplers

    class Backwards(samplers.TrainingSampler):
        def __iter__(self):
            return iter(range(13, -1, -1))

    batch = next(iter(build_loader(sampler=Backwards(14), aspect_ratio_grouping=False)))
    assert batch == SAMPLES[:-3:-1]


def test_a_sample_that_the_mapper_rejects_is_replaced_by_its_position(d2):
    from detectron2.data import samplers

    def loader(workers):
        options = {"sampler": samplers.TrainingSampler(14, seed=3), "num_workers": workers}
        return build_loader(mapper=lambda sample: sample if sample["x"] >= 1 else None, **options)

    batches = first_epoch(loader(0))
    assert batches == first_epoch(loader(2)) and min(map(min, batches)) >= 7
    with pytest.raises(InputError, match="returned None"):
        first_epoch(build_loader(mapper=lambda sample: None))


def test_a_loop_without_a_trainer_goes_on_in_the_data_of_detectron2s_run(d2):
    cfg, model = d2.cfg(), Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    os.makedirs(cfg.OUTPUT_DIR)
    plain = d2.checkpoint.Checkpointer(model, cfg.OUTPUT_DIR, optimizer=optimizer)
    plain.save("model_0000004", iteration=4)
    d2.checkpoint.DetectionCheckpointer(model, cfg.OUTPUT_DIR, optimizer=optimizer).resume_or_load(
        ""
    )
    assert build_loader(mapper=augment).position == 10


def test_a_loader_is_recognized_in_a_launch_with_another_seed(d2):
    def launch(seed):
        cfg, model = d2.cfg(), Model()
        np.random.seed(seed)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        saver = d2.checkpoint.DetectionCheckpointer(model, cfg.OUTPUT_DIR, optimizer=optimizer)
        saver.resume_or_load("")
        return saver, build_loader()

    saver, loader = launch(1)
    first_epoch(loader)
    saver.save("model_0000000", iteration=0)
    assert first_epoch(launch(2)[1]) == first_epoch(loader)


def test_a_resume_warns_of_a_loader_that_starts_again(d2, caplog):
    engine.utils.setup_logger(enable_propagation=True)
    train(d2.Trainer, d2.cfg())
    for loaders in (0, 1):
        cfg, job.keep_loader = d2.cfg(), True
        d2.Trainer(cfg).resume_or_load()
        for _ in range(loaders):
            build_loader()
        job.on_update()
        assert ("may not be exact" in caplog.text) == bool(loaders)


# Weights


def test_overrides_of_load_and_of_the_latest_file_are_used_to_resume(d2):
    class Earlier(d2.checkpoint.DetectionCheckpointer):
        def get_checkpoint_file(self):
            return os.path.join(self.save_dir, "model_0000003.pth")

        def load(self, path, **options):
            return super().load(path, **options) | {"seen": True}

    folder = train(d2.Trainer, d2.cfg()).cfg.OUTPUT_DIR
    extras = Earlier(Model(), folder).resume_or_load("")
    assert extras["iteration"] == 3 and extras["seen"]


def test_caffe2_weights_load_from_the_model_zoos_cache(d2, tmp_path, monkeypatch):
    from detectron2.modeling.backbone.resnet import BasicStem

    # The file is in iopath's cache already, so nothing is downloaded.
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    (tmp_path / "detectron2").mkdir()
    random = np.random.default_rng(0)
    blobs = {"conv1_w": random.random((4, 3, 7, 7), np.float32), "res_conv1_bn_s": np.arange(4.0)}
    (tmp_path / "detectron2/R-1.pkl").write_bytes(pickle.dumps({"blobs": blobs}))
    model = nn.ModuleDict({"backbone": nn.ModuleDict({"stem": BasicStem(3, 4, "FrozenBN")})})
    d2.checkpoint.DetectionCheckpointer(model, str(tmp_path / "run")).resume_or_load(
        "detectron2://R-1.pkl"
    )
    conv = model["backbone"]["stem"].conv1
    assert np.array_equal(conv.weight.detach(), blobs["conv1_w"])
    assert conv.norm.weight.tolist() == [0, 1, 2, 3]
