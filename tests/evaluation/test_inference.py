import pytest
import torch
from torch import nn

from engine.evaluation import DatasetEvaluator, inference_on_dataset
from engine.utils import InputError


class Keep(DatasetEvaluator):
    def reset(self):
        self.outputs = []

    def process(self, inputs, outputs):
        self.outputs.append(outputs + 0 * torch.rand(()))

    def evaluate(self):
        return {self.dataset_name: {"batches": len(self.outputs)}}


def test_inference_is_in_eval_mode_and_leaves_modes_and_random_state_as_they_were():
    model = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(2, eps=1e-12).eval())
    batches, calls, before = [torch.ones(3, 2)] * 2, [], torch.get_rng_state()
    names = ["on_start", "before_inference", "after_inference", "on_end"]
    callbacks = {name: lambda name=name: calls.append(name) for name in names}
    results = inference_on_dataset(model, batches, [keep := Keep("a"), Keep("b")], callbacks)
    assert results == {"a": {"batches": 2}, "b": {"batches": 2}}
    assert keep.outputs[0].equal(batches[0]) and not keep.outputs[0].requires_grad
    assert [module.training for module in model.modules()] == [True, True, False]
    assert torch.get_rng_state().equal(before)
    assert calls == [names[0], *names[1:3] * 2, names[3]]


def test_a_function_may_stand_in_for_the_model_and_none_for_the_evaluator():
    seen = []
    assert inference_on_dataset(seen.append, iter("ab"), None) == {}
    assert seen == ["a", "b"]


def test_two_evaluators_may_not_report_the_same_task():
    with pytest.raises(InputError, match="both report"):
        inference_on_dataset(nn.Identity(), [], [Keep("a"), Keep("a")])
