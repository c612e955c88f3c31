"""What train_net.py does to a run folder, and what `--eval-only` makes of one."""

import pytest
import torch
import yaml

from engine import DefaultTrainer, default_argument_parser, load_config
from tests.runs import assert_rising


def test_a_users_project_leaves_the_documented_files(unbroken):
    run = unbroken(ranks=2)
    names = {"config.yaml", "log.txt", "log.txt.rank1", "metrics.json", "results.json"}
    assert (
        names | {"last_checkpoint", "model_0000009.pth", "model_final.pth"} <= run.contents().keys()
    )
    assert {"nudge", "loss_fit", "total_loss", "lr", "time", "data_time"} <= run.metrics()[1].keys()
    assert run.results()["clean"]["fit"]["samples"] == 25
    assert "wrapper: DDP" in run.output
    # Three passes through 12 x 6 x 16 and 12 x 16 x 2 products, less the input's gradient.
    assert f"FLOPs: {2 * 12 * (2 * 6 * 16 + 3 * 16 * 2) / 1e9:.4g} G" in run.output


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
