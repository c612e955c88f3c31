#!/usr/bin/env python
"""Measure or tune the speed and memory of a config's job. Its run folder is left alone.

tasks:
  train       the trainer on cached batches, compared with a hand-written DDP loop
  eval        inference on cached batches
  data        the data loader, and whether it or the model is the bottleneck
  checkpoint  how long a periodic save blocks training, compared with fvcore's save
  scaling     1 to --num-gpus ranks, with each step split into its parts
  memory      each rank's peak memory by category, measured or predicted
  tune        find the fastest settings that fit, and write them to --output as a config
"""

import argparse
from functools import partial

from engine import default_argument_parser, launch_from_args
from engine.benchmark import memory, scaling, throughput, tune
from engine.benchmark.timing import TimingOptions, positive
from engine.utils import exit_on_bad_input
from engine.utils.console import tolerant_console

EXAMPLES = """\
examples:
  %(prog)s --task train --config-file benchmark/deep_mlp.yaml --num-gpus 2
  %(prog)s --task memory --config-file examples/gpt.yaml --predict-world-size 64
  %(prog)s --task tune --config-file examples/gpt.yaml --num-gpus 2 --output fast.yaml
"""


def build_parser() -> argparse.ArgumentParser:
    parser = default_argument_parser(epilog=EXAMPLES)
    parser.description = f"{__doc__}\n{parser.description}"
    add, tasks = parser.add_argument, [*throughput.TASKS, "scaling", "memory", "tune"]
    add("--task", choices=tasks, default="train", help="what to measure (default: train)")
    add("--json", metavar="FILE", help="also write the results to this file")
    add = parser.add_argument_group("timing").add_argument
    add_count = partial(add, type=positive(int), metavar="N")
    add_count("--warmup", default=TimingOptions.warmup, help="untimed steps (default: %(default)s)")
    add_count("--rounds", default=TimingOptions.rounds, help="timed rounds (default: %(default)s)")
    add_count("--iterations", help="steps per round (default: as many as take one second)")
    add("--no-baseline", action="store_true", help="train: skip the hand-written loop")
    add("--bandwidth", type=positive(float), metavar="GBIT/S", help="scaling: project to clusters")
    memory.add_arguments(parser)
    tune.add_arguments(parser)
    return parser


@tolerant_console()
@exit_on_bad_input()
def cli() -> None:
    args = build_parser().parse_args()
    if args.task == "memory":
        memory.run(args)
    elif args.task == "tune":
        tune.run(args)
    elif args.task == "scaling":
        scaling.run(args)
    else:
        launch_from_args(throughput.main, args)


if __name__ == "__main__":
    cli()
