"""Code that runs again replaces what it registered. Any other second registration is refused."""

import importlib
import sys

import pytest

from engine.config import get_cfg
from engine.config.keys import KEYS
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY
from engine.events import WRITER_REGISTRY
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError
from engine.utils.registrations import shared_tables

IMPORTS = """
from engine.config import define_key
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY
from engine.events import WRITER_REGISTRY
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
"""
REGISTRIES = ["EVALUATOR_REGISTRY", "WRITER_REGISTRY", "HOOK_REGISTRY", "META_ARCH_REGISTRY"]
STATEMENTS = [
    *(f"@{name}.register()\nclass Mine:\n    version = VERSION\n" for name in REGISTRIES),
    "DatasetCatalog.register('mine', lambda: [VERSION])\n",
    "MetadataCatalog.get('mine').set(version=VERSION)\n",
    "define_key('MINE.VALUE', VERSION, '')\n",
]


def source(version, statements=STATEMENTS):
    return IMPORTS + "".join(statements).replace("VERSION", str(version))


def versions():
    registries = EVALUATOR_REGISTRY, WRITER_REGISTRY, HOOK_REGISTRY, META_ARCH_REGISTRY
    return {
        *(registry.get("Mine").version for registry in registries),
        *DatasetCatalog.get("mine"),
        MetadataCatalog.get("mine").version,
        get_cfg().MINE.VALUE,
    }


def run_cell(code):
    exec(code, {"__name__": "__main__"})


@pytest.fixture(autouse=True)
def _tables_as_they_were():
    get_cfg()  # loads the tasks
    saved = [(table.entries(), dict(table.entries())) for table in shared_tables().values()]
    yield
    for entries, before in saved:
        entries.clear()
        entries.update(before)
    assert "MINE.VALUE" not in KEYS


@pytest.fixture
def run_module(tmp_path, monkeypatch):
    """`run_module(code, name)` imports a module with that code, or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(code, name="my_module"):
        (tmp_path / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        importlib.reload(sys.modules[name]) if name in sys.modules else __import__(name)

    yield run
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture(params=["cell", "module"])
def run_code(request, run_module):
    return run_cell if request.param == "cell" else run_module


def test_code_that_runs_again_replaces_its_entries(run_code):
    for version in (1, 1, 2):
        run_code(source(version))
        assert versions() == {version}


def test_a_cell_that_was_compiled_once_may_run_again():
    code = compile(source(1), "<cell>", "exec")
    run_cell(code)
    run_cell(code)
    assert versions() == {1}


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_duplicate_within_one_execution_is_refused(run_code, statement):
    with pytest.raises(InputError, match=r"twice|already"):
        run_code(source(1, [statement]) + source(2, [statement]))


@pytest.mark.parametrize("statement", STATEMENTS)
def test_another_module_may_not_take_the_name(run_code, run_module, statement):
    run_module(source(1), "other_module")
    with pytest.raises(InputError, match=r"twice|already"):
        run_code(source(2, [statement]))
    assert versions() == {1}


def test_a_replaced_data_set_loses_the_metadata_that_came_with_it():
    register = IMPORTS + "DatasetCatalog.register('mine', list)\n"
    before = IMPORTS + "MetadataCatalog.get('mine').before = 1\n"
    run_cell(before + register + "MetadataCatalog.get('mine').removed_since = 1")
    run_cell(IMPORTS + "MetadataCatalog.get('mine').of_another_cell = 1")
    run_cell(before + register)
    assert set(MetadataCatalog.get("mine").as_dict()) == {"name", "before", "of_another_cell"}


def test_an_edited_resolver_takes_the_place_of_the_earlier_one():
    cell = """
def resolve(name):
    DatasetCatalog.register(name, lambda: VERSION)
DatasetCatalog.add_resolver(resolve)
"""
    run_cell(source(1, [cell]))
    run_cell(source(2, [cell]))
    assert DatasetCatalog.get("any name") == 2
