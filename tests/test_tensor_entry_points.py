"""Unusual tensors through `fit`, `--eval-only`, `SimpleTrainer` and the checkpointer."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from engine import SimpleTrainer, create_ddp_model, fit, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.evaluation import DatasetEvaluator
from engine.events import get_event_storage
from engine.parallel.buffers import preserved_buffers
from engine.parallel.half_weights import keep_weights_in
from engine.solver import build_optimizer
from engine.utils import InputError
from tests.parallel.training import (
    Checks,
    Layers,
    QuietTrainer,
    assert_trains_as_one,
    by_hand,
    config,
    final,
    own_shares,
    refusal,
    simple_trainer,
    whole_weights,
)
from tests.tensor_kinds import Net, batches

BATCHES = batches(1, 3)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, **options)


def trained_by_hand(model, data=BATCHES, loss=None):
    optimizer = sgd(model, foreach=False)
    for batch in data:
        optimizer.zero_grad()
        (loss(model(batch[0]), batch[1]) if loss else model(batch)).backward()
        optimizer.step()
    return model.state_dict()


def new(kind):
    torch.manual_seed(0)
    return Net(kind)


def assert_same_weights(found, wanted):
    assert found.keys() == wanted.keys()
    torch.testing.assert_close(*({k: s[k] for k in s if "own" not in k} for s in (found, wanted)))


def lazy_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(8))


checks = Checks(2)


@checks.each("Sparse", "Cache", "Integer", "ConstantBuffers", "Complex")
def simple_trainer_wraps_it_either_way(folder, kind):
    for wrap in (lambda model: model, create_ddp_model):
        model = new(kind)
        SimpleTrainer(wrap(model), own_shares(BATCHES), sgd(model)).train(0, len(BATCHES))
        torch.testing.assert_close(model.state_dict(), trained_by_hand(new(kind)))


@checks.each("UsedBySomeRanks", "Unused", "Double")
def an_own_step_under_fsdp_gets_the_same_gradients(folder, kind):
    settings = {"PARALLEL.STRATEGY": "fsdp", "SOLVER.WEIGHT_DECAY": 0.1}
    trainer = simple_trainer(lambda: Net(kind), BATCHES, settings)
    for batch in own_shares(BATCHES):
        trainer.optimizer.zero_grad()
        trainer.model(batch).backward()
        trainer.optimizer.step()
    wanted = by_hand(lambda: Net(kind), BATCHES, settings)
    torch.testing.assert_close(dict(whole_weights(trainer.model, folder)), dict(wanted))


@checks
def a_lazy_model_without_a_batch_is_refused(folder):
    assert "layers.1.odd.weight" in refusal(create_ddp_model, new("Lazy"))


@checks.each("Growing-ddp", "Growing-fsdp", "Growing-pipeline", "NonPersistent-pipeline")
def fit_returns_the_trained_buffers(folder, case):
    kind, strategy = case.split("-")
    model, wanted = new(kind), new(kind)
    options = {"PARALLEL.STRATEGY": strategy, "PARALLEL.PIPELINE.CHUNKS": 2}
    data = iter(own_shares(BATCHES))  # the pipeline's example batch must not use one up
    fit(model, data, sgd(model), iterations=3, output_dir=folder, options=options)
    assert_same_weights(model.state_dict(), trained_by_hand(wanted))
    torch.testing.assert_close(model.eval()(BATCHES[0]), wanted.eval()(BATCHES[0]))


@checks.each("ddp", "fsdp")
def fit_initializes_lazy_modules_and_leaves_the_data_and_the_statistics(folder, strategy):
    def run(model, name):
        samples = TensorDataset(*map(torch.cat, zip(*BATCHES, strict=True)))
        loader = DataLoader(samples, 4, shuffle=True, generator=torch.Generator().manual_seed(0))
        options = {"PARALLEL.STRATEGY": strategy, "SEED": 0}
        arguments = {"loss_fn": nn.MSELoss(), "output_dir": folder / name, "options": options}
        fit(model, loader, sgd(model), epochs=1, **arguments)
        return model.state_dict()

    eager = nn.Sequential(nn.Linear(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    torch.manual_seed(0)
    eager[0].reset_parameters(), eager[2].reset_parameters()
    torch.testing.assert_close(run(lazy_network(), "lazy"), run(eager, "eager"))


@checks.each("Lazy", "Growing")
def eval_only_scores_the_trained_model(folder, kind):
    class Sum(DatasetEvaluator):
        def process(self, inputs, outputs):
            self.total = outputs.sum().item()

        def evaluate(self):
            return {"outputs": {"sum": self.total}}

    class Trainer(QuietTrainer):
        build_model = staticmethod(lambda cfg: Net(kind))
        build_train_loader = staticmethod(lambda cfg: own_shares(BATCHES))
        build_test_loader = staticmethod(lambda cfg, name: own_shares(BATCHES[:1]))
        build_evaluator = staticmethod(lambda cfg, name: Sum())

    settings = {"OUTPUT_DIR": str(folder), "DATASETS.TEST": ["x"], "SOLVER.MAX_ITER": 3}
    cfg = config(settings | {"MODEL.DEVICE": "cpu"})
    assert Trainer(cfg).train() == Trainer.evaluate(cfg, resume=True)


@checks.each("zero", "fsdp", "pipeline")
def parameters_that_share_memory_are_refused(folder, strategy):
    model = new("Transposed")
    model.layers[2].odd = nn.Parameter(model.layers[1].odd.data.t())
    message = refusal(simple_trainer, lambda: model, BATCHES, {"PARALLEL.STRATEGY": strategy})
    assert "layers.1.odd and layers.2.odd" in message and "PARALLEL.STRATEGY" in message


@checks
def sparse_adam_gets_the_rows_of_a_gradient_that_was_averaged_densely(folder):
    def make():
        return Layers(nn.Embedding(6, 3, sparse=True))

    data = [(torch.tensor([0, 1, step, 4]), torch.tensor([0, 1, 2, 0])) for step in range(3)]
    settings = {"SOLVER.OPTIMIZER": "SparseAdam", "PARALLEL.DDP.COMPRESSION": "float16"}
    assert_trains_as_one(folder, make, data, settings, tolerance=1e-3)


@checks.each("Sparse", "NonPersistent", "Growing", "Complex")
def a_run_resumes_under_other_strategies(folder, kind):
    earlier = None
    for step, strategy in enumerate(("pipeline", "ddp", "fsdp")):
        settings = {"PARALLEL.STRATEGY": strategy, "SOLVER.WEIGHT_DECAY": 0}
        trainer = simple_trainer(lambda: Net(kind), BATCHES, settings)
        checkpointer = DetectionCheckpointer(trainer.model, folder, trainer=trainer)
        checkpointer.load(earlier)
        trainer.train(step, step + 1)
        checkpointer.save_together(strategy)
        earlier = str(folder / f"{strategy}.pth")
    assert_same_weights(torch.load(earlier)["model"], trained_by_hand(new(kind)))


@checks
def a_lazy_model_may_log_and_take_gradients(folder):
    class Model(nn.LazyLinear):
        cls_to_become = None

        def forward(self, batch):
            get_event_storage().put_scalar("calls", 1)
            loss = super().forward(batch).square().sum()
            return torch.autograd.grad(loss, self.weight, create_graph=True)[0].sum()

    model = Model(2, bias=False)
    fit(model, [x for x, _ in own_shares(BATCHES)], sgd(model), iterations=1, output_dir=folder)
    assert model.weight.shape == (2, 10)


test_two_ranks = checks.as_test()


@pytest.mark.parametrize("kind", ["Sliced", "SparseByFunction", "Complex"])
def test_the_users_own_fused_optimizer(kind):
    model = new(kind)
    SimpleTrainer(model, BATCHES, sgd(model, fused=True)).train(0, len(BATCHES))
    torch.testing.assert_close(model.state_dict(), trained_by_hand(new(kind)))


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        ("Complex", "Adafactor"),
        ("Complex", "Muon"),
        ("Tied", "SparseAdam"),
        ("Empty", "Adafactor"),
        ("Transposed", "LBFGS"),
    ],
)
def test_other_optimizers_refuse_by_name(kind, optimizer):
    model = new(kind).layers[1]
    if kind == "Complex":  # Muon takes only matrices
        model.odd.data = model.odd.data.repeat(8, 1)
    built = build_optimizer(config({"SOLVER.OPTIMIZER": optimizer}), model)
    model.forward = lambda _: model.odd.abs().sum()
    with pytest.raises(InputError, match=r"odd .* does not support.* SOLVER.OPTIMIZER"):
        SimpleTrainer(model, BATCHES, built).train(0, 1)


def test_the_buffers_of_a_scripted_module_are_preserved():
    model = torch.jit.script(nn.BatchNorm1d(2))
    with preserved_buffers(model):
        model(torch.randn(4, 2))
    assert not model.running_mean.any()


def test_half_weights_leave_complex_ones():
    keep_weights_in(model := new("Complex"), torch.bfloat16)
    assert model.layers[1].odd.equal(new("Complex").layers[1].odd)
    assert model.layers[1].real.dtype == torch.bfloat16
    keep_weights_in(lazy := lazy_network(), torch.bfloat16)
    assert lazy(BATCHES[0][0]).dtype == torch.bfloat16


def test_a_checkpointer_that_is_built_after_training_knows_the_resized_buffers(tmp_path):
    model = new("Growing")
    model.register_buffer(
        "table", torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), False
    )
    SimpleTrainer(model, BATCHES, sgd(model)).train(0, 2)
    DetectionCheckpointer(model, tmp_path).save("model_final")
    DetectionCheckpointer(loaded := new("Growing"), tmp_path).resume_or_load("")
    assert_same_weights(loaded.state_dict(), model.state_dict())


def test_the_average_of_lazy_statistics_starts_from_their_initial_values():
    model, ema = lazy_network(), hooks.EMA(0.5)
    trainer = SimpleTrainer(model, BATCHES, sgd(model), loss_fn=nn.MSELoss())
    trainer.register_hooks([ema])
    trainer.train(0, 1)
    average = ema.state_dict()["average"]["1.running_var"]
    torch.testing.assert_close(average, (1 + model[1].running_var) / 2)


def test_a_lazy_module_that_has_not_run_is_saved_and_loaded(tmp_path):
    def make():
        return nn.ModuleList([nn.Linear(1, 1), nn.LazyBatchNorm1d()])

    DetectionCheckpointer(first := make(), tmp_path).save("model_final")
    DetectionCheckpointer(second := make(), tmp_path).resume_or_load("")
    assert second[0].weight == first[0].weight and "1.weight" not in final(tmp_path)["model"]


def test_weights_alone_load_into_an_observer_that_resizes_its_buffers(tmp_path):
    def make():
        observer = torch.ao.quantization.PerChannelMinMaxObserver
        return torch.ao.quantization.FakeQuantize(observer, qscheme=torch.per_channel_affine)

    (trained := make())(torch.randn(3, 5))
    torch.save(trained.state_dict(), tmp_path / "weights.pth")
    DetectionCheckpointer(loaded := make()).load(str(tmp_path / "weights.pth"), strict=True)
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


def test_a_buffer_of_another_model_is_still_refused(tmp_path):
    def make(classes):
        (model := nn.Linear(1, 1)).register_buffer("class_weights", torch.ones(classes))
        return model

    DetectionCheckpointer(make(3), tmp_path).save("model_final")
    with pytest.raises(InputError, match="class_weights"):
        DetectionCheckpointer(make(4), tmp_path).resume_or_load("")


def test_an_edited_non_persistent_constant_takes_effect_on_a_resume():
    def make(mean):
        (model := new("Tied")).register_buffer("mean", torch.tensor(mean), persistent=False)
        return SimpleTrainer(model, BATCHES, sgd(model))

    (first := make(1.0)).train(0, 1)
    (second := make(2.0)).load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.model.mean == 2


def test_a_file_that_unties_a_weight_gets_a_warning(tmp_path, caplog):
    weights = new("Tied").state_dict()
    for name, change in (("equal", 0), ("different", 1)):
        torch.save(weights | {"layers.1.odd": weights["layers.1.odd"] + change}, tmp_path / name)
        with caplog.at_level(logging.WARNING, "engine"):
            DetectionCheckpointer(new("Tied")).load(str(tmp_path / name))
        assert ("layers.1.odd and layers.2.odd are tied" in caplog.text) == bool(change)
