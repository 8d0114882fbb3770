"""Sweeps under a real Slurm of one node. Only `make test-slurm` runs this file.

That target gives the daemons a network with nothing but loopback, and ends them all with it.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from fedjax_unlearn.runs import Run

CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=high Nodes=localhost PriorityTier=2
"""


def output(*argv):
    return subprocess.run(argv, capture_output=True, text=True).stdout.strip()


def preempt():
    subprocess.run(["srun", "--partition=high", "--ntasks=2", "true"], check=True, timeout=90)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        pytest.fail("This network has more than loopback. Run `make test-slurm`.")
    if missing := [name for name in ("munged", "slurmctld", "slurmd") if not shutil.which(name)]:
        pytest.fail(f"No {missing[0]}: apt-get install munge slurmctld slurmd slurm-client")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, daemons = Path(name), []
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        try:
            with (folder / "log").open("w") as log:
                for argv in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
                    daemons.append(subprocess.Popen(argv, stdout=log, stderr=log))
                    time.sleep(1)
            deadline = time.monotonic() + 60
            while output("sinfo", "--noheader", "--format=%T") != "idle":
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(1)
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


@pytest.fixture(autouse=True)
def _empty_queue(bench, monkeypatch):
    monkeypatch.setenv("SAVE_SECONDS", "2")
    yield
    output("scancel", "--me")
    bench.wait_until(lambda: not output("squeue", "--noheader"), pause=0.5)


def test_an_array_runs_each_point_once_and_only_failures_again(bench):
    grid = "--grid=fail=no,all", "--seeds=0,1", "--setup=export FROM_SETUP=yes", "--wait"
    command = "train", f"--note={bench.awkward}"
    assert bench.launch("slurm", *grid, command=command) == 1
    assert bench.states() == ["failed", "failed", "finished", "finished"]
    assert {call["flags"]["note"] for call in bench.calls()} == {bench.awkward}
    assert {call["environ"]["FROM_SETUP"] for call in bench.calls()} == {"yes"}
    assert len(list(bench.sweep.glob("slurm/*_*.log"))) == 4

    assert bench.launch("slurm", *grid, command=command) == 1
    assert [call["flags"]["fail"] for call in bench.calls()[4:]] == ["all", "all"]


def test_cancelled_points_save_and_stay_out_of_the_queue_until_launched_again(bench):
    bench.hold.touch()
    assert bench.launch("slurm", "--seeds=0,1", "--parallel=1") == 0
    bench.wait_until(bench.calls)
    assert bench.launch("slurm", "--seeds=0,1") == 0
    assert "1 running, 1 queued, 0 to run" in bench.err

    output("scancel", "--me")
    bench.wait_until(lambda: not output("squeue", "--noheader"), pause=0.5)
    assert bench.states() == ["interrupted", "pending"]
    bench.hold.unlink()
    assert bench.launch("slurm", "--seeds=0,1", "--wait") == 0
    assert [result["resumed"] for result in bench.results()] == [True, False]


def test_every_task_of_a_preempted_point_saves_and_resumes(bench):
    bench.hold.touch()
    assert bench.launch("slurm", "--processes=2") == 0
    bench.wait_until(lambda: len(bench.calls()) == 2)
    preempt()
    assert len(list(bench.sweep.glob("point/run/saved.*"))) == 2
    bench.wait_until(bench.results)
    assert bench.results()[0]["resumed"]


def test_a_point_near_its_time_limit_saves_and_requeues_itself(bench):
    bench.hold.touch()
    # Slurm looks at time limits every 30 seconds, and may signal up to a minute early.
    assert bench.launch("slurm", "--sbatch=--time=3", "--save_seconds=140") == 0
    bench.wait_until(bench.results, seconds=110, pause=0.5)
    assert bench.results()[0]["resumed"] and len(bench.calls()) == 2


def test_real_training_in_two_tasks_survives_preemption(bench, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    options = {"dataset": "digits", "model": "linear", "rounds": 300, "checkpoint_every": 20}
    command = ["train", *(f"--{name}={value}" for name, value in options.items())]
    workdir = bench.sweep / "point" / "run"
    manifest = workdir / "run.json"
    assert bench.launch("slurm", "--processes=2", command=command, fake=False) == 0
    bench.wait_until(lambda: manifest.exists() and json.loads(manifest.read_text())["round"], 240)
    preempt()
    assert "Saved at round" in (workdir.parent / "main.log").read_text()
    assert bench.launch("slurm", "--processes=2", "--wait", command=command, fake=False) == 0

    alone = Run.create(bench.folder / "alone", **options)
    alone.train()
    for name, leaf in Run.open(workdir).export().items():
        # Only the order of float32 sums differs.
        np.testing.assert_allclose(leaf, alone.export()[name], atol=1e-4)
