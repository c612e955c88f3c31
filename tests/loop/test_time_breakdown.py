"""The line at the end of training names the part in which a sleep was planted."""

import logging
import re
import time
from logging.handlers import BufferingHandler

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from engine import HookBase, SimpleTrainer, comm, create_ddp_model, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.events import EventWriter

STEPS = 10
TUNE = "tools/benchmark.py --task tune --output FILE.yaml"


def train(folder, slow, seconds=0.05, save_period=0, eval_period=0):
    """Train with a sleep in the place that `slow` names, and return the lines on the time."""

    def pause(place):
        time.sleep(seconds * (place == slow))

    class Model(nn.Linear):
        def forward(self, batch):
            pause("model")
            pause(f"model on rank {comm.get_rank()}")
            return super().forward(batch).sum()

    class Loader:
        def __iter__(self):
            while True:
                pause("loader")
                pause(f"loader on rank {comm.get_rank()}")
                yield torch.ones(1, 2)

    class Sleeper(HookBase):
        def before_step(self):
            pause("hook")
            if slow == "crash" and self.trainer.iter == 3:
                raise KeyError("planted")

    class Writer(EventWriter):
        def write(self):
            pause("writer")

    class SlowToSave:
        def state_dict(self):
            pause("save")
            return {}

    def average(group, bucket):
        pause("average")
        return allreduce_hook(group, bucket)

    model = create_ddp_model(Model(2, 1))
    if comm.get_world_size() > 1:
        model.register_comm_hook(None, average)
    trainer = SimpleTrainer(model, Loader(), torch.optim.SGD(model.parameters(), lr=0.1))
    checkpointer = DetectionCheckpointer(model, str(folder), extra=SlowToSave())
    trainer.register_hooks(
        [
            Sleeper(),
            hooks.EvalHook(eval_period, lambda: pause("evaluator")),
            hooks.PeriodicCheckpointer(checkpointer, save_period),
            hooks.PeriodicWriter([Writer()], period=1),
        ]
    )
    logger, handler = logging.getLogger("engine.loop.time_breakdown"), BufferingHandler(100)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        trainer.train(0, STEPS)
    except KeyError:
        assert slow == "crash"
    finally:
        logger.removeHandler(handler)
    return [record.getMessage() for record in handler.buffer]


def parse(line):
    """Return the percentage of each part, and the advice."""
    listed, advice = re.fullmatch(r"Time spent: (.*) of [\d.]+ s\. ?(.*)", line).groups()
    shares = {name: int(share) for name, share in re.findall(r"(\w[a-z ]*) (\d+)%", listed)}
    assert sum(shares.values()) == pytest.approx(100, abs=3)
    return shares, advice


def largest(shares):
    return max(shares, key=shares.get)


@pytest.mark.parametrize(
    ("slow", "options", "part", "named"),
    [
        ("loader", {}, "data", "DATALOADER.NUM_WORKERS"),
        ("model", {}, "compute", TUNE),
        ("hook", {}, "hooks", "Sleeper"),
        ("writer", {}, "hooks", "LOG_PERIOD"),
        ("save", {"save_period": 1}, "saves", "SOLVER.CHECKPOINT_PERIOD"),
        ("save", {"eval_period": 1}, "saves", "TEST.EVAL_PERIOD"),
        ("evaluator", {"eval_period": 5, "seconds": 0.3}, "evaluation", "TEST.EVAL_PERIOD"),
    ],
)
def test_the_slow_part_is_named_with_what_to_try(tmp_path, slow, options, part, named):
    (line,) = train(tmp_path, slow, **options)
    shares, advice = parse(line)
    assert list(shares) == ["data", "compute", "hooks", "saves", "evaluation"]
    assert largest(shares) == part and named in advice


@pytest.mark.parametrize(("slow", "part"), [("save", "saves"), ("evaluator", "evaluation")])
def test_no_period_is_advised_for_what_happens_only_at_the_end(tmp_path, slow, part):
    (line,) = train(tmp_path, slow, seconds=0.4, save_period=STEPS, eval_period=STEPS)
    shares, advice = parse(line)
    assert largest(shares) == part and "PERIOD" not in advice


def test_a_failed_run_has_no_line(tmp_path):
    assert train(tmp_path, "crash") == []


def test_two_ranks_tell_their_own_work_from_the_wait_for_the_other(run_ranks, tmp_path):
    places = ("average", "model on rank 1", "loader on rank 1")
    by_rank = run_ranks(lambda: [train(tmp_path, slow)[0] for slow in places], 2)
    assert [[largest(parse(line)[0]) for line in lines] for lines in by_rank] == [
        ["communication", "communication", "communication"],
        ["communication", "compute", "data"],
    ]
    assert all(TUNE in line for line in by_rank[0])


def test_a_sharded_job_logs_compute_and_communication_as_one_part(run):
    run.train("PARALLEL.STRATEGY", "fsdp", ranks=2)
    (line,) = re.findall(r"Time spent: .*", run.output)
    parts = ["data", "compute and communication", "hooks", "saves", "evaluation"]
    assert list(parse(line)[0]) == parts
