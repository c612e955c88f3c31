import sys

import pytest

from engine.config import get_cfg, keys


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Work in an empty folder, and forget the keys and modules that a test brings in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    get_cfg()  # defines the tasks' keys, which must not be forgotten
    defined, modules = dict(keys.KEYS), set(sys.modules)
    yield
    keys.KEYS.clear()
    keys.KEYS.update(defined)
    for name in set(sys.modules) - modules:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    """The config that a path, or a file with the given text, makes of the defaults."""

    def load(text=None, *, path=None):
        cfg = get_cfg()
        cfg.merge_from_file(path or write("mine.yaml", text))
        return cfg

    return load
