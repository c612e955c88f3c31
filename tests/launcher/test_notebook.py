"""`launch` in a real Jupyter kernel. The tests share one, as the cells of a notebook do."""

import threading
import time

import pytest

from tests.notebooks import kernel_in
from tests.runs import Run, assert_same_bits

PROJECT = """
import dataclasses, functools, os, sys, time, types
import torch
from tqdm import tqdm
from engine import DefaultTrainer, HookBase, comm, default_setup, launch
from engine.config import define_key, get_cfg
from engine.data import DatasetCatalog, MetadataCatalog
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY

define_key("MY.WIDTH", 4, "The width.")

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, index):
        return torch.full([2], index / 32) + torch.rand(2)

DatasetCatalog.register("points", Points)

@META_ARCH_REGISTRY.register()
class Net(torch.nn.Linear):
    def __init__(self, cfg):
        super().__init__(2, cfg.MY.WIDTH)
    def forward(self, batch):
        return {"loss": super().forward(batch).square().mean()}

@HOOK_REGISTRY.register()
class Count(HookBase):
    runs_on_all_ranks = True
    def __init__(self, wait_at):
        self.steps, self.wait_at = 0, wait_at
    def after_step(self):
        self.steps += sum(comm.all_gather(1))
        if self.trainer.iter == self.wait_at:
            from engine.utils.signals import stop_signals
            open("waiting", "w").close()
            while not stop_signals.received:
                time.sleep(0.01)
    def state_dict(self):
        return {"steps": self.steps}
    def load_state_dict(self, state):
        self.steps = state["steps"]

def train(folder, resume=False, wait_at=-1, fail=False):
    cfg = get_cfg()
    cfg.merge_from_other_cfg({
        "OUTPUT_DIR": folder, "SEED": 1, "HOOKS": [{"NAME": "Count", "wait_at": wait_at}],
        "MODEL": {"META_ARCHITECTURE": "Net", "DEVICE": "cpu"}, "DATASETS": {"TRAIN": ["points"]},
        "DATALOADER": {"NUM_WORKERS": 1}, "SOLVER": {"IMS_PER_BATCH": 4, "MAX_ITER": 10},
    })
    default_setup(cfg, types.SimpleNamespace(resume=resume))
    if fail:
        raise ZeroDivisionError("the cell's own line")
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=resume)
    trainer.train()
    steps = next(hook.steps for hook in trainer._hooks if isinstance(hook, Count))
    return steps, cfg.MY.WIDTH

def run(ranks, *args):
    return launch(train, ranks, args=args, device="cpu")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    with kernel_in(folder) as kernel:
        kernel.run(PROJECT)
        yield kernel


def test_each_cell_shows_the_output_of_its_own_ranks(kernel):
    for word in ("first", "s\N{LATIN SMALL LETTER E WITH ACUTE}cond"):
        cell = kernel.run(f"""
def main():
    print("{word}", comm.get_rank())
    os.system("echo child")
    for _ in tqdm(range(3), disable=not comm.is_main_process()):
        pass
launch(main, 2, device="cpu")
""")
        lines = sorted(cell.stdout.splitlines()[1:])
        assert lines == ["child", "child", f"{word} 0", f"{word} 1"]
        assert "3/3" in cell.stderr


@pytest.mark.slow
def test_an_edited_cell_runs_again_on_one_rank_and_on_two(kernel, folder):
    for ranks, width in [(1, 4), (2, 5), (1, 6), (2, 4)]:
        kernel.run(PROJECT.replace('WIDTH", 4', f'WIDTH", {width}'))
        cell = kernel.run(f"run({ranks}, 'again')")
        assert cell.value == f"({10 * ranks}, {width})"
        for text in (cell.stdout + cell.stderr, (folder / "again" / "log.txt").read_text()):
            assert text.count("Training from iteration 0") == 1
    assert (folder / "again/earlier_run_3/log.txt").read_text().count("Rank 0 of") == 1


def test_a_duplicate_within_one_cell_is_refused(kernel):
    cell = kernel.run("DatasetCatalog.register('twice', list)\n" * 2, error="InputError")
    assert "already registered" in cell.error


def test_a_failure_is_shown_and_leaves_the_kernel_and_the_folder_usable(kernel):
    cell = kernel.run("run(2, 'failed', False, -1, True)", error="SystemExit: 1")
    assert cell.stderr.count("""raise ZeroDivisionError("the cell's own line")""") == 1
    assert "To exit" not in cell.stderr and not kernel.ranks()
    kernel.run("run(1, 'failed', False, -1, True)", error="ZeroDivisionError")
    assert kernel.run("run(2, 'failed')").value == "(20, 4)"
    kernel.run("train('failed', fail=True)", error="ZeroDivisionError")
    assert kernel.run("run(2, 'failed')").value == "(20, 4)"


def interrupt_once_waiting(kernel, folder, times=1):
    def press():
        for _ in range(times):
            while not (folder / "waiting").exists():
                time.sleep(0.01)
            (folder / "waiting").unlink()
            kernel.interrupt()

    (folder / "waiting").unlink(missing_ok=True)
    threading.Thread(target=press, daemon=True).start()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_an_interrupt_saves_the_run_and_stops_the_ranks(kernel, folder, ranks):
    interrupt_once_waiting(kernel, folder)
    error = "SystemExit: 130"
    assert "Stopped by SIGINT" in kernel.run(f"run({ranks}, 'cut{ranks}', False, 3)", error).stderr
    assert not kernel.ranks()
    assert kernel.run(f"run({ranks}, 'cut{ranks}', True)").value == f"({10 * ranks}, 4)"
    kernel.run(f"run({ranks}, 'whole{ranks}')")
    assert Run(folder / f"cut{ranks}").starts()[1] > 3
    assert_same_bits(Run(folder / f"cut{ranks}"), Run(folder / f"whole{ranks}"))


def test_a_second_interrupt_ends_the_job_but_not_the_kernel(kernel, folder):
    interrupt_once_waiting(kernel, folder, times=2)
    source = """
