"""What train_net.py does to a run folder, and what `--eval-only` makes of one."""

import pytest
import torch
import yaml

from engine import (
    DefaultTrainer,
    comm,
    default_argument_parser,
    default_setup,
    default_writers,
    hooks,
    load_config,
)
from engine.checkpoint import DetectionCheckpointer
from engine.utils import InputError, setup_logger
from tests.runs import assert_rising, fault
from tests.trainers import toy_trainer, trainer_with


def test_a_users_project_leaves_the_documented_files(unbroken):
    run = unbroken(ranks=2)
    names = {"config.yaml", "log.txt", "log.txt.rank1", "metrics.json", "results.json"}
    assert (
        names | {"last_checkpoint", "model_0000009.pth", "model_final.pth"} <= run.contents().keys()
    )
    assert {"nudge", "loss_fit", "total_loss", "lr", "time", "data_time"} <= run.metrics()[1].keys()
    assert run.results()["clean"]["fit"]["samples"] == 25
    assert "wrapper: DistributedDataParallel" in run.output
    # Three passes through 12 x 6 x 16 and 12 x 16 x 2 products, less the input's gradient.
    assert f"FLOPs: {2 * 12 * (2 * 6 * 16 + 3 * 16 * 2):,} in" in run.output


def test_a_new_run_moves_the_earlier_one_away_after_reading_its_weights(run):
    earlier = run.train("SOLVER.MAX_ITER", 12, ranks=2).contents()
    (run.folder / "notes.txt").write_text("mine")
    weights = run.checkpoint()["model"]
    run.train("SOLVER.MAX_ITER", 0, "MODEL.WEIGHTS", run.folder / "model_final.pth")
    moved = run.folder / "earlier_run_1"
    assert f"{moved}. --resume would have continued it" in run.output
    assert {path.name: path.read_bytes() for path in moved.iterdir()} == earlier
    assert (run.folder / "notes.txt").exists()
    assert (run.folder / "log.txt").read_text().count("Rank 0 of") == 1
    torch.testing.assert_close(run.checkpoint()["model"], weights)
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert saved["MODEL"]["WEIGHTS"] == str(moved / "model_final.pth")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("DATASETS.TRAIN", "noisey"), "Did you mean noisy?"),
        (("DATASETS.TEST", "noisy"), "evaluator_type"),
        (("MODEL.META_ARCHITECTURE", "Regresor"), "Did you mean Regressor?"),
        (("MODEL.WEIGHTS", "absent.pth"), "absent.pth"),
        (("HOOKS", "[{NAME: Nudge, sise: 1}]"), "Did you mean size? It takes Nudge(size=0.001)"),
        (("HOOKS", "[Nudge]"), "HOOKS"),
        (("SOLVER.OPTIMIZER", "AdamWW"), "Did you mean AdamW?"),
        (("SOLVER.BASE_RL", 1), "Did you mean SOLVER.BASE_LR?"),
        (("IMPORTS", "absent.py"), "absent.py"),
        (("TEST.EXPECTED_RESULTS", "[[fit, error, 1]]"), "[task, metric, value, tolerance]"),
        (("OUTPUT_DIR", "gs://bucket/run"), "where Hookline cannot write"),
    ],
)
def test_bad_input_leaves_an_earlier_run_where_it_is(run, words, message):
    earlier = run.train("SOLVER.MAX_ITER", 1).contents()
    run.train(*words, expect=2)
    assert message in run.output and "Traceback" not in run.output
    assert earlier.items() <= run.contents().items()


def test_two_trainers_in_one_process_do_not_mix_their_runs(run):
    cfg = load_config(default_argument_parser().parse_args(run.words("SOLVER.MAX_ITER=6")))
    for _ in range(2):
        results = DefaultTrainer(cfg).train()
    assert results == run.results()["clean"]
    assert (run.folder / "earlier_run_1" / "model_final.pth").exists()
    assert_rising(run)


@pytest.mark.parametrize("ranks", [1, 3])
def test_eval_only_repeats_the_final_figure_and_changes_no_record(run, ranks):
    sets = ("DATASETS.TEST", "[clean, two_samples]")
    trained = run.train(*sets, "SOLVER.MAX_ITER", 12, ranks=2).results()
    assert trained["two_samples"]["fit"]["samples"] == 2
    before = {k: v for k, v in run.contents().items() if not k.startswith(("log.txt", "results"))}
    (run.folder / "results.json").unlink()
    source = ("MODEL.WEIGHTS", run.folder / "model_final.pth") if ranks > 1 else ("--resume",)
    run.train("--eval-only", *sets, *source, ranks=ranks)
    assert run.results() == trained
    assert f"Evaluating the weights in {run.folder}/model_final.pth (iteration 11)" in run.output
    assert before.items() <= run.contents().items()


def test_eval_only_refuses_no_weights_and_partial_ones(run):
    assert "no weights to evaluate" in run.train("--eval-only", expect=2).output
    run.train("SOLVER.MAX_ITER", 1)
    assert (
        "wrong shape"
        in run.train("--eval-only", "--resume", "MODEL.ARGS.width", 8, expect=2).output
    )


