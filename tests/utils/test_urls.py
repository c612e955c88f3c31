import base64
import functools
import http.server
import json
import logging
import shutil
import threading

import pytest
import torch
import yaml

from engine import DefaultTrainer, default_argument_parser, load_config
from engine.checkpoint import DetectionCheckpointer
from engine.data import DatasetCatalog, MetadataCatalog
from engine.report import write_report
from engine.utils import InputError, PathManager
from engine.utils.urls import is_redacted, redact_urls
from tests.project import Noisy
from tests.runs import PROJECT, assert_same_bits, fault
from tools import train_net

AWS = "X-Amz-Algorithm=A&X-Amz-Credential=SECRET/2026/s3&X-Amz-Date=1&X-Amz-Signature=SECRET"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"https://h/w.pth?{AWS}", "https://h/w.pth?REDACTED"),
        ("https://h/w?Expires=1&Signature=a/b+c=&Key-Pair-Id=K", "https://h/w?REDACTED"),
        ("https://h/w?sv=1&se=2026-01-01T00:00Z&sp=r&sig=S%3D", "https://h/w?REDACTED"),
        ("https://h/w?token=S&trusted=True&dl=1", "https://h/w?trusted=True&dl=1&REDACTED"),
        ("https://h/w?to=https%3A%2F%2Fg%2Fw%3Fsig%3DS", "https://h/w?REDACTED"),
        ("Cannot fetch http://h/w?api_key=S: 404.", "Cannot fetch http://h/w?REDACTED: 404."),
        (
            "['http://h/a?sig=S', 'http://h/b?sig=T']",
            "['http://h/a?REDACTED', 'http://h/b?REDACTED']",
        ),
        ("with url: /w.pth?access_token=S (Caused", "with url: /w.pth?REDACTED (Caused"),
        ("https://me:S@h:8/w@2.pth", "https://me:REDACTED@h:8/w@2.pth"),
        ("https://me@x.org:S@h/w", "https://me@x.org:REDACTED@h/w"),
        ("https://ghp_S@h/w", "https://REDACTED@h/w"),
        ("postgresql+psycopg2://me:S/#?@S@db/runs", "postgresql+psycopg2://me:REDACTED@db/runs"),
        ("redis://:123@db", "redis://:REDACTED@db"),
    ],
)
def test_secrets_go_and_the_rest_stays(text, expected):
    assert redact_urls(text) == redact_urls(expected) == expected
    assert is_redacted(expected) and not is_redacted(text)


@pytest.mark.parametrize(
    "text",
    [
        "https://h/w.pth?download=true&matching_heuristics=True&trusted=True",
        "https://h/uc?id=1AbC&export=download&tokenizer=bpe&author=me&expires=1",
        "http://h:8080/model@v2/w.pth",
        "http://[::1]:80/a@b",
        "abfss://container@account.net/w.pth",
        "Did you mean key? Write to me@x.org: see tcp://h:1",
    ],
)
def test_harmless_text_is_unchanged(text):
    assert redact_urls(text) == text


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        expected = "Basic " + base64.b64encode(b"me:SECRET/@").decode()
        if self.path.startswith("/private") and self.headers["Authorization"] != expected:
            return self.send_error(404)
        if self.path.startswith("/cut"):
            return self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 10\r\n\r\nhalf")
        self.path = self.path.removeprefix("/private")
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch, unbroken):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shutil.copy(unbroken().folder / "model_final.pth", tmp_path / "w.pth")
    shutil.copy(PROJECT[1], tmp_path / "c.yaml")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if b"SECRET" in bytes(path) + path.read_bytes()]


def print_the_arguments_first(args):
    print(args)
    train_net.main(args)


def test_a_run_keeps_no_secret_and_resumes_with_fresh_ones(new_run, host, tmp_path, monkeypatch):
    def signed(date):
        data = f"https://data.invalid/clean.json?Expires={date}&Signature=SECRET/{date}"
        monkeypatch.setitem(DatasetCatalog.data, data, lambda: Noisy(25, 0.0))
        MetadataCatalog.get(data).evaluator_type = "SquaredError"
        return (
            *("--config-file", f"http://{host}/c.yaml?token=SECRET{date}"),
            *("MODEL.WEIGHTS", f"http://me:SECRET%2F%40@{host}/private/w.pth?{AWS}{date}"),
            *("DATASETS.TEST", json.dumps([data, "clean"])),
        )

    stop = fault("SIGTERM", 20)
    run = new_run().train(*signed(1), *stop, expect=143, main=print_the_arguments_first)
    assert leaks(tmp_path) == []
    run.train("--resume", *signed(2), *stop)
    assert "config has changed" not in run.output
    assert "https://data.invalid/clean.json?REDACTED/fit/error" in run.metrics()[-1]
    assert leaks(tmp_path) == []
    local = ("MODEL.WEIGHTS", tmp_path / "w.pth", "DATASETS.TEST", "[clean, two_samples]")
    assert_same_bits(run, new_run("local").train(*local))


