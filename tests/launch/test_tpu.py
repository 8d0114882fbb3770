"""Sweeps on pods of two hosts, through a fake `gcloud` that runs its commands here."""

import json
import shlex
import sys
from pathlib import Path

import pytest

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
    return [call[3] for call in requests(cloud)]


def test_every_host_runs_each_point_and_only_created_tpus_are_deleted(bench, cloud):
    (cloud / "mine.tpu").write_text("READY")
    flags = *FLAGS, *CREATE, "--tpus=mine,new", "--seeds=0,1"
    assert bench.launch("tpu", *flags, command=("train", f"--x={bench.awkward}")) == 0
    started = sorted((call["flags"]["seed"], call["rank"]) for call in bench.calls())
    assert started == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert [result["flags"]["x"] for result in bench.results()] == [bench.awkward] * 2
    assert [tpu.name for tpu in cloud.glob("*.tpu")] == ["mine.tpu"]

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


def test_a_failure_on_a_sound_tpu_is_not_tried_again(bench, cloud):
    assert bench.launch("tpu", *FLAGS, *CREATE, "--tpus=a", command=("train", "--fail=all")) == 1
    assert verbs(cloud) == ["create", "ssh", "delete"] and "told to fail" in bench.err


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
