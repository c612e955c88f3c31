"""Hookline's job in the benchmark: `DefaultTrainer` with one more hook, which times the steps."""

import argparse
from typing import Any

import torch

from benchmarks.peers.peer_loops import StepTimer, replay_share
from engine import (
    DefaultTrainer,
    HookBase,
    comm,
    default_argument_parser,
    default_setup,
    launch_from_args,
    load_config,
)
from engine.benchmark.trainer import as_long_list
from engine.config import CfgNode
from engine.utils.devices import device_of


class StepTimerHook(HookBase):
    priority = float("inf")

    def __init__(self, timer: StepTimer) -> None:
        self._timer = timer

    def after_step(self) -> None:
        self._timer.step()


def main(args: argparse.Namespace) -> None:
    cfg = load_config(args)
    default_setup(cfg, args)

    class ReplayingTrainer(DefaultTrainer):
        @classmethod
        def build_loader_for(cls, cfg: CfgNode, model: torch.nn.Module) -> Any:
            batches = torch.load(args.batches)
            rank, ranks = comm.get_rank(), comm.get_world_size()
            return as_long_list(replay_share(batches, rank, ranks, device_of(model)))

    trainer = ReplayingTrainer(cfg) if args.batches else DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    timer = StepTimer(args.control_socket, trainer.model)
    trainer.register_hooks([StepTimerHook(timer)])
    timer.wait_for_turn()
    trainer.train()


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--control-socket", required=True)
    parser.add_argument("--batches", help="a file of batches to use in place of the loader")
    launch_from_args(main, parser.parse_args())
