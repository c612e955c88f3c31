"""SLURM's variables, and a real two-node cluster on loopback."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch

from engine.launcher import slurm
from engine.launcher.placement import plan_placement
from tests.runs import ROOT, assert_rising, assert_same_bits, with_hooks


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("gpu-x[08-10]", "gpu-x08"),
        ("a,b[01,03]", "a"),
        ("b[01,03],a", "b01"),
        ("alpha,beta", "alpha"),
        ("r[1-2]n[7,9]", "r1n7"),
        ("node64-[9-11]", "node64-9"),
    ],
)
def test_first_name_of_a_node_list(text, first):
    assert slurm.first_node_name(text) == first


def placement_under(monkeypatch, num_gpus=1, device="cpu", **variables):
    for name, value in {"JOB_ID": 77, **variables}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    return plan_placement(num_gpus, 1, 0, "auto", device, 1)


def test_unequal_nodes_with_a_task_for_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    step = {"STEP_ID": 0, "STEP_TASKS_PER_NODE": "2(x3),1", "STEP_NODELIST": "n[1-4]"}
    place = placement_under(monkeypatch, 2, "cuda", **step, PROCID=5, NODEID=2, LOCALID=1)
    assert (place.launchers, place.launcher, place.machine) == (7, 5, 2)
    assert (place.ranks, place.first_gpu) == (1, 1)
    last = placement_under(monkeypatch, 2, "cuda", **step, PROCID=6, NODEID=3, LOCALID=0)
    assert (last.ranks, last.first_gpu, last.url) == (1, 0, place.url)
    assert placement_under(monkeypatch, JOB_ID=78).url != place.url


def test_a_batch_script_without_srun_waits_for_no_one(monkeypatch):
    assert placement_under(monkeypatch, PROCID=0, NTASKS=4).launchers == 1


def wait_for(ready, seconds=240):
    deadline = time.monotonic() + seconds
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Cluster:
    """munge, a controller and two nodes, all in the foreground and all under one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(ROOT)}
        self.daemons = []

    def start(self):
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
        controller, *ports = [listener.getsockname()[1] for listener in listeners]
        for listener in listeners:
            listener.close()
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": controller,
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": getpass.getuser(),
            "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",  # a requeue waits this long
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
            "MailProg": "/bin/true",
            "KillOnBadExit": 1,
            "StateSaveLocation": folder,
            "SlurmdSpoolDir": f"{folder}/%n",
            "SlurmctldPidFile": f"{folder}/controller.pid",
            "SlurmdPidFile": f"{folder}/%n.pid",
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for name, port in zip(("left", "right"), ports, strict=True):
            (folder / name).mkdir()
            lines += [f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=2"]
        lines += ["PartitionName=all Nodes=left,right Default=YES State=UP", ""]
        (folder / "slurm.conf").write_text("\n".join(lines))

        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self._daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 20)
        self._daemon("slurmctld", "-D")
        for name in ("left", "right"):
            self._daemon("slurmd", "-D", "-N", name)
        wait_for(lambda: self.run("sinfo", "-hN", "-o%t").split() == ["idle", "idle"], 60)

    def _daemon(self, *command):
        with open(self.folder / "daemons.log", "a") as log:
            self.daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def stop(self):
        try:
            self.run("scancel", "--partition=all")
            wait_for(lambda: not self.run("squeue", "-h"), 60)
        finally:
            for daemon in reversed(self.daemons):
                daemon.terminate()
                daemon.wait()

    def run(self, *command, **options):
        return subprocess.check_output(command, env=self.env, text=True, **options).strip()

    def submit(self, run, words, *flags, setup=""):
        command = shlex.join([sys.executable, str(ROOT / "tools" / "train_net.py"), *words])
        script = f"#!/bin/sh\n{setup}\nsrun {command}\n"
        flags += ("--parsable", "--requeue", "--open-mode=append", f"--output={run.console}")
        return self.run("sbatch", *flags, input=script)

    def finish(self, job, run):
        wait_for(lambda: not self.run("squeue", "-h", "-j", job), 400)
        state = self.run("scontrol", "show", "job", job)
        assert "JobState=COMPLETED" in state, run.console.read_text()
        return state


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not (shutil.which("slurmctld") and shutil.which("munged") and os.geteuid() == 0):
        pytest.skip("needs root, and Debian's slurm-wlm and munge")
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("SLURM would listen beyond loopback, since the host name resolves elsewhere")
    cluster = Cluster(tmp_path_factory.mktemp("slurm"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.mark.slow
def test_a_job_on_two_unequal_nodes_is_requeued_and_ends_with_the_same_bits(
    cluster, run, unbroken, tmp_path
):
    # If any task exits while this slow controller is being asked, KillOnBadExit ends the job.
    slow = tmp_path / "scontrol"
    slow.write_text(f'#!/bin/sh\n[ $1 = requeue ] && sleep 3\n{shutil.which("scontrol")} "$@"\n')
    slow.chmod(0o755)
    words = run.words(*with_hooks({"NAME": "Slow", "seconds": 0.1}))
    job = cluster.submit(run, words, "--nodes=2", "--ntasks=3", setup=f"PATH={tmp_path}:$PATH")
    wait_for(lambda: run.iteration() > 0)
    cluster.run("scancel", "--signal=USR1", job)  # what --signal=USR1@N sends near the time limit
    assert "Restarts=1" in cluster.finish(job, run)
    assert 0 < int(run.console.read_text().split("Training from iteration ")[2].split()[0]) < 40
    assert_same_bits(run, unbroken(ranks=3))
    assert_rising(run)


@pytest.mark.slow
def test_a_task_on_each_node_survives_the_bare_sigterm_of_a_time_limit(cluster, run, unbroken):
    words = run.words(*with_hooks({"NAME": "Slow", "seconds": 2.2}), ranks=2)
    job = cluster.submit(run, words, "--nodes=2", "--ntasks-per-node=1", "--time=1")
    assert "Restarts=0" not in cluster.finish(job, run)
    assert_same_bits(run, unbroken(ranks=4))
