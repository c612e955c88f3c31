"""A checkpoint's folder is as safe as a file, and serves any strategy."""

import math
import os
import pickle
import resource
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from engine import HookBase, comm
from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.shard_files import open_shards
from engine.parallel import unwrap_model
from engine.parallel.shards import local_part
from engine.utils import InputError
from engine.utils.errors import RunError
from tests.parallel.training import (
    CONFIGS,
    MLP,
    Checks,
    QuietTrainer,
    assert_same_bits,
    build,
    final,
    perceptron,
    random_batches,
    refusal,
    simple_trainer,
    train,
    under,
    whole_weights,
)

STRATEGIES = ("ddp", "zero", "fsdp", "pipeline")
ADAM = MLP | {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.BASE_LR": 0.01, "DATASETS.TEST": []}
FSDP = ADAM | under("fsdp")
FIRST, SECOND = "model_0000001.pth", "model_0000003.pth"
on_two = Checks(2)


def on_rank_0(function, *args):
    comm.synchronize()
    if comm.is_main_process():
        function(*args)
    comm.synchronize()


def checkpoints(folder):
    comm.synchronize()
    return sorted(name for name in os.listdir(folder) if "model_" in name)


class Sums(HookBase):
    """The sum of each parameter over the steps."""

    same_on_all_ranks = True

    def __init__(self, model):
        self.parameters = dict(unwrap_model(model).named_parameters())
        self.sums = {name: torch.zeros_like(p) for name, p in self.parameters.items()}

    def after_step(self):
        for name, parameter in self.parameters.items():
            self.sums[name] += parameter.detach()

    def state_dict(self):
        return {"sums": self.trainer.strategy.export(self.sums)}

    def load_state_dict(self, state):
        self.trainer.strategy.restore(self.sums, state["sums"])


class Summing(QuietTrainer):
    def build_hooks(self):
        return [*super().build_hooks(), Sums(self.model)]


@on_two.each(1, slow=[2, 3])
def a_run_resumes_under_any_other_strategy_with_its_hooks(folder, distance):
    """Each case has each strategy write once and read once."""

    def state(run):
        saved = final(run)
        optimizer = saved["trainer"]["optimizers"]["optimizer"]["state"]["state"]
        return dict(saved["model"]), optimizer, saved["trainer"]["hooks"]["Sums"]

    for index, first in enumerate(STRATEGIES):
        then = STRATEGIES[index - distance]
        train(folder / first, ADAM | under(first), trainer=Summing)
        train(folder / first / then, ADAM | under(then), folder / first / FIRST, Summing)
        torch.testing.assert_close(
            state(folder / first / then), state(folder / "ddp"), atol=1e-4, rtol=0
        )


@on_two.each("ddp", "fsdp", slow=["zero", "pipeline"])
def a_folder_serves_as_starting_weights(folder, strategy):
    train(folder, FSDP)
    wanted = final(folder)["model"]
    trainer = build(folder, ADAM | under(strategy) | {"MODEL.WEIGHTS": str(folder / SECOND)})
    trainer.resume_or_load(resume=False)
    assert SECOND in checkpoints(folder)  # loading moves nothing
    comm.synchronize()  # the save below does, as soon as rank 0 reaches it
    torch.testing.assert_close(
        dict(whole_weights(trainer.model, folder)), dict(wanted), atol=0, rtol=0
    )
    trainer.train()
    assert (folder / "earlier_run_1" / SECOND).is_dir()


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "flipped_shard": lambda path: flip_a_byte(path / "shards-0" / "__1_0.distcp"),
    "flipped_metadata": lambda path: flip_a_byte(path / "shards-0" / ".metadata"),
    "flipped_index": lambda path: flip_a_byte(path / "index.pth"),
    "lost_shard": lambda path: (path / "shards-0" / "__0_0.distcp").unlink(),
    "lost_index": lambda path: (path / "index.pth").unlink(),
    "emptied": lambda path: (shutil.rmtree(path), path.mkdir()),
}


@on_two
def a_damaged_folder_falls_back_to_the_one_before(folder):
    train(folder / "good", FSDP)
    for name, damage in DAMAGE.items():
        on_rank_0(shutil.copytree, folder / "good", folder / name)
        on_rank_0(os.unlink, folder / name / "model_final.pth")
        on_rank_0((folder / name / "last_checkpoint").write_text, SECOND)
        on_rank_0(damage, folder / name / SECOND)
        trainer = build(folder / name, FSDP)
        trainer.resume_or_load()
        assert trainer.start_iter == 2
        trainer.train()
        assert_same_bits(folder / name, folder / "good")
        assert trainer.checkpointer.load(str(folder / name / SECOND), [])["iteration"] == 3


@on_two
def saving_again_and_pruning_leave_nothing_behind(folder):
    evaluating = {"DATASETS.TEST": ["synthetic"], "TEST.EVAL_PERIOD": 2, "SOLVER.MAX_ITER": 7}
    train(folder, FSDP | evaluating | {"SOLVER.MAX_TO_KEEP": 1})
    assert checkpoints(folder) == ["model_0000005.pth", "model_final.pth"]
    assert sorted(os.listdir(folder / "model_0000005.pth")) == ["index.pth", "shards-1"]


@on_two
def files_and_folders_replace_each_other(folder):
    for strategy in ("fsdp", "ddp", "fsdp"):
        trainer = build(folder, ADAM | under(strategy))
        trainer.checkpointer.save_together("model_0000001")
        assert (folder / FIRST).is_dir() == (strategy == "fsdp")
        assert checkpoints(folder) == [FIRST]


