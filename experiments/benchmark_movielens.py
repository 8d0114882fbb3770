"""What sparse embedding gradients save in a MovieLens round, and what the guard adds to one.

python -m experiments.benchmark_movielens --data_dir=ML-1M
"""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from fedjax_unlearn.cli import process
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MovieLens 1M.", required=True)


def _measure(folder: Path, **options: Any) -> dict[str, Any]:
    options |= {"dataset": "movielens-1m", "data_dir": _DATA_DIR.value}
    options |= {"history": "none", "eval_every": 0}
    runs = {"sparse": Run.create(folder / "sparse", **options)}
    runs["sparse"].train(1)
    runs["guarded"] = Run.open(shutil.copytree(folder / "sparse", folder / "guarded"))
    runs["dense"] = Run.create(folder / "dense", **options, table_lr=None)
    runs["dense"].train(1)
    leavers = runs["sparse"].status()["clients"][:20]
    for kind, run in runs.items():
        run.forget(leavers, "drop", guard="ogd" if kind == "guarded" else "none")
    times = recording.in_turns(runs, 42)
    # Each round is set beside the same cohort's, a moment apart, to cancel the noise.
    ratios = {
        kind: np.divide(times[kind], times["sparse"])[recording.WARM_UP_ROUNDS :]
        for kind in ("guarded", "dense")
    }
    return {
        "seconds": {kind: recording.steady(own) for kind, own in times.items()},
        "times_faster_than_dense": np.median(ratios["dense"]),
        "guard_overhead": np.median(ratios["guarded"]) - 1,
        "guard_overhead_quartiles": (np.quantile(ratios["guarded"], [0.25, 0.75]) - 1).tolist(),
    }


def main(_: Sequence[str]) -> None:
    everyone = {"num_clients": 6040, "num_unknown": 0, "clients_per_round": 151}
    with process.configured():
        for part, options in (("movielens", {}), ("movielens_all", everyone)):
            with tempfile.TemporaryDirectory() as folder:
                recording.record("rounds", part, _measure(Path(folder), **options))


if __name__ == "__main__":
    app.run(main)
