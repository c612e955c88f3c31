import json

import pytest

from engine.report import tables, write_report
from engine.report.charts import build_charts
from engine.report.run_folder import read_runs
from engine.utils import InputError

STEPS = [{"iteration": i, "total_loss": 1.0, "rpn/num_anchors": 9} for i in range(19, 200, 20)]


def test_tags_in_a_config_are_read_as_data_and_never_run(make_run, tmp_path):
    target = tmp_path / "made"
    config = (
        f"call: !!python/object/apply:os.mkdir [{target}]\n"
        "model:\n  _target_: !!python/name:torch.nn.Linear ''\n"
        "  steps: !!python/tuple [1, 2]\n  shape: !Shape {channels: 3}\n  names: {1: one}\n"
    )
    (run,) = read_runs([make_run(tmp_path / "run", config=config)])
    assert not target.exists()
    assert run.config == {
        "call": [str(target)],
        "model._target_": "torch.nn.Linear",
        "model.steps": [1, 2],
        "model.shape.channels": 3,
        "model.names.1": "one",
    }


@pytest.mark.parametrize(
    "files",
    [
        {"config": "a: [1"},
        {"config": "just text"},
        {"config": "a: &a {b: *a}"},
        {"config": b"a: \xff"},
        {"results": '{"test": {"bb'},
        {"results": "[]"},
        {"launches": '{"iteration": "soon"}'},
    ],
)
def test_a_damaged_file_becomes_a_note_and_the_rest_is_read(make_run, tmp_path, files):
    (run,) = read_runs([make_run(tmp_path / "run", metrics=STEPS, **files)])
    (note,) = run.notes
    assert note.startswith(next(iter(files)))
    assert len(run.history.series["total_loss"].values) == len(STEPS)


def test_runs_are_named_by_what_tells_their_paths_apart(make_run, tmp_path):
    folders = [make_run(tmp_path / name, metrics=STEPS) for name in ("a/out", "b/out", "c")]
    runs = read_runs([*folders, f"{folders[2]}/"])
    assert [run.name for run in runs] == ["a/out", "b/out", "c"]


def test_a_metrics_file_stands_for_its_run(make_run, tmp_path):
    folder = make_run(tmp_path / "run", metrics=STEPS, old=STEPS[:3], config="SEED: 1")
    own, renamed = read_runs([folder / "metrics.json", folder / "old.json"])
    assert (own.name, own.config) == ("run", {"SEED": 1})
    assert len(renamed.history.series["total_loss"].values) == 3


def test_without_results_json_the_last_evaluation_is_told_from_the_steps_metrics(
    make_run, tmp_path
):
    records = [*STEPS, {"iteration": 200, "bbox/AP": 31.5, "validation/total_loss": 1.0}]
    records[4] = {**records[4], "bbox/AP": 20.0}
    two_sets = '{"a": {"bbox": {"AP": 1}}, "b": {"bbox": {"AP": NaN}}}'
    runs = read_runs(
        [
            make_run(tmp_path / "foreign", metrics=records),
            make_run(tmp_path / "one", results='{"a": {"bbox": {"AP": 40.25}}}'),
            make_run(tmp_path / "two", results=two_sets),
        ]
    )
    none = tables.MISSING
    assert tables.results_table(runs) == {
        "bbox/AP": ["31.5", "40.25", none],
        "a/bbox/AP": [none, none, "1"],
        "b/bbox/AP": [none, none, "NaN"],
    }


def test_per_class_scores_are_recognized_by_their_mean(make_run, tmp_path):
    scores = {
        "bbox": {"AP": 1, "AP-t-shirt/top": 2, "AP-t": 3, "top-5": 4},
        "sem_seg": {"mIoU": 5, "IoU-t": 6},
    }
    results = json.dumps({"my-data/a.json": scores, "b": {"bbox": {"AP": 7, "AP-t": 8}}})
    runs, none = read_runs([make_run(tmp_path / "run", results=results)]), tables.MISSING
    assert tables.per_class_table(runs) == (
        ["b/bbox/AP", "my-data/a.json/bbox/AP", "my-data/a.json/sem_seg/IoU"],
        {"t-shirt/top": [none, "2", none], "t": ["8", "3", "6"]},
    )
    assert sorted(tables.results_table(runs).values()) == [["1"], ["4"], ["5"], ["7"]]


def test_a_metric_with_one_value_in_each_run_is_in_a_table_and_has_no_chart(make_run, tmp_path):
    last = {"iteration": 200, "bbox/AP": 31.5, "bbox/AP50": 50, "rare": 3}
    results = '{"test": {"bbox": {"AP": 31.5, "AP50": 52}}}'  # AP50 is from a later evaluation
    runs = read_runs(
        [
            make_run(tmp_path / "long", metrics=[*STEPS, last], results=results),
            make_run(tmp_path / "short", metrics=[{**STEPS[0], "rare": 4}]),
        ]
    )
    once = {"bbox/AP50": ["50", tables.MISSING], "rare": ["3", "4"]}
    assert tables.logged_once_table(runs) == once
    charts = [chart["name"] for section in build_charts(runs, ()).values() for chart in section]
    assert sorted(charts) == ["rpn/num_anchors", "total_loss"]


def test_only_real_differences_between_configs_are_listed(make_run, tmp_path):
    runs = read_runs(
        [
            make_run(tmp_path / "a", config="A: {LR: 0.1, N: 1, X: .nan, S: !!python/tuple [1]}"),
            make_run(tmp_path / "b", config="A: {LR: 0.2, N: 1.0, X: .nan, S: [1]}\nNEW: null"),
            make_run(tmp_path / "c", metrics=STEPS),
        ]
    )
    none = tables.MISSING
    assert tables.config_table(runs) == {"A.LR": ["0.1", "0.2", none], "NEW": [none, "None", none]}


@pytest.mark.parametrize(
    ("run", "output", "message"),
    [
        ("nowhere", "r.html", "There is no folder .*nowhere"),
        (".", "r.html", "Name the runs inside it: .*run$"),
        ("run/config.yaml", "r.html", "is not a run"),
        ("run", "run", "is not a file"),
        ("run", "run/metrics.json", "named like a run's own file"),
        ("run", "run/metrics.json/r.html", "Cannot write"),
    ],
)
def test_bad_paths_are_refused_and_nothing_is_written(make_run, tmp_path, run, output, message):
    make_run(tmp_path / "run", metrics=STEPS, config="SEED: 1")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(InputError, match=message):
        write_report([tmp_path / run], tmp_path / output)
    assert contents() == before
