"""Running cells, or a whole notebook, in a real Jupyter kernel."""

import os
from contextlib import contextmanager
from typing import NamedTuple

import nbformat
import psutil
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from tests.runs import PYTHONPATH


class Cell(NamedTuple):
    """What a cell showed. `error` is like `"SystemExit: 1"`, and `value` is its last line's."""

    stdout: str
    stderr: str
    value: str
    error: str


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, source, error=""):
        """Run a cell. `error` is the start of the exception that it must end with, if any."""
        cell = nbformat.v4.new_code_cell(source)
        self._client.nb.cells.append(cell)
        self._client.execute_cell(cell, len(self._client.nb.cells) - 1)
        outputs = cell.outputs
        shown = Cell(
            "".join(each.text for each in outputs if each.get("name") == "stdout"),
            "".join(each.text for each in outputs if each.get("name") == "stderr"),
            "".join(each.data["text/plain"] for each in outputs if "execution_count" in each),
            "".join(f"{each.ename}: {each.evalue}" for each in outputs if "ename" in each),
        )
        assert shown.error.startswith(error) and bool(shown.error) == bool(error), outputs
        return shown

    def run_notebook(self, path):
        """Run the code cells of an .ipynb file, and return what each showed."""
        cells = nbformat.read(path, as_version=4).cells
        return [self.run(cell.source) for cell in cells if cell.cell_type == "code"]

    def interrupt(self):
        """Do what the stop button does. Call it from another thread than `run`."""
        run_sync(self._client.km.interrupt_kernel)()

    def ranks(self):
        """The processes that the kernel's fork server has started, and theirs."""
        children = psutil.Process(self._client.km.provisioner.pid).children()
        return [rank for child in children for rank in child.children(recursive=True)]


@contextmanager
def kernel_in(folder):
    """Yield a new `Kernel` whose working directory is `folder`."""
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=300, allow_errors=True)
    client.kernel_name = "python3"
    settings = os.path.join(folder, ".ipython")
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "IPYTHONDIR": settings}
    environment.pop("PYTEST_CURRENT_TEST", None)  # with it, ipykernel captures less than usual
    with client.setup_kernel(cwd=str(folder), env=environment):
        yield Kernel(client)
