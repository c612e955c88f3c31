import collections
import functools
import http.server
import os
import random
import resource
import signal
import threading
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from engine import HookBase
from engine.checkpoint import DetectionCheckpointer, PeriodicCheckpointer
from engine.checkpoint.checkpointer import SaveOptions
from engine.config import get_cfg
from engine.utils import InputError
from tests.runs import assert_rising, assert_same_bits, fault
from tests.trainers import trainer_with


def small(classes=2):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, classes))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_extras_of_everyday_types_come_back_and_plain_torch_opens_the_file(tmp_path):
    extras = {
        "score": np.float32(0.5),
        "place": Path("a/b"),
        "recent": collections.deque([1, 2], maxlen=3),
        "counts": collections.defaultdict(int, a=1),
        "seen": {1, (2, 3)},
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    model = small()
    DetectionCheckpointer(model, tmp_path).save("x", array=np.eye(2), cfg=get_cfg(), **extras)
    assert torch.load(tmp_path / "x.pth", weights_only=True)["format_version"] == 1
    assert zipfile.ZipFile(tmp_path / "x.pth").testzip() is None

    loaded = DetectionCheckpointer(other := small()).load(tmp_path / "x.pth")
    assert_same_weights(other, model)
    np.testing.assert_array_equal(loaded.pop("array"), np.eye(2), strict=True)
    assert get_cfg() == loaded.pop("cfg")
    assert loaded == extras and type(loaded["score"]) is np.float32
    assert (loaded["recent"].maxlen, loaded["counts"]["new"]) == (3, 0)


def test_any_other_object_is_saved_but_loaded_only_when_trusted(tmp_path):
    checkpointer = DetectionCheckpointer(small(), tmp_path)
    checkpointer.save("x", third=Fraction(1, 3))
    with pytest.raises(InputError, match=r"pickled Fraction.*HOOKLINE_TRUST_CHECKPOINTS=1"):
        checkpointer.load(f"{tmp_path}/x.pth")
    assert checkpointer.load(f"{tmp_path}/x.pth?trusted=True") == {"third": Fraction(1, 3)}


def test_a_flipped_bit_anywhere_is_noticed_or_harmless(tmp_path):
    model = small()
    DetectionCheckpointer(model, tmp_path).save("x")
    whole = (tmp_path / "x.pth").read_bytes()
    chance = random.Random(0)
    for position in [*chance.sample(range(len(whole)), 60), *range(len(whole) - 30, len(whole))]:
        damaged = bytearray(whole)
        damaged[position] ^= 1 << chance.randrange(8)
        (tmp_path / "y.pth").write_bytes(damaged)
        try:
            DetectionCheckpointer(other := small()).load(tmp_path / "y.pth")
        except InputError:
            continue
        assert position >= len(whole) - len("hookline crc32 12345678")  # only the checksum was hit
        assert_same_weights(other, model)


def test_only_the_weights_are_taken_unless_resuming(tmp_path):
    model = small()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    DetectionCheckpointer(model, tmp_path, optimizer=optimizer).save("x", iteration=7)
    optimizer.param_groups[0]["lr"] = 0.5
    checkpointer = DetectionCheckpointer(model, tmp_path, optimizer=optimizer)
    checkpointer.resume_or_load(str(tmp_path / "x.pth"), resume=False)
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert checkpointer.resume_or_load("ignored.pth") == {"iteration": 7}
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_save_to_disk_false_writes_nothing(tmp_path):
    DetectionCheckpointer(small(), tmp_path, save_to_disk=False).save("x")
    assert not os.listdir(tmp_path)


def test_another_head_loads_in_part_unless_strict(tmp_path):
    DetectionCheckpointer(model := small(classes=5), tmp_path).save("x")
    checkpointer = DetectionCheckpointer(other := small())
    with pytest.raises(InputError, match=r"(?s)another model.*wrong shape"):
        checkpointer.load(tmp_path / "x.pth", strict=True)
    checkpointer.load(tmp_path / "x.pth")
    assert_same_weights(other[0], model[0])


def test_suffix_matching_and_wrappers_inside_the_model(tmp_path):
    torch.save((backbone := small()).state_dict(), tmp_path / "x.pth")
    model = nn.ModuleDict({"backbone": nn.DataParallel(small())})
    checkpointer = DetectionCheckpointer(model, tmp_path)
    checkpointer.load(f"{tmp_path}/x.pth?matching_heuristics=True")
    assert_same_weights(model["backbone"].module, backbone)
    checkpointer.save("y")
    assert "backbone.0.weight" in torch.load(tmp_path / "y.pth")["model"]
    with pytest.raises(InputError, match="Did you mean matching_heuristics"):
        checkpointer.load(f"{tmp_path}/x.pth?matching_heuristic=True")


def test_tied_weights_that_a_file_holds_once_are_complete(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    torch.save({"0.weight": torch.eye(2)}, tmp_path / "x.pth")
    DetectionCheckpointer(model).load(tmp_path / "x.pth", strict=True)
    assert model[1].weight.equal(torch.eye(2))


def test_equal_paths_on_two_servers_are_different_files(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    for name in "ab":
        DetectionCheckpointer(model := small(), tmp_path / name).save("x")
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / name)
        with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}"
            checkpointer = DetectionCheckpointer(other := small())
            checkpointer.load(f"{url}/x.pth?matching_heuristics=True")
            assert_same_weights(other, model)
            with pytest.raises(InputError, match=r"Cannot fetch .*404"):
                checkpointer.load(f"{url}/missing.pth")
            server.shutdown()


def test_a_background_save_holds_the_state_of_its_moment(tmp_path):
    model = nn.Linear(500, 500)
    checkpointer = DetectionCheckpointer(model, tmp_path)
    for number in range(4):
        nn.init.constant_(model.weight, number)
        with checkpointer.saving(SaveOptions(background=True)):
            checkpointer.save(f"x{number}")
        nn.init.constant_(model.weight, -1)
    checkpointer.wait()
    for number in range(4):
        assert torch.load(tmp_path / f"x{number}.pth")["model"]["weight"].eq(number).all()


def test_a_users_own_loop_keeps_the_newest_files_across_a_resume(tmp_path):
    for start, end in [(0, 5), (4, 9)]:
        checkpointer = DetectionCheckpointer(small(), tmp_path)
        periodic = PeriodicCheckpointer(checkpointer, 2, max_iter=9, max_to_keep=2)
        checkpointer.add_checkpointable("periodic", periodic)
        assert checkpointer.resume_or_load("").get("iteration", -1) + 1 == start
        for iteration in range(start, end):
            periodic.step(iteration)
    names = ["last_checkpoint", "model_0000005.pth", "model_0000007.pth", "model_final.pth"]
    assert sorted(os.listdir(tmp_path)) == names


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


DAMAGE = {
    "flipped": lambda folder: flip_a_byte(folder / "model_0000019.pth"),
    "cut": lambda folder: os.truncate(folder / "model_0000019.pth", 2000),
    "missing": lambda folder: os.unlink(folder / "model_0000019.pth"),
    "empty pointer": lambda folder: (folder / "last_checkpoint").write_text(""),
    "no pointer": lambda folder: (folder / "last_checkpoint").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_all_ranks_fall_back_to_the_newest_good_checkpoint(run, unbroken, damage):
    ranks = 2 if damage == "flipped" else 1
    run.train(*fault("SIGTERM", 18), ranks=ranks, expect=143)
    DAMAGE[damage](run.folder)
    run.train("--resume", ranks=ranks)
    assert (
        f"Falling back to {run.folder}/model_00000{19 if 'pointer' in damage else '09'}"
        in run.output
    )
    assert_same_bits(run, unbroken(ranks=ranks))
    assert_rising(run)


def test_with_no_good_checkpoint_the_run_stops_and_touches_nothing(run):
    run.train("SOLVER.MAX_ITER", 12)
    for name in run.checkpoints():
        flip_a_byte(run.folder / name)
    before = run.contents()
    run.train("--resume", ranks=2, expect=2)
    assert run.output.count("so the run cannot resume") == 1
    assert run.contents() == before


def test_a_newer_format_is_refused_rather_than_skipped(run):
    run.train("SOLVER.MAX_ITER", 12)
    torch.save(run.checkpoint() | {"format_version": 99}, run.folder / "model_final.pth")
    assert "Upgrade Hookline" in run.train("--resume", expect=2).output


def fill_the_disk_at_iteration_17(args):
    class Fill(HookBase):
        def before_step(self):
            if self.trainer.iter == 17:
                self.trainer.checkpointer.wait()
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    trainer_with(args, Fill()).train()


def test_a_full_disk_in_a_background_save_is_a_clear_error_that_harms_nothing(run, unbroken):
    words = ("SOLVER.MAX_TO_KEEP", 1, "TEST.EVAL_PERIOD", 0)
    run.train(*words, ranks=2, expect=1, main=fill_the_disk_at_iteration_17)
    assert f"Cannot save {run.folder}/model_0000019.pth: File too large" in run.output
    assert "Traceback" not in run.output
    assert run.checkpoints() == ["model_0000009.pth"]
    assert not list(run.folder.glob(".*.partial"))
    assert_same_bits(run.train("--resume", *words, ranks=2), unbroken(*words, ranks=2))


def test_a_file_of_weights_alone_does_not_restart_the_run_from_zero(run, unbroken):
    run.train(*fault("SIGTERM", 18), expect=143)
    torch.save({"model": run.latest()["model"]}, run.folder / "weights.pth")
    (run.folder / "last_checkpoint").write_text("weights.pth")
    assert "Training from iteration 20" in run.train("--resume").output
    assert_same_bits(run, unbroken())
