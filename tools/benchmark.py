#!/usr/bin/env python
"""Measure a config's job, without touching its run folder.

tasks:
  train       the trainer on cached batches, beside a hand-written DDP loop
  eval        inference on cached batches
  data        the loader, and whether it or the model is the bottleneck
  checkpoint  how long a periodic save holds training up, beside fvcore's save
  scaling     1 to --num-gpus ranks, with each step split into its parts
  memory      each rank's peak and what it consists of, measured or predicted
"""

import argparse
from typing import Any

from engine import default_argument_parser, launch_from_args
from engine.benchmark import memory, scaling, throughput
from engine.benchmark.timing import Plan, positive
from engine.utils import exit_on_bad_input


def build_parser() -> argparse.ArgumentParser:
    parser = default_argument_parser(epilog=__doc__)
    add = parser.add_argument
    add("--task", choices=[*throughput.TASKS, "scaling", "memory"], default="train")
    add("--json", metavar="FILE", help="also write the results to this file")
    add = parser.add_argument_group("timing").add_argument
    count: dict[str, Any] = {"type": positive(int), "metavar": "N"}
    add("--warmup", default=Plan.warmup, help="untimed steps; default: %(default)s", **count)
    add("--rounds", default=Plan.rounds, help="timed laps; default: %(default)s", **count)
    add("--iterations", help="steps in a lap; default: a second's worth", **count)
    add("--no-baseline", action="store_true", help="train: no hand-written loop, nor its memory")
    add("--bandwidth", type=positive(float), metavar="GBIT/S", help="scaling: project to clusters")
    memory.add_arguments(parser)
    return parser


@exit_on_bad_input()
def cli() -> None:
    args = build_parser().parse_args()
    if args.task == "memory":
        memory.run(args)
    elif args.task == "scaling":
        scaling.run(args)
    else:
        launch_from_args(throughput.main, args)


if __name__ == "__main__":
    cli()
