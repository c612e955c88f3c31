"""The tasks load on first use. `run` starts a new interpreter, where they are not loaded."""

import pickle
import subprocess
import sys
import textwrap

import pytest

import engine
from engine.config import get_cfg
from tests.runs import PYTHONPATH

PRELUDE = """
import sys
import torch
import engine
from engine.config import define_key, get_cfg
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError

def loaded():
    return [name for name in sys.modules if name.startswith("engine.tasks")]

def refusal(function, *args):
    try:
        function(*args)
    except InputError as error:
        return str(error)
"""

# Runs CHECK in a forked child, so that each check is a first use and torch is imported only once.
FIRST_USE = """
import os
assert not loaded()
for check in CHECKS:
    if not os.fork():
        exec(check)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(f"Failed as a first use: {check}")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)

    def run(code):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_simple_trainer_script_loads_no_task_on_any_rank(run):
    output = run("""
        def main():
            model = engine.create_ddp_model(torch.nn.Linear(2, 1))
            data = [(torch.ones(4, 2), torch.ones(4, 1))] * 2
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            trainer = engine.SimpleTrainer(model, data, optimizer, loss_fn=torch.nn.MSELoss())
            trainer.register_hooks([engine.hooks.IterationTimer()])
            trainer.train(0, 2)
            assert not loaded()
            assert "GPT" in META_ARCH_REGISTRY
            print("trained")

        if __name__ == "__main__":
            engine.launch(main, 2, device="cpu")
            assert not loaded()
    """)
    assert output.count("trained") == 2


def test_every_first_use_finds_the_built_in_names(run):
    checks = [
        "assert get_cfg().MODEL.GAN.NOISE == 16",
        "assert META_ARCH_REGISTRY.get('GPT').__module__.startswith('engine.tasks')",
        "assert 'GPT' in META_ARCH_REGISTRY",
        "assert 'GPT' in dict(iter(META_ARCH_REGISTRY))",
        "assert 'PerplexityEvaluator' in str(EVALUATOR_REGISTRY)",
        "assert 'Did you mean GPT' in refusal(META_ARCH_REGISTRY.get, 'GTP')",
        "assert 'digits_train' in DatasetCatalog",
        "assert 'digits_train' in DatasetCatalog.list()",
        "assert len(DatasetCatalog.copy()) > 0",
        "assert len(DatasetCatalog.get('python_reference')) > 0",
        "DatasetCatalog.remove('digits_train'); assert 'digits_train' not in DatasetCatalog",
        "assert MetadataCatalog.get('digits_train').evaluator_type == 'ClassificationEvaluator'",
        "assert engine.tasks.language.GPT is META_ARCH_REGISTRY.get('GPT')",
        "from engine.tasks.detection import COCOEvaluator; assert 'GPT' in META_ARCH_REGISTRY",
        "from engine import *; assert not loaded()",
        "from engine import DefaultPredictor as P; assert P.__module__ in loaded()",
    ]
    run(f"CHECKS = {checks!r}{FIRST_USE}")


def test_a_users_first_registration_comes_after_the_built_in_ones(run):
    checks = [
        "class GPT: pass\n"
        "META_ARCH_REGISTRY.register(GPT)\n"
        "assert META_ARCH_REGISTRY.get('GPT') is GPT\n"
        "assert 'registered twice' in refusal(META_ARCH_REGISTRY.register, GPT)",
        "assert 'already registered' in refusal(DatasetCatalog.register, 'digits_train', list)",
        "assert 'already defined' in refusal(define_key, 'MODEL.GAN.NOISE', 1, '')",
        "define_key('MINE', 1, ''); assert list(get_cfg())[-1] == 'MINE'",
        "os.makedirs('pets/cat'); open('pets/cat/1.png', 'w').close(); asked = []\n"
        "DatasetCatalog.add_resolver(asked.append); DatasetCatalog.resolve('pets')\n"
        "assert not asked",
    ]
    run(f"CHECKS = {checks!r}{FIRST_USE}")


def test_unpickled_config_checks_the_keys_of_tasks(run, tmp_path):
    (tmp_path / "cfg.pkl").write_bytes(pickle.dumps(get_cfg()))
    run("""
        import pickle
        cfg = pickle.load(open("cfg.pkl", "rb"))
        assert "at least 1" in refusal(setattr, cfg.MODEL.GAN, "NOISE", 0)
    """)


def test_detectron2s_import_paths_give_the_same_objects():
    from engine import DefaultPredictor, EvalHook, defaults, hooks

    assert DefaultPredictor is defaults.DefaultPredictor is engine.tasks.detection.DefaultPredictor
    assert (EvalHook, engine.HookBase) == (hooks.EvalHook, hooks.HookBase)
    assert defaults.create_ddp_model is engine.create_ddp_model
    names = "CallbackHook IterationTimer PeriodicWriter PeriodicCheckpointer BestCheckpointer"
    names += " LRScheduler PreciseBN TorchProfiler TorchMemoryStats"
    assert all(getattr(engine, name) is getattr(hooks, name) for name in names.split())
    assert not hasattr(engine, "Missing") and not hasattr(defaults, "Missing")
