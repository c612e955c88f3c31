"""`fit` against a hand-written loop, on its own ranks and on those of `launch`."""

import copy
import json
import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from engine import HookBase, comm, fit, hooks
from tests.parallel.training import Checks, Layers

CPU = {"MODEL.DEVICE": "cpu"}
checks = Checks(2)


def samples(count=22, seed=1):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 3))


def parts(model=None):
    model = model or network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    schedules = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.StepLR(optimizer, 2, 0.7)]
    return model, optimizer, lr_scheduler.SequentialLR(optimizer, schedules, [3])


def run(folder, model, optimizer, scheduler, train=None, options=(), **arguments):
    train = DataLoader(samples(), 4, shuffle=True) if train is None else train
    arguments.setdefault("loss_fn", F.cross_entropy)
    options = CPU | dict(options)
    return fit(
        model,
        train,
        optimizer,
        scheduler=scheduler,
        output_dir=folder,
        options=options,
        **arguments,
    )


def by_hand(model, optimizer, scheduler, epochs, accumulate=1):
    loader = DataLoader(samples(), 4, shuffle=True)
    batches = (batch for _ in range(epochs) for batch in loader)
    for number, (inputs, targets) in enumerate(batches, 1):
        (F.cross_entropy(model(inputs), targets) / accumulate).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


def scores(model, data):
    inputs, targets = data.tensors
    output = copy.deepcopy(model).eval()(inputs)
    loss, right = F.cross_entropy(output, targets), accuracy(output, targets)
    return pytest.approx({"loss": loss.item(), "accuracy": right.item()}, abs=1e-6)


def test_one_rank_gives_the_bits_of_a_hand_written_loop(tmp_path, capsys):
    model, *rest = parts()
    val = samples(7, seed=2)
    results = run(
        tmp_path, model, *rest, epochs=3, val=DataLoader(val, 3), metrics={"accuracy": accuracy}
    )
    wanted = by_hand(*parts(), epochs=3)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    assert results == {"val": scores(wanted, val)}
    assert "18/18" in capsys.readouterr().out
    records = map(json.loads, (tmp_path / "metrics.json").read_text().splitlines())
    assert [record["iteration"] for record in records if "val/loss" in record] == [5, 11, 18]
    saved = torch.load(tmp_path / "model_final.pth")["model"]
    torch.testing.assert_close(dict(saved), dict(model.state_dict()))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_its_own_ranks_return_the_weights_of_one_rank_that_accumulates(tmp_path, strategy):
    by_hand(*(wanted := parts()), epochs=3, accumulate=2)
    trained = parts()
    run(tmp_path, *trained, epochs=3, num_gpus=2, options={"PARALLEL.STRATEGY": strategy})
    torch.testing.assert_close(trained[0].state_dict(), wanted[0].state_dict())
    assert trained[2].get_last_lr() == wanted[2].get_last_lr() == [trained[1].param_groups[0]["lr"]]
    state = wanted[1].state_dict()["state"] if strategy == "ddp" else {}
    torch.testing.assert_close(trained[1].state_dict()["state"], state)


@checks.each("ddp", "zero", "fsdp", "pipeline")
def joined_ranks_get_a_plain_model_back(folder, strategy):
    class Piped(Layers):
        def forward(self, inputs):
            return self.layers(inputs)

    options = {"PARALLEL.STRATEGY": strategy, "PARALLEL.PIPELINE.CHUNKS": 2}
    options |= {"SOLVER.CLIP_GRADIENTS.ENABLED": True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.01}
    model, wanted, val = Piped(*network()), network(), samples(7, seed=2)
    optimizer, plain = (torch.optim.SGD(each.parameters(), 1.0) for each in (model, wanted))
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    parameters = list(model.parameters())
    for _ in range(2):  # the second call needs the objects as they were
        results = run(
            *(folder, model, optimizer, scheduler, DataLoader(samples(24), 4), options),
            epochs=1,
            val=DataLoader(val, 2),
            metrics={"accuracy": accuracy},
        )
        for inputs, targets in DataLoader(samples(24), 8):
            plain.zero_grad()
            F.cross_entropy(wanted(inputs), targets).backward()
            nn.utils.clip_grad_value_(wanted.parameters(), 0.01)
            plain.step()
            plain.param_groups[0]["lr"] /= 2
        assert results == {"val": scores(wanted, val)}
    torch.testing.assert_close(model(val.tensors[0]), wanted(val.tensors[0]))
    assert type(model) is Piped and scheduler.optimizer is optimizer
    for found in (model.parameters(), optimizer.param_groups[0]["params"]):
        assert list(map(id, found)) == list(map(id, parameters))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


