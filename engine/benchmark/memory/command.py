"""The command line of `--task memory`."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine import comm
from engine.benchmark.timing import positive, save_json
from engine.config import CfgNode
from engine.defaults import default_setup, launch_from_args, load_config
from engine.memory.usage import parse_bytes
from engine.utils import InputError, did_you_mean, exit_on_bad_input

from .batch_size_search import compare_strategies
from .batches import SampleSpec
from .data_scan import DEFAULT_SECONDS
from .dry_run import with_overrides
from .measure import measure
from .plot import check_plot_path, save_plot
from .predict import Predictor
from .results import MemoryReport
from .tables import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `--task memory`, and those that it shares with `--task tune`."""
    add = parser.add_argument_group("--task memory and tune").add_argument
    add("--predict-world-size", type=int, metavar="N", help="predict N ranks, from one process")
    add("--memory-limit", metavar="SIZE", help="what each rank must fit in, such as 24GiB")
    add(
        "--scan-seconds",
        type=positive(float),
        default=DEFAULT_SECONDS,
        metavar="S",
        help="how long to look for the largest batch (default: %(default)g)",
    )
    add = parser.add_argument_group("--task memory").add_argument
    add("--plot", metavar="FILE", help="plot the memory of one step, as .png, .svg or .pdf")
    add("--chunks", type=int, metavar="K", help="run as a pipeline with K chunks")
    add("--input-shape", metavar="SHAPE", help='use synthetic inputs, e.g. "[64, 3, 224, 224]"')
    add("--input-dtype", metavar="TYPE", help="dtype of the synthetic inputs (default: float32)")
    add("--output-shape", metavar="SHAPE", help="shape of their targets (default: the batch size)")
    add("--dtype", metavar="TYPE", help="dtype of their targets (default: int64)")


def run(args: argparse.Namespace) -> None:
    """Launch and measure the job that the flags describe, or predict it in this process."""
    with exit_on_bad_input():
        cfg, shapes = _load_inputs(args)
        if args.predict_world_size is not None or args.memory_limit is not None:
            with _temporary_output_dir(cfg) as cfg:
                return _write_results(_predict(cfg, shapes, args), args)
    launch_from_args(_measure_rank, args)


def _measure_rank(args: argparse.Namespace) -> None:
    cfg, shapes = _load_inputs(args)
    default_setup(cfg, None)
    with _temporary_output_dir(cfg) as cfg:
        report = measure(cfg, shapes, args.scan_seconds)
    if comm.is_main_process():
        _write_results(report, args)


@contextmanager
def _temporary_output_dir(cfg: CfgNode) -> Iterator[CfgNode]:
    """A user's model or hook may write to `OUTPUT_DIR` by itself."""
    with tempfile.TemporaryDirectory(prefix="hookline-", ignore_cleanup_errors=True) as folder:
        yield with_overrides(cfg, {"OUTPUT_DIR": folder})


def world_size_of(cfg: CfgNode, args: argparse.Namespace) -> int:
    """`--predict-world-size`, or else the ranks of the job that the other flags describe."""
    if args.predict_world_size is None:
        devices = args.num_gpus if args.num_gpus > 0 else torch.cuda.device_count()
        return max(devices // cfg.PARALLEL.DEVICES_PER_RANK, 1) * args.num_machines
    if args.predict_world_size < 1:
        raise InputError(f"--predict-world-size is {args.predict_world_size}. Use 1 or more.")
    return args.predict_world_size


def _predict(cfg: CfgNode, shapes: SampleSpec | None, args: argparse.Namespace) -> MemoryReport:
    limit = None if args.memory_limit is None else parse_bytes(args.memory_limit)
    predictor = Predictor(cfg, world_size_of(cfg, args), shapes, args.scan_seconds)
    report = predictor.report()
    if limit:
        report.memory_limit, report.fits = limit, compare_strategies(predictor, limit)
    return report


def _write_results(report: MemoryReport, args: argparse.Namespace) -> None:
    print(f"\n{render(report)}", flush=True)
    if args.json:
        save_json(report.as_dict(), args.json)
    if args.plot:
        save_plot(report, args.plot)


def _load_inputs(args: argparse.Namespace) -> tuple[CfgNode, SampleSpec | None]:
    """The config with the flags applied and no run folder, and the shapes of synthetic data."""
    cfg = load_config(args)
    values: dict[str, Any] = {"OUTPUT_DIR": ""}
    if args.plot:
        check_plot_path(args.plot)
    if args.chunks is not None:
        if args.chunks < 1:
            raise InputError(f"--chunks is {args.chunks}. Use 1 or more.")
        if cfg.PARALLEL.STRATEGY not in ("auto", "pipeline"):
            raise InputError(
                f"--chunks is for pipelines, but PARALLEL.STRATEGY is {cfg.PARALLEL.STRATEGY}. "
                "Leave one of them out."
            )
        values |= {"PARALLEL.STRATEGY": "pipeline", "PARALLEL.PIPELINE.CHUNKS": args.chunks}
    if args.input_shape is None:
        if args.output_shape or args.dtype or args.input_dtype:
            raise InputError("--output-shape, --dtype and --input-dtype need --input-shape.")
        return with_overrides(cfg, values), None
    batch, shapes = _synthetic_data(args)
    values |= {"SOLVER.IMS_PER_BATCH": batch, "SOLVER.REFERENCE_WORLD_SIZE": 0}
    return with_overrides(cfg, values), shapes


def _synthetic_data(args: argparse.Namespace) -> tuple[int, SampleSpec]:
    batch, *inputs = _shape(args.input_shape, "--input-shape")
    targeted, *targets = _shape(args.output_shape or str(batch), "--output-shape")
    if targeted != batch:
        raise InputError(
            f"--input-shape has a batch of {batch}, but --output-shape one of {targeted}. Begin "
            "both with the same number."
        )
    input_dtype = _dtype(args.input_dtype or "float32", "--input-dtype")
    target_dtype = _dtype(args.dtype or "int64", "--dtype")
    return batch, SampleSpec(tuple(inputs), input_dtype, tuple(targets), target_dtype)


def _shape(text: str, flag: str) -> list[int]:
    """The sizes in `[64, 3]`, `(64,)`, `64x3` or `torch.Size([64, 3])`."""
    words = re.split(r"[\s,x]+", text.removeprefix("torch.Size").strip("[](), "))
    if not all(word.isdecimal() and int(word) for word in words):
        raise InputError(f'{flag} is {text!r}. Write sizes above 0, as in "[64, 3, 224, 224]".')
    return [int(word) for word in words]


def _dtype(text: str, flag: str) -> torch.dtype:
    types = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    name = text.strip().lower().removeprefix("torch.")
    if name not in types:
        raise InputError(f"{flag} is {text!r}, not a torch dtype.{did_you_mean(name, types)}")
    return types[name]
