"""Tensor parallelism with users' plans, with transformers' plans, and with users' own DTensors."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from engine import SimpleTrainer, comm, fit
from engine.data import build_test_loader, build_train_loader
from engine.evaluation import DatasetEvaluator, inference_on_dataset
from engine.memory.fake_process_group import fake_process_group
from engine.mesh import Mesh
from engine.parallel import build_strategy, full_state_dict, strategy_of
from engine.parallel.shards import is_dtensor, local_part
from engine.parallel.tensor import FusedColwiseParallel
from engine.solver import GradientClipper, build_optimizer
from engine.utils.machines import MACHINES_VARIABLE, Machines
from tests.parallel.layouts import LAYOUTS, MAIN
from tests.parallel.training import (
    GPT,
    Checks,
    Layers,
    QuietTrainer,
    assert_same_bits,
    assert_trains_as_one,
    build,
    by_hand,
    config,
    final,
    own_shares,
    random_batches,
    refusal,
    simple_trainer,
    train,
    under,
    whole_weights,
)
from tests.token_rows import collate, rows

BATCHES = random_batches(5)
SAMPLES = TensorDataset(*map(torch.cat, zip(*BATCHES, strict=True)))
PLAN = {"layers.1": "colwise", "layers.3": "rowwise"}
CLIPPED = {
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "full_model",
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.05,
    "MODEL.DEVICE": "cpu",
}
PAIRS = LAYOUTS["tensor+replicas"]
checks = Checks(4)


class Planned(Layers):
    """Under fsdp its sizes give uneven shards, and an empty one."""

    plan = PLAN

    def __init__(self, between=nn.Tanh, hidden=6):
        linear = nn.Linear
        layers = [linear(5, 7), linear(7, hidden), between(), linear(hidden, 1), linear(1, 3)]
        super().__init__(*layers)

    def tensor_parallel_plan(self):
        return self.plan


def with_plan(plan, **options):
    return lambda: type("Planned", (Planned,), {"plan": plan})(**options)


# The plans of transformers


def transformer(name="Llama", lora=False, **changes):
    import transformers

    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}ForCausalLM")
    model = kind(kind.config_class(**sizes | changes))
    if lora:
        import peft

        targets = ["q_proj", "o_proj", "down_proj", "lm_head"]
        settings = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return model


VARIANTS = {
    "Llama": {},
    "tied": {"tie_word_embeddings": True},
    "lora": {"lora": True},
    "Qwen3": {"name": "Qwen3"},
    "Gemma2": {"name": "Gemma2"},
    "Phi3": {"name": "Phi3"},
}


@checks.each(
    "tensor+fsdp Llama",
    slow=[
        *(f"{layout} Llama" for layout in MAIN[:2]),
        *(f"{layout} {name}" for layout in MAIN[1:] for name in list(VARIANTS)[1:]),
    ],
)
def a_transformer_makes_one_processs_updates(folder, case):
    """The rows have 2 to 40 tokens, so the micro-batches must be weighted."""
    layout, variant = case.split()
    model, steps = transformer(**VARIANTS[variant]), 2
    start, reference = copy.deepcopy(model.state_dict()), copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(reference.parameters(), 5.0)
    for _ in range(steps):
        optimizer.zero_grad()
        reference(**collate(rows(8))).loss.backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.05) > 0.05
        optimizer.step()

    loader = DataLoader(rows(8), 1 if layout == "hybrid" else 2, collate_fn=collate)
    options = LAYOUTS[layout] | CLIPPED | {"SOLVER.ACCUMULATE_STEPS": 2}
    optimizer = torch.optim.SGD(model.parameters(), 5.0)
    val = DataLoader(rows(7), 2, collate_fn=collate)
    results = fit(
        model, loader, optimizer, iterations=steps, val=val, output_dir=folder, options=options
    )

    found, wanted = model.state_dict(), reference.state_dict()
    changed = [name for name in start if not wanted[name].equal(start[name])]
    assert changed == [name for name in start if not found[name].equal(start[name])]
    error = max((found[k] - wanted[k]).norm() / (wanted[k] - start[k]).norm() for k in changed)
    print(f"\nLlama-like {case}: {error:.1e}")
    assert error < (1e-4 if variant == "Llama" else 1e-3)
    assert results["val"]["loss"] == pytest.approx(model(**collate(rows(7))).loss.item())


@checks
def llama_is_split_as_its_own_plan_says(folder):
    model = build_strategy(config(PAIRS | CLIPPED)).prepare(transformer(tie_word_embeddings=True))
    layer = model.model.layers[0]
    assert local_part(layer.self_attn.k_proj.weight).shape == (4, 16)
    assert local_part(layer.mlp.down_proj.weight).shape == (16, 12)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(local_part(model.lm_head.weight)) in (18, 19)


# Users' plans


@checks.each(slow=MAIN)
def every_kind_of_clipping_acts_on_whole_tensors(folder, layout):
    for kind, p in [("value", 2), ("norm", 2), ("full_model", 1), ("full_model", float("inf"))]:
        clip = {"SOLVER.CLIP_GRADIENTS.CLIP_TYPE": kind, "SOLVER.CLIP_GRADIENTS.NORM_TYPE": p}
        assert_trains_as_one(folder, Planned, BATCHES, LAYOUTS[layout] | CLIPPED | clip)


@checks.each(slow=[f"{each} {name}" for each in MAIN for name in ("AdamW", "Adagrad")])
def other_optimizers_train_as_in_one_process(folder, case):
    layout, name = case.split()
    settings = LAYOUTS[layout] | {"SOLVER.OPTIMIZER": name, "SOLVER.BASE_LR": 0.01}
    assert_trains_as_one(folder, Planned, BATCHES, settings, tolerance=1e-4)


@checks
def an_in_place_operation_may_follow_a_split_layer(folder):
    def make():
        model = Planned(between=lambda: nn.ReLU(inplace=True))
        model.layers.insert(4, nn.LeakyReLU(inplace=True))
        return model

    trainer = assert_trains_as_one(folder, make, BATCHES, LAYOUTS["tensor+fsdp"])
    outputs = []
    trainer.model.layers[3].register_forward_hook(lambda *call: outputs.append(call[-1]))
    with torch.no_grad():
        trainer.model(BATCHES[0])
    assert type(outputs[0]) is torch.Tensor


class Awkward(Planned):
    """A scalar, a frozen layer in the plan, and a block that only some micro-batches run."""

    def __init__(self):
        super().__init__()
        self.layers[3].weight.requires_grad_(False)
        self.layers.append(nn.Linear(3, 3))
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        output = batch[0]
        for layer in list(self.layers)[: 6 if self.calls % 2 else 5]:
            output = layer(output)
        return self.pipeline_loss(output / self.temperature, batch[1])


@checks.each("tensor+replicas", slow=["hybrid", "tensor+fsdp"])
def an_awkward_model_accumulates_as_one_process(folder, layout):
    batches = random_batches(5, steps=4)
    trainer = simple_trainer(Awkward, batches, LAYOUTS[layout] | {"SOLVER.WEIGHT_DECAY": 0.0})
    trainer.accumulate_steps = 2
    trainer.train(0, 2)
    torch.manual_seed(0)
    model = Awkward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for pair in (batches[:2], batches[2:]):
        optimizer.zero_grad()
        (sum(map(model, pair)) / 2).backward()
        optimizer.step()
    torch.testing.assert_close(whole_weights(trainer.model, folder), model.state_dict())


@checks.each("3 4", slow=["2 2", "3 2", "2 4", "4 2", "5 4"])
def a_fused_layer_gives_each_rank_its_slice_of_every_part(folder, case):
    parts, size = map(int, case.split())
    mesh = init_device_mesh("cpu", (4 // size, size), mesh_dim_names=("data", "model"))["model"]
    torch.manual_seed(0)
    whole, inputs = nn.Linear(3, parts * size * 2), torch.randn(2, 5, 3)
    layer = parallelize_module(copy.deepcopy(whole), mesh, FusedColwiseParallel(parts))

    def own(tensor):
        return tensor.unflatten(-1, (parts, size, 2))[..., mesh.get_local_rank(), :].flatten(-2)

    weights = torch.randn(2, 5, parts * size * 2)
    torch.testing.assert_close(layer(inputs), own(whole(inputs)))
    (layer(inputs) * own(weights)).sum().backward()
    (whole(inputs) * weights).sum().backward()
    torch.testing.assert_close(layer.weight.grad.full_tensor(), whole.weight.grad)


def with_batch_norm():
    model = Planned()
    model.layers[0] = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    return model


@checks
def synchronized_batch_norm_counts_each_sample_once(folder):
    assert_trains_as_one(folder, with_batch_norm, BATCHES, PAIRS | {"MODEL.SYNC_BN": True})


@checks
def what_cannot_work_is_refused_with_the_cause(folder):
    def message(model, settings=PAIRS):
        return refusal(simple_trainer, model, BATCHES, settings)

    def of_gpt(size, heads):
        settings = {"PARALLEL.TENSOR.SIZE": size, "MODEL.ARGS.HEADS": heads}
        return refusal(build, "", GPT | settings)

    assert "not divide the 2 heads of blocks.0.queries_keys_values. Use 1 or 2." in of_gpt(4, 2)
    assert "SIZE is 3, which does not divide the 4 ranks. Use 1, 2 or 4." in of_gpt(3, 8)
    assert "the 2 heads of model.layers.0.self_attn.k_proj" in message(
        transformer, LAYOUTS["tensor"]
    )
    assert "the 5 features of layers.1. Use 1." in message(with_plan(PLAN, hidden=5))
    assert "def tensor_parallel_plan(self)" in message(lambda: Layers(nn.Linear(5, 3)))
    assert "Did you mean layers.1?" in message(with_plan({"layer.1": "colwise"}))
    assert "the style 'columns'" in message(with_plan({"layers.1": "columns"}))
    assert "activation.Tanh, cannot be split" in message(with_plan({"layers.2": "colwise"}))
    for strategy in ("zero", "pipeline", "dp"):
        assert "to ddp or fsdp" in message(Planned, PAIRS | {"PARALLEL.STRATEGY": strategy})
    for layout in MAIN:
        assert "Muon cannot" in message(Planned, LAYOUTS[layout] | {"SOLVER.OPTIMIZER": "Muon"})
    uneven = LAYOUTS["hybrid"] | {"PARALLEL.FSDP.SHARD_SIZE": 3}
    assert "number of ranks, 4. Use 1, 2 or 4." in message(Planned, uneven)
    assert "tensor-parallel groups, 2. Use 1 or 2." in message(Planned, uneven | PAIRS)

    def tied():
        model = Planned()
        model.copy = nn.Linear(7, 6)
        model.copy.weight = model.layers[1].weight
        return model

    assert "layers.1 shares a weight with copy" in message(tied)


@checks
def a_weight_between_split_layers_is_refused_before_any_update(folder):
    trainer = simple_trainer(with_plan(PLAN, between=nn.PReLU), BATCHES, PAIRS)
    assert "different gradients for layers.2.weight." in refusal(trainer.train, 0, 1)
    assert local_part(trainer.model.layers[2].weight).item() == 0.25


@checks
def a_colwise_layer_at_the_end_is_refused(folder):
    def make():
        model = with_plan({"layers.4": "colwise"})()
        model.layers[4] = nn.Linear(1, 6)
        return model

    trainer = simple_trainer(make, BATCHES, PAIRS)
    assert "needs a rowwise one after it" in refusal(trainer.train, 0, 1)


@checks
def an_accumulating_metric_of_fit_counts_each_sample_once(folder):
    from torchmetrics import SumMetric

    class Count(SumMetric):
        def update(self, output, target):
            super().update(len(target))

    model, loader = Planned(), DataLoader(SAMPLES, 5)
    mean = SAMPLES.tensors[1].float().mean().item()
    metrics = {"count": Count(), "mean": lambda _, target: target.float().mean()}
    given = {"val": loader, "metrics": metrics, "output_dir": folder, "options": PAIRS | CLIPPED}
    found = fit(model, loader, torch.optim.SGD(model.parameters(), 0.1), iterations=1, **given)[
        "val"
    ]
    assert (found["count"], found["mean"]) == pytest.approx((36, mean))


@checks
def a_loader_that_is_split_by_rank_is_refused(folder):
    model = simple_trainer(Planned, BATCHES, PAIRS).model
    loader = DataLoader(SAMPLES, 3, sampler=DistributedSampler(SAMPLES))
    trainer = SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), 0.1))
    assert "need the same batches" in refusal(trainer.train, 0, 1)
    assert "need the same batches" in refusal(inference_on_dataset, model, loader, None)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + torch.randn(5), target


@checks.each(slow=MAIN)
def a_users_loader_with_augmentation_resumes_to_the_same_bits(folder, layout):
    class Trainer(QuietTrainer):
        @classmethod
        def build_model(cls, cfg):
            return Planned()

        @classmethod
        def build_loader_for(cls, cfg, model):
            data, mesh = Noisy(*SAMPLES.tensors), strategy_of(model).mesh
            return DataLoader(
                data, 4, sampler=DistributedSampler(data, mesh.data_size, mesh.data_rank)
            )

    settings = GPT | LAYOUTS[layout] | {"DATASETS.TEST": ()}
    train(folder / "a", settings, trainer=Trainer)
    train(folder / "b", settings, folder / "a" / "model_0000001.pth", Trainer)
    assert_same_bits(folder / "a", folder / "b")


# Models that the user has parallelized


def parallelized(size, sharded=False):
    """As in a real run, each rank has a seed of its own."""
    mesh = init_device_mesh("cpu", (4 // size, size), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0 if sharded else comm.get_rank())
    model = Planned(hidden=8)
    parallelize_module(
        model, mesh["tp"], {"layers.1": ColwiseParallel(), "layers.3": RowwiseParallel()}
    )
    return fully_shard(model, mesh=mesh["dp"]) if sharded else model


class Outputs(DatasetEvaluator):
    def reset(self):
        self.rows = []

    def process(self, inputs, outputs):
        self.rows += outputs.tolist()

    def evaluate(self):
        return {"rows": [row for own in comm.all_gather(self.rows) for row in own]}


USERS = CLIPPED | {"SOLVER.BASE_LR": 0.1, "SOLVER.IMS_PER_BATCH": 36, "TEST.IMS_PER_BATCH": 5}
EPOCHS = [SAMPLES.tensors] * 3


@checks.each("2", slow=["4", "2 sharded"])
def a_users_dtensors_are_recognized_by_their_mesh(folder, case):
    """The loaders are built without the mesh, as a script that knows nothing of it builds them."""
    cfg, size = config(USERS), int(case[0])
    model = parallelized(size, "sharded" in case)
    assert strategy_of(model).mesh.model_size == size
    loader = build_train_loader(cfg, dataset=SAMPLES)
    SimpleTrainer(model, loader, build_optimizer(cfg, model)).train(0, 3)
    wanted = by_hand(lambda: Planned(hidden=8), EPOCHS, USERS)
    torch.testing.assert_close(whole_weights(model, folder), wanted)

    reference = Planned(hidden=8).eval()
    reference.load_state_dict(wanted)
    loader = build_test_loader(cfg, dataset=SAMPLES)
    for scored in (model, reference):
        found = inference_on_dataset(scored, loader, Outputs())
        torch.testing.assert_close(torch.tensor(found["rows"]), reference(SAMPLES.tensors))


@checks
def a_users_own_step_is_averaged_before_it_is_clipped(folder):
    class Trainer(SimpleTrainer):
        def run_step(self):
            self.optimizer.zero_grad()
            self.model.forward(next(self._data_loader_iter)).backward()  # this skips the hooks
            self.optimizer.step()

    model, shares = parallelized(2), own_shares(BATCHES, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    GradientClipper("full_model", 0.05).attach(optimizer, model)
    Trainer(model, shares, torch.optim.SGD(model.parameters(), 0.1))  # an earlier phase
    Trainer(model, shares, optimizer).train(0, 3)
    wanted = by_hand(lambda: Planned(hidden=8), BATCHES, USERS)
    torch.testing.assert_close(whole_weights(model, folder), wanted)


@checks
def ddp_on_top_of_a_users_dtensors_is_refused(folder):
    from torch.distributed._composable.replicate import replicate

    data = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    for wrap in (nn.parallel.DistributedDataParallel, replicate):
        model = wrap(parallelized(2), device_mesh=data)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        assert "on top of tensor parallelism" in refusal(SimpleTrainer, model, BATCHES, optimizer)


@checks.each("auto", slow=["fsdp", "auto sharded"])
def default_trainer_takes_a_users_dtensors(folder, case):
    class Trainer(QuietTrainer):
        @classmethod
        def build_model(cls, cfg):
            return parallelized(2, "sharded" in case)

        @classmethod
        def build_train_loader(cls, cfg):
            return build_train_loader(cfg, dataset=SAMPLES)

    settings = USERS | {"SEED": 0, "SOLVER.MAX_ITER": 3, "SOLVER.WARMUP_ITERS": 0}
    train(folder, settings | {"PARALLEL.STRATEGY": case.split()[0]}, trainer=Trainer)
    wanted = by_hand(lambda: Planned(hidden=8), EPOCHS, USERS)
    torch.testing.assert_close(final(folder)["model"], wanted)
    zero = settings | {"PARALLEL.STRATEGY": "zero"}
    assert "distributed with DTensor already" in refusal(build, "", zero, Trainer)


@checks
def other_meshes_are_told_apart(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    assert strategy_of(fully_shard(Planned(), mesh=grid)).mesh == Mesh()
    strided = parallelize_module(Planned(), grid["outer"], {"layers.1": ColwiseParallel()})
    assert "mesh of consecutive ranks" in refusal(strategy_of, strided)


# Mixed precision


@checks.each("hybrid bfloat16", slow=["tensor+fsdp bfloat16", "tensor+fsdp float16"])
def weights_are_gathered_in_low_precision_and_reduced_in_float32(folder, case):
    layout, dtype = case.split()
    amp = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": dtype, "MODEL.SYNC_BN": True}
    settings = LAYOUTS[layout] | amp | {"PARALLEL.FSDP.LOW_PRECISION_GATHER": True}
    trainer, seen = simple_trainer(with_batch_norm, BATCHES, settings), set()
    model = trainer.model
    if scaler := trainer.precision.scaler:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
    model.layers[1].register_forward_pre_hook(lambda layer, _: seen.add(layer.weight.dtype))
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.train(0, len(BATCHES))
    assert seen == {getattr(torch, dtype)}
    events = profile.profiler.kineto_results.events()
    assert {e.dtypes()[0] for e in events if "c10d::_reduce_scatter" in e.name()} == {"float"}
    found, wanted = whole_weights(model, folder), by_hand(with_batch_norm, BATCHES)
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0)
    with torch.no_grad():
        ((_, output),) = trainer.strategy.infer(model.eval(), BATCHES[:1])
    assert output.dtype == torch.float32


class Timed(Planned):
    """A module with a weight of its own takes times that 16 bits cannot tell apart."""

    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 3))

        def forward(self, times):
            self.seen = times.tolist()
            return (times - 998) @ self.weight

    def __init__(self):
        super().__init__()
        self.clock = self.Clock()

    def forward(self, batch):
        return self.clock(torch.tensor([997.0, 998, 999]))


@checks
def a_low_precision_model_can_be_called_directly_and_keeps_its_inputs(folder):
    low = {"SOLVER.AMP.ENABLED": True, "PARALLEL.FSDP.LOW_PRECISION_GATHER": True}
    model = simple_trainer(Timed, BATCHES, under("fsdp") | low).model
    assert model(None).tolist() == [0, 0, 0] and model.clock.seen == [997, 998, 999]


@checks.each(slow=MAIN[1:])
def an_overflow_on_one_rank_makes_all_skip_the_step(folder, layout):
    float16 = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": "float16"}
    trainer = simple_trainer(Planned, BATCHES, LAYOUTS[layout] | float16)
    scaler, before = trainer.precision.scaler, full_state_dict(trainer.model)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})

    def overflow(layer, inputs):
        assert is_dtensor(layer.weight)
        layer.weight.register_hook(lambda g: g * (torch.inf if comm.get_rank() == 1 else 1))

    trainer.model.layers[1].register_forward_pre_hook(overflow)
    trainer.train(0, 1)
    assert scaler.get_scale() == 64
    torch.testing.assert_close(full_state_dict(trainer.model), before, rtol=0, atol=0)


test_on_four_ranks = pytest.mark.slow(checks.as_test())


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (under("pipeline") | {"MODEL.COMPILE.ENABLED": True}, "COMPILE has no effect under pipe"),
        ({"PARALLEL.FSDP.SHARD_SIZE": 2}, "no effect without PARALLEL.STRATEGY fsdp"),
        (under("fsdp") | {"PARALLEL.FSDP.LOW_PRECISION_GATHER": True}, "without SOLVER.AMP"),
    ],
)
def test_a_key_without_effect_is_warned_of(settings, warning, caplog):
    with fake_process_group(0, 4):
        build_strategy(config(settings | {"MODEL.DEVICE": "cpu"}))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"PARALLEL.TENSOR.SIZE": 4}, "does not divide the 2 ranks. Use 1 or 2."),
        (under("fsdp") | {"PARALLEL.FSDP.SHARD_SIZE": 4}, "number of ranks, 2. Use 1 or 2."),
    ],
)
def test_a_size_must_suit_the_job_without_a_machine(monkeypatch, settings, message):
    monkeypatch.setenv(MACHINES_VARIABLE, json.dumps(Machines("job", 1, [2, 2], [])))
    with fake_process_group(0, 4):
        strategy = build_strategy(config(settings | {"MODEL.DEVICE": "cpu"}))
        assert message in refusal(strategy.prepare, Planned(hidden=8))