def test_an_older_folder_with_secrets_resumes_and_is_reported_without_them(run, host, tmp_path):
    url, data = f"http://{host}/w.pth?sig=SECRET", "https://h/d.json?sig=SECRET/1"
    older = run.train("MODEL.WEIGHTS", url, "SOLVER.MAX_ITER", 2).checkpoint()
    config = older["trainer"]["config"]
    config["text"] = config["text"].replace("REDACTED", "sig=SECRET")
    torch.save(older, run.folder / "model_final.pth")
    (run.folder / "config.yaml").write_text(config["text"])
    (run.folder / "results.json").write_text(json.dumps({data: {"fit": {"error": 1}}}))
    with open(run.folder / "metrics.json", "a") as file:
        for at in (2, 3):
            print(json.dumps({"iteration": at, f"{data}/a/b": 1, f"{data}/a/c": 2}), file=file)
    write_report([run.folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "sig=SECRET" not in page and "REDACTED/a/b" in page and "REDACTED/a/c" in page

    assert "MODEL.WEIGHTS" in run.train("--resume", "SOLVER.MAX_ITER", 3).output  # it has changed
    assert leaks(run.folder) == [] and "SECRET" not in run.output


def test_a_saved_config_resumes_and_reruns_only_if_it_lost_nothing(new_run, host):
    harmless = f"http://{host}/w.pth?download=true&matching_heuristics=True"
    run = new_run().train("MODEL.WEIGHTS", harmless, "SOLVER.MAX_ITER", 2)
    assert_same_bits(new_run("rerun").train("--config-file", run.folder / "config.yaml"), run)

    run.train("MODEL.WEIGHTS", f"{harmless}&sig=S", "MODEL.ARGS.db", "mysql://me:S@db/x")
    saved = ("--config-file", run.folder / "config.yaml")
    assert yaml.safe_load(saved[1].read_text())["MODEL"]["WEIGHTS"] == f"{harmless}&REDACTED"
    run.train("--resume", *saved)
    assert "Give the whole URL again" in run.train(*saved, expect=2).output
    assert "Give MODEL.ARGS.db again" in run.train(*saved, "MODEL.WEIGHTS", "", expect=2).output
    assert not (run.folder / "earlier_run_2").exists()


@pytest.mark.parametrize("path", ["absent.pth", "cut.pth", "a space.pth", "c.yaml"])
def test_a_failed_download_is_reported_without_the_secret(run, host, tmp_path, path):
    run.train("MODEL.WEIGHTS", f"http://me:SECRET@{host}/{path}?sig=SECRET", expect=2)
    assert f"{path}?REDACTED" in run.output and leaks(tmp_path) == []
    assert not [each for each in (tmp_path / "cache").rglob("*") if each.suffix == ".tmp"]


def test_a_program_with_its_own_logging_gets_no_secret(run, host, caplog, capsys):
    logging.getLogger("engine").propagate = True
    cfg = load_config(default_argument_parser().parse_args(run.words()))
    checkpointer = DetectionCheckpointer(DefaultTrainer.build_model(cfg))
    with caplog.at_level(logging.INFO), pytest.raises(InputError, match="404") as failure:
        checkpointer.load(f"http://{host}/w.pth?sig=SECRET")
        checkpointer.load(f"http://{host}/absent.pth?sig=SECRET")
    assert "w.pth?REDACTED" in caplog.text
    assert "SECRET" not in f"{caplog.text} {capsys.readouterr()} {failure.value}"


def test_a_download_is_cached(host, tmp_path):
    first = PathManager.get_local_path(f"http://{host}/w.pth")
    (tmp_path / "w.pth").unlink()
    assert PathManager.get_local_path(f"http://{host}/w.pth") == first
