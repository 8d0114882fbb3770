"""What sparse embedding gradients save in a MovieLens round, and what the guard adds to one.

python -m experiments.benchmark_movielens --data_dir=ML-1M
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments import recording
from fedjax_unlearn.cli import process
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MovieLens 1M.", required=True)


def main(_: Sequence[str]) -> None:
    with process.configured(), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options: dict[str, Any] = {
            "dataset": "movielens-1m",
            "data_dir": _DATA_DIR.value,
            "history": "none",
            "eval_every": 0,
        }
        runs = {"sparse": Run.create(folder / "sparse", **options)}
        runs["sparse"].train(1)
        runs["guarded"] = Run.open(shutil.copytree(folder / "sparse", folder / "guarded"))
        runs["dense"] = Run.create(folder / "dense", **options, table_lr=None)
        leavers = runs["sparse"].status()["clients"][:20]
        for kind, run in runs.items():
            run.forget(leavers, "drop", guard="ogd" if kind == "guarded" else "none")
        times = recording.in_turns(runs, 16)
    seconds = {kind: recording.steady(own) for kind, own in times.items()}
    figures = {
        "seconds": seconds,
        "times_faster_than_dense": seconds["dense"] / seconds["sparse"],
        "guard_overhead": seconds["guarded"] / seconds["sparse"] - 1,
    }
    recording.record("rounds", "movielens", figures)


if __name__ == "__main__":
    app.run(main)
