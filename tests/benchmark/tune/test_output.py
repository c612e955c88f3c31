"""The tuned config, which must give the same job from any folder."""

import sys

import pytest

from engine import default_argument_parser, load_config
from engine.benchmark.tune.output import TunedConfig
from engine.config import differences, import_user_modules
from engine.utils import InputError


def loaded(*words):
    args = default_argument_parser().parse_args(list(map(str, words)))
    return load_config(args), args.config_file, args.opts


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project: #1"
    (folder / "mlp").mkdir(parents=True)
    for name in ("book.txt", "weights.pth", "tuned_output_module.py", "mlp/vocabulary.json"):
        (folder / name).write_text("")
    (folder / "base.yaml").write_text("SOLVER: {MAX_EPOCHS: 2}\nDATASETS: {TRAIN: [book.txt]}\n")
    (folder / "mine.yaml").write_text("_BASE_: base.yaml\nMODEL: {ARGS: {KIND: mlp}}\n")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["SOLVER.MAX_ITER", "40000"],
        ["SOLVER.MAX_ITER", "7", "SOLVER.MAX_EPOCHS", "3"],
        ["SOLVER.MAX_EPOCHS=3", "SOLVER.MAX_ITER=7"],
        ["SOLVER.STEPS", "(1, 2)", "SOLVER.BASE_LR", "1e-5", "SOLVER.WEIGHT_DECAY_NORM", "None"],
        ["MODEL.ARGS", "{A: {B: 1e-3}, C: 'no'}", "MODEL.ARGS.D", "größe: 1 # 2"],
        ["SOLVER", "{BASE_LR: 0.5, AMP: {ENABLED: true}}", "HOOKS", "[{NAME: EMA, decay: 0.9}]"],
        ["MODEL.CHANNELS_LAST", "False", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", "out"],
    ],
)
def test_it_is_the_starting_config_with_the_changes(project, tmp_path, monkeypatch, overrides):
    cfg, *source = loaded("--config-file", "mine.yaml", *overrides)
    TunedConfig("new/fast.yaml", cfg, *source).write({"MODEL.CHANNELS_LAST": True}, ["a\nb " * 60])
    monkeypatch.chdir(tmp_path)
    tuned = loaded("--config-file", project / "new/fast.yaml")[0]
    assert {key: new for key, _, new in differences(cfg, tuned)} == {
        "MODEL.CHANNELS_LAST": True,
        "DATASETS.TRAIN": (str(project / "book.txt"),),
    }


def test_inputs_in_the_working_directory_are_named_by_their_whole_paths(project):
    words = ["IMPORTS", "[tuned_output_module, json]", "MODEL.WEIGHTS", "weights.pth"]
    words += ["MODEL.ARGS.WORDS", "mlp/vocabulary.json", "MODEL.ARGS.KIND", "mlp"]
    words += ["HOOKS", "[{NAME: Mine, root: mlp}]"]
    output = TunedConfig("fast.yaml", *loaded(*words, "MODEL.DEVICE", "cpu"))
    output.write({}, [])
    assert output.notes == [
        "If MODEL.ARGS.KIND mlp is a path, make it absolute to run from elsewhere."
    ]
    tuned = loaded("--config-file", "fast.yaml")[0]
    assert list(tuned.IMPORTS) == [f"{project}/", "tuned_output_module", "json"]
    assert tuned.HOOKS[0]["root"] == str(project / "mlp")
    assert str(project / "weights.pth") == tuned.MODEL.WEIGHTS
    assert dict(tuned.MODEL.ARGS) == {"WORDS": str(project / "mlp/vocabulary.json"), "KIND": "mlp"}
    assert "DEVICE: cpu" in (project / "fast.yaml").read_text(), (
        "another machine has another default"
    )


@pytest.mark.parametrize("output", ["mine.yaml", "./base.yaml"])
def test_it_never_replaces_a_file_that_it_builds_on(project, output):
    with pytest.raises(InputError, match="which the tuned config builds on"):
        TunedConfig(output, *loaded("--config-file", "mine.yaml"))


def test_a_package_without_an_init_file_is_found_from_another_folder(
    project, tmp_path, monkeypatch
):
    (project / "mlp" / "sizes.py").write_text("WIDTH = 7")
    (project / "mlp" / "nets.py").write_text("from mlp.sizes import WIDTH")
    TunedConfig("fast.yaml", *loaded("IMPORTS", "mlp.nets")).write({}, [])
    monkeypatch.chdir(tmp_path)
    sys.path.remove(str(project))
    import_user_modules(loaded("--config-file", project / "fast.yaml")[0].IMPORTS)
    assert sys.modules.pop("mlp.nets").WIDTH == 7
    del sys.modules["mlp.sizes"], sys.modules["mlp"]
