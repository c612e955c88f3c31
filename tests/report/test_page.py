import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from engine.report import write_report

TOOL = Path(__file__).parents[2] / "tools" / "report.py"
MARKUP = ["<script>", "</script><img src=x onerror=alert(1)>", "<!--", "{{ 1 + 1 }} &amp; $x$"]
RUN_NAME = "<b>ours&amp;"
DETECTRON2_METRICS = (
    '{"iteration": 19, "total_loss": 3.0, "lr": 0.01, "time": 0.3}\r\n'
    '{"iteration": 39, "total_loss": 2.5, "lr": 0.02, "time": 0.3}\r\n'
    '{"iteration": 59, "total_loss": NaN, "lr": 0.02, "time": 0.3}\r\n'
    '{"iteration": 39, "total_loss": 2.0, "lr": 0.02, "time": 0.3, "bbox/AP": 9}\r\n'
    '{"iteration": 59, "total_loss": 1.0, "lr": 0.02, "time": 0.3}\r\n'
    '{"iteration": 60, "bbox/AP": 12.5, "bbox/AP-traffic light": NaN, "seconds": 7}\r\n'
    '{"iteration": 79, "total_l'
)


@pytest.fixture(scope="module")
def report(make_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    step = {"total_loss": 1.5, "memory/rss_mb": 300, **dict.fromkeys(MARKUP, 1)}
    runs = [
        make_run(folder / "theirs", metrics=DETECTRON2_METRICS, config="LR: 0.02\nSEED: 1"),
        make_run(
            folder / RUN_NAME,
            metrics=[{"iteration": i, **step} for i in range(2000)],
            launches=[{"iteration": 0, "resumed": False}, {"iteration": 700, "resumed": True}],
            results='{"test": {"bbox": {"AP": 30.0, "<script>": 1, "AP-<b>": 2}}}',
            config="LR: <script>\nSEED: 1",
        ),
    ]
    command = [sys.executable, TOOL, *runs, "--output", folder / "report.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return folder / "report.html", done.stderr


@pytest.fixture(scope="module")
def page(browser, report):
    browser.open(report[0], height=2500)
    return browser


def traces(page):
    """The traces of the first chart."""
    return page.evaluate("document.querySelector('.plot').data")


@pytest.mark.slow
def test_the_page_draws_every_chart_with_no_request_and_no_console_error(page, report):
    assert len(page.texts(".plot .cartesianlayer")) == len(page.texts("figure")) == 9
    assert page.requests() == [report[0].as_uri()]
    assert page.complaints() == []


def test_names_from_a_run_stay_text(page):
    assert set(MARKUP) <= set(page.texts("figcaption"))
    assert RUN_NAME in page.texts("header label")
    assert "bbox/<script>" in page.texts("#results th")
    assert page.texts("#config tbody :is(th, td)") == ["LR", "0.02", "<script>"]
    page.evaluate("Plotly.Fx.hover(document.querySelector('.plot'), {xval: 1999})")
    assert any(RUN_NAME in text for text in page.texts(".hoverlayer text"))
    assert page.texts("img, b") == []


def test_metrics_are_sorted_into_sections(page):
    sections = ["Losses", "Evaluation", "Learning rate", "Throughput", "Memory", "Other"]
    assert page.texts(".curves h2") == sections
    assert page.texts("#results tbody tr:first-child > *") == ["bbox/<script>", "\u2013", "1"]
    assert page.texts("#results tbody tr:nth-child(2) > *") == ["bbox/AP", "12.5", "30"]


def test_per_class_scores_and_single_values_are_in_tables_and_have_no_chart(page):
    assert page.texts("#classes thead th") == ["bbox/APtheirs", f"bbox/AP{RUN_NAME}"]
    rows = ["traffic light", "NaN", "\u2013", "<b>", "\u2013", "2"]
    assert page.texts("#classes tbody :is(th, td)") == rows
    assert page.texts("#once tbody :is(th, td)") == ["seconds", "7", "\u2013"]
    assert {"bbox/AP-traffic light", "seconds"}.isdisjoint(page.texts("figcaption"))


def test_restarts_and_non_finite_values_are_marked(page):
    abandoned, kept, *rest = traces(page)
    assert (abandoned["x"], abandoned["y"]) == ([39, 59], [2.5, None])
    assert (kept["x"], kept["y"]) == ([19, 39, 59], [3.0, 2.0, 1.0])
    marks = [(trace["meta"], trace["x"][0]) for trace in rest if "meta" in trace]
    assert marks == [("restarts", 39), ("non-finite", 59), ("restarts", 700)]


def test_the_cut_line_is_reported_in_the_page_and_on_the_console(page, report):
    (note,) = page.texts("#notes li")
    assert note.startswith("theirs: metrics.json: skipped line 7. ")
    assert report[1] == f"note: {note}\n"


def test_the_controls_hide_runs_switch_the_scale_and_filter(page):
    def toggle():
        page.evaluate("document.querySelectorAll('.run')[1].click()")
        page.evaluate("document.getElementById('log').click()")
        page.settle()

    def search(text):
        page.evaluate(f"filterBox.value = '{text}'; filterBox.dispatchEvent(new Event('input'))")

    toggle()
    search("BBOX")
    assert {trace["name"] for trace in traces(page)} == {"theirs"}
    assert page.evaluate("document.querySelector('.plot').layout.yaxis.type") == "log"
    assert page.texts("figure:not([hidden]) figcaption") == ["bbox/AP"]
    search("")
    toggle()
    assert page.complaints() == []


@pytest.mark.parametrize(
    ("lines", "metrics"), [(700, 400), pytest.param(1_000_000, 12, marks=pytest.mark.slow)]
)
def test_a_large_log_gives_a_page_under_10_mb_that_keeps_its_one_spike(tmp_path, lines, metrics):
    rng = random.Random(0)
    with open(tmp_path / "metrics.json", "w") as file:
        for line in range(lines):
            record = {f"metric_{k}": rng.gauss(0, 1e-5) for k in range(metrics)}
            spike = {"metric_0": 987654.0} if line == lines // 3 else {}
            print(json.dumps({"iteration": 10**6 + line * 20, **record, **spike}), file=file)
    assert write_report([tmp_path], tmp_path / "report.html") == []
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    assert "987654.0" in (tmp_path / "report.html").read_text()