VAL = {
    "shuffled": lambda data: DataLoader(data, 2, shuffle=True),
    "padded": lambda data: DataLoader(data, 2, sampler=DistributedSampler(data)),
    "cut": lambda data: DataLoader(data, 2, sampler=DistributedSampler(data, drop_last=True)),
    "batched": lambda data: DataLoader(
        batches := list(DataLoader(data, 3)), None, sampler=DistributedSampler(batches)
    ),
    "dropping": lambda data: DataLoader(data, 3, drop_last=True),
    "one_batch": lambda data: DataLoader(data, 100),
    "own_shard": lambda data: DataLoader(TensorDataset(*data[comm.get_rank() :: 2]), 3),
    "streamed": lambda data: DataLoader(Stream(data), 3),
    "listed": lambda data: list(DataLoader(data, 3)),
}


@checks.each(*VAL, "data_set", "iterable_data_set")
def each_validation_sample_counts_once(folder, kind):
    import torchmetrics

    model, val = network(dropout=0.5), samples(7, seed=2)
    arguments = {"val": Stream(val) if "iterable" in kind else val, "batch_size": 2}
    arguments = {"val": VAL[kind](val)} if kind in VAL else arguments
    metrics = {"accuracy": accuracy, "library": torchmetrics.Accuracy("multiclass", num_classes=3)}
    metrics["area"] = torchmetrics.AUROC("multiclass", num_classes=3)
    results = run(folder, *parts(model), iterations=2, metrics=metrics, **arguments)["val"]
    output = copy.deepcopy(model).eval()(val.tensors[0])
    area = torchmetrics.functional.auroc(output, val.tensors[1], "multiclass", num_classes=3)
    assert results.pop("area") == pytest.approx(area.item())
    assert results.pop("library") == pytest.approx(results["accuracy"])
    assert results == scores(model, val)


@checks.each("compiled", "compiled_part", "scripted", "ddp")
def a_wrapped_model_trains_like_the_plain_one(folder, kind):
    wrap = {
        "compiled": lambda model: torch.compile(model, backend="eager"),
        "compiled_part": lambda model: nn.Sequential(torch.compile(model, backend="eager")),
        "scripted": torch.jit.script,
        "ddp": nn.parallel.DistributedDataParallel,
    }[kind]
    model = wrap(network())
    run(folder, *parts(model), epochs=1, val=DataLoader(samples(3), 3))
    wanted = by_hand(*parts(), epochs=1, accumulate=2)
    torch.testing.assert_close(list(model.parameters()), list(wanted.parameters()))


@checks
def shards_of_unequal_length_are_validated_each_epoch(folder):
    own = DataLoader(TensorDataset(*samples(17)[comm.get_rank() :: 2]), 4)
    run(folder, *parts(), own, epochs=2, val=DataLoader(samples(3), 3))
    if comm.is_main_process():
        assert (folder / "metrics.json").read_text().count("val/loss") == 2


test_on_the_ranks_of_launch = checks.as_test()


