"""A step that runs out of memory is split, and makes the update of the whole one."""

import pytest
import torch
from torch import nn

from engine import SimpleTrainer, comm, create_ddp_model
from engine.recovery import Recovery, out_of_memory, split_requests
from tests.planted import (
    JOB_DEVICES,
    Plant,
    incidents_of,
    outline,
    plant,
    planting,
    run_out_of_memory,
    slow,
)
from tests.runs import assert_same_bits
from tools import train_net

SPLIT = ("RECOVERY.OUT_OF_MEMORY", "split")
PLAIN = ("MODEL.ARGS.random", False, "SOLVER.MAX_ITER", 14, "SOLVER.WARMUP_ITERS", 0)


def assert_close(run, other):
    weights, expected = run.checkpoint()["model"], other.checkpoint()["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)


class Tokens(nn.Module):
    """Takes a list of samples of unequal length. Only the longest ones use the second layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.rare, self.never = (nn.Linear(2, 2) for _ in range(3))

    def forward(self, samples):
        tokens = self.common(torch.cat([sample["tokens"] for sample in samples]))
        extra = sum(self.rare(s["tokens"]).sum() for s in samples if len(s["tokens"]) == 7)
        return tokens.square().mean() + extra / len(tokens)

    def loss_weight(self, samples):
        return sum(len(sample["tokens"]) for sample in samples)


class Samples(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))

    def forward(self, samples):
        firsts = [sample.pop("tokens").div_(4)[0] for sample in samples]  # it changes its input
        return super().forward(torch.stack(firsts)).square().mean()


def one_update(kind, fits):
    generator = torch.Generator().manual_seed(comm.get_rank())
    sizes = (7, 2) if comm.get_rank() else (5, 6)
    data = [
        [{"tokens": torch.randn(n + 1, 2, generator=generator)} for n in range(s)] for s in sizes
    ]
    model, recovery = kind(), Recovery(out_of_memory="split") if fits else None
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.1)
    ddp = create_ddp_model(model, find_unused_parameters=kind is Tokens)
    trainer = SimpleTrainer(ddp, data, optimizer, accumulate_steps=2, recovery=recovery)
    trainer.register_hooks([Plant("memory", [0], "backward", fits=fits)] if fits else [])
    trainer.train(0, 1)
    sizes = [record["size"] for record in recovery.incidents.records] if fits else []
    return model.state_dict(), trainer.storage.history("total_loss").latest(), sizes


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("kind", "fits", "size"), [(Samples, 2, 2), (Tokens, 15, 3)])
def test_unequal_parts_make_the_whole_update(run_ranks, ranks, kind, fits, size):
    for split, whole in run_ranks(lambda: (one_update(kind, fits), one_update(kind, 0)), ranks):
        torch.testing.assert_close(split[:2], whole[:2], rtol=0, atol=1e-6)
        assert split[2] == [size]


class Limited(nn.Linear):
    def __init__(self, fits):
        super().__init__(2, 1)
        self.fits, self.sizes = fits, []

    def forward(self, batch):
        self.sizes.append(len(batch[0]))
        if len(batch[0]) > self.fits:
            run_out_of_memory()
        return super().forward(batch[0]).mean()


def train_limited(fits, loader, steps=1):
    model, recovery = Limited(fits), Recovery(out_of_memory="split")
    SimpleTrainer(model, loader, torch.optim.SGD(model.parameters()), recovery=recovery).train(
        0, steps
    )
    return model.sizes, [record["kept"] for record in recovery.incidents.records]


def test_the_smaller_size_is_kept_once_it_is_needed_often():
    sizes, kept = train_limited(4, [[torch.ones(size, 2)] for size in (8, 8, 8, 8, 3)], steps=5)
    assert sizes == [8, 4, 4] * 3 + [4, 4, 3]
    assert kept == [False, False, True]


def time_first(samples):
    return [torch.ones(9, len(samples), 2)]


@pytest.mark.parametrize(
    ("loader", "note"),
    [
        ([[torch.ones(3, 2)]], "a single sample does not fit"),
        ([[torch.ones(3, 2), torch.ones(5)]], "sizes [3, 5] cannot be split"),
        (
            torch.utils.data.DataLoader(range(4), 4, collate_fn=time_first),
            "where the samples should be",
        ),
    ],
)
def test_a_step_that_cannot_be_split_ends_with_its_own_error(loader, note):
    with pytest.raises(RuntimeError, match="allocate") as raised:
        train_limited(0, loader)
    assert note in raised.value.__notes__[0]


# Jobs

FAULTS = plant("memory", 3, rank=1, fits=6), plant("memory", 12, phase="backward", fits=3)


@pytest.mark.parametrize("device", JOB_DEVICES)
@pytest.mark.parametrize("strategy", ["ddp", slow("zero")])
def test_one_rank_fails_in_either_pass_and_all_go_on(run, unbroken, strategy, device):
    words = (*PLAIN, "PARALLEL.STRATEGY", strategy, "MODEL.DEVICE", device)
    run.train(*words, *SPLIT, *planting(*FAULTS), ranks=2)
    assert_close(run, unbroken(*PLAIN, *planting(), ranks=2))
    records = incidents_of(run)
    assert outline(records) == [(3, "out_of_memory", "split"), (12, "out_of_memory", "split")]
    assert [(record["rank"], record["size"]) for record in records] == [(1, 6), (0, 3)]
    assert run.starts() == [0]


def test_the_failed_attempt_leaves_no_trace_in_buffers_or_random_numbers(new_run):
    words = (*SPLIT, "PARALLEL.DDP.BROADCAST_BUFFERS", True, "SOLVER.MAX_ITER", 6)
    early = new_run("early").train(*words, *planting(plant("memory", 3, fits=6)), ranks=2)
    late = plant("memory", 3, phase="backward", rank=1, fits=6)
    assert_same_bits(new_run("late").train(*words, *planting(late), ranks=2), early)


@pytest.mark.slow
def test_without_an_error_it_changes_no_bit(run, unbroken):
    assert_same_bits(run.train(*SPLIT, ranks=3), unbroken(ranks=3))
    assert "model_initial.pth" not in run.checkpoints()


def test_several_objectives_are_split_each_by_itself(run):
    words = ("--config-file", "examples/gan_digits.yaml", "MODEL.DEVICE", "cpu", *SPLIT)
    fault = plant("memory", 2, phase="backward", rank=1, fits=20)
    run.train(*words, *planting(fault), "SOLVER.MAX_ITER", 4, "SOLVER.IMS_PER_BATCH", 64, ranks=2)
    assert outline(incidents_of(run)) == [(2, "out_of_memory", "split")]


def test_fsdp_restarts_with_the_smaller_size_and_needs_no_max_restarts(run, unbroken):
    run.train(*PLAIN, *SPLIT, "PARALLEL.STRATEGY", "fsdp", *planting(*FAULTS), ranks=2)
    assert_close(run, unbroken(*PLAIN, *planting(), ranks=2))
    assert outline(incidents_of(run)) == [(at, "out_of_memory", "restart") for at in (3, 12)]
    assert run.starts() == [0, 0, 10] and not list(run.folder.glob("earlier_run_*"))


@pytest.mark.slow
def test_a_pipeline_restarts_too(run, unbroken):
    words = ("--config-file", "quickstart/digits.yaml", "MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 5)
    fault = plant("memory", 3, rank=1, layer=2, fits=12)
    run.train(*words, *SPLIT, "PARALLEL.STRATEGY", "pipeline", *planting(fault), ranks=2)
    assert_close(run, unbroken(*words))
    assert outline(incidents_of(run)) == [(3, "out_of_memory", "restart")]


@pytest.mark.parametrize("size", ["Infinity", "NaN", "null", "0", '"n/a"', "4, "])
def test_a_damaged_request_is_ignored(size):
    line = '{{"iteration": 3, "size": {}, "rank": 1}}\n'.format
    assert split_requests._parse(line(size) + line(2)) == [split_requests.Request(3, 2, 1)]


def train_with_a_short_wait(args):
    out_of_memory._SECONDS_TO_WAIT = 0.2
    train_net.main(args)


@pytest.mark.parametrize("device", JOB_DEVICES)
@pytest.mark.slow
def test_a_model_with_collectives_of_its_own_restarts(run, device):
    words = (*SPLIT, "MODEL.SYNC_BN", True, "SOLVER.MAX_ITER", 5, "MODEL.DEVICE", device)
    fault = plant("memory", 3, phase="backward", rank=1, layer=1, fits=6)
    run.train(*words, *planting(fault), ranks=2, main=train_with_a_short_wait)
    assert outline(incidents_of(run)) == [(3, "out_of_memory", "restart")]


def test_by_default_the_error_names_the_key(run):
    run.train(*planting(plant("memory", 3)), ranks=2, expect=1)
    assert "RECOVERY.OUT_OF_MEMORY split" in run.output
