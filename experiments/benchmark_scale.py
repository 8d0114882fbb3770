"""What a history costs, and how time and memory grow with rounds and clients.

python -m experiments.benchmark_scale --data_dir=MNIST
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording, workloads
from fedjax_unlearn.cli import process
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MNIST.", required=True)
_PARTS = flags.DEFINE_list("parts", ["history", "shares", "rounds", "clients"], "What to measure.")


_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _steady(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    return {name: recording.steady(own) for name, own in recording.in_turns(runs, rounds).items()}


def _peak_megabytes(*args: object) -> float:
    """A child's peak starts from its parent's size, so a small process stands between."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "fedjax_unlearn", *args]
    return int(subprocess.check_output(list(map(str, command))).split()[-1]) / 1e3


def history(folder: Path) -> dict[str, Any]:
    """W1 with and without history, and the history's size with a tenth of the cohort."""
    workload = workloads.WORKLOADS["w1"]
    path = workload.save(Path(_DATA_DIR.value), folder / "w1.npz")

    def create(name: str, **changes: Any) -> Run:
        return Run.create(
            folder / name, dataset=path, **workload.options() | changes, keep_shares=False
        )

    runs = {kind: create(kind, history=kind) for kind in ("none", "replay")}
    seconds = _steady(runs, 50)
    create("tenth", history="replay", clients_per_round=10).train(26)
    sizes = [
        sum(path.stat().st_size for path in (folder / name / "history").iterdir()) / rounds
        for name, rounds in (("replay", 50), ("tenth", 26))
    ]
    return {
        "seconds": seconds,
        "overhead": seconds["replay"] / seconds["none"] - 1,
        "bytes_per_round": sizes[0],
        "bytes_per_round_and_client": (sizes[0] - sizes[1]) / 90,
    }


def shares(folder: Path) -> dict[str, Any]:
    """The time that shares add to a `replay` history, for W1's model on 10 and on 100 clients."""
    overheads = {}
    for count, size in ((10, 1000), (100, 600)):
        workload = workloads.Workload(np.full(count, size), 20, count)
        path = workload.save(Path(_DATA_DIR.value), folder / f"{count}.npz")
        options: dict[str, Any] = workload.options() | {"history": "replay", "dataset": path}
        runs = {
            str(keep): Run.create(folder / f"{count}-{keep}", keep_shares=keep, **options)
            for keep in (False, True)
        }
        seconds = _steady(runs, 100 if count == 10 else 30)
        overheads[f"overhead_at_{count}_clients"] = seconds["True"] / seconds["False"] - 1
    return overheads


def rounds(folder: Path) -> dict[str, Any]:
    """Peak memory for W1's model on ten small clients. The first pass fills the compile cache."""
    path = workloads.Workload(np.full(10, 40), 20, 10).save(
        Path(_DATA_DIR.value), folder / "few.npz"
    )
    peaks = {}
    for count in (30, 100, 1000):
        workdir = f"--workdir={folder / str(count)}"
        peaks[count] = {
            "train": _peak_megabytes("train", workdir, f"--dataset={path}", f"--rounds={count}"),
            "forget": _peak_megabytes("forget", workdir, "--clients=0"),
        }
    return {f"peak_megabytes_at_{count}": peaks[count] for count in (100, 1000)}


def clients(folder: Path) -> dict[str, Any]:
    """W2's client sizes on 64 random features, at 1,000 and 100,000 clients."""
    rng, runs, peaks = np.random.default_rng(0), {}, {}
    for count, cohorts in ((1000, [100]), (100_000, [100, 1000])):
        owners = np.repeat(np.arange(count), workloads.ragged(count))
        x = rng.standard_normal((len(owners), 64), np.float32)
        path = folder / f"{count}.npz"
        np.savez(path, x=x, y=x[:, :10].argmax(1), client=owners)
        for cohort in cohorts:
            name = f"{cohort} of {count}"
            workdir = folder / name
            flags = [
                f"--clients_per_round={cohort}",
                "--batch_size=10",
                "--eval_every=0",
                "--rounds=10",
            ]
            peaks[name] = _peak_megabytes(
                "train", f"--workdir={workdir}", f"--dataset={path}", *flags
            )
            runs[name] = Run.open(workdir)
    seconds = _steady(runs, 32)
    return {
        "seconds": seconds,
        "100_times_the_clients": seconds["100 of 100000"] / seconds["100 of 1000"],
        "10_times_the_cohort": seconds["1000 of 100000"] / seconds["100 of 100000"],
        "peak_megabytes": peaks,
        "largest_file_megabytes": path.stat().st_size / 1e6,
    }


def main(_: Sequence[str]) -> None:
    parts: dict[str, Callable[[Path], Any]] = {
        "history": history,
        "shares": shares,
        "rounds": rounds,
        "clients": clients,
    }
    with process.configured():
        for part in _PARTS.value:
            with tempfile.TemporaryDirectory() as folder:
                recording.record("scale", part, parts[part](Path(folder)))


if __name__ == "__main__":
    app.run(main)
