"""Configs past a limit are refused with one line, and large real ones load."""

import pytest
import yaml

from engine.config import get_cfg
from engine.utils import InputError

DEEP, MANY, LONG = "more than 32 levels", "more than 200,000 keys", "more than 4,000,000 char"


def args(*lines):
    return "MODEL:\n  ARGS:\n" + "".join(f"    {line}\n" for line in lines)


def aliases(first, template, count):
    """Anchors that each use the one before, in place of the template's `@`."""
    rest = (f"a{i + 1}: &a{i + 1} {template.replace('@', f'*a{i}')}" for i in range(count))
    return args(f"a0: &a0 {first}", *rest)


FILES = {
    "lists": (args("a: " + "[" * 5000 + "]" * 5000), DEEP),
    "unclosed": (args("a: " + "{a: " * 5000), DEEP),
    "blocks": ("HOOKS:\n" + "- " * 5000 + "1", DEEP),
    "indented": ("".join(f"{' ' * i}a:\n" for i in range(2000)), DEEP),
    "brackets in text": (args("a: " + "(" * 5000 + ")" * 5000), DEEP),
    "brackets in a list": (args("a: [" + "(" * 5000 + "]"), DEEP),
    "brackets in quotes": ("HOOKS: '" + "[" * 5000 + "]" * 5000 + "'", DEEP),
    "dotted key": ("? MODEL.ARGS" + ".a" * 5000 + "\n: 1", DEEP),
    "chain of aliases": (aliases("1", "[@]", 2000), DEEP),
    "chain of merges": (aliases("{a: 1}", "{<<: @}", 2000), DEEP),
    "aliases": (aliases("x", "[@, @, @, @, @, @, @, @, @]", 20), MANY),
    "merges": (aliases("{a: 1}", "{<<: [@, @, @, @, @, @, @, @, @]}", 12), MANY),
    "aliases of a tuple": (aliases("(" + "1," * 5000 + ")", "[@, @, @, @]", 4), MANY),
    "aliases of text": (aliases("x" * 50_000, "[@, @, @, @]", 4), LONG),
    "long tuple": ("SOLVER:\n  STEPS: (" + "(1,)," * 90_000 + ")", MANY),
    "recursive merge": (args("a: &a {b: {<<: *a}}"), "recursive"),
    "long integer": ("SEED: " + "9" * 5000, "must be a whole number"),
    "long float": ("SOLVER.GAMMA: " + "9" * 5000, "must be a number"),
}


def assert_one_line(refusal):
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 500


@pytest.mark.parametrize(("text", "cause"), FILES.values(), ids=FILES)
def test_a_file_past_a_limit_is_refused_at_its_line(load, text, cause):
    with pytest.raises(InputError, match=rf"mine\.yaml, line \d+: .*{cause}") as refusal:
        load(text)
    assert_one_line(refusal)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["MODEL.ARGS.a", "[" * 5000 + "]" * 5000], DEEP),
        (["MODEL", "{ARGS: " + "{a: " * 5000 + "1" + "}" * 5001], DEEP),
        (["MODEL.ARGS" + ".a" * 5000 + "=1"], DEEP),
        (["MODEL.ARGS" + ".a" * 30, "{a: " * 30 + "1" + "}" * 30], DEEP),
        (["SOLVER.STEPS", "1," * 200_000], MANY),
        (["SEED", "9" * 5000], "must be a whole number"),
    ],
    ids=["lists", "section", "key", "key and value", "long list", "long integer"],
)
def test_an_override_past_a_limit_is_refused(words, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        get_cfg().merge_from_list(words)
    assert_one_line(refusal)


@pytest.mark.parametrize("text", ["[" + "1," * 200_001 + "]", "\n- 1" * 200_001], ids=["[]", "-"])
def test_a_long_list_is_refused_before_it_is_parsed(load, text):
    with pytest.raises(InputError, match="more than 200,000 lines or commas"):
        load("HOOKS: " + text)


def test_kinds_of_nesting_add_up(load):
    value = "".join(f"{' ' * i}a:\n" for i in range(1, 31)) + " " * 32 + "(" * 32 + ")" * 32
    with pytest.raises(InputError, match=DEEP):
        load("MODEL.ARGS" + ".a" * 30 + ":\n" + value)


def test_a_device_or_a_huge_file_is_not_read_to_its_end(load, tmp_path):
    with open(tmp_path / "weights.pth", "wb") as file:
        file.truncate(10**11)
    for path in ("/dev/zero", "weights.pth"):
        with pytest.raises(InputError, match=f"{path} is larger than 4,000,000 bytes"):
            load(path=path)


@pytest.mark.parametrize(("files", "branches"), [(150, 1), (30, 3)])
def test_long_and_branching_bases_are_refused(load, write, files, branches):
    for number in range(files):
        write(f"{number}.yaml", f"_BASE_: {[f'{number + 1}.yaml'] * branches}")
    write(f"{files}.yaml", "SEED: 7")
    with pytest.raises(InputError, match="more than 100 files"):
        load(path="0.yaml")
    assert load(path=f"{files - 3}.yaml").SEED == 7


def test_the_bases_count_towards_the_size(load, write):
    write("base.yaml", args("a: '" + "," * 120_000 + "'"))
    with pytest.raises(InputError, match=MANY):
        load("_BASE_: [base.yaml, base.yaml]")


def test_a_config_at_the_depth_limit_loads_and_so_does_its_dump(load):
    text = args(
        "base: &base {width: 8}",
        "copy: {<<: *base, depth: 2}",
        "deep: " + "[" * 29 + "1" + "]" * 29,
        "pattern: '" + "(" * 50 + ")" * 50 + "'",
    )
    cfg = load(text)
    assert yaml.safe_load(text)["MODEL"]["ARGS"] == cfg.MODEL.ARGS
    assert load(cfg.dump()) == cfg


@pytest.mark.slow
def test_the_class_names_of_imagenet_21k_fit(load):
    names = [f"n{number:08} a class with a long name" for number in range(21_841)]
    cfg = load(yaml.safe_dump({"MODEL": {"CLASSES": names, "ARGS": {"weights": [0.5] * 21_841}}}))
    assert list(load(cfg.dump()).MODEL.CLASSES) == names


def test_a_job_exits_with_one_line_also_for_the_config_in_its_folder(run, write):
    bomb = FILES["aliases"][0]
    output = run.train("--config-file", write("mine.yaml", bomb), expect=2).output
    assert MANY in output and output.count("\n") == 1
    run.train("SOLVER.MAX_ITER", 1)
    (run.folder / "config.yaml").write_text(bomb)
    output = run.train("--resume", expect=2).output
    assert MANY in output and "delete it" in output and output.count("\n") == 1
