#!/usr/bin/env python
"""Compare Hookline with a hand-written loop, Lightning, Accelerate and Detectron2."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

import torch

# `benchmarks` is not installed, so it is imported from the clone.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.peers.comparisons import (
    COMPARISONS,
    Settings,
    default_workloads,
    missing_peers,
)
from benchmarks.peers.report import draw_chart, format_comparison
from engine.benchmark.timing import describe_hardware, positive, save_json
from engine.config import get_cfg
from engine.utils import InputError, exit_on_bad_input

MODELS = ("deep_mlp", "gpt", "resnet18", "resnet50", "small_gpt", "tiny_mlp")


def workload(text: str) -> str:
    if not re.fullmatch(rf"({'|'.join(MODELS)}):[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"write one of {', '.join(MODELS)}, then :RANKS")
    return text


def program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"cannot run {text}; give the environment's bin/python")
    return os.path.abspath(found)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="example: %(prog)s --compare speed switches --workloads resnet18:2 --rounds 9",
    )
    add = parser.add_argument
    add("--compare", nargs="+", choices=COMPARISONS, help="what to measure (default: speed memory)")
    add("--workloads", nargs="+", type=workload, metavar="NAME:RANKS", help="what to run, as gpt:2")
    add("--rounds", type=positive(int), help="timed rounds of each job (default: %(default)s)")
    add("--lap-seconds", type=positive(float), help="seconds per round (default: %(default)s)")
    add("--bfloat16", action="store_true", help="use mixed precision, and add a float32 loop")
    add("--no-peers", action="store_true", help="run only the hand-written loop and Hookline")
    add("--detectron2-python", type=program, metavar="PATH", help="the Python that has Detectron2")
    add("--json", metavar="FILE", help="also write the results to this file")
    add("--chart", metavar="FILE", help="draw the speed comparison into this .png or .svg")
    parser.set_defaults(
        compare=["speed", "memory"], rounds=Settings.rounds, lap_seconds=Settings.turn_seconds
    )
    return parser


@exit_on_bad_input()
def cli() -> None:
    args = build_parser().parse_args()
    if args.chart and not ("speed" in args.compare and args.chart.endswith((".png", ".svg"))):
        raise InputError("--chart needs --compare speed, and a name that ends in .png or .svg.")
    device = "cuda" if get_cfg().MODEL.DEVICE == "cuda" else "cpu"
    overrides = [f"MODEL.DEVICE={device}"]
    overrides += ["SOLVER.AMP.ENABLED=True", "SOLVER.AMP.DTYPE=bfloat16"] if args.bfloat16 else []
    settings = Settings(
        args.rounds, args.lap_seconds, overrides, args.detectron2_python, not args.no_peers
    )
    hardware = describe_hardware(device)
    print(f"On {hardware}. Figures are the median (range) of {args.rounds} rounds.")
    if settings.peers and (missing := missing_peers(settings)):
        print(f"Left out: {', '.join(missing)}. See the extra `peers` and --detectron2-python.")

    results = []
    for comparison in args.compare:
        compare, _ = COMPARISONS[comparison]
        workloads = default_workloads(comparison, torch.cuda.device_count())
        for spec in workloads if comparison == "loading" else args.workloads or workloads:
            name, ranks = spec.split(":")
            with settings.workload(name, int(ranks)) as work:
                rows = compare(work, settings)
            results.append({"comparison": comparison, "workload": work.title, "rows": rows})
            print(f"\n{format_comparison(results[-1])}", flush=True)
            if args.json:
                save_json({"hardware": hardware, "results": results}, args.json)
    if args.chart:
        draw_chart(results, hardware, args.chart)


if __name__ == "__main__":
    cli()
