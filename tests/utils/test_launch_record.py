"""A restart reads the config files of the job's first launch."""

import os
import stat
import sys
from pathlib import Path

import pytest
import yaml

from engine import launch
from engine.config import get_cfg
from engine.utils import launch_record
from tests.runs import ROOT, assert_same_bits, fault
from tools import train_net


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(launch_record, "_written", set())
    return tmp_path / "cache"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "base.yaml").write_text("SEED: 1")
    (tmp_path / "mine.yaml").write_text("_BASE_: base.yaml\nOUTPUT_DIR: first")
    return tmp_path / "mine.yaml"


def settings(path):
    cfg = get_cfg()
    cfg.merge_from_file(path)
    return cfg.SEED, cfg.OUTPUT_DIR


def records(cache):
    return list(cache.glob("*/*"))


@pytest.mark.parametrize("name", ["mine.yaml", "base.yaml"])
@pytest.mark.parametrize("text", ["SEED: 2\nOUTPUT_DIR: next", "SEED: [", None])
@pytest.mark.parametrize(
    ("job", "count"),
    [
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ],
)
def test_a_restart_ignores_an_edited_broken_or_deleted_file(
    config, monkeypatch, job, count, name, text
):
    warnings = []
    monkeypatch.setattr(launch_record.logger, "warning", lambda _, path: warnings.append(path))
    monkeypatch.setenv(job, "7")
    assert settings(config) == (1, "first")
    changed = config.with_name(name)
    changed.unlink() if text is None else changed.write_text(text)
    monkeypatch.setenv(count, "1")
    assert settings(config) == settings(config) == (1, "first")
    assert warnings == [str(changed)]


def test_only_a_restart_of_the_same_command_gets_the_record(config, monkeypatch):
    def seed(job, restarts, *arguments):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return settings(config)[0]

    assert seed("7", 0, "--dist-url", "tcp://node1:1") == 1
    config.write_text("SEED: 2")
    assert seed("7", 0, "--dist-url", "tcp://node1:1") == 2  # a second read, which is not recorded
    assert seed("7", 1, "--dist-url", "tcp://node2:1", "--resume") == 1
    assert seed("8", 1, "--dist-url", "tcp://node1:1") == seed("7", 1, "--eval-only") == 2
    config.write_text("SEED: 3")
    assert seed("7", 2, "--eval-only") == 2


def test_the_record_is_private_and_lasts_until_the_job_succeeds(config, cache, monkeypatch):
    settings(config)
    assert not records(cache)  # this job cannot be restarted
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(ZeroDivisionError):
        launch(lambda: settings(config)[0] / 0, 1, device="cpu")
    assert {stat.S_IMODE(path.stat().st_mode) for path in cache.rglob("*")} == {0o700, 0o600}
    launch(lambda: settings(config), 1, device="cpu")
    assert not records(cache)


def test_old_records_are_removed(config, cache, monkeypatch):
    for job in "123":
        monkeypatch.setenv("SLURM_JOB_ID", job)
        settings(config)
        if job == "1":
            (old,) = records(cache)
            os.utime(old, (0, 0))
    assert len(records(cache)) == 2 and not old.exists()


def test_a_record_that_cannot_be_written_ends_no_job(config, cache, monkeypatch):
    cache.mkdir()
    (cache / f"hookline-launches-{os.getuid()}").write_text("a file in the folder's place")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for restarts in "01":
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        launch(lambda: settings(config), 1, device="cpu")


def edit_the_config_after_the_crash(args):
    try:
        train_net.main(args)
    except ZeroDivisionError:
        Path(args.console).with_name("seed").write_text(
            str(yaml.safe_load(Path(args.opts[1], "config.yaml").read_text())["SEED"])
        )
        Path(args.config_file).write_text("SOLVER: [")
        raise


def test_a_restart_before_the_first_checkpoint_keeps_the_config_and_the_chosen_seed(
    run, new_run, config, cache, tmp_path
):
    config.write_text(f"_BASE_: {ROOT}/tests/project.yaml\nSEED: -1\nSOLVER: {{MAX_ITER: 4}}")
    words = ("--config-file", config, "--max-restarts", 1)
    crash = fault("raise", 2, once=str(tmp_path / "once"))
    run.train(*words, *crash, main=edit_the_config_after_the_crash)
    assert run.output.count("has changed since the job's first launch") == 1
    seed = (tmp_path / "seed").read_text()
    assert_same_bits(run, new_run("unbroken").train("SEED", seed, "SOLVER.MAX_ITER", 4))
    assert not records(cache)
