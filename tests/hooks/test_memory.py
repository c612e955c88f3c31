import itertools
import re

import pytest
import torch
from torch import nn

from engine import DefaultTrainer, SimpleTrainer, comm, create_ddp_model
from engine.config import get_cfg
from engine.hooks.memory import MemoryBreakdown, OutOfMemoryReport
from engine.utils import InputError

WIDTH = 512
WEIGHTS = 2 * WIDTH * WIDTH * 4
TOO_MUCH = 2**60


class Greedy(nn.Module):
    """In its second step, it calls `fail` in the given phase."""

    def __init__(self, phase, fail):
        super().__init__()
        self.phase, self.fail, self.calls = phase, fail, 0

    def forward(self, hidden):
        self.calls += 1
        if self.calls == 2 and self.phase == "forward":
            self.fail()
        if self.calls == 2 and self.phase == "backward":
            hidden.register_hook(lambda _: self.fail())
        return hidden.sum()


def allocate_too_much(device="cpu"):
    return torch.empty(TOO_MUCH, dtype=torch.uint8, device=device)


def make_trainer(hook, batch=4, phase="", fail=allocate_too_much, device="cpu"):
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)]
    model = create_ddp_model(nn.Sequential(*layers, Greedy(phase, fail)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    if phase == "optimizer":
        optimizer.register_step_pre_hook(lambda *_: (optimizer.state and fail()) or None)
    trainer = SimpleTrainer(model, itertools.repeat(torch.ones(batch, WIDTH)), optimizer)
    trainer.register_hooks([hook])
    return trainer


def report_of(**options):
    with pytest.raises(RuntimeError) as caught:
        make_trainer(OutOfMemoryReport(), **options).train(0, 3)
    return "\n".join(getattr(caught.value, "__notes__", ()))


def figures(report):
    return dict(re.findall(r"^([a-z]+) +([\d.]+ \w+)$", report, re.MULTILINE))


def test_the_report_counts_what_was_held_and_puts_the_larger_part_first():
    report = report_of(phase="forward", batch=1024)
    assert "Rank 0 ran out of memory on cpu at iteration 1, in the forward pass, in 2 (" in report
    assert figures(report) == {
        "parameters": "2.0 MiB",
        "buffers": "0 B",
        "optimizer": "2.0 MiB",
        "gradients": "0 B",
        "activations": "6.0 MiB",  # the batch, and each layer's output
    }
    assert report.index("SOLVER.ACCUMULATE_STEPS 2") < report.index("PARALLEL.STRATEGY fsdp")


def test_in_the_optimizer_sharding_is_advised_first():
    report = report_of(phase="optimizer")
    assert "in the optimizer's step" in report
    assert figures(report)["gradients"] == "2.0 MiB"
    assert report.index("PARALLEL.STRATEGY zero") < report.index("SOLVER.ACCUMULATE_STEPS")


def test_in_the_backward_pass_saved_activations_are_found():
    report = report_of(phase="backward", batch=1024)
    assert "in the backward pass" in report
    assert figures(report)["activations"] == "4.0 MiB"


def test_cudas_error_is_known_and_other_errors_are_left_alone():
    def raises(error):
        def fail():
            raise error

        return fail

    assert "would help" in report_of(phase="forward", fail=raises(torch.OutOfMemoryError("CUDA")))
    wrapped = RuntimeError("Stage 0 failed to run forward")
    wrapped.__cause__ = MemoryError()
    assert "would help" in report_of(phase="forward", fail=raises(wrapped))
    assert report_of(phase="forward", fail=raises(RuntimeError("shapes differ"))) == ""


def test_a_job_ends_with_the_report_of_the_rank_that_ran_out(run_ranks, tmp_path):
    def train():
        cfg = get_cfg()
        cfg.merge_from_file("benchmark/tiny_mlp.yaml")
        cfg.merge_from_list(["OUTPUT_DIR", str(tmp_path), "SOLVER.AMP.ENABLED", True])
        trainer = DefaultTrainer(cfg)
        if comm.get_rank() == 1:
            trainer.model.layers[1].register_forward_hook(lambda *_: torch.empty(2**58))
        try:
            trainer.train()
        except RuntimeError as error:
            (tmp_path / f"notes{comm.get_rank()}").write_text("".join(error.__notes__))
            raise

    with pytest.raises(SystemExit) as end:
        run_ranks(train, 2)
    report = (tmp_path / "notes1").read_text()
    assert end.value.code == 1
    assert "Rank 1 ran out of memory" in report and "layers.1 (ReLU)" in report
    assert "among the 2 ranks" in report and "SOLVER.AMP.ENABLED" not in report


@pytest.mark.gpu
def test_the_report_on_a_gpu():
    report = report_of(phase="forward", device="cuda", fail=lambda: allocate_too_much("cuda"))
    assert figures(report)["parameters"] == "2.0 MiB"
    assert "reserved by torch" in report


def test_the_breakdown_records_the_second_step_and_then_its_period():
    hook = MemoryBreakdown(period=4)
    tracked, plain = make_trainer(hook), make_trainer(None)
    for trainer in (tracked, plain):
        trainer.train(0, 9)
    history = tracked.storage.history("memory/optimizer").values()
    assert list(history) == [(2.0, 1), (2.0, 3), (2.0, 7)]
    assert hook.peaks[torch.device("cpu")].at_peak["parameters"] == WEIGHTS
    assert all(map(torch.equal, tracked.model.parameters(), plain.model.parameters()))


def test_the_breakdown_counts_ddps_buckets_though_they_are_older(run_ranks):
    def train():
        make_trainer(hook := MemoryBreakdown()).train(0, 2)
        return hook.peaks[torch.device("cpu")].at_peak

    for held in run_ranks(train, 2):
        assert held["gradients"] + held["communication"] >= WEIGHTS + WEIGHTS // 2


def test_a_failed_step_stops_the_tracking():
    with pytest.raises(RuntimeError):
        make_trainer(MemoryBreakdown(), phase="forward").train(0, 3)
    assert not nn.modules.module._global_forward_hooks


def test_a_wrong_period_is_refused():
    with pytest.raises(InputError, match="period is -1"):
        MemoryBreakdown(-1)
