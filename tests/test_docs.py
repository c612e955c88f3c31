"""The docs' examples run, their links and paths exist, and docs/api.md lists the public names.

On each page, a block whose first line is a comment with a file's name is written to that file.
The other `python` blocks are run as one script; `py` marks a fragment. A `bash` block is run if
`<!-- tested -->` precedes it.
"""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from tests.runs import PYTHONPATH, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIRST_READ = ("README.md", "fit.md")
BLOCK = re.compile(r"(<!-- tested -->\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    files, python, bash = {}, "", ""
    for tested, language, code in BLOCK.findall(page.read_text()):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            files[name[1]] = code
        elif language == "python":
            python += code
        elif tested:
            bash += code
    return files, python, bash


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in FIRST_READ else pytest.mark.slow)
        for page in PAGES
        if any(examples(page)[1:])
    ],
)
def test_examples_run(page, tmp_path):
    files, python, bash = examples(page)
    for name, code in {**files, "example.py": python}.items():
        (tmp_path / name).write_text(code)
    for folder in ("tools", "configs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", f"python example.py\n{bash}"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "PYTHONPATH": PYTHONPATH, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_in_a_page_exist(page):
    pattern = r"(?<![\w/])(?:benchmarks|configs|engine|tests|tools)/[\w/.]*\w"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_the_code_names_exist():
    folders = [ROOT / name for name in ("benchmarks", "configs", "engine", "tests", "tools")]
    files = [f for folder in folders for f in folder.rglob("*") if f.suffix in (".py", ".yaml")]
    named = {page for f in files for page in re.findall(rb"docs/([\w-]+\.md)", f.read_bytes())}
    assert named
    assert {name.decode() for name in named} <= {page.name for page in PAGES}


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_the_api_page_lists_exactly_the_public_names():
    found = pkgutil.walk_packages(engine.__path__, "engine.")
    names = [each.name for each in found if ".compat." not in each.name]  # those need Detectron2
    modules = [engine, *map(importlib.import_module, names)]
    public = {m.__name__: sorted(m.__all__) for m in modules if getattr(m, "__all__", None)}
    sections = re.split(r"^## `(.*)`$", (ROOT / "docs/api.md").read_text(), flags=re.MULTILINE)
    listed = {
        module: sorted(
            name
            for cell in re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
            for name in re.findall(r"`(\w+)", cell)
        )
        for module, text in zip(sections[1::2], sections[2::2], strict=True)
    }
    assert listed == public
