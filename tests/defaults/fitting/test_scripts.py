"""Scripts and a notebook that call `fit`, run as users run them."""

import ast
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.notebooks import kernel_in
from tests.runs import ROOT, Job, Run, assert_same_bits, free_port

HERE = Path(__file__).parent


def saved_in(folder):
    return [torch.load(path) for path in folder.glob("*.pt")]


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    with Job([HERE / "joining_script.py", folder, "SOLVER.ACCUMULATE_STEPS", 2]) as job:
        job.finish()
    return saved_in(folder)


@pytest.mark.slow
def test_every_process_of_torchrun_gets_the_weights(tmp_path, on_one_rank):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with Job([*torchrun, HERE / "joining_script.py", tmp_path, "PARALLEL.STRATEGY", "fsdp"]) as job:
        job.finish()
    torch.testing.assert_close(saved_in(tmp_path), on_one_rank * 2, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_every_task_of_slurm_gets_the_weights(tmp_path, on_one_rank):
    step = {"JOB_ID": 77, "STEP_ID": 0, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "n", "NODEID": 0}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def task(index):
        variables = step | {"PROCID": index, "LOCALID": index}
        env = {f"SLURM_{name}": str(value) for name, value in variables.items()} | address
        return Job([HERE / "joining_script.py", tmp_path, "PARALLEL.STRATEGY", "ddp"], env)

    with task(0) as first, task(1) as second:
        first.finish()
        second.finish()
    torch.testing.assert_close(saved_in(tmp_path), on_one_rank * 2, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_the_notebook_in_the_docs_runs_twice_over(tmp_path):
    with kernel_in(tmp_path) as kernel:
        first, second = (kernel.run_notebook(ROOT / "docs/fit.ipynb") for _ in range(2))
        assert not kernel.ranks()
    assert [cell.value for cell in first] == [cell.value for cell in second]
    _, fitted, predicted, launched = second
    assert "on 2 ranks" in fitted.stdout and "100/100" in fitted.stdout
    assert ast.literal_eval(fitted.value)["val"]["accuracy"] > 0.9
    assert predicted.value == "tensor([1, 0])"
    assert "on 2 ranks" in launched.stdout and float(launched.value) < 0.3


@pytest.mark.slow
def test_distilgpt2_with_lora_is_killed_and_resumes_from_small_checkpoints(tmp_path):
    from transformers import AutoModelForCausalLM

    unbroken, killed = Run(tmp_path / "unbroken"), Run(tmp_path / "killed")
    with Job([HERE / "lora_script.py", killed.folder]) as job:
        job.wait_until((killed.folder / "model_0000011.pth").exists)
        os.killpg(job.pid, signal.SIGKILL)
    for run in (killed, unbroken):
        with Job([HERE / "lora_script.py", run.folder]) as job:
            job.finish()
    assert 0 < killed.starts()[1] < 20
    assert_same_bits(killed, unbroken)

    sizes = [path.stat().st_size for path in killed.folder.glob("model_0*.pth")]
    print(f"The periodic checkpoints have {min(sizes):,} to {max(sizes):,} bytes.")
    assert len(sizes) == 5 and max(sizes) < 5e6
    batch = torch.load(killed.folder / "val.pt")
    tuned = AutoModelForCausalLM.from_pretrained(killed.folder / "adapter")(**batch).loss.item()
    assert tuned == pytest.approx(killed.results()["val"]["val"]["loss"], rel=1e-4)
    assert tuned < AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")(**batch).loss - 1
