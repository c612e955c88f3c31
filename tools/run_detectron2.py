#!/usr/bin/env python
"""Run an unedited Detectron2 script on Hookline, in place of `python`."""

import argparse

from engine.compat import run_script
from engine.utils import exit_on_bad_input

EXAMPLES = """\
examples:
  %(prog)s train_net.py --config-file mask_rcnn.yaml --num-gpus 8 --resume
  %(prog)s train_net.py --config-file mask_rcnn.yaml HOOKS '[{NAME: EMA}]' SOLVER.MAX_TO_KEEP 3
  %(prog)s --set WATCHDOG.TIMEOUT 600 script_without_overrides.py
"""


@exit_on_bad_input()
def cli() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--keep-loader", action="store_true", help="use Detectron2's own training loader")
    add(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="set a key of Hookline's, for a script that takes no overrides",
    )
    add("script", metavar="SCRIPT", help="the project's script")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="its flags and overrides")
    args = parser.parse_args()
    run_script(args.script, args.arguments, args.keep_loader, dict(args.set))


if __name__ == "__main__":
    cli()
