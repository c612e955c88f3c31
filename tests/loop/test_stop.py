"""Stopping on a signal."""

import signal

import pytest
import torch

from engine.checkpoint import DetectionCheckpointer
from engine.hooks import CallbackHook, PeriodicCheckpointer
from tests.trainers import toy_trainer


def test_an_error_in_one_hook_does_not_prevent_the_save_after_a_signal(tmp_path):
    def terminate(trainer):
        if trainer.iter == 1:
            signal.raise_signal(signal.SIGTERM)

    trainer = toy_trainer(CallbackHook(after_step=terminate, on_exception=lambda _: 1 / 0))
    checkpointer = DetectionCheckpointer(trainer.model, tmp_path, trainer=trainer)
    trainer.register_hooks([PeriodicCheckpointer(checkpointer, 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.train(0, 10)
    assert torch.load(tmp_path / "model_0000002.pth", weights_only=True)["iteration"] == 2


def test_a_signal_in_the_last_step_is_raised_once_training_is_complete():
    def terminate(trainer):
        if trainer.is_last_step:
            signal.raise_signal(signal.SIGTERM)

    trainer = toy_trainer(CallbackHook(after_step=terminate))
    with pytest.raises(SystemExit, match="143"):
        trainer.train(0, 3)
    assert (trainer.finished_iter, trainer.error) == (2, None)
