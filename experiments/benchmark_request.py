"""A whole `forget` beside a whole retraining, for LeNet after 200 rounds.

    python -m experiments.benchmark_request --data_dir=FOLDER [--silos]

The clients are MNIST's writers, 100 a round. With `--silos` they are ten non-IID clients of 1,000
images on average, and a leaver's file is deleted before its request. The folder holds `mnist` and,
for the writers, `qmnist`. One more client leaves first, to fill the cache of compiled programs.
An audit then measures each removal on the leaver's rows, and is not timed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from fedjax_unlearn import data
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import partitions

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_SILOS = flags.DEFINE_bool("silos", False, "Ten silos in place of the writers.")
_LEAVERS = flags.DEFINE_integer("leavers", 3, "How many leave, each from the same trained run.")


def _timed(*args: str) -> tuple[float, dict[str, Any]]:
    os.sync()
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "fedjax_unlearn", *args, "--json"])
    return time.perf_counter() - started, json.loads(output)


def _writers(folder: Path) -> list[str]:
    """Puts the data in a folder, and returns the flags of `train`."""
    folder.mkdir()
    for path in Path(_DATA_DIR.value).glob("*mnist/*"):
        (folder / path.name).symlink_to(path.absolute())
    return ["--dataset=mnist-writers", f"--data_dir={folder}"]


def _silos(folder: Path) -> list[str]:
    """Like `_writers`. It writes a file for each client."""
    x, y = data.read_mnist(Path(_DATA_DIR.value) / "mnist").train.take(slice(10_000))
    folder.mkdir()
    for name, rows in partitions.partition("dirichlet:0.5", y, 10, 0).items():
        np.savez(folder / f"{name}.npz", x=x[rows], y=y[rows])
    return [f"--dataset={folder}", "--model=cnn", "--batch_size=50", "--rounds=200"]


def _measure(folder: Path) -> list[dict[str, Any]]:
    trained = folder / "trained"
    train = "train", *(_silos(folder / "silos") if _SILOS.value else _writers(folder / "writers"))
    clients = _timed(*train, f"--workdir={trained}")[1]["clients"]
    found = []
    for number, leaver in enumerate(hashing.lowest(clients, 1 + _LEAVERS.value, "writers")):
        ours, goal = shutil.copytree(trained, folder / f"ours-{number}"), folder / f"goal-{number}"
        file = folder / "silos" / f"{leaver}.npz"
        away = file.rename(folder / "away") if _SILOS.value else None
        seconds, entry = _timed("forget", f"--workdir={ours}", f"--clients={leaver}")
        if away:
            away.rename(file)
        if not number:
            continue
        retraining, _ = _timed(*train, f"--workdir={goal}", f"--exclude_clients={leaver}")
        audit = _timed("audit", f"--workdir={ours}", "--floor")[1]
        found.append(
            {
                "seconds": seconds,
                "seconds_in_the_method": entry["cost"]["seconds"],
                "retraining_seconds": retraining,
                "times_faster": retraining / seconds,
                "rounds": entry["cost"]["rounds"],
                "example_gradients": entry["cost"]["example_gradients"],
            }
            | {key: entry[key] for key in ("method", "estimated_error")}
            | {key: audit[key] for key in ("distance_ratio", "gap_closed", "floor", "verdict")}
        )
    return found


def main(_: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording.record(
            "rounds", "silo_request" if _SILOS.value else "request", _measure(Path(folder))
        )


if __name__ == "__main__":
    app.run(main)
