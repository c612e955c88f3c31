"""Logs, saves and verifies evaluation results."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from engine.config import flatten
from engine.utils.errors import EXIT_FAILED, InputError
from engine.utils.file_io import report_write_errors, write_text

logger = logging.getLogger(__name__)


def flatten_results_dict(results: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"a": {"b": 1}}` into `{"a/b": 1}`, to any depth."""
    return flatten(results, "/")


def print_csv_format(results: Mapping[str, Any]) -> None:
    """Log `{task: {metric: value}}` for a spreadsheet, without per-class (`AP-cat`) metrics."""
    for task, metrics in results.items():
        if not isinstance(metrics, Mapping):
            logger.info("copypaste: %s=%s", task, metrics)
            continue
        main = {name: v for name, v in flatten_results_dict(metrics).items() if "-" not in name}
        logger.info("copypaste: Task: %s", task)
        logger.info("copypaste: %s", ",".join(main))
        logger.info("copypaste: %s", ",".join(map(_formatted, main.values())))


def _formatted(value: Any) -> str:
    try:
        return f"{float(value):.4f}"
    except (TypeError, ValueError):
        return str(value)


def write_results(output_dir: str, results: Mapping[str, Any]) -> None:
    """Save `{dataset: {task: {metric: value}}}` as the run's `results.json`."""
    text = json.dumps(
        results, indent=2, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)
    )
    with report_write_errors(path := os.path.join(output_dir, "results.json")):
        write_text(path, text + "\n")


def check_expectations(rows: Sequence[Sequence[Any]]) -> None:
    """Raise `InputError` if a row of `TEST.EXPECTED_RESULTS` is malformed."""
    for row in rows:
        if len(row) != 4 or not all(isinstance(number, int | float) for number in row[2:]):
            raise InputError(
                f"TEST.EXPECTED_RESULTS has the row {list(row)}. Write each as [task, metric, "
                "value, tolerance]."
            )


def verify_results(cfg: Any, results: Mapping[str, Any]) -> bool:
    """Return True if `results` meet `TEST.EXPECTED_RESULTS`; otherwise exit with code 1."""
    check_expectations(cfg.TEST.EXPECTED_RESULTS)
    found = flatten_results_dict(results)
    misses = []
    for task, metric, expected, tolerance in cfg.TEST.EXPECTED_RESULTS:
        name = f"{task}/{metric}"
        if name not in found:
            misses.append(f"{name} is not among the results ({', '.join(found)})")
        elif not abs(found[name] - expected) <= tolerance:
            misses.append(f"{name} is {found[name]:.4f}, not {expected} ± {tolerance}")
    if misses:
        logger.error("TEST.EXPECTED_RESULTS is not met: %s.", "; ".join(misses))
        sys.exit(EXIT_FAILED)
    if cfg.TEST.EXPECTED_RESULTS:
        logger.info("The results are as expected.")
    return True
