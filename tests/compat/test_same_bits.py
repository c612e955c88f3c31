"""Detectron2's own scripts under the runner, against the same scripts on Detectron2's engine."""

import pytest
import torch

from tests.detectron2_project import ITERATIONS, assert_same_weights, needs_scripts

pytestmark = [pytest.mark.detectron2, needs_scripts]

KEEP = {"runner": ["--keep-loader"]}
QUICK = [
    ("train_net", "mask"),
    ("lazyconfig_train_net", "retinanet"),
    ("plain_train_net", "keypoint"),
    ("pointrend_train_net", "pointrend"),
]
# Only its own script knows the keys of PointRend's config.
OTHERS = [
    pytest.param(script, config, marks=pytest.mark.slow)
    for script, _ in QUICK
    for config in ("mask", "retinanet", "keypoint")
    if (script, config) not in QUICK
]


@pytest.mark.parametrize(("script", "config"), QUICK + OTHERS)
def test_a_script_ends_with_detectron2s_bits(new_script_run, by_detectron2, script, config):
    ours, theirs = new_script_run("ours", script, config).run(**KEEP), by_detectron2(script, config)
    assert_same_weights(ours, theirs)
    assert ours.load()["iteration"] == ITERATIONS - 1 and "format_version" in ours.load()
    first, last = (ours.load(name)["model"] for name in ("model_0000003.pth", "model_final.pth"))
    assert any(not torch.equal(first[name], last[name]) for name in last if "weight" in name)
    for name in ("total_loss", "lr", "bbox/AP"):
        values, expected = dict(ours.metrics(name)), dict(theirs.metrics(name))
        assert {at: values[at] for at in expected} == pytest.approx(expected, nan_ok=True)
    saved = [{path.name for path in run.folder.glob("model_*")} for run in (ours, theirs)]
    assert saved[0] == saved[1]


def stopped_at_7(run, folder):
    stopped = run.copy(folder)
    (folder / "last_checkpoint").write_text("model_0000007.pth")
    for name in ("model_0000011.pth", "model_final.pth"):
        (folder / name).unlink()
    return stopped


@pytest.mark.parametrize(
    ("script", "config"), [*QUICK[:2], pytest.param(*QUICK[2], marks=pytest.mark.slow)]
)
def test_a_run_of_detectron2s_is_finished_alike(by_detectron2, tmp_path, script, config):
    begun = by_detectron2(script, config)
    theirs = stopped_at_7(begun, tmp_path / "theirs").run("--resume", runner=None)
    ours = stopped_at_7(begun, tmp_path / "ours").run("--resume", **KEEP)
    assert_same_weights(ours, theirs)
    assert ours.starts() == [8]


@pytest.mark.parametrize(("script", "config"), QUICK[:2])
def test_plain_detectron2_opens_the_config_and_the_weights(new_script_run, script, config):
    ours = new_script_run("ours", script, config)
    ours.run(
        *ours.overrides(
            HOOKS='[{"NAME": "GradNorm", "period": 5}]', SOLVER__MAX_TO_KEEP=1, LOG_PERIOD=5
        )
    )
    assert sorted(path.name for path in ours.folder.glob("model_0*")) == ["model_0000011.pth"]
    assert [at for at, _ in ours.metrics("grad_norm/total")] == [4, 9]
    theirs = new_script_run("theirs", script, ours.folder / "config.yaml")
    key = "train.init_checkpoint" if ours.is_lazy else "MODEL.WEIGHTS"
    weights = theirs.overrides(**{key: ours.folder / "model_final.pth"})
    theirs.run("--eval-only", *weights, runner=None)
    detections = "inference/coco_instances_results.json"
    if ours.is_lazy:  # its evaluator writes no file
        scores = [
            [x for x in run.output.splitlines() if "copypaste" in x] for run in (ours, theirs)
        ]
        assert scores[0][-1].split()[-1] == scores[1][-1].split()[-1]
    else:
        assert (ours.folder / detections).read_text() == (theirs.folder / detections).read_text()
    assert "not found in the checkpoint" not in theirs.output
