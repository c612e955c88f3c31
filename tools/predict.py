#!/usr/bin/env python
"""Run a trained detector or classifier on images. Writes predictions.json and pictures."""

import argparse
import os

from engine.tasks.detection import DefaultPredictor, write_predictions
from engine.utils import exit_on_bad_input, setup_logger


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the OUTPUT_DIR of a training run")
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--output", help="where to write (default: RUN/predictions)")
    parser.add_argument("--weights", help="a checkpoint (default: the run's last)")
    parser.add_argument("--device", help="cuda, mps or cpu (default: the best one here)")
    parser.add_argument(
        "--threshold", type=float, default=0.5, help="the least score of a detection (default: 0.5)"
    )
    parser.add_argument("--no-pictures", action="store_true", help="write only the JSON")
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
