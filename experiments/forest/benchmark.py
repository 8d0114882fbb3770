"""Our forest beside `dare-rf` on Adult, and at ten times Adult's rows. One thread throughout.

    python -m experiments.forest.benchmark --data_dir=DATA --part=rival --peer_python=PYTHON
    python -m experiments.forest.benchmark --data_dir=DATA --part=scaling

DATA holds the folder `adult`. PYTHON is a Python 3.10 with `dare-rf==1.1.4 numpy==1.26.4`. Each
forest is measured in a new process, by the same function, on the same arrays and deletions.
"""

import functools
import json
import multiprocessing
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments.forest import dare_forest, workloads
from fedjax_unlearn.forest import DareForestClassifier

SETTINGS: dict[str, dict[str, Any]] = {
    "paper_setting": {},
    "tenth_of_100_trees": {"n_estimators": 100, "row_fraction": 0.1},
}
_COSTS = ("fit_s", "predict_s", "delete_ms", "added_mb", "process_mb")


def measure_ours(setting: str, *arguments: Any) -> dict[str, float]:
    """Runs `dare_forest.measure` on one of `SETTINGS`, in a process of its own."""
    forest_fn = functools.partial(DareForestClassifier, **SETTINGS[setting], n_jobs=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(dare_forest.measure, forest_fn, *arguments).result()


def ratios(above: dict[str, float], below: dict[str, float]) -> dict[str, float]:
    """Each cost of one forest over that of another."""
    return {cost: above[cost] / below[cost] for cost in _COSTS}


def rival(data: workloads.Workload, path: str, python: str, num_deletions: int) -> dict[str, Any]:
    """`dare-rf` at the paper's setting, and ours at each of `SETTINGS`."""
    np.savez(path, **data._asdict())
    command = [python, dare_forest.__file__, path, str(num_deletions)]
    theirs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    figures = {"dare_rf": theirs}
    for setting in SETTINGS:
        ours = measure_ours(setting, path, num_deletions)
        figures[setting] = ours | {"dare_rf_over_ours": ratios(theirs, ours)}
    return figures


def scaling(data: workloads.Workload, path: str, num_deletions: int) -> dict[str, Any]:
    """Processor time on synthetic rows: as many as Adult has, and ten times that."""
    figures = {}
    for times in (1, 10):
        np.savez(path, **workloads.enlarged(data, times)._asdict())
        figures[f"times_{times}"] = measure_ours(
            "paper_setting", path, num_deletions, time.process_time
        )
    return figures | {"growth": ratios(figures["times_10"], figures["times_1"])}


def main(_: list[str]) -> None:
    """Runs one part."""
    options = flags.FLAGS
    if options.part == "rival" and not options.peer_python:
        raise app.UsageError("--part=rival needs --peer_python.")
    data = workloads.load("adult", Path(options.data_dir))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/workload.npz"
        if options.part == "rival":
            figures = rival(data, path, options.peer_python, options.num_deletions)
        else:
            figures = scaling(data, path, options.num_deletions)
    workloads.record(options.part, figures, options.results)


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "The folder that holds `adult`.", required=True)
    flags.DEFINE_enum("part", "rival", ["rival", "scaling"], "What to measure.")
    flags.DEFINE_string("peer_python", None, "The Python that has dare-rf.")
    flags.DEFINE_integer("num_deletions", 2000, "How many random rows to delete, one at a time.")
    flags.DEFINE_string("results", None, "A JSON file to keep the figures in.")
    app.run(main)
