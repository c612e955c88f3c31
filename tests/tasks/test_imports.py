import ast
import importlib

from tests.runs import ROOT


def test_the_tasks_import_only_public_names_from_the_rest_of_the_engine():
    imported = {
        (node.module, alias.name)
        for path in (ROOT / "engine/tasks").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("engine")
        for alias in node.names
    }
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert ("engine.utils", "InputError") in imported
    for module, name in imported:
        assert f"`{module}`" in reference
        assert name in importlib.import_module(module).__all__
