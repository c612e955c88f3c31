import functools
from types import SimpleNamespace

import pytest

import engine
from engine.compat.job import job
from tests.compat.toy import SAMPLES, STEPS, Model, augment
from tests.detectron2_project import ScriptRun, write_project


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def new_script_run(project, tmp_path):
    """`new_script_run(name, script, config)`: a `ScriptRun` in a folder of its own."""
    return lambda name, *what: ScriptRun(project, tmp_path / name, *what)


@pytest.fixture(scope="session")
def by_detectron2(project, tmp_path_factory):
    """`by_detectron2(script, config)`: a finished run of Detectron2's own engine, made once."""

    @functools.cache
    def train(script, config):
        folder = tmp_path_factory.mktemp("by_detectron2") / "run"
        return ScriptRun(project, folder, script, config).run(runner=None)

    return train


def in_the_engine():
    from engine import checkpoint, config, data, events

    def loader(cfg):
        return data.build_train_loader(cfg, dataset=SAMPLES, mapper=augment, collate_fn=list)

    return engine, engine.defaults, checkpoint, config, events, loader


@functools.cache
def under_the_runner():
    """Replaces Detectron2's names in this process, for good."""
    import detectron2.engine
    from detectron2 import checkpoint, config, data
    from detectron2.utils import events

    from engine.compat import names, runner

    names.replace_names(runner.launch)

    def loader(cfg):
        return data.build_detection_train_loader(cfg, dataset=SAMPLES, mapper=augment)

    return detectron2.engine, detectron2.engine.defaults, checkpoint, config, events, loader


@pytest.fixture(params=["engine", pytest.param("runner", marks=pytest.mark.detectron2)])
def d2(request, tmp_path):
    """Detectron2's modules or Hookline's, with `Trainer`, a `DefaultTrainer` of `Model`."""
    found = in_the_engine() if request.param == "engine" else under_the_runner()
    api = SimpleNamespace(
        **dict(zip(("engine", "defaults", "checkpoint", "config", "events"), found, strict=False))
    )

    class Trainer(api.engine.DefaultTrainer):
        build_train_loader = staticmethod(found[-1])

        @classmethod
        def build_model(cls, cfg):
            return Model()

    def cfg(name="run", *overrides):
        engine.utils.seed_all_rng(1)
        job.__init__()  # as in a new process
        settings = api.config.get_cfg()
        settings.merge_from_list(["OUTPUT_DIR", str(tmp_path / name), "MODEL.DEVICE", "cpu"])
        settings.SOLVER.update(MAX_ITER=STEPS, IMS_PER_BATCH=4, BASE_LR=0.05, WARMUP_ITERS=2)
        settings.SOLVER.update(CHECKPOINT_PERIOD=4, STEPS=(7,))
        settings.DATALOADER.NUM_WORKERS = 0
        settings.merge_from_list(overrides)
        return settings

    job.__init__()
    api.Trainer, api.cfg = Trainer, cfg
    return api
