"""Hookline as a contender: tools/train_net.py with a stopwatch among its hooks."""

import argparse
from typing import Any

import torch

from engine import (
    DefaultTrainer,
    HookBase,
    comm,
    default_argument_parser,
    default_setup,
    launch_from_args,
    load_config,
)
from engine.benchmark.peers.contenders import Stopwatch, replay_share
from engine.config import CfgNode
from engine.utils.devices import device_of


class Laps(HookBase):
    priority = float("inf")

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    def after_step(self) -> None:
        self._stopwatch.tick()


def main(args: argparse.Namespace) -> None:
    cfg = load_config(args)
    default_setup(cfg, args)

    class ReplayingTrainer(DefaultTrainer):
        @classmethod
        def build_loader_for(cls, cfg: CfgNode, model: torch.nn.Module) -> Any:
            batches = torch.load(args.batches)
            return replay_share(batches, comm.get_rank(), comm.get_world_size(), device_of(model))

    trainer = ReplayingTrainer(cfg) if args.batches else DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.register_hooks([Laps(Stopwatch(args.arena, trainer.model))])
    trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--arena", required=True)
    parser.add_argument("--batches", help="replay these, as the peers do, in place of the loader")
    launch_from_args(main, parser.parse_args())
