import copy
import itertools
import logging
import sys

import pytest
import torch
import torch.distributed as dist
from fvcore.common.checkpoint import Checkpointer
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler

from engine import (
    AMPTrainer,
    HookBase,
    SimpleTrainer,
    StepResult,
    TrainerBase,
    comm,
    create_ddp_model,
    hooks,
)
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.data import build_train_loader
from engine.defaults import DefaultTrainer, load_config
from engine.modeling import build_model
from engine.modeling.summary import FlopCounter
from engine.parallel import Objective
from engine.solver import Precision
from engine.utils import InputError, seed_all_rng
from tests.runs import PROJECT
from tests.trainers import toy, toy_trainer


def test_a_plain_model_trains_as_in_a_hand_written_loop_over_several_epochs():
    model, data, optimizer = toy()
    losses = []
    for inputs, targets in [*DataLoader(data, 4)] * 3:
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(inputs), targets))
        losses[-1].backward()
        optimizer.step()

    trainer = toy_trainer()
    trainer.train(0, 9)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    recorded = trainer.storage.history("total_loss").values()
    assert recorded == [(loss.item(), index) for index, loss in enumerate(losses)]
    assert trainer.iter == 9


@pytest.mark.parametrize("clip", ["value", "norm", "full_model"])
def test_ranks_and_accumulation_match_a_hand_written_loop(new_run, clip):
    words = ["MODEL.ARGS.random", "false", "HOOKS", "[]", "SOLVER.WARMUP_ITERS", "0"]
    words += ["SOLVER.CLIP_GRADIENTS.ENABLED", "true", "SOLVER.CLIP_GRADIENTS.CLIP_TYPE", clip]
    words += ["SOLVER.CLIP_GRADIENTS.CLIP_VALUE", "0.1", "TEST.EVAL_PERIOD", "0"]
    cfg = get_cfg()
    cfg.merge_from_file(PROJECT[1])
    cfg.merge_from_list(words)
    seed_all_rng(cfg.SEED)
    model = build_model(cfg)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    for step, batch in zip(range(40), build_train_loader(cfg), strict=False):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 30 else 0.005
        optimizer.zero_grad()
        sum(model(batch).values()).backward()
        if clip == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        else:
            for group in model.parameters() if clip == "norm" else [model.parameters()]:
                nn.utils.clip_grad_norm_(group, 0.1)
        optimizer.step()

    for ranks, steps in [(1, 1), (3, 1), (2, 3)][: 3 if clip == "full_model" else 1]:
        run = new_run(f"run{ranks}").train(*words, "SOLVER.ACCUMULATE_STEPS", steps, ranks=ranks)
        torch.testing.assert_close(run.checkpoint()["model"], model.state_dict(), rtol=0, atol=1e-5)


class Spy(TorchDispatchMode, HookBase):
    """Notes what each step reads from tensors, and which collectives it starts."""

    priority = 0

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "_local_scalar_dense" in str(func) or "c10d" in str(func):
            self.seen[self.trainer.iter].append(str(func))
        return func(*args, **(kwargs or {}))

    def before_step(self):
        if self.trainer.iter == 1:
            self.__enter__()
            sys.setprofile(self.on_call)
        self.seen[self.trainer.iter] = []

    def on_call(self, frame, event, function):
        reads = event == "c_call" and function.__name__ in ("tolist", "numpy", "cpu")
        tensor = function.__self__ if reads else None
        # The loader's indices are integers, and never on a device.
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            self.seen[self.trainer.iter].append(function.__name__)

    def after_train(self):
        sys.setprofile(None)
        self.__exit__(None, None, None)


def spy_on_steps(folder):
    from engine import default_argument_parser

    words = [*PROJECT, "OUTPUT_DIR", str(folder), "HOOKS", "[]", "SOLVER.MAX_ITER", "10"]
    words += ["SOLVER.ACCUMULATE_STEPS", "3", "PARALLEL.DDP.SHARED_MEMORY", "false"]
    words += ["SOLVER.CLIP_GRADIENTS.ENABLED=1", "SOLVER.CLIP_GRADIENTS.CLIP_TYPE=full_model"]
    trainer = DefaultTrainer(load_config(default_argument_parser().parse_args(words)))
    trainer.register_hooks([spy := Spy()])
    trainer.train()
    return spy.seen


def test_an_ordinary_step_reads_nothing_and_communicates_only_its_gradients_once(
    run_ranks, tmp_path
):
    for seen in run_ranks(spy_on_steps, 2, tmp_path):
        for ordinary in (1, 2, 3, 5, 6, 7, 8):
            assert seen[ordinary] == ["c10d.allreduce_.default"]
        assert "tolist" in seen[4]  # the logging step, which shows that the spy sees reads


