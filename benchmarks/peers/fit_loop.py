"""`fit` on the model, the optimizer and the `DataLoader` of the hand-written loop."""

import argparse

from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.peers.hookline_loop import StepTimerHook
from benchmarks.peers.peer_loops import RankWorkload
from engine import comm, fit, launch


class FirstTurnHook(StepTimerHook):
    def before_train(self) -> None:
        self._timer.wait_for_turn()


def main(args: argparse.Namespace) -> None:
    work = RankWorkload(args, comm.get_rank())
    loader = work.loader()
    if args.dealt:
        loader = DataLoader(
            loader.dataset, loader.batch_size, shuffle=True, collate_fn=loader.collate_fn
        )
    options = {"MODEL.DEVICE": work.device.type}
    options |= (
        {"SOLVER.AMP.ENABLED": "True", "SOLVER.AMP.DTYPE": "bfloat16"} if work.bfloat16 else {}
    )
    fit(
        work.model,
        loader,
        work.optimizer(),
        iterations=10**9,
        loss_fn=cross_entropy,
        hooks=[FirstTurnHook(work.timer)],
        options=options,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--control-socket", required=True)
    parser.add_argument("--workload", required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--dealt", action="store_true", help="do not split the loader by rank")
    arguments = parser.parse_args()
    launch(main, arguments.ranks, args=(arguments,), device=arguments.device)
