import functools
import http.server
import threading
from pathlib import Path

import pytest

from engine.config import CfgNode, files, flatten, get_cfg
from engine.utils import InputError

CASES = Path(__file__).parent / "cases"
GOOD = [path for path in sorted(CASES.iterdir()) if not path.name.startswith("bad_")]


@pytest.mark.parametrize("path", GOOD, ids=lambda path: path.name)
def test_every_spelling_gives_the_same_config(load, path):
    expected = flatten(get_cfg()) | {
        "SOLVER.BASE_LR": 0.001,
        "SOLVER.MAX_ITER": 1000,
        "SOLVER.STEPS": (600, 800),
        "SOLVER.NESTEROV": True,
        "SOLVER.GAMMA": 1.0,
        "DATASETS.TRAIN": ("digits_train",),
    }
    assert repr(flatten(load(path=path))) == repr(expected)


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("bad_base_cycle", 1, "cycle"),
        ("bad_section_twice", 4, "SOLVER appears twice"),
        ("bad_tab", 2, "Indent with spaces"),
        ("bad_typo", 2, r"Did you mean SOLVER\.BASE_LR\?"),
        ("bad_wrong_level", 1, r"Did you mean SOLVER\.BASE_LR\?"),
    ],
)
def test_bad_cases_name_file_line_and_cause(load, name, line, cause):
    with pytest.raises(InputError, match=rf"{name}\.yaml, line {line}: .*{cause}"):
        load(path=CASES / f"{name}.yaml")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("SEED: 1\nSOLVER:\n  MAX_ITER: 1.5", 3, "SOLVER.MAX_ITER must be a whole number"),
        ("SOLVER:\n  BASE_LR:\n", 2, "has no value"),
        ("SOLVER:\n  BASE_LR:0.1", 1, "SOLVER is a section.*space after each colon"),
        ("SOLVER:\nBASE_LR: 0.1", 2, "Did you mean SOLVER.BASE_LR"),
        ("SOLVER:\n  LR: 0.1", 2, "Did you mean SOLVER.BASE_LR"),
        ("solver:\n  BASE_LR: 0.1", 1, "Did you mean SOLVER"),
        ("SOLVER:\n  GAMMA: 1\n NESTEROV: true", 3, "indentation"),
        ("SEED: 1\nOUTPUT_DIR: 'a\nLOG_PERIOD: 1\n", 2, "quotes"),
        ("SEED: 1\n---\nSEED: 2", 2, "second '---'"),
        ("SEED: 1\nOUTPUT_DIR: \0", 2, "character 0x0"),
        ("```yaml\nSEED: 1\n```", 1, "code fence"),
        ("SOLVER: !!map 1", 1, "tag !!map"),
        ('OUTPUT_DIR: "runs\\U20240101"', 1, "single quotes"),
        ("SEED=1", 1, "KEY: value"),
        ('OUTPUT_DIR: "runs\\model"', 1, "single quotes"),
        ("HOOKS:\n- NAME: A\n  NAME: B", 3, "NAME appears twice"),
        ("HOOKS: [{NAME: A, size: (1, 2)}]", 1, "square brackets"),
        ("SEED: !!python/object/apply:eval ['1']", 1, "tag .* is not allowed"),
        ("HOOKS: &loop [*loop]", 1, "recursive"),
        ("MODEL:\n  ARGS:\n    _BASE_: a.yaml", 3, "top level"),
        ("SEED: 1\n_BASE_: absent.yaml", 2, "no config file .*absent.yaml"),
        ("VIS_PERIOD: 5", 1, "Detectron2.*put_image"),
        ("MODEL:\n  ROI_HEADS:\n    NUM_CLASSES: 3", 3, "Detectron2.*come from the data"),
        ("MODEL:\n  RESNETS:\n    DEPTH: 50", 2, "Detectron2.*configs/detection"),
        ("ZZZ: 1", 1, "MODEL.ARGS.*define_key"),
    ],
)
def test_mistakes_name_file_line_and_cause(load, text, line, cause):
    with pytest.raises(InputError, match=rf"mine\.yaml, line {line}: .*{cause}"):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "SOLVER.GAMMA: 0.5",
        "SOLVER:\xa0\n  GAMMA:\xa00.5",
        "---\nSOLVER: {GAMMA: .5}  # halve\nTEST:\n...",
        "SOLVER:\n\xa0\xa0GAMMA: '0.5'",
        '{"SOLVER": {"GAMMA": 5e-1}}',
        "SOLVER:\n  <<: {GAMMA: 0.2, NESTEROV: no}\n  GAMMA: !!float 0.5",
        "SOLVER:\n  GAMMA: 0.5\n  STEPS: !!python/tuple [30000]",
    ],
)
def test_other_ways_to_write_yaml(load, text):
    expected = get_cfg()
    expected.SOLVER.GAMMA = 0.5
    assert load(text) == expected


