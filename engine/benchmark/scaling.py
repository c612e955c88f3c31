"""`--task scaling`: where a step's time goes on 1 to N ranks, and a projection to more."""

import argparse
import copy
import json
import statistics
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.nn.parallel import DistributedDataParallel

from engine import comm, launch_from_args, load_config
from engine.launcher.placement import torchrun_placement
from engine.utils import InputError
from engine.utils.devices import available_cores

from .rig import LapTrainer, Script, scratch_run, trainer_lap
from .timing import Plan, clock, describe_hardware, save_json

PARTS = ("data", "compute", "communication", "hooks")
_PROJECTED_RANKS = (8, 16, 64, 256, 1024)
_BACKWARD_SHARE = 2 / 3  # of the compute: a backward pass costs about two forward passes


def run(args: argparse.Namespace) -> None:
    """Launch a job of each size, with the batch that one rank has in the largest, and report."""
    cfg = load_config(args)
    group = cfg.PARALLEL.DEVICES_PER_RANK
    most = args.num_gpus // group
    if most < 1 or args.num_machines > 1 or torchrun_placement(cfg.MODEL.DEVICE, group):
        raise InputError(
            "--task scaling starts its own jobs on one machine. Run it directly, with --num-gpus N "
            "for the largest of them, and add --bandwidth to project to more machines."
        )
    if cfg.PARALLEL.STRATEGY == "pipeline":
        raise InputError(
            "--task scaling is for data parallelism. Time a pipeline with --task train."
        )
    batch = cfg.SOLVER.IMS_PER_BATCH // (cfg.SOLVER.REFERENCE_WORLD_SIZE or most)
    batch = max(batch // cfg.SOLVER.ACCUMULATE_STEPS, 1) * cfg.SOLVER.ACCUMULATE_STEPS
    # The job of one rank runs in this process and would keep its GPU, so it comes last.
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))}, reverse=True)
    jobs = [
        _launch(args, ranks, group, batch, max(available_cores() // most, 1)) for ranks in sizes
    ]
    result = summarize_jobs(jobs[::-1], batch, args.bandwidth)
    print(format_result(result))
    if args.json:
        save_json(result, args.json)


def _launch(args: argparse.Namespace, ranks: int, group: int, batch: int, threads: int) -> Any:
    job = copy.copy(args)
    job.num_gpus, job.threads = ranks * group, threads
    job.opts = [
        *args.opts,
        f"SOLVER.IMS_PER_BATCH={batch * ranks}",
        "SOLVER.REFERENCE_WORLD_SIZE=0",
    ]
    with tempfile.TemporaryDirectory(prefix="hookline-") as folder:
        job.json = str(Path(folder, "job.json"))
        launch_from_args(_measure, job)
        return json.loads(Path(job.json).read_text())


class _SplitTrainer(LapTrainer):
    """Times `run_step`, and can leave the gradients where they are."""

    communicates = True
    step_seconds = 0.0

    def run_step(self) -> None:
        start = clock()
        with nullcontext() if self.communicates else self.strategy.accumulating(self.objective):
            super().run_step()
        self.step_seconds += clock() - start

    def split_lap(self, steps: int) -> Script[dict[str, float]]:
        """The mean rank's seconds for one step: in all, in `run_step`, and in loading."""
        self.step_seconds = 0.0
        total = yield from trainer_lap(steps)
        in_step = statistics.mean(comm.all_gather(self.step_seconds)) / steps
        return {
            "total": total,
            "step": in_step,
            "data": self.storage.history("data_time").avg(steps),
        }


def _measure(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)  # or a smaller job's ranks would each get more cores
    with scratch_run(args) as cfg:
        trainer = _SplitTrainer(cfg)
        result = trainer.follow(_script(trainer, Plan.of(args)))
        parameters = [p for p in trainer.model.parameters() if p.requires_grad]
        result["gradient_bytes"] = sum(p.numel() * p.element_size() for p in parameters)
        result["hardware"] = describe_hardware(cfg.MODEL.DEVICE)
    if comm.is_main_process():
        save_json(result, args.json)


def _script(trainer: _SplitTrainer, plan: Plan) -> Script[dict[str, Any]]:
    yield plan.warmup
    steps = plan.lap_length((yield from trainer_lap(2)))
    can_mute = isinstance(trainer.model, DistributedDataParallel) and not trainer.model.static_graph
    # These two communicate outside DDP, which would pass for computing.
    can_mute &= not (trainer.strategy.sharded or trainer.cfg.MODEL.SYNC_BN)
    rounds = []
    for _ in range(plan.rounds):
        lap = yield from trainer.split_lap(steps)
        rounds.append(lap)
        if can_mute:
            trainer.communicates = False
            muted = yield from trainer.split_lap(steps)
            trainer.communicates = True
            lap["compute"] = muted["step"] - muted["data"]
    medians = {key: statistics.median(lap[key] for lap in rounds) for key in rounds[0]}
    return {"ranks": comm.get_world_size(), **medians}


def summarize_jobs(
    jobs: list[dict[str, Any]], batch: int, gigabits: float | None
) -> dict[str, Any]:
    """The report on `jobs`, the first of which had one rank."""
    alone = jobs[0]
    measured = []
    for job in jobs:
        work = job["step"] - job["data"]
        # A sharded model cannot run without communicating, so the lone rank's compute stands in.
        compute = min(job.get("compute", alone["step"] - alone["data"]), work)
        seconds = (job["data"], compute, work - compute, job["total"] - job["step"])
        measured.append(
            {
                "ranks": job["ranks"],
                "samples_per_second": batch * job["ranks"] / job["total"],
                "seconds_per_iteration": job["total"],
                "efficiency": alone["total"] / job["total"],
                "seconds": dict(zip(PARTS, seconds, strict=True)),
            }
        )
    result = {
        "task": "scaling",
        "hardware": alone["hardware"],
        "samples_per_rank": batch,
        "gradient_bytes": alone["gradient_bytes"],
        "measured": measured,
    }
    if gigabits:
        sizes = [ranks for ranks in _PROJECTED_RANKS if ranks > jobs[-1]["ranks"]]
        rows = [_project(measured[0], ranks, alone["gradient_bytes"], gigabits) for ranks in sizes]
        result["projection"] = {"gigabits_per_second": gigabits, "jobs": rows}
    return result


def _project(alone: dict[str, Any], ranks: int, gradient_bytes: int, gigabits: float) -> Any:
    """A ring all-reduce sends each gradient 2 (n - 1) / n times over every rank's link."""
    transfer = 2 * (ranks - 1) / ranks * gradient_bytes * 8 / (gigabits * 1e9)
    hidden = min(transfer, alone["seconds"]["compute"] * _BACKWARD_SHARE)
    step = alone["seconds_per_iteration"]
    return {
        "ranks": ranks,
        "transfer_seconds": transfer,
        "efficiency_without_overlap": step / (step + transfer),
        "efficiency_with_overlap": step / (step + transfer - hidden),
    }


def format_result(result: dict[str, Any]) -> str:
    rows = [
        [job["ranks"], job["samples_per_second"], job["efficiency"]]
        + [1000 * job["seconds"][part] for part in PARTS]
        for job in result["measured"]
    ]
    headers = ["ranks", "samples/s", "efficiency", *(f"{part} ms" for part in PARTS)]
    text = f"Measured, with {result['samples_per_rank']} samples a rank, on {result['hardware']}.\n"
    text += tabulate(rows, headers, floatfmt=["", ",.1f", ".0%", *[".3f"] * len(PARTS)])
    if projection := result.get("projection"):
        megabytes = result["gradient_bytes"] / 1e6
        rows = [list(job.values()) for job in projection["jobs"]]
        headers = ["ranks", "transfer s", "efficiency, no overlap", "hidden behind backward"]
        text += (
            f"\n\nProjection, not measured: a ring all-reduce of {megabytes:.3g}"
            f" MB at {projection['gigabits_per_second']:g} Gbit/s a rank, without latency.\n"
        )
        text += tabulate(rows, headers, floatfmt=["", ".4f", ".0%", ".0%"])
    return text
