"""Logs, saves and verifies evaluation results."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from engine.config import flatten
from engine.events import has_event_storage
from engine.utils.errors import EXIT_FAILED, InputError
from engine.utils.output_file import OutputFile
from engine.utils.urls import redact_urls

logger = logging.getLogger(__name__)


def flatten_results_dict(results: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"a": {"b": 1}}` into `{"a/b": 1}`, to any depth. URLs in names are redacted."""
    return flatten(redact_urls(results), "/")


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
        redact_urls(results),
        indent=2,
        default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x),
    )
    file = OutputFile.at(os.path.join(output_dir, "results.json"))
    file.edit(lambda _: text + "\n")
    if not has_event_storage():  # only training must not wait for an upload
        file.flush()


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
        name = f"{redact_urls(task)}/{metric}"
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
