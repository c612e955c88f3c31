"""The run folders that a release wrote resume, evaluate and open in the report.

The expected values are the release's own. project.py explains why they hold on any machine.
"""

import shutil

import pytest
import yaml

from engine.report import write_report
from tests.release.checkout import RELEASES, stored
from tests.release.outcome import read_launches, read_outcome
from tests.release.record import SIGNAL_AT, STRATEGIES

pytestmark = [
    pytest.mark.parametrize("kind", STRATEGIES),
    pytest.mark.parametrize("version", RELEASES),
]


@pytest.fixture
def stopped(run, version, kind):
    """A `Run` in a copy of the stored folder."""
    shutil.copytree(stored(version) / kind, run.folder)
    return run


@pytest.fixture
def expected(version, kind):
    return yaml.safe_load((stored(version) / f"{kind}_expected.yaml").read_text())


def test_it_resumes_to_the_bits_of_the_releases_unbroken_run(stopped, expected):
    stopped.train("--config-file", stopped.folder / "config.yaml", "--resume", ranks=2)

    assert read_launches(stopped.folder) == [0, SIGNAL_AT + 2]
    outcome, unbroken = read_outcome(stopped.folder), expected["unbroken"]
    assert outcome["weights"] == unbroken["weights"]
    assert outcome["results"] == unbroken["results"]
    assert outcome["checkpoints"] == unbroken["checkpoints"]
    for name, curve in unbroken["curves"].items():
        # The logged loss is a sum of fractions, so its last bits depend on the processor.
        tolerance = 1e-5 if name == "total_loss" else 0
        logged = {iteration: outcome["curves"][name].get(iteration) for iteration in curve}
        assert logged == pytest.approx(curve, rel=tolerance, abs=0), name


def test_eval_only_gives_the_releases_score(stopped, expected):
    assert stopped.results() != expected["eval_only"]
    config = stopped.folder / "config.yaml"
    stopped.train("--config-file", config, "--eval-only", "--resume", ranks=2)
    assert stopped.results() == expected["eval_only"]


def test_the_report_reads_all_of_it(stopped, tmp_path):
    notes = write_report([str(stopped.folder)], str(tmp_path / "report.html"))
    assert notes == []
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("total_loss", "fit/error", "ScaleAndShift"))
