"""The tests mirror the source tree, and no test file imports another."""

import ast
import re

import pytest

from tests.runs import ROOT

TESTS = ROOT / "tests"
TEST_FILES = sorted(TESTS.rglob("test_*.py"))
# These test all of the package at once: on CUDA, as whole jobs, and against its releases.
ACROSS_THE_PACKAGE = {"cuda", "jobs", "release"}


def imported_test_modules(source):
    """Returns the test modules that `source` imports, or names in a string as a config would."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = ["tests"] if node.level else []
            names += [".".join(filter(None, [*package, node.module, a.name])) for a in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    return [found for name in names for found in re.findall(r"\btests(?:\.\w+)*?\.test_\w+", name)]


def test_no_test_file_is_imported():
    files = [path for path in TESTS.rglob("*.py") if not path.samefile(__file__)]
    imports = {path: imported_test_modules(path.read_text(encoding="utf-8")) for path in files}
    offenders = {str(path.relative_to(ROOT)): names for path, names in imports.items() if names}
    assert not offenders, "Move what they share into a module such as tests/trainers.py."


@pytest.mark.parametrize(
    "source",
    [
        "import tests.data.test_stream",
        "from tests.data import test_stream",
        "def f():\n    from tests.data.test_stream import Samples",
        "from .data.test_stream import Samples",
        "IMPORTS = ['tests.data.test_stream']",
    ],
)
def test_each_form_of_import_is_found(source):
    assert imported_test_modules(source) == ["tests.data.test_stream"]


def test_each_folder_of_tests_is_named_for_a_folder_of_source():
    folders = {path.parent.relative_to(TESTS).as_posix() for path in TEST_FILES}
    unmatched = [
        folder
        for folder in sorted(folders - ACROSS_THE_PACKAGE)
        if not any(any((root / folder).glob("*.py")) for root in (ROOT / "engine", ROOT))
    ]
    assert not unmatched
