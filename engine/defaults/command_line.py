"""Parses the tools' command line, and loads the config and launches the job that it describes."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from engine.config import CfgNode, get_cfg
from engine.config.schema import best_device
from engine.launcher import DEFAULT_TIMEOUT, launch
from engine.launcher.watchdog import Timeouts, Watchdog, watch_shutdown
from engine.utils import did_you_mean, exit_on_bad_input
from engine.utils.explaining import EXPLAIN_VARIABLE, ending_explanation, own_command
from engine.utils.urls import redact_urls

_DESCRIPTION = "Each KEY VALUE or KEY=VALUE overrides a key of the config, as in SEED 1."
_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart/digits.yaml --num-gpus 2
  %(prog)s --config-file mine.yaml --num-gpus 8 --resume SOLVER.BASE_LR 0.01
  %(prog)s --config-file mine.yaml --eval-only MODEL.WEIGHTS output/model_final.pth
"""
# A script that was written for an earlier version may add flags of these names itself.
_RESERVED_UNLESS_TAKEN: dict[str, dict[str, Any]] = {
    "--explain": {
        "dest": "explain_iteration",
        "metavar": "N",
        "help": "replay iteration N, and name what went wrong",
    },
    "--min-machines": {"metavar": "M", "help": "go on with as few as M of the machines"},
}


class _Parser(argparse.ArgumentParser):
    """Collects all arguments that are not flags in `opts`, in any position."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for flag, options in _RESERVED_UNLESS_TAKEN.items():
            with suppress(argparse.ArgumentError):
                self.add_argument(flag, type=int, **options)
        parsed, rest = super().parse_known_args(args, namespace)
        parsed.opts = [word for word in rest if not word.startswith("--")]
        parsed.own_command = own_command() if args is None or list(args) == sys.argv[1:] else []
        if getattr(parsed, "explain_iteration", None) is not None:
            os.environ[EXPLAIN_VARIABLE] = str(parsed.explain_iteration)
        return parsed, [word for word in rest if word.startswith("--") and word != "--"]

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown:
            flags = [flag for action in self._actions for flag in action.option_strings]
            self.error(f"unknown flag {redact_urls(unknown[0])}.{did_you_mean(unknown[0], flags)}")
        return parsed


def default_argument_parser(epilog: str | None = None) -> argparse.ArgumentParser:
    """Create a parser for the flags that the tools share. It puts `KEY VALUE` overrides in `opts`.

    Args:
        epilog: the text at the end of `--help`. The default shows examples.
    """
    parser = _Parser(
        usage="%(prog)s [flags] [KEY VALUE ...]",
        description=_DESCRIPTION,
        epilog=epilog or _EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--config-file", default="", metavar="FILE", help="path or bundled name of a YAML config")
    add("--resume", action="store_true", help="resume from the newest checkpoint in OUTPUT_DIR")
    add("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS without training")
    add("--num-gpus", type=int, default=1, metavar="N", help="GPUs, or CPU ranks, per machine")
    add("--num-machines", type=int, default=1, metavar="N", help="number of machines in the job")
    add("--machine-rank", type=int, default=0, metavar="R", help="index of this machine, from 0")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")
    add("--max-restarts", type=int, default=0, metavar="K", help="restarts after a crash or hang")
    return parser


def load_config(args: argparse.Namespace) -> CfgNode:
    """Load `--config-file`, apply the command line's overrides, and return the frozen config."""
    cfg = get_cfg()
    ranks = max(getattr(args, "num_gpus", 1), 1) * getattr(args, "num_machines", 1)
    cfg.MODEL.DEVICE = best_device(ranks)
    if args.config_file:
        cfg.merge_from_file(args.config_file)
    cfg.merge_from_list(args.opts)
    cfg.OUTPUT_DIR = os.path.expanduser(cfg.OUTPUT_DIR)
    cfg.freeze()
    return cfg


@ending_explanation()
def launch_from_args(main_func: Callable[[argparse.Namespace], Any], args: Any) -> None:
    """Run `main_func(args)` on every rank of the job that the flags and the config describe."""
    with exit_on_bad_input(), Watchdog(Timeouts()):  # the config may have to be downloaded
        cfg = load_config(args)
    watch_shutdown(_hang_timeouts(cfg))
    launch_from_config(
        cfg,
        main_func,
        args.num_gpus,
        num_machines=args.num_machines,
        machine_rank=args.machine_rank,
        dist_url=args.dist_url,
        args=(args,),
        max_restarts=args.max_restarts,
    )


def launch_from_config(
    cfg: CfgNode, main_func: Callable[..., Any], num_gpus: int, **options: Any
) -> Any:
    """Call `launch` with the device and the timeouts of `cfg`."""
    timeouts = _hang_timeouts(cfg)
    return launch(
        main_func,
        num_gpus,
        timeout=max(DEFAULT_TIMEOUT, timedelta(seconds=min(2 * timeouts.limit(scoring=True), 1e8))),
        device=cfg.MODEL.DEVICE,
        devices_per_rank=cfg.PARALLEL.DEVICES_PER_RANK,
        hang_timeouts=timeouts,
        **options,
    )


def _hang_timeouts(cfg: CfgNode) -> Timeouts:
    return Timeouts(cfg.WATCHDOG.TIMEOUT, cfg.WATCHDOG.SCORING_TIMEOUT)
