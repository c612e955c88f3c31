import json
import subprocess
import sys
from pathlib import Path

import pytest

from engine.config import import_user_modules
from engine.utils import InputError

ROOT = Path(__file__).resolve().parents[2]
COUNTS_RUNS = "with open('runs.txt', 'a') as file: print(__name__, file=file)\n"


def runs():
    return Path("runs.txt").read_text().split()


def test_file_runs_once_by_any_name_and_finds_its_siblings(write):
    write("project/my_sibling.py", COUNTS_RUNS)
    path = write("project/my_net.py", "import my_sibling\n" + COUNTS_RUNS)
    import_user_modules([path, "project/my_net.py", "project\\my_sibling.py", "my_net"])
    import_user_modules(["project.my_net"])
    assert runs() == ["my_sibling", "my_net"]


def test_module_in_the_working_directory(write):
    write("my_local.py", COUNTS_RUNS)
    import_user_modules(["my_local", "my_local.py"])
    assert runs() == ["my_local"]


def test_file_in_a_package_keeps_its_relative_imports(write):
    write("src/my_package/__init__.py", "")
    write("src/my_package/parts.py", COUNTS_RUNS)
    write("src/my_package/net.py", "from . import parts\n" + COUNTS_RUNS)
    import_user_modules(["src/my_package/net.py", "src/my_package"])
    assert runs() == ["my_package.parts", "my_package.net"]


def test_names_that_are_taken_shadow_nothing(write):
    names = ["a/json.py", "a/my_net.py", "b/my_net.py", "a/this.py", "a/v1.2 net.py"]
    import_user_modules([write(name, COUNTS_RUNS) for name in names] * 2)
    assert len(set(runs())) == len(runs()) == 5
    assert sys.modules["json"] is json
    assert "this" not in runs()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_nett.py", r"no such \.py file\. Did you mean my_net\.py"),
        ("my_nett", "neither installed.*Did you mean my_net"),
        ("absent.deeper", "neither installed"),
        ("json.absent", "neither installed"),
        (".my_net", "neither installed"),
    ],
)
def test_missing_module_is_bad_input(write, name, message):
    write("my_net.py", "")
    with pytest.raises(InputError, match=message):
        import_user_modules([name])


@pytest.mark.parametrize("name", ["my_broken.py", "my_broken"])
def test_users_own_error_keeps_its_traceback(write, name):
    path = write("my_broken.py", "import a_library_that_is_absent")
    with pytest.raises(ModuleNotFoundError, match="a_library_that_is_absent") as caught:
        import_user_modules([name])
    assert caught.traceback[-1].path == path


@pytest.mark.slow
def test_script_runs_once_and_a_spawned_worker_unpickles_an_aliased_class(write, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write("project/json.py", "class Sample:\n    answer = 42")
    write(
        "my_script.py",
        COUNTS_RUNS
        + """
import multiprocessing, sys
from engine.config import import_user_modules

def answer(sample):
    return sample.answer

if __name__ == "__main__":
    import_user_modules(["my_script.py", "my_script", "project/json.py"])
    module = next(module for name, module in sys.modules.items() if name.startswith("json_"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(answer, [module.Sample()]).get(120))
""",
    )
    done = subprocess.run([sys.executable, "my_script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["42"], done.stderr
    assert runs() == ["__main__", "__mp_main__"]
