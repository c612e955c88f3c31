"""What each tool prints for `--help`."""

import argparse
import importlib
import shlex
import sys

import pytest

from tests.runs import ROOT

TOOLS = sorted(path.stem for path in (ROOT / "tools").glob("[!_]*.py"))


@pytest.fixture(params=TOOLS)
def shown(request, monkeypatch, capsys):
    """A tool's parser, and the text that it prints."""
    parsers, print_help = [], argparse.ArgumentParser.print_help

    def record(parser):
        parser.prog = "TOOL"
        parsers.append(parser)
        print_help(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "print_help", record)
    monkeypatch.setattr(sys, "argv", ["TOOL", "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(f"tools.{request.param}").cli()
    return parsers[0], capsys.readouterr().out


def test_every_flag_is_described(shown):
    parser, _ = shown
    vague = [a.dest for a in parser._actions if len((a.help or "").partition("default")[0]) < 10]
    assert vague == []


def test_there_is_an_example_and_the_tool_accepts_it(shown):
    parser, text = shown
    examples = text.partition("\nexample")[2].split("TOOL ")[1:]
    assert examples
    for example in examples:
        parser.parse_args(shlex.split(example))
