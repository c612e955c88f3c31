"""Where a replay starts, what it compares its loss with, what it refuses, and who can ask."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

from engine import (
    DefaultTrainer,
    SimpleTrainer,
    default_argument_parser,
    default_setup,
    fit,
    load_config,
)
from engine.events import WRITER_REGISTRY, EventWriter
from engine.recovery.explain.command import explain_command
from engine.utils.explaining import EXPLAIN_VARIABLE
from tests.recovery.explain.planted import network, planting, samples
from tests.runs import PYTHONPATH, ROOT, Job, with_hooks
from tools import plain_train_net

SKIP = ("RECOVERY.NON_FINITE", "skip")


@WRITER_REGISTRY.register()
class CountWrites(EventWriter):
    count = 0

    def write(self):
        CountWrites.count += 1


def test_hooks_and_evaluations_are_replayed_and_write_nothing(run, explain):
    """The project's `Nudge` hook changes the gradients by how many evaluations it has seen."""
    words = [*with_hooks({"NAME": "WriteFile"}), "WRITERS", "[{NAME: CountWrites}]"]
    words += ["SOLVER.MAX_ITER", 20]
    run.train(*words)
    writes = CountWrites.count
    history = run.checkpoint()["trainer"]["ranks"][0]["history/total_loss"]["entries"]
    for flags in ([], ["--resume"]):
        replay = explain(18, *words, *flags)["replay"]
        assert replay["first_iteration"] == 10 and replay["same_loss"]
        assert replay["loss"] == history[18][0]
    assert CountWrites.count == writes and "as in the run" in run.output


def test_without_a_checkpoint_it_has_the_runs_seed_and_initial_weights(run, explain):
    run.train(*planting(), "SOLVER.MAX_ITER", 2)
    # This run moves its own initial weights away, and leaves another file under their name.
    words = [*planting(), "SEED", -1, "MODEL.WEIGHTS", run.folder / "model_final.pth"]
    run.train(*words, "SOLVER.MAX_ITER", 3)
    found = explain(2, *words, "SOLVER.MAX_ITER", 3)
    assert found["replay"]["first_iteration"] == 0 and found["replay"]["same_loss"]
    assert not [note for note in found["notes"] if "The run had" in note]


def test_a_damaged_checkpoint_is_passed_over(run, explain):
    run.train(*planting())
    (run.folder / "model_0000007.pth").write_bytes(b"cut short")
    replay = explain(9, *planting())["replay"]
    assert replay["first_iteration"] == 4 and replay["same_loss"]


@pytest.mark.slow
def test_it_says_if_the_loss_differs_or_is_unknown_and_what_has_changed(run, explain):
    run.train(*planting())
    found = explain(6, *planting(), "SOLVER.BASE_LR", 0.01, ranks=2)
    assert found["replay"]["same_loss"] is False and "faulty hardware" in run.output
    assert found["notes"][-2:] == [
        "The run had 1 rank, and the replay has 2.",
        "The run had SOLVER.BASE_LR 0.05, and the replay has 0.01.",
    ]
    for name in ("model_0000011.pth", "model_final.pth"):
        (run.folder / name).unlink()
    assert explain(9, *planting())["replay"]["same_loss"] is None


def test_requests_that_cannot_be_met(run, explain):
    assert "has no run to explain" in explain(3, *planting(), expect=2)
    assert not run.folder.exists()
    run.train(*planting())
    assert "the run's last one is 11" in explain(12, *planting(), expect=2)
    assert "from 0 up" in explain(-1, *planting(), expect=2)
    assert "--eval-only" in explain(3, *planting(), "--eval-only", expect=2)
    run.train(*planting(forward=[77]), expect=1)
    assert "the run's last one is 6" in explain(9, *planting(forward=[77]), expect=2)


def test_a_step_is_replayed_in_its_own_history(run, explain):
    """Two skips in a row make a rollback. The data goes on, so the second fault comes earlier."""
    words = [*planting(forward=[110, 121], backward=[160]), *SKIP]
    words += ["RECOVERY.MAX_SKIPS", 2, "RECOVERY.ROLLBACKS", 2]
    lines = (run.train(*words).folder / "incidents.json").read_text().splitlines()
    steps = [(each["iteration"], each.get("checkpoint")) for each in map(json.loads, lines)]
    assert steps == [(9, None), (10, None), (10, 3), (6, None)]
    for iteration, sample, start in [(9, 110, 0), (6, 160, 4)]:
        found = explain(iteration, *words)
        assert found["samples"] == [sample] and found["replay"]["first_iteration"] == start
        assert found["replay"]["same_loss"]
    assert explain(11, *words)["replay"]["same_loss"]
    (run.folder / "model_0000003.pth").unlink()
    assert "came after rollback 1" in explain(6, *words, expect=2)


def test_a_replacement_is_named_in_place_of_the_sample_that_failed_to_load(run, explain):
    faults = {"unreadable": [2], "forward": list(range(12, 240))}
    words = [*planting(**faults), *SKIP, "RECOVERY.BAD_SAMPLES", 1, "SOLVER.MAX_ITER", 1]
    run.train(*words)
    (offender,) = explain(0, *words)["offenders"]
    assert offender["position"] == 2 and offender["sample"] >= 12


def without_default_setup(args):
    trainer = DefaultTrainer(load_config(args))
    trainer.resume_or_load(args.resume)
    trainer.train()


def with_its_own_step(args):
    class Trainer(DefaultTrainer):
        def run_step(self):
            self.model(next(self._data_loader_iter))["loss"].backward()
            self.optimizer.step()

    default_setup(cfg := load_config(args), args)
    Trainer(cfg).train()


