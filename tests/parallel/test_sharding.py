"""Awkward models, optimizers and batches under zero, fsdp and pipeline."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from engine import SimpleTrainer, comm
from engine.evaluation import inference_context
from engine.parallel import strategy_of
from engine.parallel.shards import local_part
from engine.solver.build import complete_optimizer
from tests.parallel.training import (
    GPT,
    MLP,
    Checks,
    Layers,
    assert_same_bits,
    assert_trains_as_one,
    build,
    by_hand,
    config,
    final,
    own_shares,
    perceptron,
    random_batches,
    refusal,
    simple_trainer,
    train,
    under,
    whole_weights,
)

SHARDED = ("zero", "fsdp", "pipeline")
BATCHES = random_batches(5)
CLIPPED = {
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "full_model",
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.05,
}
on_two = Checks(2)


@on_two.each(*SHARDED)
def every_kind_of_clipping_acts_on_whole_tensors(folder, strategy):
    for kind, p in [
        ("value", 2),
        ("norm", 2),
        ("norm", math.inf),
        ("full_model", 1),
        ("full_model", math.inf),
    ]:
        clip = {"SOLVER.CLIP_GRADIENTS.CLIP_TYPE": kind, "SOLVER.CLIP_GRADIENTS.NORM_TYPE": p}
        assert_trains_as_one(folder, perceptron, BATCHES, under(strategy) | CLIPPED | clip)


@on_two.each("zero", "pipeline")
def an_optimizer_that_clips_its_own_part_is_still_clipped_as_a_whole(folder, strategy):
    class Clipping(torch.optim.SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.05)
            super().step(closure)

    model = simple_trainer(perceptron, BATCHES, under(strategy)).model
    own = Clipping([p for p in model.parameters() if not p.is_meta], 0.1, 0.9, weight_decay=1e-4)
    optimizer = complete_optimizer(config(CLIPPED), model, own)
    SimpleTrainer(model, own_shares(BATCHES), optimizer).train(0, len(BATCHES))
    torch.testing.assert_close(whole_weights(model, folder), by_hand(perceptron, BATCHES, CLIPPED))


@on_two.each("zero-Adagrad", "fsdp-Muon", "pipeline-Adafactor", slow=["zero-Muon", "fsdp-Adagrad"])
def other_optimizers_train_and_resume(folder, case):
    strategy, optimizer = case.split("-")
    settings = under(strategy) | {"SOLVER.OPTIMIZER": optimizer, "SOLVER.BASE_LR": 0.01}
    tolerance = 3e-3 if case == "fsdp-Muon" else 1e-3  # Muon multiplies its parts in bfloat16
    assert_trains_as_one(folder, perceptron, BATCHES, settings, tolerance=tolerance)
    train(folder / "a", MLP | settings)
    train(folder / "b", MLP | settings, folder / "a" / "model_0000001.pth")
    assert_same_bits(folder / "a", folder / "b")


class Awkward(Layers):
    """Tied, scalar and frozen weights, fewer rows than ranks, an in-place layer and two losses."""

    def __init__(self):
        layers = [nn.Linear(5, 5), nn.Linear(5, 5), nn.ReLU(inplace=True), nn.Linear(5, 5)]
        super().__init__(*layers, nn.Linear(5, 1), nn.Linear(1, 3))
        layers[3].weight = layers[1].weight
        layers[0].requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def pipeline_loss(self, output, target):
        fit = super().pipeline_loss(output / self.temperature, target)
        return {"fit": fit, "size": output.square().mean()}


@on_two.each("zero", "fsdp", "pipeline-2", "pipeline-1")
def an_awkward_model_trains_as_in_one_process(folder, case):
    strategy, _, first = case.partition("-")
    split = {"PARALLEL.PIPELINE.BALANCE": [int(first), 6 - int(first)]} if first else {}
    for optimizer in ("SGD", "AdamW"):
        settings = under(strategy) | CLIPPED | split | {"SOLVER.OPTIMIZER": optimizer}
        trainer = assert_trains_as_one(folder, Awkward, BATCHES, settings, tolerance=1e-4)
    assert {"fit", "size"} <= trainer.storage.latest().keys()


class Gated(Layers):
    """Its scalar serves only the samples of class 0."""

    def __init__(self):
        super().__init__(nn.Linear(5, 3))
        self.gate = nn.Parameter(torch.tensor(2.0))

    def pipeline_loss(self, output, target):
        loss, chosen = super().pipeline_loss(output, target), target == 0
        return loss + self.gate * output[chosen].sum() / len(target) if chosen.any() else loss


@on_two
def fsdp_updates_a_scalar_that_one_rank_alone_has_used(folder):
    batches = [(inputs, torch.tensor([0] * 3 + [1] * 9)) for inputs, _ in BATCHES]
    assert_trains_as_one(folder, Gated, batches, under("fsdp"))


@on_two
def a_stage_may_pass_its_input_on_to_an_in_place_layer(folder):
    def make():
        return Layers(nn.Linear(5, 5), nn.Identity(), nn.ReLU(inplace=True), nn.Linear(5, 3))

    split = {"PARALLEL.PIPELINE.BALANCE": [1, 3]}
    assert_trains_as_one(folder, make, BATCHES, under("pipeline") | split)


@on_two
def stages_recompute_a_sequence_of_single_layers(folder):
    def passes_through_own_layers(recompute):
        trainer = build("", MLP | under("pipeline") | {"MODEL.ACTIVATION_CHECKPOINTING": recompute})
        calls = []
        for layer in trainer.model.layers:
            layer.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].is_meta))
        SimpleTrainer(trainer.model, trainer.data_loader, trainer.optimizer).train(0, 2)
        return calls.count(False), whole_weights(trainer.model, folder)

    (once, plain), (again, recomputed) = map(passes_through_own_layers, (False, True))
    assert again > 1.5 * once
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)


STAGES_TAKE_INTEGERS = torch.__version__ >= "2.13"


class Split(nn.Linear):
    def forward(self, inputs):
        return {"a": super().forward(inputs), "b": inputs}


class Fork(nn.Module):
    def forward(self, fields):
        return fields["a"] + fields["b"], fields["a"].argmax(1)


class Both(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0]) + pair[1][:, None]


class Peek(nn.Linear):
    def forward(self, inputs):
        assert inputs.sum().item() != math.inf  # this cannot run on meta
        return super().forward(inputs)


@on_two.each("1f1b", "gpipe")
def stages_pass_tuples_and_may_need_real_values(folder, schedule):
    settings = under("pipeline") | {"PARALLEL.PIPELINE.SCHEDULE": schedule}
    for sizes in ([1, 2], [2, 1]) if STAGES_TAKE_INTEGERS else ([1, 2],):
        split = settings | {"PARALLEL.PIPELINE.BALANCE": sizes}
        assert_trains_as_one(
            folder, lambda: Layers(Split(5, 5), Fork(), Both(5, 3)), BATCHES, split
        )
    assert_trains_as_one(folder, lambda: Layers(Peek(5, 4), Peek(4, 3)), BATCHES, settings)


@pytest.mark.skipif(STAGES_TAKE_INTEGERS, reason="this torch passes integers between stages")
def test_an_older_torch_is_named_when_a_stage_receives_integers(run_ranks, tmp_path):
    def attempt():
        settings = under("pipeline") | {"PARALLEL.PIPELINE.BALANCE": [2, 1]}
        trainer = simple_trainer(lambda: Layers(Split(5, 5), Fork(), Both(5, 3)), BATCHES, settings)
        (tmp_path / "message").write_text(refusal(trainer.train, 0, 1))
        raise SystemExit(2)  # the first stage still waits for this one

    with pytest.raises(SystemExit):
        run_ranks(attempt, 2)
    assert "Stage 1 receives integers or booleans" in (tmp_path / "message").read_text()


@on_two
def the_trial_pass_of_layers_that_need_real_values_leaves_no_trace(folder):
    def trained(linear):
        def model():
            return Layers(linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), linear(4, 3))

        settings = under("pipeline") | {"PARALLEL.PIPELINE.BALANCE": [1, 3]}
        trainer = simple_trainer(model, BATCHES, settings)
        trainer.train(0, len(BATCHES))
        return dict(whole_weights(trainer.model, folder / linear.__name__))

    torch.testing.assert_close(trained(Peek), trained(nn.Linear), rtol=0, atol=0)


@on_two.each("ddp-SGD", "zero-AdamW", "fsdp-SGD", "fsdp-AdamW", "pipeline-SGD")
def an_overflow_on_one_rank_skips_the_step_on_all(folder, case):
    strategy, optimizer = case.split("-")
    half = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": "float16"}
    settings = under(strategy) | half | CLIPPED | {"SOLVER.OPTIMIZER": optimizer}
    trainer = simple_trainer(perceptron, BATCHES, settings)
    trainer.precision.scaler.load_state_dict(trainer.precision.state_dict() | {"scale": 64.0})
    before = whole_weights(trainer.model, folder)

    def overflow(layer, inputs):
        def first_row(gradient):
            return gradient.index_fill(0, torch.tensor([0]), math.inf)

        if comm.is_main_process() and not inputs[0].is_meta:
            handles.append(layer.weight.register_hook(first_row))

    handles = []
    handles.append(trainer.model.layers[0].register_forward_pre_hook(overflow))
    trainer.train(0, 1)
    torch.testing.assert_close(whole_weights(trainer.model, folder), before, atol=0, rtol=0)
    assert trainer.precision.scaler.get_scale() == 32
    for handle in handles:
        handle.remove()
    trainer.train(1, 2)
    after = whole_weights(trainer.model, folder)
    assert not any(torch.equal(after[name], before[name]) for name in before)


@on_two.each("ddp", *SHARDED)
def mixed_precision_and_half_weights_follow_float32(folder, strategy):
    mixed = under(strategy) | {"SOLVER.AMP.ENABLED": True}
    assert_trains_as_one(folder, perceptron, BATCHES, mixed, tolerance=2e-3)
    half = under(strategy) | {"MODEL.DTYPE": "bfloat16"}
    trainer = assert_trains_as_one(folder, perceptron, BATCHES, half, tolerance=1e-2)
    assert {p.dtype for p in trainer.model.parameters()} == {torch.bfloat16}


@on_two.each("ddp", "fsdp", "pipeline")
def a_model_built_on_meta_starts_from_the_same_weights(folder, strategy):
    usual = whole_weights(build("", GPT | under("ddp")).model, folder)
    on_meta = build("", GPT | under(strategy) | {"MODEL.ARGS.META": True}).model
    torch.testing.assert_close(dict(whole_weights(on_meta, folder)), dict(usual), atol=0, rtol=0)
    assert on_meta.head.tokens is on_meta.embedding.tokens


@on_two.each("fsdp", "pipeline")
def no_rank_ever_holds_all_of_a_model_built_on_meta(folder, strategy):
    def held(model):
        return sum(local_part(p).numel() for p in model.parameters() if not p.is_meta)

    class Watched(nn.Linear):
        def reset_parameters(self):
            super().reset_parameters()
            peaks.extend(map(held, models))

    def make():
        with torch.device("meta"):
            models.append(Layers(*(Watched(10, 10, bias=False) for _ in range(8))))
        return models[0]

    models, peaks = [], []
    trainer = simple_trainer(make, BATCHES, under(strategy))
    assert held(trainer.model) == 400
    assert len(peaks) == 8 and max(peaks) <= 500


@on_two.each("fsdp", "pipeline")
def ranks_infer_unequal_numbers_of_batches(folder, strategy):
    model = simple_trainer(perceptron, BATCHES, under(strategy)).model
    torch.manual_seed(0)
    reference = perceptron()
    for counts in ([3, 1], [0, 2], [0, 0]):
        own = random_batches(5, steps=counts[comm.get_rank()], size=1 + 2 * comm.get_rank())
        with torch.no_grad():
            losses = [loss for _, loss in strategy_of(model).infer(model, own)]
            torch.testing.assert_close(losses, [reference(batch) for batch in own])
            with inference_context(model):
                outputs = [output for _, output in strategy_of(model).infer(model, own)]
            torch.testing.assert_close(outputs, [reference.layers(batch[0]) for batch in own])


@on_two.each("fsdp", "pipeline", slow=["zero"])
def dropout_and_recomputing_resume_to_the_same_bits(folder, strategy):
    extra = {"MODEL.ARGS.DROPOUT": 0.2, "DATASETS.TEST": []}
    settings = GPT | under(strategy) | extra
    train(folder / "plain", settings)
    recomputing = settings | {"MODEL.ACTIVATION_CHECKPOINTING": True}
    train(folder / "resumed", recomputing, folder / "plain" / "model_0000001.pth")
    assert_same_bits(folder / "plain", folder / "resumed")


@on_two
def a_model_that_its_user_sharded_trains_and_saves(folder):
    torch.manual_seed(0)
    model = perceptron()
    fully_shard(model.layers[2])
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    SimpleTrainer(model, own_shares(BATCHES), optimizer).train(0, 3)
    torch.testing.assert_close(whole_weights(model, folder), by_hand(perceptron, BATCHES))


@on_two
def stages_are_balanced_by_activations_too(folder):
    def sizes(batch):
        shape = {"MODEL.ARGS.CONTEXT": 32, "MODEL.ARGS.DEPTH": 6, "SOLVER.IMS_PER_BATCH": batch}
        return build("", GPT | under("pipeline") | shape).strategy.sizes

    # The first stage holds two chunks at a time, and the second one.
    assert sizes(512)[0] < sizes(512)[1]


@on_two
def what_cannot_work_is_refused_with_its_cure(folder):
    def message(make, settings, batches=BATCHES):
        return refusal(
            lambda: simple_trainer(make, batches, under("pipeline") | settings).train(0, 1)
        )

    assert "def pipeline_layers" in message(lambda: nn.Linear(2, 2), {})
    assert "too few for 2 stages" in message(lambda: Layers(nn.Linear(5, 3)), {})
    assert "multiple of 3 ranks" in message(perceptron, {"PARALLEL.PIPELINE.STAGES": 3})
    assert "Use 2 or more" in message(perceptron, {"PARALLEL.PIPELINE.CHUNKS": 1})
    assert "one of [2, 3, 4, 6, 12]" in message(perceptron, {"PARALLEL.PIPELINE.CHUNKS": 5})
    assert "add up to the 5 layers" in message(perceptron, {"PARALLEL.PIPELINE.BALANCE": [1, 1]})
    assert "same shapes" in message(perceptron, {}, random_batches(5, size=5))
    scaled = [(BATCHES[0][0], {"labels": BATCHES[0][1], "scale": torch.tensor(2.0)})]
    trainer = simple_trainer(perceptron, BATCHES, under("pipeline"))
    assert "a scalar" in refusal(
        SimpleTrainer(trainer.model, scaled, trainer.optimizer).train, 0, 1
    )
    assert "(input, target) pair" in message(perceptron, {}, [BATCHES[0][:1]])
    assert "Adafactor" in message(perceptron, under("fsdp") | {"SOLVER.OPTIMIZER": "Adafactor"})
    float16 = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": "float16"}
    assert "DTYPE bfloat16" in message(Gated, under("fsdp") | float16)
    for strategy in SHARDED:
        assert "L-BFGS" in message(perceptron, under(strategy) | {"SOLVER.OPTIMIZER": "LBFGS"})
    model = simple_trainer(perceptron, BATCHES, under("pipeline")).model
    assert "inference_on_dataset" in refusal(model, BATCHES[0])


@on_two.each("fsdp", slow=["zero"])
def a_compiled_model_trains_as_one_process(folder, strategy):
    settings = GPT | {"DATASETS.TEST": [], "SOLVER.MAX_ITER": 2, "SOLVER.OPTIMIZER": "SGD"}
    compiled = {"MODEL.COMPILE.ENABLED": True, "MODEL.COMPILE.BACKEND": "eager"}
    train(folder / "plain", settings | under(strategy))
    train(folder / "compiled", settings | under(strategy) | compiled)
    torch.testing.assert_close(
        final(folder / "compiled")["model"], final(folder / "plain")["model"]
    )


on_four = Checks(4)


def convnet():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3)]
    model = Layers(*layers, nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    return model.to(memory_format=torch.channels_last)


@on_four
def four_stages_train_as_one_process(folder):
    stages = {"PARALLEL.PIPELINE.CHUNKS": 6, "PARALLEL.PIPELINE.BALANCE": [2, 1, 1, 2]}
    model = assert_trains_as_one(
        folder, Awkward, BATCHES, under("pipeline") | stages | CLIPPED
    ).model
    reference, own = Awkward(), own_shares(BATCHES)[: comm.get_rank()]
    reference.load_state_dict(final(folder)["model"])
    with torch.no_grad():
        losses = [loss for _, loss in strategy_of(model).infer(model, own)]
        torch.testing.assert_close(losses, [reference(batch) for batch in own])


@on_four.each(*SHARDED)
def batch_norm_is_synchronized_over_the_replicas(folder, strategy):
    whole = {"STAGES": 2, "CHUNKS": 1, "SCHEDULE": "gpipe", "BALANCE": [2, 5]}
    settings = {f"PARALLEL.PIPELINE.{key}": value for key, value in whole.items()}
    settings |= under(strategy) | {"MODEL.SYNC_BN": True}
    arguments = folder, convnet, random_batches(2, 6, 6), settings
    if strategy == "pipeline" and torch.__version__ < "2.11":
        assert "needs torch 2.11" in refusal(assert_trains_as_one, *arguments)
    else:
        assert_trains_as_one(*arguments)


test_on_two_ranks = on_two.as_test()
test_on_four_ranks = on_four.as_test()


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", SHARDED)
def test_gpus_resume_to_the_same_bits(strategy, run_ranks, tmp_path):
    if strategy == "pipeline" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def twice():
        settings = MLP | under(strategy) | {"MODEL.DEVICE": "cuda"}
        train(tmp_path / "a", settings)
        train(tmp_path / "b", settings, tmp_path / "a" / "model_0000001.pth")

    run_ranks(twice, 2, device="cuda")
    assert_same_bits(tmp_path / "a", tmp_path / "b")