@pytest.mark.parametrize("predicts", [False, True])
def test_a_model_with_its_own_loss(tmp_path, predicts):
    class Own(Layers):
        def forward(self, batch):
            return (
                super().forward(batch)
                if predicts
                else F.cross_entropy(self.layers(batch[0]), batch[1])
            )

    model, val = Own(*network(dropout=0.5)), samples(7, seed=2)
    metrics = {"accuracy": accuracy} if predicts else {}
    arguments = {"loss_fn": None, "batch_size": 4, "val": val, "metrics": metrics}
    results = run(tmp_path, *parts(model), samples(), epochs=2, **arguments)["val"]
    wanted = scores(model.layers, val).expected
    assert results == pytest.approx({name: wanted[name] for name in ["loss", *metrics]})


def test_the_rate_is_constant_without_a_scheduler(tmp_path):
    (model, *_), rates = parts(), []
    watch = hooks.CallbackHook(
        before_step=lambda t: rates.append(t.optimizer.param_groups[0]["lr"])
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    assert run(tmp_path, model, optimizer, None, iterations=3, hooks=[watch]) == {}
    assert rates == [0.3] * 3


class Signal(HookBase):
    def __init__(self, at):
        self._at = at

    def after_step(self):
        if self.trainer.iter == self._at and not self.trainer.resumed:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, ranks):
    def train(folder, stop_at, **arguments):
        trained = parts(network(dropout=0.3))
        arguments |= {"hooks": [Signal(stop_at)], "val": DataLoader(samples(7), 3)}
        results = run(folder, *trained, epochs=4, num_gpus=ranks, resume=True, **arguments)
        return trained[0].state_dict(), results

    with pytest.raises(SystemExit) as stopped:
        train(tmp_path / "stopped", 6)
    assert stopped.value.code == 128 + signal.SIGTERM
    resumed, unbroken = train(tmp_path / "stopped", 6), train(tmp_path / "unbroken", -1)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(train(tmp_path / "stopped", 6), unbroken, rtol=0, atol=0)


