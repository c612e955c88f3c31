import json
import shutil
import sys
from pathlib import Path

import pytest

from tools import benchmark

CONFIG = """\
IMPORTS: [{planted}]
SEED: 1
MODEL: {{META_ARCHITECTURE: PlantedNet, DEVICE: cpu}}
DATASETS: {{TRAIN: [planted_pictures], TEST: [planted_pictures]}}
SOLVER: {{IMS_PER_BATCH: 16, MAX_ITER: 5, BASE_LR: 0.1, WARMUP_ITERS: 0}}
"""


@pytest.fixture
def planted(tmp_path):
    """The flags that name a config of the planted network."""
    config = tmp_path / "planted.yaml"
    config.write_text(CONFIG.format(planted=Path(__file__).with_name("planted.py")))
    return ["--config-file", config]


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    """`tune(words...)`: the JSON of `--task tune`, with its `output`, `text` and `exit`."""

    def run(*words, under=()):
        output, report = tmp_path / "tuned" / "fast.yaml", tmp_path / "tune.json"
        shutil.rmtree(output.parent, ignore_errors=True)
        report.unlink(missing_ok=True)
        words = ["--task", "tune", "--output", output, "--json", report, *words]
        words += ["MODEL.ARGS.UNDER", json.dumps(under)] if under else []
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *map(str, words)])
        code = 0
        try:
            benchmark.cli()
        except SystemExit as end:
            code = end.code
        found = json.loads(report.read_text()) if report.exists() else {}
        return found | {"output": output, "text": "".join(capsys.readouterr()), "exit": code}

    return run
