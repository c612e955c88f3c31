"""Compares the choice of `--task tune`, and its time, with those of a grid of 24 settings.

    python -m benchmarks.tuning_grid --config-file benchmark/deep_mlp.yaml --num-gpus 2 \\
        SOLVER.MAX_ITER 1000000

Both start with an empty cache of compiled code. The grid times each setting against the starting
config in 9 rounds. Its best and the tuned config then meet in 15 new rounds. Give the run many
iterations: a setting whose graph an earlier one has compiled is charged less for compiling.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from engine import default_argument_parser, load_config
from engine.benchmark.memory.dry_run import with_overrides
from engine.benchmark.tune.isolation import Failure
from engine.benchmark.tune.peaks import Changes
from engine.benchmark.tune.results import describe
from engine.benchmark.tune.rounds import time_rounds
from engine.benchmark.tune.time_limit import TimeLimit
from engine.benchmark.tune.trial import Trial
from engine.config import CfgNode
from engine.launcher.placement import plan_placement

GRID_ROUNDS, FINAL_ROUNDS = 9, 15
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def grid(cfg: CfgNode) -> Iterator[Changes]:
    """Accumulation would alter a ResNet's results, and only a ResNet has a memory format."""
    is_resnet = "ResNet" in cfg.MODEL.META_ARCHITECTURE
    axes: dict[str, tuple] = {
        "MODEL.COMPILE.ENABLED": (False, True),
        "PARALLEL.STRATEGY": ("ddp", "zero", "fsdp"),
        "DATALOADER.NUM_WORKERS": (0, 1),
    }
    axes |= (
        {"MODEL.CHANNELS_LAST": (False, True)} if is_resnet else {"SOLVER.ACCUMULATE_STEPS": (1, 2)}
    )
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def tune(folder: Path) -> tuple[Changes, float]:
    """Run the command with this one's arguments. Returns its choice, and its seconds."""
    command = [sys.executable, Path(__file__).parents[1] / "tools/benchmark.py", "--task", "tune"]
    command += ["--output", folder / "tuned.yaml", "--json", folder / "tuned.json", *sys.argv[1:]]
    began = time.monotonic()
    subprocess.run(command, env=os.environ | {_CACHE_VARIABLE: str(folder / "tuning")}, check=True)  # type: ignore[arg-type]
    seconds = time.monotonic() - began
    return json.loads((folder / "tuned.json").read_text())["chosen"]["changes"], seconds


def search_grid(cfg: CfgNode, start: Callable[[Changes], Trial]) -> Changes:
    """Return the fastest of the grid."""
    baseline, results = start({}), []
    for changes in grid(cfg):
        try:
            trial = start(changes)
            speed = time_rounds(baseline, trial, GRID_ROUNDS)
        except Failure as failure:
            print(f"{describe(changes)}: {failure.outcome}. {failure.cause}", flush=True)
            continue
        trial.stop()
        print(f"{describe(changes)}: {speed}", flush=True)
        results.append((speed.ratio, changes))
    baseline.stop()
    return max(results, key=lambda each: each[0])[1]


def main(args: argparse.Namespace, folder: Path) -> None:
    cfg = load_config(args)
    placement = plan_placement(args.num_gpus, 1, 0, None, cfg.MODEL.DEVICE, 1)

    def start(changes: Changes) -> Trial:
        trial = Trial(with_overrides(cfg, changes), placement, TimeLimit())
        trial.warm_up()
        return trial

    tuned, tuning_seconds = tune(folder)
    os.environ[_CACHE_VARIABLE] = str(folder / "grid")
    began = time.monotonic()
    best = search_grid(cfg, start)
    grid_seconds = time.monotonic() - began
    trials = [start(best)]
    os.environ[_CACHE_VARIABLE] = str(folder / "tuning")  # each has compiled its choice before
    trials.append(start(tuned))
    speed = time_rounds(trials[0], trials[1], FINAL_ROUNDS)
    for trial in trials:
        trial.stop()
    print(f"\nThe grid's best, in {grid_seconds:.0f} s: {describe(best)}")
    print(f"Tuned, in {tuning_seconds:.0f} s: {describe(tuned)}")
    print(f"Tuned against the grid: speed {speed}, time {tuning_seconds / grid_seconds:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="hookline-") as name:
        main(default_argument_parser().parse_args(), Path(name))
