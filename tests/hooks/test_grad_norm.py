import numpy as np
import pytest
import torch
from torch import nn

from engine import HookBase, SimpleTrainer
from engine.hooks import GradNorm
from engine.parallel import Objective
from engine.solver import GradientClipper
from engine.testing import run_hook


class ClipAndRecord(HookBase):
    def before_train(self):
        GradientClipper("value", 1e-3).attach(self.trainer.optimizer)

    def after_backward(self):
        model = getattr(self.trainer.model, "module", self.trainer.model)
        self.gradients = {n: p.grad.double().numpy().ravel() for n, p in model.named_parameters()}


@pytest.mark.parametrize(("p", "ranks"), [(2, 2), (1, 1), (0.5, 1), (3, 1), ("inf", 1), (0, 1)])
def test_norms_are_numpys_of_the_unclipped_gradients(p, ranks):
    for run in run_hook([ClipAndRecord(), GradNorm(p, 3)], ranks=ranks, iterations=6):
        gradients = run.hook[0].gradients
        gradients["total"] = np.concatenate(list(gradients.values()))
        for name, gradient in gradients.items():
            recorded = run.metrics[f"grad_norm/{name}"]
            assert recorded.keys() == {2, 5}
            assert recorded[5] == pytest.approx(np.linalg.norm(gradient, float(p)), rel=1e-5)


def test_each_objective_has_a_total_of_its_own_parameters_sparse_ones_too():
    model = nn.ModuleList([nn.Embedding(5, 4, sparse=True), nn.Linear(1, 1)])
    table, layer = model

    def objective(name, module, loss):
        return Objective(loss, torch.optim.SGD(module.parameters()), [module], name)

    objectives = [
        objective("table", table, lambda batch: table(batch).sum() + 7 * layer.bias.sum()),
        objective("layer", layer, lambda batch: 3 * layer.weight.sum()),
    ]
    trainer = SimpleTrainer(model, [torch.tensor([1, 1])], objectives)
    trainer.register_hooks([GradNorm(period=1, per_parameter=False)])
    trainer.train(0, 1)
    norms = {k: v for k, (v, _) in trainer.storage.latest().items() if k.startswith("grad_norm")}
    assert norms == {"grad_norm/total_table": 4.0, "grad_norm/total_layer": 3.0}
