#!/usr/bin/env python
"""Time Hookline beside a hand-written loop, Lightning, Accelerate and Detectron2."""

import argparse
import os
import re
import shutil

import torch

from engine.benchmark.peers.comparisons import (
    COMPARISONS,
    Settings,
    default_workloads,
    missing_peers,
)
from engine.benchmark.peers.report import draw_chart, format_comparison
from engine.benchmark.timing import describe_hardware, positive, save_json
from engine.config import get_cfg
from engine.utils import InputError, exit_on_bad_input


def workload(text: str) -> str:
    if not re.fullmatch(r"(deep_mlp|gpt|resnet18|resnet50|tiny_mlp):[1-9]\d*", text):
        raise argparse.ArgumentTypeError(
            "write deep_mlp, gpt, resnet18, resnet50 or tiny_mlp, then :RANKS"
        )
    return text


def program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is no program; name the environment's bin/python")
    return os.path.abspath(found)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--compare", nargs="+", choices=COMPARISONS, default=["speed", "memory"])
    add("--workloads", nargs="+", type=workload, metavar="NAME:RANKS", help="such as deep_mlp:8")
    add("--rounds", type=positive(int), default=Settings.rounds)
    add("--lap-seconds", type=positive(float), default=Settings.lap_seconds)
    add("--bfloat16", action="store_true", help="every contender trains in mixed precision")
    add("--detectron2-python", type=program, metavar="PATH", help="if it is in another environment")
    add("--json", metavar="FILE", help="also write the results to this file")
    add("--chart", metavar="FILE", help="draw the speed comparison into this .png or .svg")
    return parser


@exit_on_bad_input()
def cli() -> None:
    args = build_parser().parse_args()
    if args.chart and not ("speed" in args.compare and args.chart.endswith((".png", ".svg"))):
        raise InputError("--chart needs --compare speed, and a name that ends in .png or .svg.")
    device = "cuda" if get_cfg().MODEL.DEVICE == "cuda" else "cpu"
    overrides = [f"MODEL.DEVICE={device}"]
    overrides += ["SOLVER.AMP.ENABLED=True", "SOLVER.AMP.DTYPE=bfloat16"] if args.bfloat16 else []
    settings = Settings(args.rounds, args.lap_seconds, overrides, args.detectron2_python)
    hardware = describe_hardware(device)
    print(f"On {hardware}. Figures are the median (range) of {args.rounds} rounds.")
    if missing := missing_peers(settings):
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
