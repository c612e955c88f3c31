import pytest
import torch
from torch import nn

from engine import SimpleTrainer, hooks
from engine.evaluation import inference_on_dataset

BATCHES = [torch.arange(8.0).view(4, 2) + 5]


class Distiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).requires_grad_(False).eval()
        self.student = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def forward(self, batch):
        return (self.student(batch) - self.teacher(batch)).square().mean()


def trainer_of(model, *extra):
    trainer = SimpleTrainer(model, BATCHES, torch.optim.SGD(model.parameters(), 0.01))
    trainer.register_hooks(extra)
    return trainer


def in_eval_mode(model):
    return {name for name, module in model.named_modules() if not module.training}


TEACHER = {"teacher", "teacher.0", "teacher.1"}


@pytest.mark.parametrize(
    ("arrive", "kept"),
    [
        (lambda model: model, TEACHER),
        (lambda model: model.eval(), set()),
        (lambda model: model.student.eval(), TEACHER),
        (lambda model: model.teacher[0].bias.requires_grad_(), set()),
        (lambda model: model.teacher.train()[1].eval(), set()),
        (lambda model: model.teacher.train()[0].eval(), {"teacher.0"}),
    ],
    ids=["frozen", "wholly", "trainable", "partly_frozen", "no_parameters", "nested"],
)
def test_only_frozen_parts_that_arrive_in_eval_mode_keep_it(arrive, kept):
    arrive(model := Distiller())
    trainer_of(model).train(0, 1)
    assert in_eval_mode(model) == kept


@pytest.mark.parametrize("evaluator", ["inference", "eval_function", "own_hook"])
def test_an_evaluation_does_not_end_it(evaluator):
    model = Distiller()
    hook = {
        "inference": hooks.EvalHook(1, lambda: inference_on_dataset(model, BATCHES, None)),
        "eval_function": hooks.EvalHook(1, lambda: model.eval().train() and None),
        "own_hook": hooks.CallbackHook(after_step=lambda _: model.eval().train()),
    }[evaluator]
    trainer_of(model, hook).train(0, 3)
    assert model.teacher[0].num_batches_tracked == 0
    assert model.student[1].num_batches_tracked == 3


def test_a_resume_has_the_modes_that_a_hook_has_set():
    def swap(trainer):
        trainer.model.teacher.requires_grad_().train()
        trainer.model.student[1].eval()

    first = trainer_of(Distiller(), hooks.CallbackHook(before_step=swap))
    first.train(0, 1)
    resumed = trainer_of(Distiller())
    resumed.load_state_dict(first.state_dict())
    resumed.train(1, 2)
    assert in_eval_mode(resumed.model) == {"student.1"}
