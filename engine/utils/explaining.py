"""Tells every part of a job that it replays a run for `--explain`, and must not change that run.

The request is in the environment, so it also reaches a script that never looks at the flag.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .current_run import run_in
from .errors import InputError

EXPLAIN_VARIABLE = "HOOKLINE_EXPLAIN"


def is_explaining() -> bool:
    return bool(os.environ.get(EXPLAIN_VARIABLE))


def iteration_to_explain() -> int:
    text = os.environ[EXPLAIN_VARIABLE].strip()
    if not text.isdecimal():
        raise InputError(f"Cannot explain iteration {text}. Give a whole number from 0 up.")
    return int(text)


def refuse_other_folder(folder: str) -> None:
    """Raise if this is a replay, and `folder` is not the one that `default_setup` has given it."""
    if is_explaining() and folder and not run_in(folder):
        raise InputError(
            f"This script would train in {folder}, so it cannot take --explain. It must call "
            "default_setup(cfg, args), and then use cfg.OUTPUT_DIR. The run is unchanged."
        )


@contextmanager
def ending_explanation() -> Iterator[None]:
    """Wrap a job. A later one in this process, as in a notebook, is then no replay."""
    try:
        yield
    finally:
        os.environ.pop(EXPLAIN_VARIABLE, None)


def own_command() -> list[str]:
    """Return the words that started this process. A rank that `launch` has started has none."""
    python = [sys.executable]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
            return []  # the ranks do not know how torchrun's machines meet
        python += ["-m", "torch.distributed.run", "--nproc-per-node", os.environ["WORLD_SIZE"]]
        return python + sys.orig_argv[1 + (sys.orig_argv[1] == "-u") :]
    return python + sys.orig_argv[1:]
