"""Installs the simulated GPUs right after torch is imported. Python runs this file at start-up."""

import importlib.util
import sys
from pathlib import Path


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a caller may only be asking whether torch is there
        import_torch = spec.loader.exec_module

        def exec_module(module):
            import_torch(module)
            sys.path.append(str(Path(__file__).parents[3]))
            importlib.import_module("tests.simulated_cuda").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterTorch())
