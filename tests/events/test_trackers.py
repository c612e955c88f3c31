"""The real clients, with W&B offline and MLflow on a local store."""

import json
import logging
import math
import os
import random
import signal
import socket
import sqlite3
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from engine.events import EventStorage, JSONWriter, MLflowWriter, WandbWriter
from engine.events.trackers import client, client_process
from engine.utils import InputError
from tests.runs import PYTHONPATH, fault

ODD_NAME = "bbox/AP@50 (café)"


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        patch.setenv("PYTHONPATH", PYTHONPATH)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))  # MLflow puts artifacts there
        pytest.importorskip("wandb")
        pytest.importorskip("mlflow")
        yield


@pytest.fixture
def warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    client_process.logger.addHandler(handler)
    yield messages
    client_process.logger.removeHandler(handler)


def wandb_runs(folder):
    """Each offline run's points by metric, over all of its launches, as `wandb sync` joins them."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs, steps = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for file in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        run_id = file.stem.removeprefix("run-")
        for record in map(Record.FromString, client._offline_records(file.read_bytes())):
            items = record.history.item
            row = {item.key or "/".join(item.nested_key): item.value_json for item in items}
            if row:
                steps[run_id].append(record.history.step.num)
                iteration = int(row.pop("iteration"))
                for name in [name for name in row if not name.startswith("_")]:
                    runs[run_id][name].append((iteration, json.loads(row[name])))
    assert all(each == sorted(set(each)) for each in steps.values()), "W&B would drop rows"
    return runs


def mlflow_runs(uri):
    """Each run with its points by metric, oldest run first."""
    from mlflow import MlflowClient

    store = MlflowClient(uri)
    experiment = store.get_experiment_by_name("hookline").experiment_id

    def points(run, name):
        return sorted((m.step, m.value) for m in store.get_metric_history(run.info.run_id, name))

    runs = store.search_runs([experiment], order_by=["start_time"])
    return [(run, {name: points(run, name) for name in run.data.metrics}) for run in runs]


def logged(folder):
    points = defaultdict(list)
    for record in map(json.loads, (folder / "metrics.json").read_text().splitlines()):
        iteration = record.pop("iteration")
        for name, value in record.items():
            points[name].append((iteration, value))
    return points


def write(writers, iterations, **extra):
    with EventStorage() as storage:
        for storage.iter in iterations:
            storage.put_scalars(loss=storage.iter / 7, **extra, smoothing_hint=False)
            for writer in writers:
                writer.write()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def clients():
    return [child for child in psutil.Process().children() if client.__file__ in command(child)]


def command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture(scope="module")
def three_launches(tmp_path_factory):
    """A run that crashes and is resumed from an earlier point; then a new run in its folder."""
    folder = tmp_path_factory.mktemp("run")
    uri = f"sqlite:///{folder}/mlflow.db"
    json_file = folder / "metrics.json"

    def trackers(rate):
        cfg = {"SOLVER": {"BASE_LR": rate}}
        return [WandbWriter(folder, cfg, timeout=300), MLflowWriter(folder, cfg, uri, timeout=300)]

    def close(writers):
        for writer in writers:
            writer.close()

    first = [JSONWriter(json_file), *trackers(0.1)]
    write(first, range(0, 3000, 10))  # long enough to span several of a W&B file's blocks
    try:
        raise RuntimeError("a crash")
    except RuntimeError:
        close(first)
    crashed = mlflow_runs(uri)[0][0].info.status

    second = [JSONWriter(json_file), *trackers(0.2)]
    for writer in second:
        writer.rewind(2900)
    write(second, range(2900, 3100, 10), late=1.0)
    close(second)
    expected = logged(folder)

    third = trackers(0.3)
    with EventStorage() as storage:
        storage.put_scalars(**{ODD_NAME: 1.0, ODD_NAME.replace("@", "#"): 2.0, "nan": math.nan})
        storage.put_image("sample", torch.rand(3, 4, 6))
        for writer in third * 2:
            writer.write()
    close(third)
    return SimpleNamespace(folder=folder, uri=uri, crashed=crashed, expected=expected)


@pytest.mark.slow
def test_wandb_holds_one_continuous_run_after_a_resume(three_launches):
    resumed, _ = wandb_runs(three_launches.folder).values()
    assert resumed == three_launches.expected


def test_mlflow_holds_one_continuous_run_after_a_resume(three_launches):
    (run, points), _ = mlflow_runs(three_launches.uri)
    assert points == three_launches.expected
    assert (three_launches.crashed, run.info.status) == ("FAILED", "FINISHED")
    assert run.data.params == {"SOLVER.BASE_LR": "0.1"}
    assert run.data.tags["edited.SOLVER.BASE_LR"] == "0.2"


def test_a_new_run_in_the_same_folder_is_a_new_run_in_both_trackers(three_launches):
    run_id = json.loads((three_launches.folder / "trackers.json").read_text())["wandb"]
    in_wandb = wandb_runs(three_launches.folder)[run_id]
    _, (run, in_mlflow) = mlflow_runs(three_launches.uri)
    assert "loss" not in in_wandb.keys() | in_mlflow.keys()
    assert run.data.params == {"SOLVER.BASE_LR": "0.3"}


def test_odd_names_nan_and_images_arrive(three_launches):
    from mlflow import MlflowClient

    _, in_wandb = wandb_runs(three_launches.folder).values()
    assert in_wandb[ODD_NAME] == [(0, 1.0)]
    assert (in_wandb["sample/height"], in_wandb["sample/width"]) == ([(0, 4)], [(0, 6)])
    _, (run, _) = mlflow_runs(three_launches.uri)
    metrics = dict(run.data.metrics)
    assert math.isnan(metrics.pop("nan"))
    assert sorted(metrics.values()) == [1.0, 2.0]
    (image,) = MlflowClient(three_launches.uri).list_artifacts(run.info.run_id, "images/sample")
    assert image.path == "images/sample/0000000.png"


@pytest.mark.slow
def test_a_job_killed_past_its_checkpoint_and_resumed_is_one_run_in_both_trackers(run):
    database = run.folder.with_name("mlflow.db")
    trackers = [
        {"NAME": "WandbWriter", "settings": {"x_transaction_log_flush_interval": 0.05}},
        {"NAME": "MLflowWriter", "tracking_uri": f"sqlite:///{database}"},
    ]
    words = ("WRITERS", json.dumps(trackers), "TEST.EVAL_PERIOD", 20)

    def both_hold_iteration_14():
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as db,
        ):
            steps = db.execute("select step from metrics").fetchall()
            return (14,) in steps and any(
                len(r["lr"]) == 3 for r in wandb_runs(run.folder).values()
            )

    with run.start(*words, *fault("hang", 17)) as job:  # the last checkpoint is that of 9
        job.wait_until(both_hold_iteration_14)
        job.kill()
        job.finish(expect=-signal.SIGKILL)
    run.train("--resume", *words)

    (in_wandb,) = wandb_runs(run.folder).values()
    ((record, in_mlflow),) = mlflow_runs(f"sqlite:///{database}")
    assert (record.info.status, record.data.params["SOLVER.MAX_ITER"]) == ("FINISHED", "40")
    for name in ("total_loss", "lr", "fit/error"):
        assert in_wandb[name] == in_mlflow[name] == logged(run.folder)[name]
    assert run.output.count("The metrics go to") == 2


@pytest.mark.parametrize("seed", range(3))
def test_any_name_becomes_a_distinct_one_that_mlflow_accepts(seed):
    from mlflow.utils.validation import _validate_metric_name

    rng = random.Random(seed)
    names = {"".join(rng.choices("ab/. <é", k=rng.choice([1, 2, 5, 300]))) for _ in range(200)}
    for name in names:
        _validate_metric_name(client.mlflow_name(name))
    assert len(set(map(client.mlflow_name, names))) == len(names)
    assert client.mlflow_name("bbox/AP-traffic light") == "bbox/AP-traffic light"


def test_a_failing_tracker_is_reported_and_catches_up_once_it_works(
    tmp_path, monkeypatch, warnings
):
    monkeypatch.setattr(client_process, "FIRST_RETRY_SECONDS", 1000)
    monkeypatch.setenv("WANDB_CONFIG_PATHS", str(tmp_path / "missing.yaml"))
    writers = [JSONWriter(tmp_path / "metrics.json"), WandbWriter(tmp_path, None, timeout=300)]
    write(writers, range(5))
    wait_for(lambda: warnings)
    write(writers, range(5, 10))
    monkeypatch.delenv("WANDB_CONFIG_PATHS")
    writers[1].close()

    (warning,) = warnings
    assert "WandbWriter failed" in warning
    assert "missing.yaml" in warning
    assert list(wandb_runs(tmp_path).values()) == [logged(tmp_path)]


def test_a_server_that_never_answers_holds_up_neither_writes_nor_the_end(tmp_path, warnings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
        writer = MLflowWriter(tmp_path, None, tracking_uri=uri, timeout=0.2)
        write([writer], range(1))
        server.settimeout(120)
        with server.accept()[0]:
            # Far more than a pipe holds.
            write([writer], range(1, 300), **{f"metric_{i}": 0.0 for i in range(100)})
            assert len(clients()) == 1
            writer.close()
    assert ["did not finish within 0.2 s" in warning for warning in warnings] == [True]
    wait_for(lambda: not clients())


def test_bad_arguments_are_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="sets resume itself"):
        WandbWriter(tmp_path, None, resume="must")
    with pytest.raises(InputError, match="timeout is '1m'"):
        MLflowWriter(tmp_path, None, timeout="1m")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=r"hookline\[mlflow\]"):
        MLflowWriter(tmp_path, None)


@pytest.mark.slow
def test_a_tracker_gets_no_secret_and_works_without_its_file(tmp_path):
    (tmp_path / "trackers.json").mkdir()
    writer = WandbWriter(tmp_path, {"WEIGHTS": "https://host/w.pth?sig=SECRET"})
    write([writer], range(3))
    writer.close()
    (points,) = wandb_runs(tmp_path).values()
    assert [iteration for iteration, _ in points["loss"]] == [0, 1, 2]
    sent = b"".join(file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"w.pth?REDACTED" in sent and b"SECRET" not in sent
