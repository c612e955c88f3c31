"""Times the policies of `RECOVERY` on steps that need none, against steps without them.

    python -m benchmarks.recovery_cost --config-file benchmark/resnet18.yaml --num-gpus 2

The cost is smaller than the difference between two identical jobs on a shared machine. So one job
changes its policy from turn to turn, and each turn is compared with the plain one of its round.
"""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from engine import comm, default_argument_parser, launch_from_args, load_config
from engine.benchmark.trainer import BenchmarkTrainer, Measurement, temporary_run
from engine.recovery import Recovery

_PLAIN = "off"


def _time_calls(recovery: Recovery, spent: list[float]) -> None:
    """Add the seconds of each call that skipping makes to `spent`, with its wait for the ranks."""

    def timed(method: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = method(*args)
        spent.append(time.perf_counter() - began)
        return result

    for name in ("before_step", "should_skip", "end_step"):
        setattr(recovery, name, functools.partial(timed, getattr(recovery, name)))


def measure(trainer: BenchmarkTrainer, rounds: int, steps: int) -> Measurement[list[list[str]]]:
    policies = {
        _PLAIN: Recovery(),
        "off again, for the noise": Recovery(),
        # A step that is skipped would save the time of its update.
        "skipping": Recovery(non_finite="skip", spike_sigmas=1e9),
        "splitting": Recovery(out_of_memory="split"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in policies}
    for policy in policies.values():
        policy.start(trainer)
        trainer._recovery = policy
        yield 2
    spent: list[float] = []
    _time_calls(policies["skipping"], spent)
    for number in range(rounds):
        for name in random.Random(number).sample(list(policies), len(policies)):
            trainer._recovery = policies[name]
            seconds[name].append((yield from trainer.time_steps(steps)))
    each = max(comm.all_gather(sum(spent))) / (rounds * steps)
    share = each / statistics.mean(seconds[_PLAIN])
    rows = [_row(name, own, seconds[_PLAIN]) for name, own in seconds.items()]
    return [*rows, ["skipping's own calls, on the host", f"{each * 1000:.3f}", f"{share:+.1%}"]]


def _row(name: str, own: list[float], plain: list[float]) -> list[str]:
    """The interval is that of the median, at 95%, from resampling the rounds."""
    costs = [turn / other - 1 for turn, other in zip(own, plain, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(costs, k=len(costs))) for _ in range(1000))
    cost = f"{statistics.median(costs):+.1%} ({medians[25]:+.1%} to {medians[-26]:+.1%})"
    return [name, f"{statistics.median(own) * 1000:.3f}", cost]


def main(args: argparse.Namespace) -> None:
    with temporary_run(load_config(args)) as cfg:
        trainer = BenchmarkTrainer(cfg)
        trainer.replay_cached_batches()
        rows = trainer.measure(measure(trainer, args.rounds, args.steps))
    if comm.is_main_process():
        print(tabulate(rows, ["policy", "ms a step", "extra time"], disable_numparse=True))


if __name__ == "__main__":
    parser = default_argument_parser()
    parser.add_argument("--rounds", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=1, help="in a turn; default: %(default)s")
    launch_from_args(main, parser.parse_args())