def read_losses_on_rank_1():
    class Constant(nn.Linear):
        def forward(self, batch):
            return {"a": self.weight.sum() * 0 + comm.get_rank(), "b": self.bias.sum() * 0 + 1}

    model = create_ddp_model(Constant(1, 1))
    trainer = SimpleTrainer(model, [0], torch.optim.SGD(model.parameters(), 0))
    live = []
    read = hooks.CallbackHook(after_step=lambda t: live.append(t.storage.latest()["total_loss"]))
    trainer.register_hooks([read if comm.get_rank() else None])
    trainer.train(0, 3)
    return live, trainer.storage.history("total_loss").values()


def test_one_rank_reads_its_own_losses_until_they_are_averaged(run_ranks):
    (_, on_rank_0), (live, on_rank_1) = run_ranks(read_losses_on_rank_1, 2)
    assert live == [(2, 0), (2, 1), (1.5, 2)]
    assert on_rank_0 == on_rank_1 == [(1.5, 0), (1.5, 1), (1.5, 2)]


def test_events_come_in_order_with_epochs_and_set_epoch():
    model, data, optimizer = toy()
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    trainer = SimpleTrainer(
        model, DataLoader(data, 6, sampler=sampler), optimizer, loss_fn=F.mse_loss
    )
    log = []
    events = (
        "before_train before_epoch before_step after_backward after_step after_epoch after_train"
    )
    notes = {e: lambda t, e=e: log.append((e, t.epoch, sampler.epoch)) for e in events.split()}
    trainer.register_hooks([hooks.CallbackHook(**notes)])
    trainer.train(0, 3)
    step = ["before_step", "after_backward", "after_step"]
    epoch = ["before_epoch", *step, *step, "after_epoch"]
    assert [entry[0] for entry in log] == ["before_train", *epoch, *epoch[:4], "after_train"]
    assert [entry[1:] for entry in log if entry[0] == "after_step"] == [(0, 0), (0, 0), (1, 1)]


def test_hooks_run_by_priority_then_by_registration():
    order = []
    made = [hooks.CallbackHook(after_step=lambda _, n=n: order.append(n)) for n in range(4)]
    made[0].priority, made[3].priority = hooks.Priority.WRITER, hooks.Priority.TIMER
    toy_trainer(*made).train(0, 1)
    assert order == [3, 1, 2, 0]


def test_after_a_failure_every_hook_still_hears_of_it_and_the_first_error_stands():
    log = []
    trainer = toy_trainer(
        hooks.CallbackHook(after_step=lambda _: 1 / 0, after_train=lambda _: [][0]),
        hooks.CallbackHook(on_exception=lambda t: log.append(t.error), after_train=log.append),
    )
    with pytest.raises(ZeroDivisionError) as raised:
        trainer.train(0, 5)
    assert log == [raised.value, trainer]
    assert raised.value.__notes__ == ["(in the hook CallbackHook, during after_step)"]


@pytest.mark.parametrize(
    ("name", "meant"), [("after_steps", "after_step"), ("after_iter", "after_step")]
)
def test_a_near_miss_of_an_event_is_pointed_out(caplog, name, meant):
    logging.getLogger("engine").propagate = True
    toy_trainer(type("Mine", (HookBase,), {name: lambda self: None, "after_eval": print})())
    assert caplog.messages == [f"Mine.{name} is never called. Did you mean {meant}?"]


@pytest.mark.parametrize(("dtype", "scale"), [(None, None), (torch.float16, 65536)])
def test_amp_computes_in_half_precision_and_shows_hooks_true_gradients(dtype, scale):
    def first_gradient(**options):
        seen = []
        look = hooks.CallbackHook(
            after_backward=lambda t: seen.append(t.model[0].bias.grad.clone())
        )
        trainer = toy_trainer(look, **options)
        trainer.model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        trainer.objectives[0].loss = lambda batch: trainer.model(batch[0]).float().mean() / 100
        trainer.train(0, 1)
        return trainer, *seen

    _, _, exact = first_gradient()
    trainer, computed_in, gradient = first_gradient(kind=AMPTrainer, precision=dtype)
    assert computed_in == (dtype or torch.bfloat16)
    assert (trainer.grad_scaler and trainer.grad_scaler.get_scale()) == scale
    torch.testing.assert_close(gradient, exact, rtol=0.05, atol=1e-5)


def test_gather_metric_period_records_only_every_nth_step():
    trainer = toy_trainer(gather_metric_period=3)
    trainer.train(0, 7)
    assert [at for _, at in trainer.storage.history("total_loss").values()] == [2, 5]


