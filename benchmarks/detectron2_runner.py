"""Times a Detectron2 script on its own engine and under the runner, in turns.

    python -m benchmarks.detectron2_runner --rounds 5 train_net.py --config-file mask_rcnn.yaml

The steps are timed by the log's progress lines, from the first to the last but one, so they include
hooks and periodic saves. The whole command also includes its start, its final save and evaluation.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

RUNNER = str(Path(__file__).parents[1] / "tools" / "run_detectron2.py")
ENGINES = {
    "Detectron2": [],
    "runner": [RUNNER],
    "runner, --keep-loader": [RUNNER, "--keep-loader"],
    "runner, KEEP_FREED_MEMORY False": [RUNNER, "--set", "KEEP_FREED_MEMORY", "False"],
}


def time_command(prefix: list[str], words: list[str]) -> tuple[float, float]:
    """Return the seconds of one step, and of the whole command."""
    is_lazy = any(word.endswith(".py") for word in words[1:])
    seen: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        output = [f"train.output_dir={folder}"] if is_lazy else ["OUTPUT_DIR", folder]
        command, began = [sys.executable, "-u", *prefix, *words, *output], time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                if progress := re.search(r" iter: (\d+) ", line):
                    seen.setdefault(int(progress[1]), time.perf_counter())
        total = time.perf_counter() - began
    if process.returncode or len(seen) < 3:
        raise SystemExit(f"{' '.join(command)} failed, or logged its progress fewer than 3 times.")
    first, last = min(seen), sorted(seen)[-2]
    return (seen[last] - seen[first]) / (last - first), total


def speeds(seconds: list[float], of_detectron2: list[float]) -> str:
    ratios = [theirs / own for own, theirs in zip(seconds, of_detectron2, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    args = parser.parse_args()
    steps: dict[str, list[float]] = {name: [] for name in ENGINES}
    totals: dict[str, list[float]] = {name: [] for name in ENGINES}
    names = list(ENGINES)
    for turn in range(args.rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            step, total = time_command(ENGINES[name], args.words)
            steps[name].append(step)
            totals[name].append(total)
    rows = [
        (
            *(name, statistics.median(steps[name]), speeds(steps[name], steps["Detectron2"])),
            *(statistics.median(totals[name]), speeds(totals[name], totals["Detectron2"])),
        )
        for name in names
    ]
    print(tabulate(rows, ["engine", "step (s)", "speed", "command (s)", "speed"], floatfmt=".4g"))


if __name__ == "__main__":
    main()
