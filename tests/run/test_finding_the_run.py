"""A run that is not where `--resume` looks: moved by a later launch, or on another machine."""

import re
import shlex
import shutil

import pytest

from engine import comm
from tests.runs import assert_rising, assert_same_bits, fault
from tools import train_net


def advice(run):
    return [shlex.split(words) for words in re.findall(r"command with: (.*)", run.output)]


@pytest.mark.parametrize("has_saved", [False, True])
def test_the_logged_words_continue_the_run_after_a_forgotten_resume(new_run, unbroken, has_saved):
    run = new_run("my run").train(*fault("SIGTERM", 21), expect=143)
    with pytest.raises(ZeroDivisionError):
        run.train(*fault("raise", 12 if has_saved else 2))
    run.output = (run.folder / "log.txt").read_text()
    (words,) = advice(run)
    assert "had saved model_0000022.pth" in run.output
    assert advice(run.train("--resume", *fault("SIGTERM", 13), expect=143)) == [words]

    assert "Training from iteration 23" in run.train(*words).output
    run.folder = run.folder / "earlier_run_1"
    assert_same_bits(run, unbroken())
    assert_rising(run)


def on_own_disks(args):
    """OUTPUT_DIR ends in a letter for each rank, which names its machine's disk."""
    root, _, disks = args.opts[-1].rpartition("/")
    args.opts[-1] = f"{root}/{disks[comm.get_rank()]}"
    train_net.main(args)


@pytest.fixture
def train(run, tmp_path):
    def train(disks, *words, expect=0):
        words = (*words, "OUTPUT_DIR", tmp_path / disks)
        return run.train(*words, ranks=2, expect=expect, main=on_own_disks).output

    return train


def test_a_checkpoint_on_another_machine_alone_is_refused(train, new_run, unbroken, tmp_path):
    train("ab", *fault("SIGTERM", 11), expect=143)
    for words in (["--resume"], ["--resume", "--eval-only"]):
        output = train("ba", *words, expect=2)
        assert re.search(rf"is in {tmp_path}/a on \S+ \(rank 1\).* from {tmp_path}/b", output)
        assert "anew" not in output and not (tmp_path / "b" / "config.yaml").exists()
    shutil.copytree(tmp_path / "a", tmp_path / "b", dirs_exist_ok=True)
    assert "later checkpoint" not in train("ba", "--resume")
    assert_same_bits(new_run("b"), unbroken(ranks=2))

    output = train("ab", "--resume", "SOLVER.MAX_ITER", 14)
    assert f"later checkpoint, of iteration 39: {tmp_path}/b/model_final.pth on" in output


@pytest.mark.slow
def test_a_requeue_whose_first_machine_has_another_disk_is_refused(train, new_run, monkeypatch):
    new_run("c").train("SOLVER.MAX_ITER", 1)  # another job's run
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    train("ab", *fault("SIGTERM", 1), expect=143)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for disks in ("ba", "ca"):
        assert "(rank 1), but is read from" in train(disks, expect=2)
    assert "Training from iteration 3" in train("ac", "SOLVER.MAX_ITER", 4)
