import io
import json
import logging
import os
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from engine import hooks
from engine.events import EventStorage, JSONWriter
from engine.utils import InputError, PathManager, output_file, s3, setup_logger
from engine.utils.errors import OutageError
from engine.utils.output_file import OutputFile
from tests.runs import ROOT, fault
from tests.trainers import trainer_with

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")


@pytest.fixture
def server():
    """moto on loopback. `server.status(method, path)` may return an error to answer with."""
    moto = moto_server.DomainDispatcherApplication(moto_server.create_backend_app)

    def answer(request, start_response):
        if status := server.status(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Error", [("Content-Length", "0")])
            return []
        return moto(request, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listener = serving.make_server("127.0.0.1", 0, answer, threaded=True)
    server = SimpleNamespace(port=listener.port, status=lambda *_: None)
    threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    listener.shutdown()


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FVCORE_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3, "RETRY_PAUSES", (0, 0))
    s3._client.cache_clear()
    bucket = boto3.resource("s3").create_bucket(Bucket="runs")
    yield bucket
    server.status = lambda *_: None
    output_file.close_output_files()
    bucket.objects.delete()


def stored(bucket, key):
    return bucket.Object(key).get()["Body"].read()


def iterations_in(bucket, key):
    return [json.loads(line)["iteration"] for line in stored(bucket, key).splitlines()]


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(bucket, run, unbroken):
    def read(name):
        return stored(bucket, f"one/{name}")

    words = ("OUTPUT_DIR", "s3://runs/one", "SOLVER.MAX_TO_KEEP", 2)
    run.train(*words, *fault("SIGTERM", 20), ranks=2, expect=143)
    bucket.put_object(Key="one/model_0000021.pth", Body=read("model_0000021.pth")[:-100])
    run.train("--resume", *words, ranks=2)
    assert "Falling back to s3://runs/one/model_0000019.pth" in run.output

    weights = torch.load(io.BytesIO(read("model_final.pth")))["model"]
    torch.testing.assert_close(weights, unbroken(ranks=2).checkpoint()["model"], rtol=0, atol=0)
    iterations = iterations_in(bucket, "one/metrics.json")
    assert iterations == [record["iteration"] for record in unbroken(ranks=2).metrics()]
    assert read("log.txt").count(b"Training from iteration") == 2
    assert "one/model_0000009.pth" not in {each.key for each in bucket.objects.all()}

    run.train(
        *words, "SOLVER.MAX_ITER", 1, "MODEL.WEIGHTS", "s3://runs/one/model_final.pth", ranks=2
    )
    assert torch.load(io.BytesIO(read("earlier_run_1/model_final.pth")))["iteration"] == 39

    run.train("OUTPUT_DIR", "s3://absent/one", ranks=2, expect=2)
    assert "NoSuchBucket" in run.output and "Traceback" not in run.output


def test_only_not_found_means_that_there_is_no_file(bucket, server):
    assert not PathManager.exists("s3://runs/absent")
    for status, error in ((503, OutageError), (403, InputError)):
        server.status = lambda *_, status=status: status
        for call in (PathManager.isfile, PathManager.ls, PathManager.open):
            with pytest.raises(error, match="Cannot reach s3://runs/absent"):
                call("s3://runs/absent")


def test_a_brief_outage_is_retried_without_drawing_random_numbers(bucket, server):
    answers = iter([503, 500, 404])  # moto's own answers draw random numbers
    server.status = lambda *_: next(answers, None)
    state = random.getstate()
    with pytest.raises(FileNotFoundError):
        PathManager.open("s3://runs/absent")
    assert random.getstate() == state


def test_a_resume_survives_failing_requests_and_never_skips_a_checkpoint(
    bucket, server, run, unbroken
):
    words = ("OUTPUT_DIR", "s3://runs/two", "TEST.EVAL_PERIOD", 0)
    run.train(*words, *fault("SIGTERM", 30), expect=143)
    for failing in ("/runs", "last_checkpoint", "model_0000031.pth"):
        server.status = lambda _, path, failing=failing: path.endswith(failing) and 503
        run.train("--resume", *words, expect=1)
        assert "error: Cannot reach" in run.output and "Training from" not in run.output
    server.status = lambda method, path: (method, path[-6:]) == ("GET", "31.pth") and 403
    assert "Falling back" not in run.train("--resume", *words, expect=2).output

    failed = set()

    def every_other_time(*request):
        failed.symmetric_difference_update([request])
        return request in failed and 503

    server.status = every_other_time
    assert "Training from iteration 32" in run.train("--resume", *words).output
    server.status = lambda *_: None
    weights = torch.load(io.BytesIO(stored(bucket, "two/model_final.pth")))["model"]
    expected = unbroken(*words[2:]).checkpoint()["model"]
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert iterations_in(bucket, "two/metrics.json") == [4, 9, 14, 19, 24, 29, 31, 34, 39, 40]


@pytest.mark.parametrize("method", ["HEAD", "GET", "PUT"])
def test_an_outage_erases_no_history(bucket, server, method):
    bucket.put_object(Key="m.json", Body=b'{"iteration": 1}\n{"iteration": 5}\n')
    server.status = lambda each, _: each == method and 503
    writer = JSONWriter("s3://runs/m.json")
    writer.rewind(2)
    with EventStorage(3) as storage:
        storage.put_scalar("loss", 1)
        writer.write()
    OutputFile.at("s3://runs/m.json").flush()
    server.status = lambda *_: None
    writer.close()
    assert iterations_in(bucket, "m.json") == [1, 3]


def test_training_and_forked_workers_do_not_wait_for_an_upload(bucket, server, run, monkeypatch):
    monkeypatch.setattr(output_file, "FLUSH_SECONDS", 0)
    uploading, last_step, waits = threading.Event(), threading.Event(), []

    def hold(method, path):
        if method == "PUT" and path.endswith(("log.txt", "metrics.json", "results.json")):
            uploading.set()
            waits.append(last_step.wait(30))

    def log_and_read_in_a_child(_):
        assert uploading.wait(30)
        if (child := os.fork()) == 0:
            try:
                logging.getLogger("engine").info("from the child")
                output_file.close_output_files()
                os._exit(0 if PathManager.isfile("s3://runs/three/config.yaml") else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0

    def main(args):
        hook = hooks.CallbackHook(
            before_train=log_and_read_in_a_child,
            after_step=lambda trainer: trainer.is_last_step and last_step.set(),
        )
        trainer = trainer_with(args, hook)
        server.status = hold
        trainer.train()

    run.train("OUTPUT_DIR", "s3://runs/three", "SOLVER.MAX_ITER", 17, main=main)
    assert all(waits)
    assert iterations_in(bucket, "three/metrics.json") == [4, 9, 14, 16, 17]
    assert stored(bucket, "three/log.txt").count(b"Training from iteration 0") == 1
    assert "clean" in json.loads(stored(bucket, "three/results.json"))


def test_two_loggers_share_a_remote_file(bucket):
    for line in range(3):
        for name in ("first", "second"):
            logger = logging.getLogger(name) if line else setup_logger("s3://runs/four", name=name)
            logger.info("line %d", line)
    output_file.close_output_files()
    assert stored(bucket, "four/log.txt").count(b"line") == 6


@pytest.mark.slow
def test_the_last_lines_are_uploaded_at_exit(bucket):
    script = "log = engine.utils.setup_logger('s3://runs/five'); log.info('a'); log.info('b')"
    subprocess.run([sys.executable, "-c", f"import engine; {script}"], cwd=ROOT, check=True)
    assert [line[-1:] for line in stored(bucket, "five/log.txt").splitlines()] == [b"a", b"b"]
