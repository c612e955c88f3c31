import ast
import importlib

import pytest

from tests.runs import ROOT


def is_package(name):
    return (ROOT / name.replace(".", "/")).is_dir() or name == "engine.comm"


def names_from_the_engine(source):
    """Returns each `(module, name)` that is imported, or is read from an imported module."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    aliases = [(n.module, a) for n in imports for a in n.names if n.module.startswith("engine")]
    found = {(at, alias.name) for at, alias in aliases}
    modules = {a.asname or a.name: f"{at}.{a.name}" for at, a in aliases}
    modules = {name: module for name, module in modules.items() if is_package(module)}
    modules["engine"] = "engine"
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules:
            found.add((modules[node.value.id], node.attr))
    return {(at, name) for at, name in found if not is_package(f"{at}.{name}") and "__" not in name}


@pytest.mark.parametrize("package", ["tasks", "compat"])
def test_only_public_names_are_used_from_the_rest_of_the_engine(package):
    sources = (
        path.read_text(encoding="utf-8") for path in (ROOT / "engine" / package).rglob("*.py")
    )
    used = set().union(*map(names_from_the_engine, sources))
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert {("engine.utils", "InputError"), ("engine.comm", "is_main_process")} <= used
    for module, name in used:
        assert f"`{module}`" in reference
        assert name in importlib.import_module(module).__all__, module
