"""A rollback returns to a checkpoint from before the trouble, and passes over its data."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine import SimpleTrainer, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.recovery import Recovery
from engine.utils import InputError
from engine.utils.errors import RunError
from tests.planted import JOB_DEVICES, incidents_of, outline, planting, slow
from tests.runs import assert_rising, assert_same_bits
from tests.trainers import toy_trainer


def numbered_batches():
    generator = torch.Generator().manual_seed(0)
    for number in itertools.count():
        yield torch.randn(8, 3, generator=generator), torch.randn(8, 1, generator=generator), number


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self[0].requires_grad_(False)

    def forward(self, batch):
        self.latest = batch[2]
        return F.mse_loss(super().forward(batch[0]), batch[1])


def train(folder, batches, recovery=None, damage=(), factor=1e30, keep=1, extra=()):
    """The update on each batch in `damage` ruins the weights. Iteration 12 changes the solver."""
    model = Net()
    optimizer = torch.optim.Adam([*model.parameters()][2:], 0.01)
    trainer = SimpleTrainer(model, batches, optimizer, recovery=recovery)

    def change_weights(trainer):
        if model.latest in damage:
            model[2].weight.data.mul_(factor)
        if trainer.iter == 12:
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
            trainer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    checkpointer = DetectionCheckpointer(model, folder, trainer=trainer)
    trainer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    saving = hooks.PeriodicCheckpointer(checkpointer, 5, max_to_keep=keep)
    trainer.register_hooks([hooks.LRScheduler(), saving, *extra])
    trainer.register_hooks([hooks.CallbackHook(after_step=change_weights)])
    trainer.train(0, 30)
    return trainer


@pytest.mark.parametrize(
    ("damage", "target"), [(1, -1), (14, 9), (16, 9), (17, 14)], ids=lambda value: str(value)
)
def test_the_result_is_that_of_a_run_without_that_data(tmp_path, damage, target):
    recovery = Recovery(non_finite="skip", max_skips=3, rollbacks=1)
    trainer = train(tmp_path / "run", numbered_batches(), recovery, [damage])
    rest = (batch for batch in numbered_batches() if not target < batch[2] <= damage + 3)
    expected = train(tmp_path / "expected", rest)

    torch.testing.assert_close(
        trainer.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    for name in ("total_loss", "lr"):
        assert trainer.storage.history(name).values() == expected.storage.history(name).values()
    assert outline(recovery.incidents.records) == [
        *((damage + later, "non_finite", "skip") for later in (1, 2, 3)),
        (damage + 3, "rollback", "rollback"),
    ]
    assert recovery.incidents.records[-1]["checkpoint"] == target
    kept = sorted(path.name for path in (tmp_path / "run").glob("model_*"))
    assert kept == ["model_0000024.pth", "model_0000029.pth", "model_final.pth"]


def test_weights_that_cannot_be_saved_roll_back_at_once(tmp_path):
    recovery = Recovery(non_finite="skip", rollbacks=1)
    trainer = train(tmp_path, numbered_batches(), recovery, [27], factor=math.nan)
    assert outline(recovery.incidents.records)[-1] == (29, "rollback", "rollback")
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_a_run_does_not_end_in_a_streak(tmp_path):
    def stop_on_skip(trainer):
        if trainer.step_result.skipped and trainer.iter == 18:
            trainer.request_stop()

    recovery = Recovery(non_finite="skip", rollbacks=2)
    extra = [hooks.CallbackHook(after_step=stop_on_skip)]
    trainer = train(tmp_path / "a", numbered_batches(), recovery, [16, 20 + 26], extra=extra)
    assert [each["iteration"] for each in recovery.incidents.of_kind("rollback")] == [19, 29]
    assert trainer.iter == 30 and trainer.model[2].weight.abs().max() < 10
    with pytest.raises(RunError, match="3 steps in a row"):
        train(tmp_path / "b", numbered_batches(), Recovery(non_finite="skip"), [26])


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    def cut_file(trainer):
        if trainer.iter == 18:
            (tmp_path / "model_0000009.pth").write_bytes(b"")

    recovery = Recovery(non_finite="skip", max_skips=3, rollbacks=1)
    extra = [hooks.CallbackHook(after_step=cut_file)]
    train(tmp_path, numbered_batches(), recovery, [16], keep=None, extra=extra)
    assert recovery.incidents.records[-1]["checkpoint"] == 4


def test_the_run_stops_when_no_rollback_is_left(tmp_path):
    recovery = Recovery(non_finite="skip", max_skips=3, rollbacks=1)
    with pytest.raises(RunError, match="3 steps in a row") as raised:
        train(tmp_path, numbered_batches(), recovery, [11, 22])
    assert "RECOVERY.ROLLBACKS 2" in raised.value.__notes__[0]
    actions = [record["action"] for record in recovery.incidents.records]
    assert actions == [*["skip"] * 3, "rollback", *["skip"] * 3, "stop"]


def test_settings_that_could_never_roll_back_are_refused():
    with pytest.raises(InputError, match="none would be skipped"):
        Recovery(rollbacks=1)
    with pytest.raises(InputError, match="needs a PeriodicCheckpointer"):
        toy_trainer(recovery=Recovery(non_finite="skip", rollbacks=1)).train(0, 3)


# Jobs

ROLL_BACK = ("RECOVERY.NON_FINITE", "skip", "RECOVERY.MAX_SKIPS", 3, "RECOVERY.ROLLBACKS", 1)
KEEP_ONE = ("SOLVER.CHECKPOINT_PERIOD", 5, "SOLVER.MAX_TO_KEEP", 1)


def with_damage(*hooks):
    return planting({"NAME": "Damage", "position": 24 * 23}, {"NAME": "EMA"}, *hooks)


@pytest.mark.parametrize("device", JOB_DEVICES)
@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
def test_a_job_that_is_stopped_around_its_rollback_ends_with_the_same_bits(
    new_run, strategy, device
):
    words = (*ROLL_BACK, "PARALLEL.STRATEGY", strategy, "MODEL.DEVICE", device)
    words += ("SOLVER.MAX_TO_KEEP", 1, "DETERMINISTIC", True, "LOG_PERIOD", 4)
    unbroken, run = new_run("unbroken").train(*words, *with_damage(), ranks=2), new_run()
    for what, at, code in [("SIGTERM", 23, 143), ("SIGKILL", 22, 1)]:  # before it, and after it
        fault = {"NAME": "Fault", "what": what, "at": at}
        run.train(*words, *with_damage(fault), "--resume", ranks=2, expect=code)
    run.train(*words, *with_damage(), "--resume", ranks=2)

    assert run.starts() == [0, 25, 20]
    assert [each["checkpoint"] for each in incidents_of(unbroken) if "checkpoint" in each] == [19]
    assert incidents_of(run) == incidents_of(unbroken)
    assert_same_bits(run, unbroken)
    assert run.results() == unbroken.results()
    assert_rising(unbroken)


def test_a_run_that_has_stopped_carries_on_with_the_key_that_its_message_names(run):
    run.train(*ROLL_BACK[:4], *with_damage(), *KEEP_ONE, expect=1)
    assert "RECOVERY.ROLLBACKS 1" in run.output
    run.train(*ROLL_BACK, *with_damage(), *KEEP_ONE, "--resume")
    assert incidents_of(run)[-1]["checkpoint"] == 19
    assert run.results()["clean"]["fit"]["error"] < 1


@pytest.mark.slow
def test_a_run_resumes_from_the_checkpoint_of_its_start(run, unbroken):
    fault = {"NAME": "Fault", "what": "raise", "at": 3}
    run.train(*ROLL_BACK, *planting({"NAME": "Nudge"}, fault), ranks=2, expect=1)
    assert run.checkpoints() == ["model_initial.pth"]
    assert_same_bits(run.train(*ROLL_BACK, "--resume", ranks=2), unbroken(ranks=2))
    assert not list(run.folder.glob("earlier_run_*"))


def test_tensorboard_hides_the_abandoned_steps(run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run.train(*ROLL_BACK, *with_damage(), "LOG_PERIOD", 1, "SOLVER.MAX_ITER", 30)
    events = reader.EventAccumulator(str(run.folder)).Reload().Scalars("lr")
    assert [event.step for event in events] == list(range(30))
