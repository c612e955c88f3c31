"""A single file that is joined from shards: its content, its memory, and a disk that is full."""

import re
import resource
import signal
import zipfile
from pathlib import Path

import pytest
from torch import nn

from engine import comm
from engine.checkpoint import DetectionCheckpointer
from engine.parallel.shards import local_part
from engine.utils.errors import RunError
from tests.parallel.layouts import LAYOUTS
from tests.parallel.training import Layers, final, random_batches, simple_trainer, under

ADAM = {"SOLVER.OPTIMIZER": "AdamW"}


class Wide(Layers):
    def __init__(self, width, depth):
        super().__init__(*(nn.Linear(width, width) for _ in range(depth)))

    def tensor_parallel_plan(self):
        return {"layers.*[02468]": "colwise", "layers.*[13579]": "rowwise"}


def trained(width, depth, settings):
    batches = random_batches(width, steps=1, size=16)
    trainer = simple_trainer(lambda: Wide(width, depth), batches, ADAM | settings)
    trainer.train(0, 1)
    return trainer


def kibibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth_in_a_save(folder, width, depth, settings):
    """Return the bytes by which the save raises the peak resident memory, and the weights' sum."""
    trainer = trained(width, depth, settings)
    checkpointer = DetectionCheckpointer(trainer.model, folder, optimizer=trainer.optimizer)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    before = kibibytes("VmRSS")
    checkpointer.save_together("model_final")
    growth = (kibibytes("VmHWM") - before) * 1024
    last = trainer.model.layers[-1].weight
    return growth, 0 if last.is_meta else local_part(last).double().sum().item()


FULL_SIZE = {"fsdp": under("fsdp"), "pipeline": under("pipeline"), "zero": under("zero")}
FULL_SIZE |= {name: LAYOUTS[name] for name in ("hybrid", "tensor+replicas", "tensor+fsdp")}


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("ranks", "width", "settings"),
    [
        pytest.param(2, 768, under("fsdp"), id="small"),
        *(pytest.param(4, 2048, v, id=k, marks=pytest.mark.slow) for k, v in FULL_SIZE.items()),
    ],
)
def test_rank_0_never_holds_the_whole_state(run_ranks, tmp_path, ranks, width, settings):
    settings = settings | {"PARALLEL.PIPELINE.CHUNKS": 4}
    growths, sums = zip(
        *run_ranks(growth_in_a_save, ranks, tmp_path, width, 20, settings), strict=True
    )
    size = (tmp_path / "model_final.pth").stat().st_size
    print(f"\nFIG a state of {size / 1e9:.2f} GB raises rank 0's peak by {growths[0] / size:.1%}")
    assert size > 3 * 20 * width**2 * 4 and growths[0] < size / 3
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "last_checkpoint",
        "model_final.pth",
    ]
    assert zipfile.ZipFile(tmp_path / "model_final.pth").testzip() is None
    total = final(tmp_path)["model"]["layers.19.weight"].double().sum().item()
    assert any(sum(sums) == pytest.approx(total * copies) for copies in (1, 2, 4))


def save_on_a_full_disk(folder):
    trainer = trained(64, 4, under("fsdp"))
    checkpointer = DetectionCheckpointer(trainer.model, folder, optimizer=trainer.optimizer)
    checkpointer.save_together("model_final")
    if not comm.is_main_process():
        checkpointer.save_together("model_final")
        return ""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    with pytest.raises(RunError) as caught:
        checkpointer.save_together("model_final")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    comm.synchronize()  # the other rank has sent all its shards, and waits at the end of its save
    return str(caught.value)


def test_a_full_disk_leaves_the_earlier_file_and_no_rank_waiting(run_ranks, tmp_path):
    assert "File too large" in run_ranks(save_on_a_full_disk, 2, tmp_path)[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "last_checkpoint",
        "model_final.pth",
    ]
    assert len(final(tmp_path)["optimizer"]["state"]) == 8
