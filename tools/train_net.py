#!/usr/bin/env python
"""Train or evaluate the model of a config.

    python tools/train_net.py --config-file configs/quickstart/digits.yaml --num-gpus 2

`IMPORTS` and `HOOKS` in the config bring in your own model, data and hooks. For anything more,
copy this script and subclass `DefaultTrainer`.
"""

import argparse
from typing import Any

from engine import (
    DefaultTrainer,
    default_argument_parser,
    default_setup,
    launch_from_args,
    load_config,
)


def main(args: argparse.Namespace) -> dict[str, Any]:
    cfg = load_config(args)
    default_setup(cfg, args)
    if args.eval_only:
        return DefaultTrainer.evaluate(cfg, resume=args.resume)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=args.resume)
    return trainer.train()


def cli() -> None:
    launch_from_args(main, default_argument_parser().parse_args())


if __name__ == "__main__":
    cli()
