"""Maps `tools/` and `configs/` into the package. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

MAPPED = {"hookline_tools": "tools", "engine.configs": "configs"}


class BuildPy(build_py):
    """Leaves out tools/compare_peers.py, which needs the `benchmarks/` folder of a clone."""

    def find_package_modules(self, package, package_dir):
        modules = super().find_package_modules(package, package_dir)
        return [module for module in modules if module[:2] != ("hookline_tools", "compare_peers")]


setup(
    packages=[*find_packages(include=["engine", "engine.*"]), *MAPPED],
    package_dir=MAPPED,
    package_data={
        "engine": ["py.typed"],
        "engine.configs": ["**/*.yaml"],
        "engine.report": ["page.*"],
        "engine.tasks.classification": ["digits/*"],
    },
    include_package_data=False,
    cmdclass={"build_py": BuildPy},
)
