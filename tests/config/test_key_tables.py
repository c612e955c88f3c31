import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_page_lists_every_key_as_defined(tmp_path, monkeypatch):
    # In a process of its own, because other tests define keys in this one.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    fresh = tmp_path / "config.md"
    subprocess.run([sys.executable, ROOT / "tests/config/key_tables.py", fresh], check=True)
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert "| `SOLVER.BASE_LR` | `0.001` |" in page
    assert page == fresh.read_text(encoding="utf-8"), "Run: python tests/config/key_tables.py"
