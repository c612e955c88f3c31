#!/usr/bin/env python
"""Write one self-contained HTML page with the curves, results and config differences of runs."""

import argparse
import sys

from engine.report import write_report
from engine.utils import exit_on_bad_input


@exit_on_bad_input()
def cli() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, Hookline's or Detectron2's"
    )
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s"
    )
    args = parser.parse_intermixed_args()
    for note in write_report(args.runs, args.output):
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    cli()
