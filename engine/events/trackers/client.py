"""The subprocess that logs to W&B or MLflow. It reads pickled messages from standard input.

It is run by its path, so that it imports neither `engine` nor torch. It exits on any error.
`ClientProcess` then restarts it, and it skips the values that the tracker already has.
"""

import functools
import importlib
import json
import os
import pickle
import posixpath
import re
import signal
import struct
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Rows = dict[int, dict[str, Any]]  # numbers, and images as arrays, by iteration and name
LOCATION_PREFIX = "The metrics go to "


class Wandb:
    """One W&B run. Its steps are the iterations, except where one iteration needs two rows."""

    def __init__(self, run_id: str, config: dict[str, Any], **options: Any) -> None:
        import wandb

        self._image = wandb.Image
        self._run = wandb.init(id=run_id, resume="allow", **options)
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric="iteration")
        self._next_step = self._run.step
        # A server reports only its last iteration, which may be incomplete and is sent again.
        self._complete_until = (
            self._run.summary.get("iteration", 0) - 1 if self._run.resumed else -1
        )
        self._last_logged: dict[str, int] = {}
        folder = Path(self._run.dir).parent
        self.location = str(folder) if self._run.offline else self._run.url
        if self._run.offline:
            self._read_earlier_launches(folder.parent.glob(f"offline-run-*/run-{run_id}.wandb"))

    def _read_earlier_launches(self, files: Iterable[Path]) -> None:
        # The module's contents depend on protobuf's version, so they are unknown until it runs.
        parse = importlib.import_module("wandb.proto.wandb_internal_pb2").Record.FromString
        for file in sorted(files):
            for record in map(parse, _offline_records(file.read_bytes())):
                row = {i.key or i.nested_key[0]: i.value_json for i in record.history.item}
                if "iteration" in row:
                    self._last_logged.update(dict.fromkeys(row, int(row["iteration"])))
                    self._next_step = max(self._next_step, record.history.step.num + 1)

    def last_logged(self, name: str) -> int:
        """Return the last iteration of `name` that the tracker had when this process started."""
        return self._last_logged.get(name, self._complete_until)

    def log(self, rows: Rows) -> None:
        for iteration, values in rows.items():
            row = {k: self._image(v) if _is_image(v) else v for k, v in values.items()}
            step = max(iteration, self._next_step)  # W&B drops a row whose step is not new
            self._run.log(row | {"iteration": iteration}, step=step, commit=True)
            self._next_step = step + 1

    def finish(self, exit_code: int) -> None:
        self._run.finish(exit_code=exit_code)


def _offline_records(log: bytes) -> Iterator[bytes]:
    """Yield the complete records of a `.wandb` file, a LevelDB log that has no public reader."""
    block, header = 32768, struct.Struct("<4xHB")
    position, record = 7, b""  # after the file's own header
    while position + header.size <= len(log):
        if block - position % block < header.size:
            position += block - position % block
            continue
        length, kind = header.unpack_from(log, position)
        position += header.size + length
        record += log[position - length : position]
        if kind in (1, 4) and position <= len(log):  # a whole record, or the last part of one
            yield record
            record = b""


