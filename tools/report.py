#!/usr/bin/env python
"""Write one self-contained HTML page with the curves, results and config differences of runs."""

import argparse
import sys

from engine.report import write_report
from engine.utils import exit_on_bad_input

EXAMPLE = "example:\n  %(prog)s output/baseline output/higher_lr --output comparison.html"


@exit_on_bad_input()
def cli() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLE, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run folder of Hookline or Detectron2")
    output_help = "the page to write (default: %(default)s)"
    add("-o", "--output", default="report.html", metavar="FILE", help=output_help)
    args = parser.parse_intermixed_args()
    for note in write_report(args.runs, args.output):
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    cli()
