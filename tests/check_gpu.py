"""Run the tests, the peer benchmark and a tuning run on this machine's GPUs, and write a report.

`make check-gpu` calls this. It installs nothing, and stops whatever runs past the time limit.
"""

import argparse
import datetime
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The most of the time limit that each part may take. The tests get whatever the others leave.
SHARES = {"Peer benchmark": 0.45, "Tuning": 0.2, "Tests": 1}
TUNING_SHARE = 0.8  # of that part's time; it also has to start, and to write its result
NEEDED = (
    *("cloudpickle", "fvcore", "iopath", "jinja2", "numpy", "psutil", "tabulate", "tqdm", "yaml"),
    *("portalocker", "termcolor", "yacs"),  # for fvcore and iopath
    *("PIL", "pytest", "pytest_timeout", "timm", "torch", "torchvision", "xdist"),
)

if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
    sys.exit(
        f"error: {sys.executable} cannot import {', '.join(missing)}. Install what is missing, "
        "or put it on PYTHONPATH."
    )

import psutil  # noqa: E402
import torch  # noqa: E402


def hardware():
    from engine.benchmark.timing import describe_hardware

    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return [
        f"- {describe_hardware('cuda')}",
        *(
            f"- cuda:{index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, "
            f"compute capability {gpu.major}.{gpu.minor}"
            for index, gpu in enumerate(gpus)
        ),
        f"- CUDA {torch.version.cuda}, Python {platform.python_version()}, {platform.platform()}",
        f"- Two ranks run {'over NCCL' if len(gpus) > 1 else 'on the one GPU, over gloo'}.",
    ]


def files_with_gpu_tests():
    """Only these are collected, since the other tests import packages that need not be here."""
    marked = re.compile(r"mark\.(gpu|cuda)\b")
    return [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if marked.search(path.read_text())
    ]


def commands(report, time_limit):
    """Each part's title and its arguments for Python."""
    workers = min(max(psutil.cpu_count() // 3, 2), 6)
    tests = ["-m", "pytest", "-m", "(gpu or cuda) and not slow", "-n", workers, "-q", "-rfEs"]
    tests += ["--tb=short", "--durations=5", *files_with_gpu_tests()]
    ranks = min(torch.cuda.device_count(), 2)
    benchmark = [ROOT / "tools/compare_peers.py", "--compare", "speed", "--lap-seconds", 0.5]
    benchmark += ["--workloads", f"resnet50:{ranks}", f"gpt:{ranks}", "deep_mlp:2", "tiny_mlp:1"]
    tuning = [ROOT / "tools/benchmark.py", "--task", "tune", "--num-gpus", ranks, "--rounds", 3]
    tuning += ["--config-file", "benchmark/resnet18.yaml", "--allow-precision"]
    tuning += ["--time-limit", TUNING_SHARE * SHARES["Tuning"] * time_limit]
    tuning += ["--output", report.absolute().with_name("tuned.yaml")]
    return {"Peer benchmark": benchmark, "Tuning": tuning, "Tests": tests}


def run_part(title, arguments, seconds):
    """Whether the part passed within `seconds`, and its section of the report."""
    print(f"{title}, for up to {seconds:.0f} s ...", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    began = time.monotonic()
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # a killed part leaves files
    process = psutil.Popen(
        [sys.executable, "-u", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path, "TMPDIR": scratch.name},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
        outcome = "FAILED" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        output, _ = process.communicate()
        outcome = "STOPPED at the time limit"
    scratch.cleanup()
    heading = f"## {title}: {outcome} ({time.monotonic() - began:.0f} s)"
    return outcome == "passed", f"{heading}\n\n````\n{output.strip()}\n````"


def check(parts, report, time_limit):
    """Run the parts, write `report`, and return whether all passed."""
    deadline, all_passed = time.monotonic() + time_limit, True
    sections = [f"# GPU check of {datetime.date.today()}", "\n".join(hardware())]
    for title, arguments in parts.items():
        seconds = min(SHARES[title] * time_limit, deadline - time.monotonic())
        passed, section = run_part(title, arguments, seconds)
        all_passed &= passed
        sections.append(section)
    text = "\n\n".join(sections) + "\n"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(text)
    print(f"\n{text}\nThe report is in {report}.")
    return all_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default=Path("output/gpu-report.md"), help="default: %(default)s")
    add("--time-limit", type=float, default=510, metavar="SECONDS", help="default: %(default)s")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(
            f"error: torch {torch.__version__} finds no GPU here, so nothing was checked. "
            "`make test-cuda` runs the CUDA tests on a simulated one."
        )
    parts = commands(args.report, args.time_limit)
    sys.exit(0 if check(parts, args.report, args.time_limit) else 1)


if __name__ == "__main__":
    sys.path[0] = str(ROOT)  # a clone need not be installed
    main()
