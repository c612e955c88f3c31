#!/usr/bin/env python
"""Run a trained detector or classifier on images. Writes predictions.json and pictures."""

import argparse
import os

from engine.tasks.detection import DefaultPredictor, write_predictions
from engine.utils import exit_on_bad_input, setup_logger

EXAMPLE = "example:\n  %(prog)s output/faster_rcnn_small photos/ --threshold 0.7"


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=EXAMPLE, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("run", help="the OUTPUT_DIR of a training run")
    add("images", nargs="+", help="image files, or folders of them")
    add("--output", help="the output folder (default: RUN/predictions)")
    add("--weights", help="the checkpoint to use (default: the run's last)")
    add("--device", help="cuda, mps or cpu (default: the best one available)")
    add("--threshold", type=float, default=0.5, help="a detection's minimum score (default: 0.5)")
    add("--no-pictures", action="store_true", help="write only predictions.json")
    return parser


@exit_on_bad_input()
def cli() -> None:
    args = argument_parser().parse_intermixed_args()
    setup_logger()
    predictor = DefaultPredictor.from_run(args.run, args.weights, args.device)
    output = args.output or os.path.join(args.run, "predictions")
    write_predictions(
        predictor, args.images, output, threshold=args.threshold, pictures=not args.no_pictures
    )


if __name__ == "__main__":
    cli()
