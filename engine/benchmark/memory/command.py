"""The memory benchmark's flags, and what they start."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine import comm
from engine.benchmark.timing import save_json
from engine.config import CfgNode
from engine.defaults import default_setup, launch_from_args, load_config
from engine.memory.usage import parse_bytes
from engine.utils import InputError, did_you_mean, exit_on_bad_input

from .batches import Shapes
from .findings import Findings
from .fitting import compare_strategies
from .measuring import measure
from .plot import check_plot_path, save_plot
from .predicting import Predictor
from .rehearsal import edited
from .tables import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `--task memory`."""
    add = parser.add_argument_group("--task memory").add_argument
    add("--predict-world-size", type=int, metavar="N", help="predict N ranks, from one process")
    add("--memory-limit", metavar="SIZE", help="find each strategy's largest batch, as in 24GiB")
    add("--plot", metavar="FILE", help="draw memory over one step, as .png, .svg or .pdf")
    add("--chunks", type=int, metavar="K", help="run as a pipeline of K chunks")
    add("--input-shape", metavar="SHAPE", help='made-up inputs, batch first: "[64, 3, 224, 224]"')
    add("--input-dtype", metavar="TYPE", help="their type; by default float32")
    add("--output-shape", metavar="SHAPE", help="their targets; by default one for each sample")
    add("--dtype", metavar="TYPE", help="the targets' type; by default int64")


def run(args: argparse.Namespace) -> None:
    """Measure the job that the flags describe, starting its ranks, or predict it from here."""
    with exit_on_bad_input():
        cfg, shapes = _read(args)
        if args.predict_world_size is not None or args.memory_limit is not None:
            with _in_scratch_folder(cfg) as cfg:
                return _publish(_predict(cfg, shapes, args), args)
    launch_from_args(_measure_rank, args)


def _measure_rank(args: argparse.Namespace) -> None:
    cfg, shapes = _read(args)
    default_setup(cfg, None)
    with _in_scratch_folder(cfg) as cfg:
        findings = measure(cfg, shapes)
    if comm.is_main_process():
        _publish(findings, args)


@contextmanager
def _in_scratch_folder(cfg: CfgNode) -> Iterator[CfgNode]:
    """A user's model or hook may write to `OUTPUT_DIR` by itself."""
    with tempfile.TemporaryDirectory(prefix="hookline-", ignore_cleanup_errors=True) as folder:
        yield edited(cfg, {"OUTPUT_DIR": folder})


def _predict(cfg: CfgNode, shapes: Shapes | None, args: argparse.Namespace) -> Findings:
    limit = None if args.memory_limit is None else parse_bytes(args.memory_limit)
    world_size = args.predict_world_size
    if world_size is None:
        devices = args.num_gpus if args.num_gpus > 0 else torch.cuda.device_count()
        world_size = max(devices // cfg.PARALLEL.DEVICES_PER_RANK, 1) * args.num_machines
    if world_size < 1:
        raise InputError(f"--predict-world-size is {world_size}. Use 1 or more.")
    predictor = Predictor(cfg, world_size, shapes)
    findings = predictor.findings()
    if limit:
        findings.memory_limit, findings.fits = limit, compare_strategies(predictor, limit)
    return findings


def _publish(findings: Findings, args: argparse.Namespace) -> None:
    print(f"\n{render(findings)}", flush=True)
    if args.json:
        save_json(findings.as_dict(), args.json)
    if args.plot:
        save_plot(findings, args.plot)


def _read(args: argparse.Namespace) -> tuple[CfgNode, Shapes | None]:
    """The config as the flags amend it, with no run folder, and the form of any made-up data."""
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
        return edited(cfg, values), None
    batch, shapes = _made_up_data(args)
    values |= {"SOLVER.IMS_PER_BATCH": batch, "SOLVER.REFERENCE_WORLD_SIZE": 0}
    return edited(cfg, values), shapes


def _made_up_data(args: argparse.Namespace) -> tuple[int, Shapes]:
    batch, *inputs = _shape(args.input_shape, "--input-shape")
    targeted, *targets = _shape(args.output_shape or str(batch), "--output-shape")
    if targeted != batch:
        raise InputError(
            f"--input-shape has a batch of {batch}, but --output-shape one of {targeted}. Begin "
            "both with the same number."
        )
    input_dtype = _dtype(args.input_dtype or "float32", "--input-dtype")
    target_dtype = _dtype(args.dtype or "int64", "--dtype")
    return batch, Shapes(tuple(inputs), input_dtype, tuple(targets), target_dtype)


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
        raise InputError(
            f"{flag} is {text!r}, which is no type of torch.{did_you_mean(name, types)}"
        )
    return types[name]
