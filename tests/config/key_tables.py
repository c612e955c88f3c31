"""Rewrites the key tables of docs/config.md from the definitions. Run it after adding a key."""

import json
import sys
from pathlib import Path

from engine.config.keys import KEYS
from engine.utils.registry import load_tasks

PAGE = Path(__file__).resolve().parents[2] / "docs" / "config.md"
MARK = "<!-- Generated from the definitions: python tests/config/key_tables.py -->\n"


def shown(value):
    return f"`{json.dumps(value) if not isinstance(value, str) or not value else value}`"


def row(key):
    meaning = key.doc
    if key.choices:
        meaning += f" One of {', '.join(map(shown, key.choices))}."
    if key.minimum:
        meaning += f" At least {key.minimum}."
    default = "found at run time" if callable(key.default) else shown(key.default)
    return (
        "| " + " | ".join(c.replace("|", r"\|") for c in (f"`{key.name}`", default, meaning)) + " |"
    )


def tables(keys):
    sections = {}
    for key in keys:
        title = key.name.partition(".")[0] if "." in key.name else "Top level"
        sections.setdefault(title, []).append(row(key))
    header = "| key | default | meaning |\n| --- | --- | --- |"
    return "".join(
        f"\n### {title}\n\n{header}\n" + "\n".join(rows) + "\n" for title, rows in sections.items()
    )


def page(keys):
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables(keys)


if __name__ == "__main__":
    load_tasks()
    target = Path(sys.argv[1]) if len(sys.argv) > 1 else PAGE
    target.write_text(page(KEYS.values()), encoding="utf-8")
