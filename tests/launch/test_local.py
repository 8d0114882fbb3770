"""Processes on this machine: failures, signals, and the several processes of one job."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from launch import processes


def test_a_failure_is_named_stops_no_other_point_and_alone_is_tried_again(bench):
    assert bench.launch("local", "--grid=fail=all,no") == 1
    assert "fail=all: failed with status 1. Error: told to fail." in bench.err
    assert bench.states() == ["failed", "finished"]
    assert bench.launch("local", "--grid=fail=all,no") == 1
    assert [call["flags"]["fail"] for call in bench.calls()] == ["all", "no", "all"]


@pytest.mark.parametrize("printed", ["", "{half", "[1]"])
def test_a_point_without_a_json_object_is_not_finished(bench, printed):
    assert bench.launch("local", command=("train", f"--print={printed}")) == 1
    assert "printed no JSON object" in bench.err and not bench.results()


def test_lines_before_the_json_do_no_harm(bench):
    assert bench.launch("local", command=("train", '--print={debug}\n{"loss": 2}')) == 0
    assert bench.results() == [{"loss": 2}]


def test_a_missing_program_is_named(bench):
    assert bench.launch("local", "--program=no-such-program", fake=False) == 1
    assert "no-such-program" in bench.err and bench.states() == ["failed"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_running_point_once_and_the_same_command_resumes(bench, number):
    bench.hold.touch()
    launcher = bench.start("local", "--seeds=0-2", "--parallel=2")
    bench.wait_until(lambda: len(bench.calls()) == 2)
    assert bench.states() == ["running", "running", "pending"]
    # To the whole group, as a terminal does.
    os.killpg(launcher.pid, number)
    assert launcher.wait(60) == 128 + number
    assert [file.read_text() for file in bench.sweep.glob("*/run/saved.0")] == ["1", "1"]
    assert bench.states() == ["interrupted", "interrupted", "pending"]

    bench.hold.unlink()
    assert bench.launch("local", "--seeds=0-2") == 0
    assert [result["resumed"] for result in bench.results()] == [True, True, False]


def test_a_second_launcher_leaves_a_running_point_alone(bench):
    bench.hold.touch()
    launcher = bench.start("local")
    bench.wait_until(bench.calls)
    bench.launch("local")
    assert "1 running, 0 to run" in bench.err
    bench.hold.unlink()
    assert launcher.wait(60) == 0 and len(bench.calls()) == 1


def test_the_processes_of_a_job_share_a_loopback_coordinator_and_split_the_machine(bench):
    assert bench.launch("job", "--processes=2", "--gpus=4,5,6,7") == 0
    first, second = sorted(bench.calls(), key=lambda call: call["rank"])
    assert first["flags"] | {"process_id": "1"} == second["flags"]
    assert first["flags"]["num_processes"] == "2"
    assert first["flags"]["coordinator_address"].startswith("127.0.0.1:")
    assert [one["environ"]["CUDA_VISIBLE_DEVICES"] for one in (first, second)] == ["4,5", "6,7"]
    assert len(first["cores"]) == len(second["cores"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert len(os.sched_getaffinity(0)) == 1 or not {*first["cores"]} & {*second["cores"]}
    assert bench.out.count('"resumed"') == 1


def test_a_process_has_its_cores_however_long_its_parent_is_held_up(bench, monkeypatch):
    popen, cores = subprocess.Popen, os.sched_getaffinity(0)

    def held_up(*args, **options):
        before, process = len(bench.calls()), popen(*args, **options)
        bench.wait_until(lambda: len(bench.calls()) > before)
        return process

    monkeypatch.setattr(subprocess, "Popen", held_up)
    assert bench.launch("job", "--processes=2") == 0
    assert [len(call["cores"]) for call in bench.calls()] == [max(1, len(cores) // 2)] * 2
    assert os.sched_getaffinity(0) == cores


def test_each_point_of_a_sweep_can_be_a_job_of_several_processes(bench):
    assert bench.launch("local", "--seeds=0,1", "--processes=2", "--parallel=2") == 0
    started = sorted((call["flags"]["seed"], call["rank"]) for call in bench.calls())
    assert started == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert len(bench.results()) == 2


def test_one_failed_process_ends_its_job(bench, monkeypatch):
    monkeypatch.setattr(processes, "GRACE_SECONDS", 0.1)
    bench.hold.touch()
    assert bench.launch("job", command=("train", "--fail=1")) == 1
    assert len(bench.calls()) == 2
    for file in bench.folder.glob("calls/*.json"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.stem.partition("-")[2]), 0)


@pytest.mark.slow
def test_real_training_is_gathered_with_its_last_evaluation(bench):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("data.npz", x=x, y=np.int32(x[:, 0] > 0), client=np.arange(40) % 2)
    data = "--dataset=data.npz", "--test_fraction=0.2"
    command = "train", *data, "--model=linear", "--rounds=2", "--eval_every=1"
    status = bench.launch("local", "--seeds=3", command=command, fake=False)
    assert status == 0, bench.err
    assert bench.results()[0]["config"]["seed"] == 3
    lines = (bench.sweep / "seed=3" / "run" / "metrics.jsonl").read_text().splitlines()
    *_, last = (line for line in map(json.loads, lines) if line["group"] == "held_out")
    assert bench.look("gather", "--metrics=held_out.loss", "--format=csv") == 0
    assert last["round"] == 2 and bench.out.splitlines()[1] == f"1,{last['loss']},,1"
