"""The job script, run by bash against fake Slurm clients. `real_slurm.py` has the real ones."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _clients(bench):
    here = f"cd '{bench.folder}'"
    bench.install("sbatch", f"{here}; printf '%s\\n' \"$@\" >options; cat >script; echo '41;c'")
    bench.install("squeue", f"{here}; [[ $* == *%T ]] && cat state || cat queue")
    bench.install("scontrol", f'{here}; echo "$@" >>requeued')
    bench.install("srun", 'exec "$@"')
    Path("queue").touch()


def run_task(index, **more):
    environ = os.environ | {"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": str(index)} | more
    return subprocess.run(["bash", Path("script").absolute()], env=environ, cwd="/").returncode


def test_each_array_task_runs_its_point_where_the_sweep_was_launched(bench):
    flags = "--seeds=5,6", "--nodes=2", "--processes=4", "--parallel=1", "--sbatch=--mem=8G"
    setup = "--setup=export FROM_SETUP='{a b}'"
    assert bench.launch("slurm", *flags, setup, command=("train", f"--x={bench.awkward}")) == 0
    wanted = {"--array=0-1%1", "--nodes=2", "--ntasks-per-node=4", "--mem=8G", "--requeue"}
    assert wanted <= set(Path("options").read_text().splitlines())

    assert run_task(1) == run_task(1) == 0
    (call,) = bench.calls()
    assert (call["flags"]["seed"], call["flags"]["x"]) == ("6", bench.awkward)
    assert (call["cwd"], call["environ"]["FROM_SETUP"]) == (str(Path.cwd()), "{a b}")
    assert bench.states() == ["pending", "finished"]


def test_a_queued_point_is_neither_submitted_again_nor_run_here_nor_changed(bench):
    assert bench.launch("slurm", "--seeds=0-2", "--limit=2") == 0
    Path("queue").write_text("41_1\n99_0\n")
    assert bench.states() == ["pending", "queued"]
    assert bench.launch("slurm", "--seeds=0-2", "--dry_run") == 0
    assert [f"seed={seed}" in bench.out for seed in range(3)] == [True, False, True]
    assert bench.launch("slurm", "--seeds=0-2", command=("train", "--rounds=9")) == 1
    assert bench.launch("local", "--seeds=1") == 0 and not bench.calls()


@pytest.mark.parametrize(
    ("status", "state", "restarts", "requeued"),
    [
        (143, "RUNNING", "0", True),
        (143, "COMPLETING", "0", False),
        (143, "RUNNING", "2", False),
        (1, "RUNNING", "0", False),
    ],
)
def test_only_a_point_out_of_time_requeues_itself(bench, status, state, restarts, requeued):
    bench.install("srun", f"exit {status}")
    Path("state").write_text(state)
    assert bench.launch("slurm", "--max_requeues=2") == 0
    assert run_task(0, SLURM_RESTART_COUNT=restarts) == status
    calls = [file.read_text() for file in Path().glob("requeued")]
    assert calls == ["requeue 41_0\n"] * requeued


def test_a_failed_setup_line_stops_the_job(bench):
    assert bench.launch("slurm", "--setup=false") == 0
    assert run_task(0) == 1 and not bench.calls()


def test_a_dry_run_is_the_shell_command_that_would_be_submitted(bench):
    assert bench.launch("slurm", "--seeds=0,1", "--dry_run") == 0
    assert not bench.sweep.exists() and not Path("script").exists()
    subprocess.run(["bash", "-c", bench.out], check=True)
    rehearsed = Path("options").read_text(), Path("script").read_text()
    assert bench.launch("slurm", "--seeds=0,1") == 0
    assert rehearsed == (Path("options").read_text(), Path("script").read_text())


def test_a_refusal_is_passed_on_in_slurms_words(bench):
    bench.install("sbatch", "echo invalid partition >&2; exit 1")
    assert bench.launch("slurm") == 1 and "invalid partition" in bench.err
    assert bench.launch("slurm", "--sbatch=--array=1-9") == 1 and "the launcher's" in bench.err