def test_length_and_periods_in_epochs(run):
    epochs = ("SOLVER.MAX_EPOCHS", 5, "SOLVER.CHECKPOINT_EPOCHS", 2, "TEST.EVAL_EPOCHS", 3)
    run.train(*epochs)  # 100 samples in batches of 24
    assert run.checkpoint()["iteration"] == 20
    assert run.checkpoints() == ["model_0000008.pth", "model_0000016.pth", "model_final.pth"]
    assert [record["iteration"] for record in run.metrics() if "fit/error" in record] == [12, 21]


@pytest.mark.parametrize(("expected", "code"), [(25, 0), (27, 1)])
def test_expected_results_decide_the_exit_code(run, expected, code):
    rows = f"[[fit, samples, {expected}, 1]]"
    run.train("SOLVER.MAX_ITER", 1, "TEST.EXPECTED_RESULTS", rows, expect=code)
    assert ("is not met" in run.output) == bool(code)


def test_flags_may_stand_anywhere_among_the_overrides(capsys):
    parser = default_argument_parser()
    args = parser.parse_args(["SEED", "-1", "--resume", "SOLVER.NESTEROV=false", "--num-gpus", "2"])
    assert (args.opts, args.resume, args.num_gpus) == (
        ["SEED", "-1", "SOLVER.NESTEROV=false"],
        True,
        2,
    )
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--eval_only"])
    assert "Did you mean --eval-only?" in capsys.readouterr().err


