"""Real processes are killed, signalled and starved of disk, and nothing is lost."""

import json
import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest

from fedjax_unlearn import cli
from fedjax_unlearn.runs import InputError, Run
from tests import samples
from tests.runs import faults

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["fedjax_unlearn.runs.commands.forget", "fedjax_unlearn.runs.commands.train"]
)

COMMANDS = {
    "train": ["train", "--rounds=10", "--checkpoint_every=2"],
    "forget": ["forget", "--clients=b", "--method=coupled", "--guard=direction"],
    "retrain": ["forget", "--clients=b", "--method=retrain"],
    "purge": ["purge", "--drop_guard"],
}


def start(target, *args):
    process = CONTEXT.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(300)
    return process.exitcode


def summary(folder):
    """All that a finished step leaves, but for times and the random parts of names."""
    run, metrics = Run.open(folder), folder / "metrics.jsonl"
    return {
        "model": {path: leaf.tobytes() for path, leaf in run.export().items()},
        "status": run.status(),
        "ledger": [(one["hash_after"], bool(one["purged"])) for one in run.receipt()["requests"]],
        "metrics": metrics.exists() and metrics.read_text(),
        "files": sorted(path.parent.name for path in folder.glob("*/*")),
    }


@pytest.mark.parametrize(
    "name",
    [name if name == "purge" else pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS],
)
def test_sigkill_leaves_a_whole_run_and_the_same_command_finishes(run, tmp_path, name):
    if name == "purge":
        run.forget(["a"], guard="ogd")

    def attempt(point):
        folder, counter = shutil.copytree(run.workdir, tmp_path / str(point)), CONTEXT.RawValue("i")
        args = [*COMMANDS[name], f"--workdir={folder}"]
        code = exit_code(start(faults.killed_at, point, folder, args, counter))
        return folder, args, code, counter.value

    whole, _, code, num_changes = attempt(-1)
    assert code == 0
    expected = summary(whole)
    models = [summary(run.workdir)["model"], expected["model"]]
    if name == "train":
        models.append({path: leaf.tobytes() for path, leaf in Run(whole).export(at=8).items()})

    seen = set()
    for point in np.unique(np.linspace(1, num_changes - 1, 7).astype(int)).tolist():
        folder, args, code, _ = attempt(point)
        assert code == -signal.SIGKILL
        left = summary(folder)
        assert left["model"] in models
        seen.add(done := left["status"] == expected["status"])
        # A request that has counted is not entered twice: its client is "already forgotten".
        assert cli.main(args) == (1 if done and args[0] == "forget" else 0)
        assert summary(folder) == expected
    assert seen == {False, True}


def test_a_killed_start_can_be_repeated(run, tmp_path):
    flags = ["--hidden=16", "--batch_size=8", "--client_lr=0.1", "--rounds=6"]
    args = ["train", f"--workdir={tmp_path / 'new'}", f"--dataset={tmp_path / 'data.npz'}", *flags]
    process = start(faults.killed_at, 6, tmp_path / "new", args, counter := CONTEXT.RawValue("i"))
    assert exit_code(process) == -signal.SIGKILL and counter.value == 6
    assert not (tmp_path / "new" / "run.json").exists()
    assert cli.main(args) == 0
    samples.assert_same_model(Run.open(tmp_path / "new"), run)


@pytest.mark.parametrize(("name", "limit"), [("train", 600), ("forget", 4000), ("purge", 100)])
def test_a_full_disk_changes_nothing(run, name, limit):
    run.forget(["a"], "drop")
    before, args = samples.contents(run.workdir), [*COMMANDS[name], f"--workdir={run.workdir}"]
    assert exit_code(start(faults.short_of_space, limit, args)) == 1
    assert samples.contents(run.workdir) == before
    assert cli.main(args) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_second_writer_is_refused_until_a_signal_ends_the_first(run, tmp_path, number):
    twin = Run.open(shutil.copytree(run.workdir, tmp_path / "twin"))
    args = ["train", f"--workdir={run.workdir}", "--rounds=1000000", "--checkpoint_every=50"]
    process = start(faults.command, args)
    try:
        faults.wait_until(lambda: json.loads((run.workdir / "run.json").read_text())["round"] > 6)
        with pytest.raises(InputError, match="Another process"):
            run.forget(["a"])
        os.kill(process.pid, number)
        assert exit_code(process) == (-number if number == signal.SIGKILL else 128 + number)
    finally:
        process.kill()
    rounds = run.status()["round"] + 1
    run.train(rounds)
    twin.train(rounds)
    samples.assert_same_model(run, twin)
