import json

import pytest

from engine.utils.explaining import EXPLAIN_VARIABLE


def _files_in(folder):
    """The lock of an earlier job in this process may go."""
    paths = [path for path in folder.rglob("*") if path.name != ".lock"]
    return {path: (path.stat().st_mtime_ns, path.is_dir() or path.read_bytes()) for path in paths}


@pytest.fixture(autouse=True)
def _no_request_is_left(monkeypatch):
    monkeypatch.setenv(EXPLAIN_VARIABLE, "")


@pytest.fixture
def explain(run):
    """`explain(n, *words)`: the content of explain_n.json, which must be the only change."""

    def explain(iteration, *words, expect=0, **options):
        before = _files_in(run.folder)
        run.train(*words, "--explain", iteration, expect=expect, **options)
        after, path = _files_in(run.folder), run.folder / f"explain_{iteration}.json"
        if expect:
            assert after == before
            return run.output
        assert after == before | {path: after[path]}
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    return explain
