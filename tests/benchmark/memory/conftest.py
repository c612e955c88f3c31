import pytest

from engine.config import get_cfg


@pytest.fixture(scope="session")
def config():
    """`config(file, "KEY VALUE ...")`: a bundled config on the CPU, with overrides."""

    def load(file, overrides=""):
        cfg = get_cfg()
        cfg.merge_from_file(file)
        cfg.merge_from_list(["MODEL.DEVICE", "cpu", *overrides.split()])
        return cfg

    return load