def test_a_run_step_of_ones_own_has_the_loader_and_the_metrics():
    class Mine(SimpleTrainer):
        def run_step(self):
            inputs, _ = next(self._data_loader_iter)
            self._write_metrics({"rows": torch.tensor(float(len(inputs)))}, 0.0)

    trainer = toy_trainer(kind=Mine)
    trainer.train(0, 5)
    assert trainer.storage.latest()["rows"] == (4, 4)


def test_the_base_trainer_needs_only_a_run_step():
    class Counter(TrainerBase):
        def run_step(self):
            self.storage.put_scalar("square", self.iter**2)

    trainer = Counter()
    trainer.train(2, 4)
    assert trainer.storage.history("square").values() == [(4, 2), (9, 3)]


@pytest.mark.parametrize(
    ("loader", "loss_fn", "message"),
    [
        ([torch.ones(4, 3)], None, r"shape \[4, 1\].*pass loss_fn="),
        ([torch.ones(4, 3)], F.mse_loss, r"an \(input, target\) pair"),
        ([], F.mse_loss, "yields no batch"),
    ],
)
def test_a_wrong_model_or_loader_is_explained(loader, loss_fn, message):
    model, _, optimizer = toy()
    with pytest.raises(InputError, match=message):
        SimpleTrainer(model, loader, optimizer, loss_fn=loss_fn).train(0, 1)


class Shuffled:
    """A user's own loader, with state."""

    def __init__(self, data):
        self.data, self.epoch, self.taken = data, 0, 0

    def __iter__(self):
        order = torch.randperm(12, generator=torch.Generator().manual_seed(self.epoch))
        while self.taken < 12:
            self.taken += 4
            yield self.data[order[self.taken - 4 : self.taken]]
        self.epoch, self.taken = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "taken": self.taken}

    def load_state_dict(self, state):
        vars(self).update(state)


class Count(HookBase):
    def __init__(self, by):
        self.by, self.total = by, 0

    def after_step(self):
        self.total += self.by

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("kind", [Checkpointer, DetectionCheckpointer])
@pytest.mark.parametrize("stop", [5, 6])
def test_a_simple_trainer_with_its_own_loader_resumes_exactly(tmp_path, kind, stop):
    def train(folder, length):
        model, data, optimizer = toy()
        model[1].p = 0.3
        trainer = SimpleTrainer(model, Shuffled(data), optimizer, loss_fn=F.mse_loss)
        checkpointer = kind(model, str(tmp_path / folder), trainer=trainer)
        (tmp_path / folder).mkdir(exist_ok=True)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8])
        counts = [Count(1), Count(10)]
        trainer.register_hooks([hooks.LRScheduler(scheduler=schedule), counts[0]])
        start = checkpointer.resume_or_load("").get("iteration", -1) + 1
        trainer.register_hooks([counts[1], hooks.PeriodicCheckpointer(checkpointer, 4)])
        trainer.train(start, length)
        return copy.deepcopy(model.state_dict()), [count.total for count in counts], trainer.epoch

    train("broken", stop)
    torch.testing.assert_close(train("broken", 11), train("whole", 11), rtol=0, atol=0)


def checkpoint_on_rank_0_alone(folder):
    model, data, optimizer = toy()
    model = create_ddp_model(model)
    trainer = SimpleTrainer(model, DataLoader(data, 4), optimizer, loss_fn=F.mse_loss)
    checkpointer = DetectionCheckpointer(model, folder, trainer=trainer)
    trainer.register_hooks([hooks.EvalHook(3, lambda: {"ranks": sum(comm.all_gather(1))})])
    if comm.is_main_process():
        best = hooks.BestCheckpointer(3, checkpointer, "ranks")
        trainer.register_hooks([hooks.PeriodicCheckpointer(checkpointer, 2), best])
    trainer.train(0, 5)
    dist.barrier()
    checkpointer.resume_or_load("")
    return trainer.iter


def test_checkpoint_hooks_on_rank_0_alone_hang_nothing_and_are_marked(run_ranks, tmp_path):
    assert run_ranks(checkpoint_on_rank_0_alone, 2, tmp_path) == [4, 4]
    assert torch.load(tmp_path / "model_final.pth")["trainer"]["exact"] is False
    assert torch.load(tmp_path / "model_best.pth")["iteration"] == 2


def test_counting_flops_copes_with_control_flow_operators():
    with FlopCounter() as counter:
        square = torch.ones(2, 2)
        torch.cond(square.sum() > 0, torch.sin, torch.cos, (square @ square,))
    assert counter.flops == 16