def test_a_requeued_job_resumes_its_own_run_and_no_other(run, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    run.train("SOLVER.MAX_ITER", 5)
    run.train("DATASETS.TRAIN", "mistyped", expect=2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Training from iteration 5 to 8" in run.train("SOLVER.MAX_ITER", 8).output
    monkeypatch.setenv("SLURM_JOB_ID", "12")  # requeued before it ever got to begin
    assert "Training from iteration 0 to 9" in run.train("SOLVER.MAX_ITER", 9).output


def test_fine_tuning_from_the_folders_own_weights_survives_a_restart(run, tmp_path):
    run.train("SOLVER.MAX_ITER", 5)
    words = ("MODEL.WEIGHTS", run.folder / "model_final.pth", "--max-restarts", 1)
    run.train(*words, *fault("raise", 2, once=str(tmp_path / "once")))
    saved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert saved["MODEL"]["WEIGHTS"] == str(run.folder / "earlier_run_1/model_final.pth")


def own_script(args):
    """It has a logger and a file prefix of its own, and never asks about resuming."""
    default_setup(cfg := load_config(args), args)
    setup_logger(cfg.OUTPUT_DIR, name="project").info("a line of my own")
    trainer = toy_trainer()
    checkpointer = DetectionCheckpointer(trainer.model, cfg.OUTPUT_DIR, trainer=trainer)
    saver = hooks.PeriodicCheckpointer(checkpointer, 2, file_prefix="net")
    trainer.register_hooks([saver, hooks.PeriodicWriter(default_writers(cfg.OUTPUT_DIR))])
    trainer.train(0, cfg.SOLVER.MAX_ITER)


def test_a_script_of_ones_own_keeps_its_runs_apart_too(run):
    earlier = run.train("SOLVER.MAX_ITER", 4, main=own_script).contents()
    del earlier[".lock"]
    run.train("SOLVER.MAX_ITER", 2, main=own_script)
    assert {p.name: p.read_bytes() for p in (run.folder / "earlier_run_1").iterdir()} == earlier
    assert sorted(path.name for path in run.folder.glob("*.pth")) == [
        "net_0000001.pth",
        "net_final.pth",
    ]
    assert (run.folder / "log.txt").read_text().count("a line of my own") == 1
    assert_rising(run)


def fail_in_before_train(args):
    def refuse(_):
        raise InputError("not today")

    trainer_with(args, hooks.CallbackHook(before_train=refuse)).train()


def test_a_resume_that_fails_to_start_leaves_the_metrics_alone(run):
    before = run.train("SOLVER.MAX_ITER", 12).metrics()
    assert run.train("--resume", expect=2, main=fail_in_before_train).metrics() == before


def evaluate_on_rank_0_alone(args):
    lone = hooks.EvalHook(15, lambda: {"alone": 1}) if comm.is_main_process() else None
    trainer_with(args, lone).train()


def test_an_evaluation_on_rank_0_alone_hangs_nothing(run):
    run.train("DATASETS.TEST", "[]", ranks=2, main=evaluate_on_rank_0_alone)
    assert [record["iteration"] for record in run.metrics() if "alone" in record] == [14, 29, 40]


def test_an_optimizer_of_ones_own_is_clipped_too(run):
    class Trainer(DefaultTrainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.SGD(model.parameters(), lr=1)

    words = ("SOLVER.CLIP_GRADIENTS.ENABLED", True, "SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 1e-3)
    words += ("SOLVER.MAX_ITER", 1)
    trainer = Trainer(load_config(default_argument_parser().parse_args(run.words(*words))))
    trainer.train()
    assert max(p.grad.abs().max() for p in trainer.model.parameters()) == pytest.approx(1e-3)


def load_twice_from_the_folder(args):
    default_setup(cfg := load_config(args), args)
    for _ in ("teacher", "student"):
        checkpointer = DetectionCheckpointer(DefaultTrainer.build_model(cfg), cfg.OUTPUT_DIR)
        checkpointer.resume_or_load(cfg.MODEL.WEIGHTS, resume=False)
    DefaultTrainer(cfg).resume_or_load(resume=False)


def test_loading_weights_moves_no_file(run):
    earlier = run.train("SOLVER.MAX_ITER", 2).contents()
    run.train("MODEL.WEIGHTS", run.folder / "model_final.pth", main=load_twice_from_the_folder)
    del earlier["log.txt"]  # this launch's lines are appended at its end
    assert earlier.items() <= run.contents().items()
    assert not (run.folder / "earlier_run_1").exists()


def own_loop(args):
    """It has no trainer, and resumes only if asked to by a key that `default_setup` ignores."""
    default_setup(cfg := load_config(args), args)
    checkpointer = DetectionCheckpointer(DefaultTrainer.build_model(cfg), cfg.OUTPUT_DIR)
    extras = checkpointer.resume_or_load("", resume=cfg.LOG_PERIOD == 1)
    for iteration in range(extras.get("iteration", -1) + 1, cfg.SOLVER.MAX_ITER):
        checkpointer.save(f"model_{iteration:07d}", iteration=iteration)


def test_a_loop_without_a_trainer_keeps_runs_apart_and_resumes_in_place(run):
    earlier = run.train("SOLVER.MAX_ITER", 3, ranks=2).contents()
    run.train("SOLVER.MAX_ITER", 1, ranks=2, main=own_loop)
    run.train("SOLVER.MAX_ITER", 2, "LOG_PERIOD", 1, ranks=2, main=own_loop)
    assert {p.name: p.read_bytes() for p in (run.folder / "earlier_run_1").iterdir()} == earlier
    assert run.checkpoints() == ["model_0000000.pth", "model_0000001.pth"]
    assert (run.folder / "log.txt.rank1").read_text().count("Rank 1 of") == 2
    assert not (run.folder / "earlier_run_2").exists()


def loop_with_torch_save(args):
    default_setup(cfg := load_config(args), args)
    model = DefaultTrainer.build_model(cfg)
    DetectionCheckpointer(model, cfg.OUTPUT_DIR).resume_or_load("", resume=False)
    DefaultTrainer.build_optimizer(cfg, model).step()
    torch.save({}, f"{cfg.OUTPUT_DIR}/model_final.pth")


def test_a_loops_first_step_moves_the_earlier_run_before_its_own_files_are_written(run):
    earlier = run.train("SOLVER.MAX_ITER", 2).contents()
    run.train(main=loop_with_torch_save)
    assert {p.name: p.read_bytes() for p in (run.folder / "earlier_run_1").iterdir()} == earlier


class ResumingByItself(DefaultTrainer):
    """Its checkpointer holds the optimizer in place of the trainer, as in older projects."""

    def build_hooks(self):
        folder = self.cfg.OUTPUT_DIR
        self.checkpointer = DetectionCheckpointer(self.model, folder, optimizer=self.optimizer)
        return super().build_hooks()

    def resume_or_load(self, resume=True):
        self.start_iter = (
            self.checkpointer.resume_or_load("", resume=resume).get("iteration", -1) + 1
        )


def resume_in_an_override(args):
    trainer_with(args, trainer_class=ResumingByItself).train()


def test_an_override_of_resume_or_load_continues_in_place(run):
    run.train("SOLVER.MAX_ITER", 2, main=resume_in_an_override)
    run.train("--resume", "SOLVER.MAX_ITER", 4, main=resume_in_an_override)
    assert "Training from iteration 2 to 4" in run.output
    assert not (run.folder / "earlier_run_1").exists()


def open_a_teachers_folder_and_save_on_rank_0(args):
    default_setup(cfg := load_config(args), args)
    teacher_cfg = cfg.clone()
    teacher_cfg.defrost()
    teacher_cfg.OUTPUT_DIR += "-teacher"
    DefaultTrainer(teacher_cfg).resume_or_load()
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    if comm.is_main_process():
        trainer.checkpointer.save("initial")
    trainer.train()


def test_a_second_trainer_and_an_early_save_leave_the_earlier_run_whole(run):
    earlier = run.train("SOLVER.MAX_ITER", 2, ranks=2).contents()
    run.train("SOLVER.MAX_ITER", 1, ranks=2, main=open_a_teachers_folder_and_save_on_rank_0)
    assert {p.name: p.read_bytes() for p in (run.folder / "earlier_run_1").iterdir()} == earlier
    assert "initial.pth" in run.contents() and not (run.folder / "earlier_run_2").exists()