from engine.utils.signals import stop_signals
def main():
    with stop_signals.deferred():
        open("waiting", "w").close()
        while not stop_signals.received:
            time.sleep(0.01)
        open("waiting", "w").close()
        time.sleep(200)
launch(main, 1, device="cpu")
"""
    kernel.run(source, error="KeyboardInterrupt")
    assert kernel.run("Net.__name__").value == "'Net'"


def test_the_notebooks_classes_cross_between_processes_as_themselves(kernel):
    cell = kernel.run("""
@dataclasses.dataclass
class Outcome:
    rank: int
    def scaled(self):
        return self.rank + offset

@functools.cache
def outcome(rank):
    return Outcome(rank)

offset = 1
outcomes = launch(lambda: comm.all_gather(outcome(comm.get_rank())), 2, device="cpu")
offset = 10
[(type(each) is Outcome, each.scaled()) for each in outcomes]
""")
    assert cell.value == "[(True, 10), (True, 11)]"


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_use_the_notebooks_classes(kernel, method):
    cell = kernel.run(f"""
@dataclasses.dataclass
class Batch:
    size: int

def main():
    loader = torch.utils.data.DataLoader(
        Points(), 20, num_workers=1, multiprocessing_context="{method}",
        collate_fn=lambda samples: Batch(len(samples)),
    )
    return list(loader)
launch(main, 2, device="cpu")
""")
    assert cell.value == "[Batch(size=20), Batch(size=12)]"


def test_the_ranks_have_the_setup_of_this_launch(kernel, folder):
    module = """
from engine.config import define_key
from engine.data import DatasetCatalog
from engine.utils.registry import Registry
PARTS = Registry("part")
DatasetCatalog.register("of_module", lambda: {0!r})
def version():
    return {0!r}
"""
    source = """
import importlib, threading
from iopath.common.file_io import PathHandler
from engine.config import define_section
from engine.utils import PathManager

os.chdir({folder!r})
sys.path.append({folder!r})
import edited
importlib.reload(edited)
os.environ["MY_SETTING"] = {word!r}

@edited.PARTS.register()
def part():
    return {word!r}

class Handler(PathHandler):
    def _get_supported_prefixes(self):
        return ["mine://"]
    def _ls(self, path):
        return {word!r}

PathManager.register_handler(Handler())
define_section("FREE", "Anything.")
MetadataCatalog.get("points").word = {word!r}
lock = threading.Lock()
DatasetCatalog.register("locked", lambda: lock)
torch.set_default_dtype(torch.{dtype})
torch.use_deterministic_algorithms({flag}, warn_only={flag})
torch.set_float32_matmul_precision("high" if {flag} else "highest")
torch.backends.cudnn.deterministic = {flag}

def setup():
    cfg = get_cfg()
    cfg.merge_from_list(["FREE.word", os.environ["MY_SETTING"]])
    words = {{
        cfg.FREE.word, edited.version(), DatasetCatalog.get("of_module"), PathManager.ls("mine://"),
        edited.PARTS.get("part")(), MetadataCatalog.get("points").word,
    }}
    return (
        words, os.getcwd(), sys.path, torch.ones(1).dtype, torch.get_deterministic_debug_mode(),
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.deterministic,
    )

assert launch(lambda: comm.all_gather(setup()), 2, device="cpu") == [setup()] * 2
setup()[0]
"""
    (folder / "inner").mkdir()  # the second launch starts in another folder
    launches = [("old", folder / "inner", "float64", True), ("newer", folder, "float32", False)]
    for word, cwd, dtype, flag in launches:
        (folder / "inner" / "edited.py").write_text(module.format(word))
        cell = kernel.run(source.format(folder=str(cwd), word=word, dtype=dtype, flag=flag))
        assert cell.value == f"{{'{word}'}}"
        assert cell.stderr.count("The ranks lack the data set 'locked'") == 1
    kernel.run("DatasetCatalog.remove('locked')")
