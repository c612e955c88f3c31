"""Maps `tools/` and `configs/` into the package. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

MAPPED = {"hookline_tools": "tools", "engine.configs": "configs"}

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
)