@on_two
def a_folder_outlives_a_save_that_dies_while_replacing_it(folder):
    def die_before_the_new_file_is_in_place():
        def rename(source, target, rename=os.rename):
            return sys.exit() if target == str(folder / FIRST) else rename(source, target)

        with mock.patch("os.rename", rename), pytest.raises(SystemExit):
            trainer.checkpointer.save("model_0000001")

    train(folder, FSDP | {"SOLVER.MAX_ITER": 3})
    on_rank_0(os.unlink, folder / "model_final.pth")
    trainer = build(folder, ADAM | under("ddp"))
    on_rank_0(die_before_the_new_file_is_in_place)
    assert not (folder / FIRST).exists()
    trainer.resume_or_load()
    assert trainer.start_iter == 2


@on_two.each("fsdp", "pipeline")
def one_rank_s_non_finite_shard_is_never_saved(folder, strategy):
    trainer = build(folder, ADAM | under(strategy))
    trainer.checkpointer.save_together("model_0000001")
    if comm.get_rank() == 1:
        local_part(trainer.model.layers[-1].weight).detach()[0] = math.nan
    with pytest.raises(FloatingPointError, match=r"layers\.6\.weight is no longer finite"):
        trainer.checkpointer.save_together("model_0000003")
    assert checkpoints(folder) == [FIRST]


@on_two
def one_rank_s_full_disk_harms_no_earlier_folder(folder):
    trainer = build(folder, FSDP)
    checkpointer = trainer.checkpointer
    checkpointer.save_together("model_0000001")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if comm.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot save .* rank 1 could not write"):
            checkpointer.save_together("model_0000001")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(folder) == [FIRST]
    checkpointer.load(str(folder / FIRST))


@on_two
def without_a_shared_disk_checkpoints_are_whole_files(folder):
    own = folder / str(comm.get_rank())
    own.mkdir(parents=True)
    train(folder / "shared", FSDP)
    on_rank_0(shutil.copytree, folder / "shared" / FIRST, own / "only_here.pth")
    before = os.getcwd()
    os.chdir(own)
    try:
        train("run", FSDP)
        assert (folder / "0" / "run" / FIRST).is_file()
        trainer = build("other", FSDP | {"MODEL.WEIGHTS": "only_here.pth"})
        assert "rank 1 cannot see it" in refusal(trainer.resume_or_load)
    finally:
        os.chdir(before)
    assert_same_bits(folder / "0" / "run", folder / "shared")


@on_two.each("zero", "fsdp", "pipeline")
def an_optimizer_is_a_checkpointable_in_a_loop_of_one_s_own(folder, strategy):
    batches, settings = random_batches(5, steps=1), under(strategy) | {"SOLVER.OPTIMIZER": "Adam"}
    first, second = (simple_trainer(perceptron, batches, settings) for _ in range(2))
    first.train(0, 2)
    saver = DetectionCheckpointer(first.model, folder, optimizer=first.optimizer)
    assert "save_together" in refusal(saver.save, "alone")
    saver.save_together("model_0000001")
    DetectionCheckpointer(second.model, folder, optimizer=second.optimizer).resume_or_load("")
    first.train(2, 3)
    second.train(2, 3)
    weights = [whole_weights(trainer.model, folder) for trainer in (first, second)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@on_two
def torch_s_own_tools_read_the_shards(folder):
    train(folder, FSDP)
    on_rank_0(dcp_to_torch_save, folder / SECOND / "shards-0", folder / "converted.pt")
    converted = torch.load(folder / "converted.pt", weights_only=True)
    for name, weight in final(folder)["model"].items():
        assert torch.equal(converted[f"model.{name}"], weight)


test_on_two_ranks = on_two.as_test()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero", "fsdp", "pipeline"])
def test_a_job_that_is_interrupted_and_killed_ends_with_the_same_bits(new_run, strategy):
    def fault(what, at):
        return "HOOKS", f"[{{NAME: Fault, what: {what}, at: {at}, rank: 1}}]"

    words = [
        *("--config-file", CONFIGS / "examples" / "gpt.yaml", "IMPORTS", "[tests.project]"),
        *("PARALLEL.STRATEGY", strategy, "MODEL.ARGS.WIDTH", 16, "MODEL.ARGS.DROPOUT", 0.1),
        *("SOLVER.MAX_ITER", 12, "SOLVER.CHECKPOINT_PERIOD", 2, "TEST.IMS_PER_BATCH", 600),
        *("MODEL.DEVICE", "cpu"),
    ]
    unbroken, run = new_run("unbroken").train(*words, ranks=2), new_run()
    assert "Warning" not in unbroken.output
    run.train(*words, *fault("SIGTERM", 3), ranks=2, expect=128 + signal.SIGTERM)
    run.train("--resume", *words, *fault("SIGKILL", 8), ranks=2, expect=1)
    run.train("--resume", *words, ranks=2)
    assert_same_bits(run.folder, unbroken.folder)
    assert not list(run.folder.glob(".*.partial"))
    folder = ("MODEL.WEIGHTS", run.folder / "model_0000011.pth")
    assert new_run("scored").train("--eval-only", *words, *folder).results() == run.results()


def test_metadata_that_names_other_code_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match=r"builtins\.print"):
        open_shards(tmp_path)
