"""`--task train`, `eval` and `data`: the samples per second of one part of a job."""

import argparse
import collections
import itertools
from collections.abc import Callable, Sized
from typing import Any

import torch
from tabulate import tabulate

from engine import DefaultTrainer, comm, load_config
from engine.checkpoint import DetectionCheckpointer
from engine.config import CfgNode
from engine.data.build import use_model_collate
from engine.data.feed import make_feed
from engine.evaluation import inference_context
from engine.parallel import strategy_of
from engine.utils import InputError, to_device
from engine.utils.devices import device_of

from . import timing
from .baseline import HandWrittenLoop, has_baseline
from .checkpoint import format_checkpoint, measure_checkpoint
from .timing import TimingOptions, show, speed_ratio, summarize, time_steps
from .trainer import CACHED_BATCHES, BenchmarkTrainer, Measurement, temporary_run

Result = dict[str, Any]


def measure_train(cfg: CfgNode, options: TimingOptions) -> Result:
    """Time the trainer on cached batches, alternating with a hand-written DDP loop."""
    trainer = BenchmarkTrainer(cfg)
    batches = trainer.replay_cached_batches()
    compare = options.baseline and has_baseline(trainer)
    baseline = HandWrittenLoop(trainer, batches) if compare else None
    ours: list[float] = []
    theirs: list[float] = []

    def time_baseline(steps: int) -> None:
        if baseline is not None:
            baseline.set_lr(trainer.optimizer.param_groups[0]["lr"])
            theirs.append(time_steps(baseline.step, steps))

    def rounds() -> Measurement[None]:
        yield options.warmup
        time_baseline(options.warmup + 1)
        steps = options.steps_per_round((yield from trainer.time_steps(2)))
        theirs.clear()
        for _ in range(options.rounds):
            ours.append((yield from trainer.time_steps(steps)))
            time_baseline(steps)

    trainer.measure(rounds())
    samples = trainer.cfg.SOLVER.IMS_PER_BATCH
    result = _rates(ours, samples)
    if theirs:
        result |= {"hand_written": _rates(theirs, samples), "speedup": speed_ratio(ours, theirs)}
    return result


def measure_eval(cfg: CfgNode, options: TimingOptions) -> Result:
    """Time inference on cached batches of the first test set, without the evaluator."""
    if not cfg.DATASETS.TEST:
        raise InputError("--task eval needs a data set, but DATASETS.TEST is empty.")
    model = DefaultTrainer.prepare_model(cfg)
    DetectionCheckpointer(model).resume_or_load(cfg.MODEL.WEIGHTS, resume=False)
    loader = DefaultTrainer.build_test_loader(cfg, cfg.DATASETS.TEST[0])
    use_model_collate(loader, model)
    batches, batch_size = _full_batches(loader)
    batches = to_device(batches, device_of(model))

    def time_inference(steps: int) -> float:
        stream = strategy_of(model).infer(model, itertools.islice(itertools.cycle(batches), steps))
        return time_steps(lambda: collections.deque(stream, maxlen=0), 1) / steps

    with torch.no_grad(), inference_context(model):
        return _rates(
            options.repeat(time_inference), batch_size * strategy_of(model).mesh.data_size
        )


def _full_batches(loader: Any) -> tuple[list[Any], int]:
    """Rank 0's first batches and their size, on all ranks. Another rank may have no batch."""
    found = None
    if comm.is_main_process():
        batches = list(itertools.islice(loader, CACHED_BATCHES + 1))
        size = loader.batch_size
        if len(batches) == 1 and isinstance(loader.dataset, Sized):
            size = min(size, len(loader.dataset))
        found = batches[:-1] or batches, size  # the last one may be short
    return comm.broadcast(found)  # type: ignore[return-value]


def measure_data(cfg: CfgNode, options: TimingOptions) -> Result:
    """Time the training loader alone and the model alone, to find the bottleneck."""
    trainer = BenchmarkTrainer(cfg)
    workers = getattr(trainer.data_loader, "num_workers", 0)  # a loader may be any iterable
    samples = trainer.cfg.SOLVER.IMS_PER_BATCH
    result = _rates(_time_loader(trainer, workers, options), samples)
    trainer.replay_cached_batches()
    model = _rates(trainer.measure(_time_trainer(trainer, options)), samples)
    slower = "loader" if result["samples_per_second"] < model["samples_per_second"] else "model"
    return result | {"model": model, "workers": workers, "bottleneck": slower}


def _time_loader(trainer: BenchmarkTrainer, workers: int, options: TimingOptions) -> list[float]:
    feed = make_feed(trainer.data_loader, device_of(trainer.model))

    def load() -> None:
        for _ in range(trainer.accumulate_steps):
            next(feed)

    time_steps(load, workers * trainer.cfg.DATALOADER.PREFETCH_FACTOR + 1)  # drain the prefetch
    return options.repeat(lambda steps: time_steps(load, steps))


def _time_trainer(trainer: BenchmarkTrainer, options: TimingOptions) -> Measurement[list[float]]:
    steps = yield from trainer.warm_up(options)
    seconds = []
    for _ in range(options.rounds):
        seconds.append((yield from trainer.time_steps(steps)))
    return seconds


def _rates(seconds: list[float], samples: int) -> Result:
    median = summarize(seconds)["median"]
    return {
        "samples_per_second": samples / median,
        "seconds_per_iteration": median,
        "samples_per_iteration": samples,
        "rounds": seconds,
    }


TASKS: dict[str, Callable[[CfgNode, TimingOptions], Result]] = {
    "train": measure_train,
    "eval": measure_eval,
    "data": measure_data,
    "checkpoint": measure_checkpoint,
}


def main(args: argparse.Namespace) -> None:
    """Run `args.task` as one of the job's ranks; rank 0 reports."""
    with temporary_run(load_config(args)) as cfg:
        result = {
            "task": args.task,
            "ranks": comm.get_world_size(),
            "hardware": timing.describe_hardware(cfg.MODEL.DEVICE),
            **TASKS[args.task](cfg, TimingOptions.from_args(args)),
        }
    if comm.is_main_process():
        print(format_result(result), flush=True)
        if args.json:
            timing.save_json(result, args.json)


def format_result(result: Result) -> str:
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
    headers = ["", "samples/s", "ms per iteration: median (range)"]
    lines = [
        f"Ranks: {result['ranks']}. Rounds: {len(result['rounds'])}. On {result['hardware']}.",
        tabulate(rows, headers, disable_numparse=True, colalign=("left", "right", "right")),
    ]
    if "speedup" in result:
        lines.append(f"Hookline is {show(result['speedup'])} times as fast as the loop.")
    if "bottleneck" in result:
        lines.append(_describe_bottleneck(result))
    return "\n".join(lines)


def _describe_bottleneck(result: Result) -> str:
    loader, model = result["seconds_per_iteration"], result["model"]["seconds_per_iteration"]
    text = f"The {result['bottleneck']} is the bottleneck."
    if not result["workers"]:
        text += f" With no workers, loading takes {loader / (loader + model):.0%} of each step."
    if result["bottleneck"] == "loader":
        text += (
            " If there are spare cores, raise DATALOADER.NUM_WORKERS. For data in memory, give the"
            " data set a fetch_batch method."
        )
    return text
