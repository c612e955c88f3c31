"""`--task train`, `eval` and `data`: how many samples a second one part of a job can take."""

import argparse
import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate

from engine import DefaultTrainer, comm
from engine.checkpoint import DetectionCheckpointer
from engine.config import CfgNode
from engine.data.build import use_model_collate
from engine.data.feed import make_feed
from engine.evaluation import inference_context
from engine.parallel import strategy_of
from engine.utils import InputError, to_device
from engine.utils.devices import device_of

from .hand_written import HandWrittenLoop, has_hand_written_twin
from .rig import CACHED_BATCHES, LapTrainer, Script, scratch_run, trainer_lap
from .saving import format_checkpoint, measure_checkpoint
from .timing import Plan, describe_hardware, save_json, show, speed_ratio, summarize, time_lap

Result = dict[str, Any]


def measure_train(cfg: CfgNode, plan: Plan) -> Result:
    """The trainer on cached batches, in turns with a hand-written DDP loop."""
    trainer = LapTrainer(cfg)
    batches = trainer.replay_cached_batches()
    compare = plan.baseline and has_hand_written_twin(trainer)
    twin = HandWrittenLoop(trainer, batches) if compare else None
    ours: list[float] = []
    theirs: list[float] = []

    def twin_lap(steps: int) -> None:
        if twin is not None:
            twin.set_rate(trainer.optimizer.param_groups[0]["lr"])
            theirs.append(time_lap(twin.step, steps))

    def script() -> Script[None]:
        yield plan.warmup
        twin_lap(plan.warmup + 1)
        steps = plan.lap_length((yield from trainer_lap(2)))
        theirs.clear()
        for _ in range(plan.rounds):
            ours.append((yield from trainer_lap(steps)))
            twin_lap(steps)

    trainer.follow(script())
    samples = trainer.cfg.SOLVER.IMS_PER_BATCH
    result = _rates(ours, samples)
    if theirs:
        result |= {"hand_written": _rates(theirs, samples), "speedup": speed_ratio(ours, theirs)}
    return result


def measure_eval(cfg: CfgNode, plan: Plan) -> Result:
    """Inference on cached batches of the first test set, without the evaluator."""
    if not cfg.DATASETS.TEST:
        raise InputError("--task eval needs a data set, but DATASETS.TEST is empty.")
    model = DefaultTrainer.prepare_model(cfg)
    DetectionCheckpointer(model).resume_or_load(cfg.MODEL.WEIGHTS, resume=False)
    loader = DefaultTrainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])
    use_model_collate(loader, model)
    batches, batch_size = _full_batches(loader)
    batches = to_device(batches, device_of(model))

    def lap(steps: int) -> float:
        stream = strategy_of(model).infer(model, itertools.islice(itertools.cycle(batches), steps))
        return time_lap(lambda: collections.deque(stream, maxlen=0), 1) / steps

    with torch.no_grad(), inference_context(model):
        return _rates(plan.repeat(lap), batch_size * comm.get_world_size())


def _full_batches(loader: Any) -> tuple[list[Any], int]:
    """Rank 0's first batches, since another rank may have none, and the samples in each."""
    found = None
    if comm.is_main_process():
        batches = list(itertools.islice(loader, CACHED_BATCHES + 1))
        size = loader.batch_size
        if len(batches) == 1 and hasattr(loader.dataset, "__len__"):
            size = min(size, len(loader.dataset))
        found = batches[:-1] or batches, size  # the last one may be short
    return comm.broadcast(found)  # type: ignore[return-value]


def measure_data(cfg: CfgNode, plan: Plan) -> Result:
    """The training loader alone, and then the model alone, to see which holds the other up."""
    trainer = LapTrainer(cfg)
    solver, workers = trainer.cfg.SOLVER, getattr(trainer.data_loader, "num_workers", 0)
    result = _rates(_laps_of_loader(trainer, plan), solver.IMS_PER_BATCH)
    trainer.replay_cached_batches()
    model = _rates(trainer.follow(_laps_of_trainer(plan)), solver.IMS_PER_BATCH)
    slower = result["seconds_per_iteration"] > model["seconds_per_iteration"]
    return result | {
        "model": model,
        "workers": workers,
        "bottleneck": "loader" if slower else "model",
    }


def _laps_of_loader(trainer: LapTrainer, plan: Plan) -> list[float]:
    feed = make_feed(trainer.data_loader, device_of(trainer.model))

    def load() -> None:
        for _ in range(trainer.accumulate_steps):
            next(feed)

    queued = getattr(feed.loader, "num_workers", 0) * trainer.cfg.DATALOADER.PREFETCH_FACTOR
    time_lap(load, queued + 1)  # batches that the workers made in advance would seem to be free
    return plan.repeat(lambda steps: time_lap(load, steps))


def _laps_of_trainer(plan: Plan) -> Script[list[float]]:
    yield plan.warmup
    steps = plan.lap_length((yield from trainer_lap(2)))
    seconds = []
    for _ in range(plan.rounds):
        seconds.append((yield from trainer_lap(steps)))
    return seconds


def _rates(seconds: list[float], samples: int) -> Result:
    median = summarize(seconds)["median"]
    return {
        "samples_per_second": samples / median,
        "seconds_per_iteration": median,
        "samples_per_iteration": samples,
        "rounds": seconds,
    }


TASKS: dict[str, Callable[[CfgNode, Plan], Result]] = {
    "train": measure_train,
    "eval": measure_eval,
    "data": measure_data,
    "checkpoint": measure_checkpoint,
}


def main(args: argparse.Namespace) -> None:
    """Run `args.task` as one of the job's ranks; rank 0 reports."""
    with scratch_run(args) as cfg:
        result = {
            "task": args.task,
            "ranks": comm.get_world_size(),
            "hardware": describe_hardware(cfg.MODEL.DEVICE),
            **TASKS[args.task](cfg, Plan.of(args)),
        }
    if comm.is_main_process():
        print(format_result(result), flush=True)
        if args.json:
            save_json(result, args.json)


def format_result(result: Result) -> str:
    """The table, and a sentence on what it means."""
    if result["task"] == "checkpoint":
        return format_checkpoint(result)
    parts = {
        {"train": "Hookline", "eval": "inference", "data": "loader"}[result["task"]]: result,
        "hand-written loop": result.get("hand_written"),
        "model": result.get("model"),
    }
    rows = [
        (name, f"{part['samples_per_second']:,.1f}", show(summarize(part["rounds"]), 1000, 3))
        for name, part in parts.items()
        if part
    ]
    headers = ["", "samples/s", "ms an iteration: median (range)"]
    lines = [
        f"Ranks: {result['ranks']}. Rounds: {len(result['rounds'])}. On {result['hardware']}.",
        tabulate(rows, headers, disable_numparse=True, colalign=("left", "right", "right")),
    ]
    if "speedup" in result:
        lines.append(f"Hookline is {show(result['speedup'])} times as fast as the loop.")
    if "bottleneck" in result:
        lines.append(_verdict(result))
    return "\n".join(lines)


def _verdict(result: Result) -> str:
    loader, model = result["seconds_per_iteration"], result["model"]["seconds_per_iteration"]
    verdict = f"The {result['bottleneck']} is the bottleneck."
    if not result["workers"]:
        verdict += f" With no workers, loading takes {loader / (loader + model):.0%} of each step."
    if result["bottleneck"] == "loader":
        verdict += (
            " If there are spare cores, raise DATALOADER.NUM_WORKERS. For data in memory, give the"
            " data set a fetch_batch method."
        )
    return verdict
