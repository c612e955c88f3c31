import json
import math
import random

import numpy as np
import pytest

from engine.report.charts import downsample
from engine.report.history import read_history

CLEAN = (
    '{"iteration": 19, "total_loss": 2.5}\n'
    '{"iteration": 39, "total_loss": 1.5, "bbox/AP-caf\\u00e9 table": 7}\n'
)
CLEAN_POINTS = {"total_loss": [(19, 2.5), (39, 1.5)], "bbox/AP-café table": [(39, 7)]}


@pytest.fixture
def read(tmp_path):
    def read(content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / "metrics.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_history(str(path))

    return read


def points(history):
    return {
        name: list(zip(s.iterations[~s.abandoned], s.values[~s.abandoned], strict=True))
        for name, s in history.series.items()
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n  \n"),
        CLEAN.strip(),
        CLEAN.replace("19", "19.0"),
        CLEAN.replace("2.5", '"2.5"'),
        CLEAN.replace("\\u00e9", "é").encode("utf-8-sig"),
        CLEAN.replace("\\u00e9", "é").encode("utf-16"),
        CLEAN.replace("2.5", '2.5, "note": "text", "none": null, "list": [1]'),
        CLEAN.replace('"bbox/AP-caf\\u00e9 table": 7', '"bbox": {"AP-café table": 7}'),
    ],
)
def test_a_file_saved_another_way_gives_the_same_points(read, content):
    history = read(content)
    assert points(history) == CLEAN_POINTS
    assert history.damaged_lines == history.rewinds == []


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (CLEAN + '{"iteration": 59, "total_lo', 3),
        (CLEAN.encode() + '{"é'.encode()[:-1], 3),
        (CLEAN.replace("\n", '\n{"iteration": 39, "tot', 1), 2),
        (CLEAN.replace("\n", "\n\0\0\0\0", 1), 2),
        ('{"total_loss": 9}\n' + CLEAN, 1),
        ('{"iteration": NaN, "total_loss": 9}\n' + CLEAN, 1),
        ("[1, 2]\n" + CLEAN, 1),
    ],
)
def test_a_damaged_line_is_named_and_costs_no_other_record(read, content, line):
    history = read(content)
    assert points(history) == CLEAN_POINTS
    assert history.damaged_lines == [line]


def test_bare_nan_and_infinity_are_values(read):
    series = read('{"iteration": 0, "a": NaN}\n{"iteration": 1, "a": -Infinity}').series["a"]
    assert math.isnan(series.values[0])
    assert series.values[1] == -math.inf


def test_an_iteration_on_two_lines_is_a_restart_only_if_a_metric_repeats(read):
    assert read([{"iteration": 9, "a": 1}, {"iteration": 9, "b": 2}]).rewinds == []
    redone = read([{"iteration": 9, "a": 1}, {"iteration": 9, "a": 2}])
    assert redone.rewinds == [9]
    assert points(redone) == {"a": [(9, 2)]}


@pytest.mark.parametrize("seed", range(20))
def test_restarts_leave_what_a_log_that_is_trimmed_at_each_would_hold(read, seed):
    rng = random.Random(seed)
    records, trimmed, rewinds, iteration = [], [], [], 0
    for line in range(200):
        iteration += 1
        if records and rng.random() < 0.05:
            iteration = rng.randrange(iteration)
            rewinds.append(iteration)
            trimmed = [record for record in trimmed if record["iteration"] < iteration]
        rare = {"rare": -line} if rng.random() < 0.3 else {}
        records.append({"iteration": iteration, "loss": line, **rare})
        trimmed.append(records[-1])

    history = read(records)
    assert history.rewinds == rewinds
    assert len(history.series["loss"].values) == 200
    for name in ("loss", "rare"):
        assert points(history)[name] == [(r["iteration"], r[name]) for r in trimmed if name in r]


@pytest.mark.parametrize("seed", range(10))
def test_downsampling_keeps_each_stretchs_mean_and_extremes(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(51, 3000))
    values[rng.random(len(values)) < 0.2] = np.nan
    curve = downsample(np.arange(len(values)), values, 50)

    assert len(curve["x"]) == 50
    assert curve["x"][-1] == len(values) - 1
    stretches = np.split(values, np.array(curve["x"][:-1]) + 1)
    for stretch, *drawn in zip(stretches, curve["low"], curve["y"], curve["high"], strict=True):
        known = stretch[np.isfinite(stretch)]
        expected = [known.min(), known.mean(), known.max()] if len(known) else [None] * 3
        assert drawn == pytest.approx(expected, rel=1e-5)


def test_an_evaluation_written_after_newer_losses_is_no_restart(read):
    losses = [{"iteration": at, "total_loss": 1} for at in (39, 59, 79)]
    history = read([*losses[:2], {"iteration": 49, "bbox/AP": 7}, losses[2]])
    assert history.rewinds == []
    assert points(history) == {"total_loss": [(39, 1), (59, 1), (79, 1)], "bbox/AP": [(49, 7)]}
