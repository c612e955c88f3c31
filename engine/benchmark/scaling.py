"""`--task scaling`: the parts of a step's time on 1 to N ranks, and a projection to more."""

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

from .timing import TimingOptions, clock, describe_hardware, save_json
from .trainer import BenchmarkTrainer, Measurement, temporary_run

PARTS = ("data", "compute", "communication", "hooks")
_PROJECTED_RANKS = (8, 16, 64, 256, 1024)
_BACKWARD_SHARE = 2 / 3  # of the compute: a backward pass costs about two forward passes


def run(args: argparse.Namespace) -> None:
    """Launch a job of each size, all with the largest job's batch per rank, and print a report."""
    cfg = load_config(args)
    group = cfg.PARALLEL.DEVICES_PER_RANK
    most = args.num_gpus // group
    if most < 1 or args.num_machines > 1 or torchrun_placement(cfg.MODEL.DEVICE, group):
        raise InputError(
            "--task scaling starts its own jobs on one machine. Run it directly, with --num-gpus N "
            "for the largest of them, and add --bandwidth to project to more machines."
        )
    parallel = cfg.PARALLEL
    if parallel.STRATEGY == "pipeline" or parallel.TENSOR.SIZE > 1 or parallel.FSDP.SHARD_SIZE:
        raise InputError(
            "--task scaling is for data parallelism. Use --task train for pipelines, tensor "
            "parallelism and hybrid sharding."
        )
    batch = cfg.SOLVER.IMS_PER_BATCH // (cfg.SOLVER.REFERENCE_WORLD_SIZE or most)
    batch = max(batch // cfg.SOLVER.ACCUMULATE_STEPS, 1) * cfg.SOLVER.ACCUMULATE_STEPS
    # The job of one rank runs in this process and would keep its GPU, so it comes last.
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))}, reverse=True)
    threads = max(available_cores() // most, 1)
    jobs = [_launch(args, ranks, group, batch, threads) for ranks in sizes]
    result = summarize_jobs(jobs[::-1], batch, args.bandwidth)
    print(format_result(result))
    if args.json:
        save_json(result, args.json)


def _launch(args: argparse.Namespace, ranks: int, group: int, batch: int, threads: int) -> Any:
    job = copy.copy(args)
    job.num_gpus, job.threads = ranks * group, threads
    job.opts = [*args.opts, f"SOLVER.IMS_PER_BATCH={batch * ranks}"]
    job.opts.append("SOLVER.REFERENCE_WORLD_SIZE=0")
    with tempfile.TemporaryDirectory(prefix="hookline-") as folder:
        job.json = str(Path(folder, "job.json"))
        launch_from_args(_measure, job)
        return json.loads(Path(job.json).read_text())


class _SplitTrainer(BenchmarkTrainer):
    """Times `run_step`, with or without gradient synchronization."""

    communicates = True
    step_seconds = 0.0

    def run_step(self) -> None:
        start = clock()
        with nullcontext() if self.communicates else self.strategy.accumulating(self.objective):
            super().run_step()
        self.step_seconds += clock() - start

    def time_round(self, steps: int) -> Measurement[dict[str, float]]:
        """The seconds per step: in total, in `run_step` (the ranks' mean) and in loading."""
        self.step_seconds = 0.0
        total = yield from self.time_steps(steps)
        in_step = statistics.mean(comm.all_gather(self.step_seconds)) / steps
        data = self.storage.history("data_time").avg(steps)
        return {"total": total, "step": in_step, "data": data}


def _measure(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)  # or a smaller job's ranks would each get more cores
    with temporary_run(load_config(args)) as cfg:
        trainer = _SplitTrainer(cfg)
        result = trainer.measure(_rounds(trainer, TimingOptions.from_args(args)))
        parameters = [p for p in trainer.model.parameters() if p.requires_grad]
        result["gradient_bytes"] = sum(p.numel() * p.element_size() for p in parameters)
        result["hardware"] = describe_hardware(cfg.MODEL.DEVICE)
    if comm.is_main_process():
        save_json(result, args.json)


def _rounds(trainer: _SplitTrainer, options: TimingOptions) -> Measurement[dict[str, Any]]:
    steps = yield from trainer.warm_up(options)
    no_sync = isinstance(trainer.model, DistributedDataParallel) and not trainer.model.static_graph
    # These two communicate outside DDP, which would be counted as compute.
    no_sync &= not (trainer.strategy.sharded or trainer.cfg.MODEL.SYNC_BN)
    rounds = []
    for _ in range(options.rounds):
        rounds.append((yield from trainer.time_round(steps)))
        if no_sync:
            trainer.communicates = False
            local = yield from trainer.time_round(steps)
            trainer.communicates = True
            rounds[-1]["compute"] = local["step"] - local["data"]
    medians = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    return {"ranks": comm.get_world_size(), **medians}


def summarize_jobs(
    jobs: list[dict[str, Any]], batch: int, gigabits: float | None
) -> dict[str, Any]:
    """The report on `jobs`, the first of which had one rank."""
    alone = jobs[0]
    measured = []
    for job in jobs:
        work = job["step"] - job["data"]
        # A sharded model cannot run without communicating, so use the one-rank job's compute.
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
    text = f"Measured, with {result['samples_per_rank']} samples per rank, on "
    text += f"{result['hardware']}.\n"
    text += tabulate(rows, headers, floatfmt=["", ",.1f", ".0%", *[".3f"] * len(PARTS)])
    if projection := result.get("projection"):
        megabytes = result["gradient_bytes"] / 1e6
        rows = [list(job.values()) for job in projection["jobs"]]
        headers = ["ranks", "transfer s", "efficiency, no overlap", "hidden behind backward"]
        text += (
            f"\n\nProjection, not measured: a ring all-reduce of {megabytes:.3g}"
            f" MB at {projection['gigabits_per_second']:g} Gbit/s per rank, without latency.\n"
        )
        text += tabulate(rows, headers, floatfmt=["", ".4f", ".0%", ".0%"])
    return text