class MLflow:
    """One MLflow run. The store chooses its id, so it is found again by a tag."""

    def __init__(
        self,
        run_id: str,
        config: dict[str, Any],
        tracking_uri: str | None,
        experiment: str,
        name: str,
        tags: dict[str, str],
    ) -> None:
        import mlflow

        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient(tracking_uri)
        known = client.get_experiment_by_name(experiment)
        parent = known.experiment_id if known else client.create_experiment(experiment)
        found = client.search_runs([parent], f"tags.hookline_run_id = '{run_id}'")
        tags = tags | {"hookline_run_id": run_id}
        run = found[0] if found else client.create_run(parent, tags=tags, run_name=name)
        self._id, self._earlier_metrics = run.info.run_id, run.data.metrics
        client.update_run(self._id, status="RUNNING")
        self._log_config(config, run.data.params)
        self.location = f"run {self._id} of the MLflow experiment {experiment}"

    def _log_config(self, config: dict[str, Any], logged: dict[str, str]) -> None:
        """Log the config as parameters. Those are immutable, so an edited value becomes a tag."""
        values = {mlflow_name(key): str(value)[:6000] for key, value in _dotted(config)}
        new = [self._entities.Param(k, v) for k, v in values.items() if k not in logged]
        edited = {key: value for key, value in values.items() if logged.get(key, value) != value}
        tags = [self._entities.RunTag(f"edited.{key}", value) for key, value in edited.items()]
        self._client.log_batch(self._id, params=new, tags=tags, synchronous=True)

    def last_logged(self, name: str) -> int:
        """Return the last iteration of `name` that the tracker had when this process started."""
        if mlflow_name(name) not in self._earlier_metrics:
            return -1
        return max(m.step for m in self._client.get_metric_history(self._id, mlflow_name(name)))

    def log(self, rows: Rows) -> None:
        metrics, now = [], round(time.time() * 1000)
        for step, values in rows.items():
            for name, value in values.items():
                if _is_image(value):
                    file = f"images/{mlflow_name(name)}/{step:07d}.png"
                    self._client.log_image(self._id, value, artifact_file=file)
                else:
                    metrics.append(self._entities.Metric(mlflow_name(name), value, now, step))
        self._client.log_batch(self._id, metrics, synchronous=True)  # it splits long batches

    def finish(self, exit_code: int) -> None:
        status = "KILLED" if exit_code > 128 else "FAILED" if exit_code else "FINISHED"
        self._client.set_terminated(self._id, status)


def mlflow_name(name: str) -> str:
    """Make `name` valid for MLflow. A changed name gets a checksum, which keeps it distinct."""
    legal = re.sub(r"[^/\w.\- :]", "_", name)[:240]
    if legal != posixpath.normpath(legal) or legal.startswith(("/", ".")):
        legal = re.sub(r"[/.]", "_", legal)
    return name if legal == name != "" else f"{legal}_{zlib.crc32(ascii(name).encode()) % 10**4:04}"


def _dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _is_image(value: object) -> bool:
    return hasattr(value, "shape")


def _rows_in(metrics_json: str) -> Rows:
    rows: Rows = {}
    for line in metrics_json.splitlines():
        with suppress(ValueError, KeyError):  # the last line may be half written
            values = json.loads(line)
            rows.setdefault(values.pop("iteration"), {}).update(values)
    return dict(sorted(rows.items()))


def _serve(messages: Iterator[tuple[str, Any]]) -> None:
    kind, arguments = next(messages)
    tracker = {"wandb": Wandb, "mlflow": MLflow}[kind](**arguments)
    print(f"\n{LOCATION_PREFIX}{tracker.location}", flush=True)
    last_logged = functools.cache(tracker.last_logged)
    sent: dict[str, int] = {}
    for kind, content in messages:
        if kind == "finish":
            tracker.finish(exit_code=content)
            return
        new: Rows = {}
        for iteration, values in (_rows_in(content) if kind == "history" else content).items():
            for name, value in values.items():
                if iteration > sent.get(name, last_logged(name)):
                    new.setdefault(iteration, {})[name] = value
                    sent[name] = iteration
        tracker.log(new)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _main(parent: int) -> None:
    # A scheduler or a terminal signals every process of a job, before the last metrics come.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    try:
        _serve(iter(lambda: pickle.load(sys.stdin.buffer), None))
    except Exception as error:
        traceback.print_exc()
        print(" ".join(f"{type(error).__name__}: {error}".split()), file=sys.stderr, flush=True)
        os._exit(1)  # at a normal exit, W&B would mark the run as finished


if __name__ == "__main__":
    _main(int(sys.argv[1]))