def evaluate_each_epoch_of_unequal_shards():
    model, data, optimizer = toy()
    loader = [data[:4]] * (2 + comm.get_rank())
    trainer = SimpleTrainer(create_ddp_model(model), loader, optimizer, loss_fn=F.mse_loss)
    trainer.register_hooks([hooks.EvalHook("epoch", dict)])
    with pytest.raises(InputError, match="Give the period in iterations") as refusal:
        trainer.train(0, 5)
    return trainer.iter, refusal.type


def test_a_period_in_epochs_is_refused_where_the_ranks_would_disagree(run_ranks):
    assert run_ranks(evaluate_each_epoch_of_unequal_shards, 2) == [(0, InputError)] * 2


def two_objectives(scale_of_first=1.0):
    """Both call their loss `loss`. Their rates are 0, so the first is always 3 and the second 5."""
    networks = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)])

    def objective(network, name, value, period):
        nn.init.ones_(network.weight)
        optimizer = torch.optim.SGD(network.parameters(), lr=0)
        return Objective(
            lambda batch: {"loss": network(batch).sum() * value}, optimizer, [network], name, period
        )

    first = objective(networks[0], "first", 3 * scale_of_first, 1)
    return SimpleTrainer(networks, [torch.ones(1)], [first, objective(networks[1], "second", 5, 2)])


def test_objectives_that_share_a_loss_name_are_recorded_apart():
    trainer = two_objectives()
    trainer.train(0, 2)
    resumed = two_objectives()
    resumed.load_state_dict(trainer.state_dict())
    resumed.train(2, 4)
    history = resumed.storage.history
    assert history("loss/first").values() == [(3, 1), (3, 2), (3, 3)]
    assert history("loss/second").values() == [(5, 1), (5, 3)]
    assert [value for value, _ in history("total_loss").values()] == [3, 8, 3, 8]


def test_the_first_of_two_losses_with_one_name_is_checked_for_nan():
    with pytest.raises(FloatingPointError, match="loss/first became nan"):
        two_objectives(float("nan")).train(1, 2)


def test_the_losses_of_a_returned_step_result_are_recorded_once():
    class Own(TrainerBase):
        def run_step(self):
            return StepResult({"loss": torch.tensor(2.0 * self.iter)})

    class Passing(SimpleTrainer):
        def run_step(self):
            return super().run_step()

    own, passing = Own(), toy_trainer(kind=Passing)
    own.train(0, 3)
    passing.train(0, 3)
    assert own.storage.history("loss").values() == [(0, 0), (2, 1), (4, 2)]
    assert [at for _, at in passing.storage.history("total_loss").values()] == [0, 1, 2]


@pytest.mark.parametrize("reads_the_storage", [False, True])
def test_an_override_may_add_a_loss_to_the_step_result(reads_the_storage):
    class Adding(SimpleTrainer):
        def run_step(self):
            loss = super().run_step().losses["total_loss"]
            if reads_the_storage:
                self.storage.latest()
            return StepResult({"loss_fit": loss, "loss_extra": torch.tensor(100.0)})

    adding, plain = toy_trainer(kind=Adding), toy_trainer()
    adding.train(0, 3)
    plain.train(0, 3)
    losses = plain.storage.history("total_loss").values()
    assert adding.storage.history("loss_fit").values() == losses
    assert adding.storage.history("total_loss").values() == [(v + 100, at) for v, at in losses]


def test_a_subclasss_own_loop_over_iter_counts_its_finished_steps():
    finished = []
    trainer = toy_trainer(hooks.CallbackHook(after_step=lambda t: finished.append(t.finished_iter)))
    with trainer.storage:
        for iteration in range(3):
            trainer.iter = iteration
            assert trainer.finished_iter == iteration - 1
            trainer.before_step()
            trainer.run_step()
            trainer.after_step()
    trainer.iter += 1
    assert finished == [0, 1, 2] and trainer.state_dict()["iteration"] == 2


def test_the_step_result_says_whether_float16_skipped_the_update():
    seen = []

    def look(trainer):
        seen.append((bool(trainer.step_result.applied), trainer.model[0].weight.clone()))

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    precision = Precision(torch.float16, scaler=scaler)
    trainer = toy_trainer(hooks.CallbackHook(after_step=look), precision=precision)
    weights = [trainer.model[0].weight.clone()]
    trainer.train(0, 12)
    weights += [weight for _, weight in seen]
    changed = [not torch.equal(*pair) for pair in itertools.pairwise(weights)]
    assert [applied for applied, _ in seen] == changed and len(set(changed)) == 2
