"""The bundled examples give the same bits under a release's code, taken from git, and today's."""

import functools
import json
import signal

import pytest
import torch

from tests.release.checkout import RELEASES, ROOT, extract, is_in_history, run_python
from tests.release.outcome import read_curves, read_launches, read_results, read_weights

pytestmark = pytest.mark.slow

SHORT = ["SOLVER.MAX_ITER", 30, "SOLVER.WARMUP_ITERS", 5, "LOG_PERIOD", 5, "TEST.EVAL_PERIOD", 10]
GPT = [
    *("--config-file", "examples/gpt.yaml", "SOLVER.ACCUMULATE_STEPS", 2),
    *("MODEL.ARGS.WIDTH", 32, "MODEL.ARGS.CONTEXT", 32, "MODEL.ARGS.DROPOUT", 0.1),
]
# The order of a sum over the ranks shows only with three or more.
EXAMPLES = {
    "quickstart": ["--config-file", "quickstart/digits.yaml", "--num-gpus", 2],
    "gpt-single": GPT,
    "gpt-ddp": [*GPT, "--num-gpus", 3, "PARALLEL.STRATEGY", "ddp"],
    "gpt-zero": [*GPT, "--num-gpus", 3, "PARALLEL.STRATEGY", "zero"],
    "gpt-fsdp": [*GPT, "--num-gpus", 3, "PARALLEL.STRATEGY", "fsdp"],
    "gpt-pipeline": [*GPT, "--num-gpus", 2, "PARALLEL.STRATEGY", "pipeline"],
    # On the CPU, dp does not split the batch.
    "gpt-dp": [*GPT, "--num-gpus", 2, "PARALLEL.STRATEGY", "dp"],
    "gan": ["--config-file", "examples/gan_digits.yaml", "--num-gpus", 2],
}
SIGNAL_AT = 13
TERMINATE = [
    *("IMPORTS", '["tests.release.project"]'),
    *("HOOKS", json.dumps([{"NAME": "Terminate", "at": SIGNAL_AT}])),
]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The folder with the release's code."""
    if not is_in_history(request.param):
        pytest.skip(f"needs commit {RELEASES[request.param]}, which this checkout's history lacks")
    return extract(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def released_run(release, tmp_path_factory):
    """`released_run(example)`: the folder of the release's unbroken run, made once."""

    @functools.cache
    def train_once(example):
        folder = tmp_path_factory.mktemp(example) / "run"
        train(release, example, folder)
        return folder

    return train_once


def train(tree, example, folder, *words, expect=0):
    words = [*EXAMPLES[example], *SHORT, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", folder, *words]
    words[1] = tree / "configs" / words[1]
    return run_python(tree, tree / "tools/train_net.py", *words, cwd=folder.parent, expect=expect)


def assert_same_run(folder, expected):
    weights = [read_weights(each / "model_final.pth") for each in (folder, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_results(folder) == read_results(expected)
    for name, curve in read_curves(expected, ["total_loss", "lr"]).items():
        assert curve and curve.items() <= read_curves(folder, [name])[name].items(), name


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_new_run_gives_the_releases_bits(released_run, example, tmp_path):
    train(ROOT, example, tmp_path / "run")
    assert_same_run(tmp_path / "run", released_run(example))


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_run_that_the_release_began_ends_with_its_bits(release, released_run, example, tmp_path):
    train(release, example, tmp_path / "run", *TERMINATE, expect=128 + signal.SIGTERM)
    assert not (tmp_path / "run/model_final.pth").exists()
    train(ROOT, example, tmp_path / "run", "--resume")
    assert read_launches(tmp_path / "run")[-1] > SIGNAL_AT
    assert_same_run(tmp_path / "run", released_run(example))
