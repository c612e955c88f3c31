import ast
import importlib

import pytest

from tests.runs import ROOT


@pytest.mark.parametrize("package", ["tasks", "compat"])
def test_only_public_names_are_imported_from_the_rest_of_the_engine(package):
    imported = {
        (node.module, alias.name)
        for path in (ROOT / "engine" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("engine")
        for alias in node.names
    }
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert ("engine.utils", "InputError") in imported
    for module, name in imported:
        assert f"`{module}`" in reference
        assert name in importlib.import_module(module).__all__