def test_empty_file_changes_nothing(load):
    assert load("# nothing yet\n") == get_cfg()


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_windows_paths_survive(load, quote):
    path = r"C:\Users\new data\train, v2"
    cfg = load(f'OUTPUT_DIR: {quote}{path}{quote}\nDATASETS:\n  TRAIN: ("{path}",)')
    assert (path, (path,)) == (cfg.OUTPUT_DIR, cfg.DATASETS.TRAIN)


def test_free_form_values_have_their_types_inferred(load):
    cfg = load(
        "HOOKS:\n- {NAME: A, rates: [1e-4], tag: '1e-4'}\n"
        "MODEL:\n  ARGS:\n    deep: {on: true, id: 007, 1: ~, layer.0: 2024-01-02}\n"
        "    betas: (0.9, 1e-2)"
    )
    assert cfg.HOOKS == [{"NAME": "A", "rates": [0.0001], "tag": "1e-4"}]
    assert cfg.MODEL.ARGS.deep == {"on": True, "id": "007", 1: None, "layer.0": "2024-01-02"}
    assert cfg.MODEL.ARGS.betas == (0.9, 0.01)


def test_bases_apply_in_order_relative_to_each_file(load, write):
    write("root.yaml", "SEED: 1\nLOG_PERIOD: 1\nMODEL: {ARGS: {a: 1}}")
    write("sub/left.yaml", "_BASE_: ../root.yaml\nSEED: 2")
    write("sub/right.yaml", "_BASE_: ..\\root.yaml\nLOG_PERIOD: 3")
    cfg = load("MODEL: {ARGS: {b: 2}}\n_BASE_: [sub/left.yaml, sub/right.yaml]")
    assert (cfg.SEED, cfg.LOG_PERIOD, cfg.MODEL.ARGS) == (1, 3, {"a": 1, "b": 2})
    merged = CfgNode.load_yaml_with_base("mine.yaml")
    assert merged == {"SEED": 1, "LOG_PERIOD": 3, "MODEL": {"ARGS": {"a": 1, "b": 2}}}


def test_mistake_in_a_base_names_the_base(load, write):
    write("base.yaml", "\nSEDE: 1")
    with pytest.raises(InputError, match=r"base\.yaml, line 2: .*SEED"):
        load("_BASE_: base.yaml")


def test_long_cycle(load, write):
    write("sub/other.yaml", "_BASE_: ../mine.yaml")
    with pytest.raises(InputError, match=r"other\.yaml, line 1: .*cycle"):
        load("_BASE_: sub/other.yaml")


def test_url_and_its_relative_base(load, write, tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write("site/base.yaml", "SEED: 5")
    write("site/sub/child.yaml", "_BASE_: ../base.yaml\nLOG_PERIOD: 7")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            cfg = load(f"_BASE_: {url}/sub/child.yaml")
            with pytest.raises(InputError, match=r"absent\.yaml"):
                load(path=f"{url}/absent.yaml")
        finally:
            server.shutdown()
    assert (cfg.SEED, cfg.LOG_PERIOD) == (5, 7)


def test_installed_configs_are_the_fallback(load, write, tmp_path, monkeypatch):
    assert files.installed_configs() == Path(__file__).resolve().parents[2] / "configs"
    write("installed/start/small.yaml", "SEED: 9")
    monkeypatch.setattr(files, "installed_configs", lambda: tmp_path / "installed")
    for name in ("start/small.yaml", "configs/start/small.yaml", "./configs/start/small.yaml"):
        assert load(path=name).SEED == load(f"_BASE_: {name}").SEED == 9
    with pytest.raises(InputError, match=r"Did you mean start/small\.yaml"):
        load(path="start/smal.yaml")
    write("start/small.yaml", "SEED: 1")
    assert load(path="start/small.yaml").SEED == 1


def test_import_beside_the_config_is_found(load, write):
    beside = write("project/net.py", "")
    write("project/both.py", "")
    write("both.py", "")
    path = write("project/run.yaml", "IMPORTS: [net.py, both.py, absent.py, json]")
    assert (str(beside), "both.py", "absent.py", "json") == load(path=path).IMPORTS


def test_file_sets_keys_that_its_imports_define(load, write):
    write("keys_of_mine.py", "from engine.config import define_key\ndefine_key('MY.DEPTH', 3, '')")
    assert load("MY: {DEPTH: 1e1}\nIMPORTS: keys_of_mine.py").MY.DEPTH == 10


def test_python_file_is_not_run_as_a_config(load, write):
    with pytest.raises(InputError, match="LazyConfig"):
        load(path=write("lazy.py", "raise SystemExit"))