class Counts(nn.Module):
    """Each sample adds the rate to its own weight."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(400))

    def forward(self, batch):
        return -self.seen[batch].sum()


@pytest.mark.parametrize("kind", ["data_set", "loader", "own_generator"])
def test_a_second_call_has_another_order(tmp_path, kind):
    torch.manual_seed(0)
    generator = torch.Generator() if kind == "own_generator" else None
    data, arguments = DataLoader(range(400), 4, shuffle=True, generator=generator), {"num_gpus": 2}
    if kind == "data_set":
        data, arguments = range(400), {"batch_size": 8}
    model = Counts()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(2):
        run(tmp_path, model, optimizer, None, data, iterations=3, loss_fn=None, **arguments)
    assert model.seen.count_nonzero() > 40


def test_a_distributed_sampler_from_outside_gets_each_ranks_index(tmp_path):
    model, sampler = Counts(), DistributedSampler(range(12), num_replicas=2, rank=0)
    loader, optimizer = (
        DataLoader(range(12), 3, sampler=sampler),
        torch.optim.SGD([model.seen], 2.0),
    )
    run(tmp_path, model, optimizer, None, loader, epochs=1, loss_fn=None, num_gpus=2)
    assert model.seen[:12].tolist() == [1] * 12


class Fails(HookBase):
    def after_step(self):
        if self.trainer.iter == 22 and not self.trainer.resumed:
            raise ZeroDivisionError


@pytest.mark.parametrize("ranks", [1, 2])
def test_objects_that_were_trained_resume_like_new_ones(tmp_path, ranks):
    def plateau():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        return model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.9)

    arguments = {"resume": True, "options": {"SOLVER.CHECKPOINT_PERIOD": 8}, "num_gpus": ranks}
    run(tmp_path / "unbroken", *(unbroken := plateau()), epochs=5, **arguments)
    if ranks == 1:
        with pytest.raises(ZeroDivisionError):
            run(tmp_path / "used", *(used := plateau()), epochs=5, hooks=[Fails()], **arguments)
    else:
        run(tmp_path / "used", *(used := plateau()), epochs=3, **arguments)
    run(tmp_path / "used", *used, epochs=5, **arguments)
    torch.testing.assert_close(used[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("edit", "rate"), [("set", 0.001), ("none", 0.05), ("rebuilt", 0.05)])
def test_the_rate_of_a_scheduled_run_that_resumes_without_its_scheduler(tmp_path, edit, rate):
    model, optimizer, scheduler = parts()
    run(tmp_path, model, optimizer, scheduler, iterations=6)
    if edit == "set":
        optimizer.param_groups[0]["lr"] = rate
    elif edit == "rebuilt":
        optimizer = torch.optim.AdamW(model.parameters(), rate)
    run(tmp_path, model, optimizer, None, iterations=8, resume=True)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_a_layer_that_was_trained_is_saved_after_a_resume_in_the_same_process(tmp_path):
    def train(model, stop_at):
        freeze = hooks.CallbackHook(after_step=lambda _: model[0].requires_grad_(False))
        stop = hooks.CallbackHook(
            after_step=lambda t: t.iter == stop_at and os.kill(os.getpid(), signal.SIGTERM)
        )
        arguments = {"hooks": [freeze, stop], "options": {"SOLVER.SAVE_FROZEN": False}}
        run(tmp_path, *parts(model), iterations=12, resume=True, **arguments)

    used, new = network(), network()
    for stop_at in (3, 7):
        with pytest.raises(SystemExit):
            train(used, stop_at)
    train(new, None)
    assert torch.equal(new[0].weight, used[0].weight)


def other_optimizer():
    return torch.optim.SGD(network().parameters(), 0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": None}, "either epochs or iterations"),
        ({"iterations": 3}, "either epochs or iterations"),
        ({"epochs": -1}, "-1"),
        ({"optimizer": other_optimizer()}, "not the model's"),
        ({"optimizer": torch.optim.SGD}, "Build one first"),
        ({"scheduler": lr_scheduler.StepLR(other_optimizer(), 1)}, "another optimizer"),
        ({"train": samples()}, "batch_size is needed"),
        ({"train": DataLoader(Stream(samples()), 2)}, "iterations in place of epochs"),
        ({"train": None}, "not a loader"),
        ({"batch_size": 4}, "a loader has its own"),
        ({"val": iter([])}, "only once"),
        ({"val": []}, "no samples"),
        ({"metrics": {"accuracy": accuracy}}, "val, which is missing"),
        ({"val": DataLoader(samples(), 2), "metrics": {"a": lambda o, t: o}}, "one number"),
        ({"options": {"SOLVER.BASE_LR": 0.1}}, "goes by its optimizer"),
        ({"options": {"PARALLEL.STRATEGI": "fsdp"}}, "Did you mean PARALLEL.STRATEGY"),
    ],
)
def test_bad_input_exits_2_with_its_cause(tmp_path, capsys, change, message):
    model, optimizer, _ = parts()
    arguments = {"train": DataLoader(samples(), 4), "optimizer": optimizer, "epochs": 1}
    arguments |= {"loss_fn": F.cross_entropy, "options": CPU, "output_dir": tmp_path}
    with pytest.raises(SystemExit) as refused:
        fit(model, **arguments | change)
    assert refused.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "ddp"), (2, "fsdp")])
def test_gpus_train_what_the_cpu_does(tmp_path, ranks, strategy):
    model, *rest = parts()
    val, weights = samples(7, seed=2), nn.CrossEntropyLoss(torch.ones(3))
    options = {"MODEL.DEVICE": "cuda", "PARALLEL.STRATEGY": strategy}
    arguments = {"val": DataLoader(val, 3), "metrics": {"accuracy": accuracy}, "loss_fn": weights}
    results = run(tmp_path, model, *rest, epochs=1, num_gpus=ranks, options=options, **arguments)
    wanted = by_hand(*parts(), epochs=1, accumulate=ranks)
    torch.testing.assert_close(model.cpu().state_dict(), wanted.state_dict(), atol=1e-4, rtol=0)
    assert results["val"] == pytest.approx(scores(wanted, val).expected, abs=1e-4)
