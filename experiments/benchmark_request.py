"""A whole `forget` beside a whole retraining: LeNet on MNIST's writers, 100 a round, 200 rounds.

    python -m experiments.benchmark_request --data_dir=FOLDER

The folder holds MNIST's four files and QMNIST's two. One more writer leaves first, to fill the
cache of compiled programs.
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
from fedjax_unlearn import kinds
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of both data sets.", required=True)
_WRITERS = flags.DEFINE_integer("writers", 3, "How many leave, each from the same trained run.")
_TRAINED = flags.DEFINE_string("trained", None, "Keeps the trained run, for another measurement.")


def _timed(*args: str) -> tuple[float, dict[str, Any]]:
    os.sync()
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "fedjax_unlearn", *args, "--json"])
    return time.perf_counter() - started, json.loads(output)


def _measure(folder: Path) -> list[dict[str, Any]]:
    trained, dataset = (
        Path(_TRAINED.value or folder / "trained"),
        kinds.load("mnist-writers", _DATA_DIR.value),
    )
    train = "train", "--dataset=mnist-writers", f"--data_dir={_DATA_DIR.value}"
    clients = _timed(*train, f"--workdir={trained}")[1]["clients"]
    assert dataset.owners is not None
    found = []
    for number, writer in enumerate(hashing.lowest(clients, 1 + _WRITERS.value, "writers")):
        ours, goal = shutil.copytree(trained, folder / f"ours-{number}"), folder / f"goal-{number}"
        seconds, entry = _timed("forget", f"--workdir={ours}", f"--clients={writer}")
        if not number:
            continue
        retraining, _ = _timed(*train, f"--workdir={goal}", f"--exclude_clients={writer}")
        x, y = dataset.train.take(dataset.owners[writer])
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
                "example_gradients": entry["cost"]["example_gradients"],
            }
            | {key: entry[key] for key in ("method", "estimated_error")}
        )
    return found


def main(_: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording.record("rounds", "request", _measure(Path(folder)))


if __name__ == "__main__":
    app.run(main)
