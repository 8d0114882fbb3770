"""A whole `forget` beside a whole retraining, for LeNet after 200 rounds.

    python -m experiments.benchmark_request --data_dir=FOLDER [--silos]

The clients are MNIST's writers, 100 a round. With `--silos` they are ten non-IID clients of 1,000
images on average, and a leaver's file is deleted before its request. The folder holds `mnist` and,
for the writers, `qmnist`. One more client leaves first, to fill the cache of compiled programs.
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
from fedjax_unlearn import data, kinds
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import partitions
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of data sets.", required=True)
_SILOS = flags.DEFINE_bool("silos", False, "Ten silos in place of the writers.")
_LEAVERS = flags.DEFINE_integer("leavers", 3, "How many leave, each from the same trained run.")


def _timed(*args: str) -> tuple[float, dict[str, Any]]:
    os.sync()
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "fedjax_unlearn", *args, "--json"])
    return time.perf_counter() - started, json.loads(output)


def _writers(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """The flags of `train`, and each client's examples."""
    folder.mkdir()
    for path in Path(_DATA_DIR.value).glob("*mnist/*"):
        (folder / path.name).symlink_to(path.absolute())
    dataset = kinds.load("mnist-writers", str(folder))
    assert dataset.owners is not None
    examples = {name: dataset.train.take(rows) for name, rows in dataset.owners.items()}
    return ["--dataset=mnist-writers", f"--data_dir={folder}"], examples


def _silos(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """Like `_writers`. It writes a file for each client."""
    x, y = data.read_mnist(Path(_DATA_DIR.value) / "mnist").train.take(slice(10_000))
    owners = partitions.partition("dirichlet:0.5", y, 10, 0)
    examples = {name: (x[rows], y[rows]) for name, rows in owners.items()}
    folder.mkdir()
    for name, (inputs, labels) in examples.items():
        np.savez(folder / f"{name}.npz", x=inputs, y=labels)
    return [f"--dataset={folder}", "--model=cnn", "--batch_size=50", "--rounds=200"], examples


def _measure(folder: Path) -> list[dict[str, Any]]:
    trained = folder / "trained"
    given, examples = _silos(folder / "silos") if _SILOS.value else _writers(folder / "writers")
    train = "train", *given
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
        x, y = examples[leaver]
        own, nothing, exact = (
            Run.open(one).predict(x)[np.arange(len(y)), y] for one in (ours, trained, goal)
        )
        found.append(
            {
                "seconds": seconds,
                "seconds_in_the_method": entry["cost"]["seconds"],
                "retraining_seconds": retraining,
                "times_faster": retraining / seconds,
                "distance_ratio": float(
                    np.linalg.norm(own - exact) / np.linalg.norm(nothing - exact)
                ),
                "rounds": entry["cost"]["rounds"],
                "example_gradients": entry["cost"]["example_gradients"],
            }
            | {key: entry[key] for key in ("method", "estimated_error")}
        )
    return found


def main(_: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording.record(
            "rounds", "silo_request" if _SILOS.value else "request", _measure(Path(folder))
        )


if __name__ == "__main__":
    app.run(main)