@pytest.mark.parametrize("main", [plain_train_net.main, with_its_own_step, without_default_setup])
def test_a_script_that_cannot_explain_is_refused_and_changes_nothing(run, explain, main):
    run.train(*planting(), main=main)
    assert "The run is unchanged" in explain(6, *planting(), main=main, expect=2)


def test_a_simple_trainer_after_default_setup_explains_a_loader_without_indices(run, explain):
    def main(args):
        default_setup(load_config(args), args)
        assert explain_command(1) == ""  # these flags are not the process's
        batches = zip(*(each.split(6) for each in samples({"label": [15]}).tensors), strict=True)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        SimpleTrainer(model, batches, optimizer, loss_fn=torch.nn.MSELoss()).train(0, 4)

    run.train(main=main, expect=1)
    found = explain(2, main=main)
    assert (found["samples"], found["module"], found["phase"]) == ([], None, "forward")
    assert [each["position"] for each in found["offenders"]] == [3]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fit_explains_a_users_loader_when_the_variable_is_set(tmp_path, monkeypatch, ranks):
    def train():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(samples({"backward": [41]}), 40, shuffle=True)
        optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
        options = {"output_dir": tmp_path, "num_gpus": ranks, "options": dict([SKIP])}
        fit(model, loader, optimizer, epochs=1, loss_fn=torch.nn.MSELoss(), **options)

    train()
    iteration = json.loads((tmp_path / "incidents.json").read_text())["iteration"]
    before = set(tmp_path.iterdir())
    monkeypatch.setenv(EXPLAIN_VARIABLE, str(iteration))
    with pytest.raises(SystemExit) as end:
        train()
    (path,) = set(tmp_path.iterdir()) - before
    found = json.loads(path.read_text())
    assert end.value.code == 0 and found["replay"]["same_loss"]
    assert (found["samples"], found["module"], found["phase"]) == ([41], "2", "backward")


@pytest.mark.slow
def test_a_hugging_face_model(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")

    def train():
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        tokens = torch.randint(40, (24, 8))
        tokens[13, 4] = 49
        model.transformer.wte.register_forward_hook(
            lambda _, ids, output: output / (ids[0] != 49)[..., None]
        )
        data = [{"input_ids": each, "labels": each} for each in tokens]
        optimizer = torch.optim.AdamW(model.parameters())
        loader = torch.utils.data.DataLoader(data, 6)
        fit(model, loader, optimizer, iterations=4, output_dir=tmp_path)

    with pytest.raises(SystemExit):
        train()
    monkeypatch.setenv(EXPLAIN_VARIABLE, "2")
    with pytest.raises(SystemExit):
        train()
    found = json.loads((tmp_path / "explain_2.json").read_text())
    assert (found["samples"], found["module"]) == ([13], "transformer.wte")


def test_the_command_under_torchrun_has_no_password(run, monkeypatch):
    words = ["train.py", "--resume", "--config-file", "https://me:secret@example.org/a b.yaml"]
    monkeypatch.setattr(sys, "orig_argv", ["python", "-u", *words])
    monkeypatch.setattr(sys, "argv", words)
    with monkeypatch.context() as torchrun:
        for name in ("TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE", "WORLD_SIZE"):
            torchrun.setenv(name, "4")
        command = default_argument_parser().parse_args().own_command

    def main(args):
        args.own_command = command
        default_setup(load_config(args), args)
        print(explain_command(7))

    assert run.train(main=main).output.endswith(
        f"{sys.executable} -m torch.distributed.run --nproc-per-node 4 train.py --config-file "
        "'https://me:REDACTED@example.org/a b.yaml' --explain 7\n"
    )


FIT_SCRIPT = """
import sys, torch
from engine import fit
from tests.recovery.explain.planted import network, samples

torch.manual_seed(0)
model = network()
loader = torch.utils.data.DataLoader(samples({"backward": [77]}), 6)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
options = {"loss_fn": torch.nn.MSELoss(), "output_dir": sys.argv[1], "num_gpus": 2}
fit(model, loader, optimizer, iterations=12, **options)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["launch", "fit"])
def test_the_command_in_the_message_of_a_stop_works(new_run, tmp_path, how):
    run = new_run("a run's folder")
    words = [ROOT / "tools/train_net.py", "--resume"]
    words += run.words(*planting(backward=[77]), ranks=2)
    if how == "fit":
        (script := tmp_path / "script.py").write_text(FIT_SCRIPT)
        words = [script, run.folder]
    with Job(words) as job:
        output = job.finish(expect=1)
    command = output.partition("at fault, run:\n")[2].splitlines()[0]
    assert sys.executable in shlex.split(command) and "--resume" not in command
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PYTHONPATH": PYTHONPATH})
    assert json.loads((run.folder / "explain_7.json").read_text())["samples"] == [77]


@pytest.mark.slow
def test_it_works_while_the_run_is_going(run, explain, tmp_path):
    pause = json.dumps([{"NAME": "Pause", "at": 9, "until": str(tmp_path / "go")}])
    words = [*planting(forward=[77]), *SKIP, "HOOKS", pause, "LOG_PERIOD", 9]
    with run.start(*words) as job:
        job.wait_until(lambda: run.iteration() == 8 and "model_0000007.pth" in run.checkpoints())
        job.wait_until(lambda: "model_0000007.pth" in (run.folder / "log.txt").read_text())
        assert explain(6, *words)["samples"] == [77]
        (tmp_path / "go").touch()
        job.finish()
    assert run.checkpoint()["iteration"] == 11
