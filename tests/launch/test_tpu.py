"""Sweeps on pods of two hosts, through a fake `gcloud` that runs its commands here."""

import json
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedjax_unlearn._internal.errors import InputError
from launch import processes, sweep, tools, tpu

FLAGS = "--zone=z", "--retry_seconds=0", f"--python={sys.executable}"
CREATE = "--accelerator_type=v4-16", "--runtime_version=v"


@pytest.fixture(autouse=True)
def cloud(bench, monkeypatch):
    folder = bench.folder / "cloud"
    folder.mkdir()
    monkeypatch.setenv("CLOUD", str(folder))
    fake = shlex.join(bench.python(Path(__file__).parent / "fake_gcloud.py"))
    bench.install("gcloud", f'exec {fake} "$@"')
    return folder


def requests(cloud):
    calls = map(json.loads, (cloud / "log").read_text().splitlines())
    return [call for call in calls if call[3] != "list"]


def verbs(cloud):
    """What was done, but for the probes of the hosts."""
    return [call[3] for call in requests(cloud) if "--command=true" not in call]


def test_every_host_runs_each_point_and_only_created_tpus_are_deleted(bench, cloud):
    (cloud / "mine.tpu").write_text("READY")
    flags = *FLAGS, *CREATE, "--tpus=mine,new", "--seeds=0,1"
    assert bench.launch("tpu", *flags, command=("train", f"--x={bench.awkward}")) == 0
    started = sorted((call["flags"]["seed"], call["rank"]) for call in bench.calls())
    assert started == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert [result["flags"]["x"] for result in bench.results()] == [bench.awkward] * 2
    assert [file.name for file in cloud.glob("*.tpu")] == ["mine.tpu"]

    before = requests(cloud)
    assert bench.launch("tpu", *flags, command=("train", f"--x={bench.awkward}")) == 0
    assert requests(cloud) == before


def test_a_preempted_tpu_is_made_anew_once_there_is_room_and_its_point_resumes(bench, cloud):
    for file in (bench.hold, cloud / "preempt", cloud / "no_capacity"):
        file.touch()
    assert bench.launch("tpu", *FLAGS, *CREATE, "--tpus=a", "--setup=true") == 0
    life = ["create", "ssh", "ssh", "delete"]
    assert verbs(cloud) == [*life, "create", *life]
    assert bench.results()[0]["resumed"]


def test_a_point_that_outlives_its_connection_is_not_started_twice(bench, cloud):
    bench.hold.touch()
    (cloud / "drop").touch()
    launcher = bench.start("tpu", *FLAGS, *CREATE, "--tpus=a", "--keep")
    bench.wait_until(lambda: not (cloud / "drop").exists())
    bench.wait_until(lambda: (cloud / "log").read_text().count('"list"') > 2)
    bench.hold.unlink()
    assert launcher.wait(60) == 0
    assert verbs(cloud) == ["create", "ssh"] and len(bench.calls()) == 2


@pytest.mark.parametrize("keep", [False, True])
def test_ctrl_c_makes_every_host_save_before_the_launcher_ends(bench, cloud, keep):
    bench.hold.touch()
    flags = *FLAGS, *CREATE, "--tpus=a", f"--keep={keep}"
    launcher = bench.start("tpu", *flags)
    bench.wait_until(lambda: len(bench.calls()) == 2)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert [file.read_text() for file in bench.sweep.glob("*/run/saved.*")] == ["1", "1"]
    assert (cloud / "a.tpu").exists() == keep and bench.states() == ["interrupted"]
    assert bench.launch("tpu", *flags) == 0 and bench.results()[0]["resumed"]


def test_a_failure_on_a_sound_tpu_is_not_tried_again(bench, cloud):
    assert bench.launch("tpu", *FLAGS, *CREATE, "--tpus=a", command=("train", "--fail=all")) == 1
    assert verbs(cloud) == ["create", "ssh", "delete"] and "told to fail" in bench.err


def test_a_late_host_and_passing_errors_of_gcloud_are_waited_out(bench, cloud):
    for event in ("late_host", "list_fails", "delete_fails"):
        (cloud / event).touch()
    assert bench.launch("tpu", *FLAGS, *CREATE, "--tpus=a") == 0
    assert verbs(cloud) == ["create", "ssh", "delete", "delete"]
    assert ["--command=true" in call for call in requests(cloud)[1:4]] == [True, True, False]
    assert bench.err.count("UNAVAILABLE") == 2 and not list(cloud.glob("*.tpu"))


def test_a_tpu_is_deleted_when_its_point_stays_locked_beyond_the_deadline(
    bench, cloud, monkeypatch
):
    # The lock is taken once the TPU exists, and the clock runs on only while it is held.
    def state(point, queued=()):
        now[0] += 3600 * any(cloud.glob("*.tpu"))
        return "running" if now[0] else "pending"

    now = [0]
    monkeypatch.setattr(sweep.Point, "state", state)
    monkeypatch.setattr(tpu, "time", SimpleNamespace(monotonic=lambda: now[0]))
    (cloud / "late_host").touch()
    assert bench.launch("tpu", *FLAGS, *CREATE, "--tpus=a", "--max_hours=2") == 1
    assert "--max_hours=2" in bench.err and verbs(cloud) == ["create", "delete"]


def test_a_client_that_hangs_is_ended():
    assert processes.Supervisor().run([["sleep", "600"]], seconds=0.05) == processes.TIMED_OUT
    with pytest.raises(InputError, match="did not answer"):
        tools.call(["sleep", "600"], seconds=0.05)


def test_a_dry_run_prints_the_requests_of_a_real_one(bench, cloud):
    flags = *FLAGS, *CREATE, "--tpus=a", "--project=p", "--create_flag=--spot", "--setup=cd '/'"
    assert bench.launch("tpu", *flags, "--dry_run") == 0
    printed = shlex.split(bench.out)
    assert not bench.sweep.exists() and not (cloud / "log").exists()
    assert bench.launch("tpu", *flags) == 0
    assert printed == [word for call in requests(cloud) for word in ("gcloud", *call)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--tpus and --zone are required"),
        (["--tpus=a,a"], "Name each once"),
        (["--tpus=a", "--max_hours=inf"], "must be finite"),
        (["--tpus=a"], "a in z is missing"),
        (["--tpus=a", CREATE[0]], "go together"),
        (["--tpus=a", "--accelerator_type=wrong", CREATE[1]], "INVALID_ARGUMENT"),
        (["--tpus=a", *CREATE, "--setup=false", "--setup=true"], "--setup failed on a"),
        (["--tpus=a", *CREATE, "--python=absent", "--max_restarts=1"], "in 2 tries"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_tpu_behind(bench, cloud, flags, cause):
    assert bench.launch("tpu", *FLAGS, *flags) == 1
    assert cause in bench.err
    assert not list(cloud.glob("*.tpu")) and not bench.calls()
