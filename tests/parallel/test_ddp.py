"""DDP's options, its wrappers and several networks, on three ranks: two hide the order of sums."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from engine import SimpleTrainer, comm, create_ddp_model
from engine.parallel import Objective, build_strategy, strategy_of, unwrap_model
from tests.parallel.training import (
    MLP,
    Checks,
    CountingDDP,
    Layers,
    assert_same_bits,
    assert_trains_as_one,
    by_hand,
    config,
    own_shares,
    perceptron,
    random_batches,
    refusal,
    simple_trainer,
    train,
    under,
    whole_weights,
)

BATCHES = random_batches(5)
GLOO = {"PARALLEL.DDP.SHARED_MEMORY": False, "PARALLEL.DDP.BUCKET_CAP_MB": 0.001}
OPTIONS = {
    "gloo": GLOO,
    "static_graph": {"PARALLEL.DDP.STATIC_GRAPH": True},
    "static_graph_on_gloo": GLOO | {"PARALLEL.DDP.STATIC_GRAPH": True},
    "unused_on_gloo": GLOO | {"PARALLEL.DDP.FIND_UNUSED_PARAMETERS": True},
    "bfloat16": GLOO | {"PARALLEL.DDP.COMPRESSION": "bfloat16"},
    "zero_on_gloo": GLOO | under("zero"),
}
on_three = Checks(3)


@on_three.each(*OPTIONS)
def each_option_trains_and_resumes_to_the_same_bits(folder, option):
    tolerance = 2e-3 if option == "bfloat16" else 1e-5
    assert_trains_as_one(folder, perceptron, BATCHES, OPTIONS[option], tolerance=tolerance)
    settings = MLP | OPTIONS[option] | {"DATASETS.TEST": [], "SOLVER.MAX_ITER": 5}
    train(folder / "a", settings)
    train(folder / "b", settings, folder / "a" / "model_0000001.pth")
    assert_same_bits(folder / "a", folder / "b")


@on_three.each("gloo", "static_graph")
def the_warm_up_runs_no_gradient_hook(folder, option):
    trainer = simple_trainer(perceptron, BATCHES, OPTIONS[option])
    layer, calls = trainer.model.layers[2], Counter()
    layer.weight.register_hook(lambda _: calls.update(["tensor"]))
    layer.weight.register_post_accumulate_grad_hook(lambda _: calls.update(["accumulated"]))
    layer.register_full_backward_hook(lambda *_: calls.update(["module"]))
    trainer.model.register_forward_hook(lambda *_: calls.update(["wrapper"]))
    trainer.train(0, 3)
    assert (calls["tensor"], calls["accumulated"], calls["module"]) == (3, 3, 3)
    assert calls["wrapper"] == 3 or option == "static_graph"  # it needs real forward passes


@on_three.each(False, True)
def the_warm_up_runs_no_communication_hook(folder, static_graph):
    def count_and_reduce(calls, bucket):
        calls.append(bucket.index())
        return default_hooks.allreduce_hook(None, bucket)

    model, calls = create_ddp_model(perceptron(), static_graph=static_graph), []
    model.register_comm_hook(calls, count_and_reduce)
    SimpleTrainer(model, own_shares(BATCHES), torch.optim.SGD(model.parameters())).train(0, 3)
    assert calls == [0, 0, 0]


@on_three
def a_copy_of_a_prepared_model_has_no_strategy(folder):
    strategy = build_strategy(config({"MODEL.DEVICE": "cpu"} | under("zero")))
    bare = unwrap_model(strategy.prepare(perceptron()))
    assert strategy_of(bare) is strategy
    assert strategy_of(copy.deepcopy(bare)).name == "single"


@on_three
def unused_parameters_stay_as_they_are(folder):
    def make():
        model = perceptron()
        model.spare = nn.Linear(2, 2)
        return model

    assert_trains_as_one(folder, make, BATCHES, {"PARALLEL.DDP.FIND_UNUSED_PARAMETERS": True})


@on_three.each(True, False)
def buffers_are_broadcast_on_request(folder, broadcast):
    def make():
        model = perceptron()
        model.register_buffer("mark", torch.zeros(()))
        return model

    trainer = simple_trainer(make, BATCHES, {"PARALLEL.DDP.BROADCAST_BUFFERS": broadcast})
    trainer.model.mark += comm.get_rank()
    trainer.train(0, 1)
    assert trainer.model.mark == (0 if broadcast else comm.get_rank())


@on_three
def the_wrapper_can_be_replaced(folder):
    settings = {"PARALLEL.DDP.WRAPPER": "tests.parallel.training.CountingDDP"}
    model = assert_trains_as_one(folder, perceptron, BATCHES, settings).model
    assert isinstance(model, CountingDDP) and model.calls >= len(BATCHES)
    assert model.layers is model.module.layers
    assert "names no module" in refusal(build_strategy, config({"PARALLEL.DDP.WRAPPER": "no.Such"}))


WRAPPERS = {
    "create_ddp_model": create_ddp_model,
    "torch_ddp": DistributedDataParallel,
    "compiled_ddp": lambda model: torch.compile(create_ddp_model(model), backend="eager"),
    "ddp_of_compiled": lambda model: create_ddp_model(torch.compile(model, backend="eager")),
    "ddp_of_dp": lambda model: create_ddp_model(nn.DataParallel(model)),
}


@on_three.each(*WRAPPERS)
def a_model_that_its_user_wrapped_trains_and_saves_under_plain_names(folder, wrapper):
    torch.manual_seed(comm.get_rank())
    bare = perceptron()
    model = WRAPPERS[wrapper](bare)
    assert unwrap_model(model) is bare
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    SimpleTrainer(model, own_shares(BATCHES), optimizer).train(0, 3)
    torch.testing.assert_close(whole_weights(model, folder), by_hand(perceptron, BATCHES))


@on_three
def attributes_pass_through_the_wrapper(folder):
    bare = perceptron()
    bare._private, bare.alpha = 1, 1
    model = create_ddp_model(bare)
    model.alpha, model._private, model.new = 2, 3, nn.Identity()
    assert (bare.alpha, bare._private, bare.new) == (2, 3, model.new)
    assert model.pipeline_layers() == list(bare.layers)
    assert not hasattr(model, "absent")
    assert not model.eval().module.training
    del model.alpha
    assert not hasattr(bare, "alpha")
    twin = copy.deepcopy(model)
    assert twin.layers is twin.module.layers is not bare.layers
    assert not hasattr(twin.module, "reducer")


@on_three
def sparse_gradients_train_as_in_one_process(folder):
    def make():
        return Layers(nn.Embedding(3, 4, sparse=True), nn.Linear(4, 3))

    batches = [(target.roll(1), target) for _, target in BATCHES]
    assert_trains_as_one(folder, make, batches, {"SOLVER.WEIGHT_DECAY": 0, "SOLVER.MOMENTUM": 0})


class ActorCritic(Layers):
    """Networks that are called twice, by other methods, by the other objective, or not trained."""

    def __init__(self):
        super().__init__(nn.Linear(5, 2))
        self.critics = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
        self.target = nn.Linear(5, 1).requires_grad_(False)

    def objectives(self, build_optimizer):
        return [
            Objective(self.critic_loss, build_optimizer(self.critics), [*self.critics], "critic"),
            Objective(self.actor_loss, build_optimizer(self.layers), [self.layers], "actor", 2),
        ]

    def critic_loss(self, batch):
        actions = self.layers(batch[0]), batch[0][:, :2]
        values = [critic.forward(action) for critic in self.critics for action in actions]
        return (torch.stack(values) - self.target(batch[0])).square().mean()

    def actor_loss(self, batch):
        return self.critics[0](self.layers(batch[0])).mean()


@on_three.each("ddp", "zero")
def several_networks_train_as_in_one_process(folder, strategy):
    def adam(module):
        return torch.optim.Adam(module.parameters(), 0.1)

    batches = random_batches(5, steps=4)
    torch.manual_seed(0)
    alone = ActorCritic()
    objectives = alone.objectives(adam)
    for step, batch in enumerate(batches, 1):
        for objective in objectives[: 2 - step % 2]:
            alone.zero_grad()
            objective.loss(batch).backward()
            objective.optimizer.step()

    torch.manual_seed(comm.get_rank())
    spreader = build_strategy(config(under(strategy) | {"MODEL.DEVICE": "cpu"}))
    model = spreader.prepare(ActorCritic())
    halves = [[f.chunk(2)[half] for f in batch] for batch in own_shares(batches) for half in (0, 1)]
    objectives = model.objectives(lambda module: spreader.distribute_optimizer(adam(module)))
    trainer = SimpleTrainer(model, halves, objectives, accumulate_steps=2)
    trainer.train(0, 1)
    assert all(parameter.grad is None for parameter in model.layers.parameters())
    trainer.train(1, 4)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    torch.testing.assert_close(whole_weights(model, folder), alone.state_dict())


@on_three
def fsdp_refuses_several_networks(folder):
    assert "ddp or zero" in refusal(simple_trainer, ActorCritic, BATCHES, under("fsdp"))


test_on_three_ranks = on_three.as_test()
