import json

from engine.report import write_report

MARKUP = "</script><img src=x onerror=alert(1)> {{ 1 + 1 }}"
METRICS = [
    {"iteration": i, "total_loss": 1.0, "total_loss_max": 25_000 if i == 5019 else 1.5}
    for i in range(19, 40_000, 20)
]


def marks(browser):
    traces = browser.evaluate("document.querySelector('.plot').data")
    return [trace for trace in traces if trace.get("meta") == "incidents"]


def test_incidents_are_listed_and_marked_as_text(browser, make_run, tmp_path):
    incidents = [
        {"iteration": 5007, "kind": "spike", "action": "skip", "message": MARKUP},
        {"iteration": 300, "kind": MARKUP, "action": "replace", "sample": 7},
        {"kind": "spike"},
        {"iteration": 9, "kind": "x", "action": "y", "message": "https://me:secret@a.invalid/1"},
    ]
    text = "".join(json.dumps(each) + "\r\n" for each in incidents) + '{"iteration": 6000, "ki'
    run = make_run(tmp_path / "run", metrics=METRICS, incidents=text)
    (note,) = write_report([run], tmp_path / "report.html")
    assert "incidents.json: skipped line 3 and 1 more" in note
    assert "secret@" not in (tmp_path / "report.html").read_text()
    browser.open(tmp_path / "report.html")
    rows = ["300", MARKUP, "replace", "sample 7", "5007", "spike", "skip", MARKUP]
    assert browser.texts(".incidents td")[4:] == rows
    assert [trace["x"] for trace in marks(browser)] == [[300], [5007], [9]]
    browser.evaluate("Plotly.Fx.hover(document.querySelector('.plot'), {xval: 300})")
    assert any(MARKUP in text for text in browser.texts(".hoverlayer text"))
    assert browser.texts("img") == browser.complaints() == []
    assert browser.texts("figcaption") == ["total_loss", "total_loss_max"]
    assert "Largest total loss25000" in browser.texts("#overview tr")


def test_thousands_share_rows_and_leave_a_rare_kind_its_own(browser, make_run, tmp_path):
    incidents = [{"iteration": 7 * i, "kind": "spike", "action": "skip"} for i in range(5000)]
    incidents.insert(77, {"iteration": 535, "kind": "rollback", "action": "rollback"})
    run = make_run(tmp_path / "run", metrics=METRICS, incidents=incidents)
    assert write_report([run], tmp_path / "report.html") == []
    browser.open(tmp_path / "report.html")
    rollbacks, spikes = marks(browser)
    assert rollbacks["x"] == [535] and len(spikes["x"]) == 200
    counts = [text.split()[0] for text in browser.texts(".incidents td:last-child") if text]
    assert sum(map(int, counts)) == 5000
    assert "Incidents5,000 spike, 1 rollback" in browser.texts("#overview tr")
