import io
import json

import pytest
import torch

from tests.runs import fault

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "FVCORE_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    yield boto3.resource("s3").create_bucket(Bucket="runs")
    server.stop()


def test_a_run_lives_in_a_bucket(bucket, run, unbroken):
    def read(name):
        return bucket.Object(f"one/{name}").get()["Body"].read()

    words = ("OUTPUT_DIR", "s3://runs/one", "SOLVER.MAX_TO_KEEP", 2)
    run.train(*words, *fault("SIGTERM", 20), ranks=2, expect=143)
    bucket.put_object(Key="one/model_0000021.pth", Body=read("model_0000021.pth")[:-100])
    run.train("--resume", *words, ranks=2)
    assert "Falling back to s3://runs/one/model_0000019.pth" in run.output

    weights = torch.load(io.BytesIO(read("model_final.pth")))["model"]
    torch.testing.assert_close(weights, unbroken(ranks=2).checkpoint()["model"], rtol=0, atol=0)
    iterations = [json.loads(line)["iteration"] for line in read("metrics.json").splitlines()]
    assert iterations == [record["iteration"] for record in unbroken(ranks=2).metrics()]
    assert read("log.txt").count(b"Training from iteration") == 2
    assert "one/model_0000009.pth" not in {each.key for each in bucket.objects.all()}

    run.train(
        *words, "SOLVER.MAX_ITER", 1, "MODEL.WEIGHTS", "s3://runs/one/model_final.pth", ranks=2
    )
    assert torch.load(io.BytesIO(read("earlier_run_1/model_final.pth")))["iteration"] == 39

    run.train("OUTPUT_DIR", "s3://absent/one", ranks=2, expect=2)
    assert "NoSuchBucket" in run.output and "Traceback" not in run.output
