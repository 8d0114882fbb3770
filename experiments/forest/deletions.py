"""The results of Brophy and Lowd's slides: speed-up over refitting, its price in error, and memory.

    python -m experiments.forest.deletions --data_dir=DATA --dataset=adult --part=random
    python -m experiments.forest.deletions --data_dir=DATA --dataset=adult --part=worst

Times are processor seconds on one thread. `plot.py` draws the results file.
"""

import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from sklearn.ensemble import RandomForestClassifier

from experiments.forest import workloads
from experiments.forest.workloads import Workload
from fedjax_unlearn.forest import DareForestClassifier

RANDOM_DEPTHS = (0, 4, 8, 12, 16)
WORST_DEPTHS = (0, 8)
NUM_SEEDS, NUM_RANDOM_DELETIONS = 3, 500
NUM_WORST_DELETIONS, NUM_TRIED = 8, 1000


def seconds(fn: Callable[..., Any], *arguments: Any) -> float:
    """The processor time of one call."""
    start = time.thread_time()
    fn(*arguments)
    return time.thread_time() - start


def refit_seconds(data: Workload) -> float:
    """The time to fit the forest without random levels, which is what a deletion replaces."""
    return min(seconds(DareForestClassifier(n_jobs=1).fit, data.x, data.y) for _ in range(3))


def random_deletions(data: Workload) -> dict[str, Any]:
    """For each number of random levels, the speed-up and the test error, over several seeds."""
    refit, figures = refit_seconds(data), {}
    for depth in RANDOM_DEPTHS:
        errors, times = [], []
        for seed in range(NUM_SEEDS):
            forest = DareForestClassifier(random_depth=depth, random_state=seed, n_jobs=1)
            errors.append(100 * (1 - forest.fit(data.x, data.y).score(data.x_test, data.y_test)))
            rows = np.random.default_rng(seed).permutation(len(data.y))[:NUM_RANDOM_DELETIONS]
            times += [seconds(forest.delete, row) for row in rows.tolist()]
        figures[depth] = {
            "speed_up": refit / np.mean(times),
            "error_percent": np.mean(errors),
            "error_spread": np.std(errors, ddof=1),
        }
    return {"refit_s": refit, "depths": figures, "memory": memory(data)}


def worst_deletions(data: Workload) -> dict[str, Any]:
    """The speed-up when each deletion is the one of 1,000 random rows that rebuilds the most."""
    refit, figures = refit_seconds(data), {}
    for depth in WORST_DEPTHS:
        forest = DareForestClassifier(random_depth=depth, n_jobs=1).fit(data.x, data.y)
        rng, times = np.random.default_rng(0), []
        for _ in range(NUM_WORST_DELETIONS):
            tried = rng.choice(forest.row_ids_, NUM_TRIED, replace=False).tolist()
            costs = [rows_rebuilt(forest, data, row) for row in tried]
            times.append(seconds(forest.delete, tried[np.argmax(costs)]))
        figures[depth] = {"speed_up": refit / np.mean(times)}
    return {"refit_s": refit, "depths": figures}


def rows_rebuilt(forest: DareForestClassifier, data: Workload, row: int) -> int:
    """What deleting a row would cost. Adding it back restores the forest exactly."""
    ensemble = forest._fitted.ensemble
    before = ensemble.trees.usage["rebuilt_rows"].sum()
    forest.delete(row)
    cost = ensemble.trees.usage["rebuilt_rows"].sum() - before
    forest.add(data.x[[row]], data.y[[row]], [row])
    return int(cost)


def memory(data: Workload) -> dict[str, float]:
    """Megabytes of arrays, and the slides' overhead: data and forest over data and scikit-learn."""
    fitted = DareForestClassifier().fit(data.x, data.y)._fitted
    ours = sum(array.nbytes for array in (*fitted.store.rows, *fitted.ensemble.trees))
    usual = RandomForestClassifier(50, max_depth=20, bootstrap=False, random_state=0)
    theirs = len(pickle.dumps(usual.fit(data.x, data.y)))
    return {
        "data_mb": data.x.nbytes / 1e6,
        "forest_mb": ours / 1e6,
        "scikit_learn_mb": theirs / 1e6,
        "overhead": (data.x.nbytes + ours) / (data.x.nbytes + theirs),
        "scikit_learn_error_percent": 100 * (1 - usual.score(data.x_test, data.y_test)),
    }


def main(_: list[str]) -> None:
    """Runs one part on one data set."""
    options = flags.FLAGS
    data = workloads.load(options.dataset, Path(options.data_dir))
    figures = (random_deletions if options.part == "random" else worst_deletions)(data)
    workloads.record(f"{options.dataset}/{options.part}", figures, options.results)


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "Holds `adult` and `bank-marketing`.", required=True)
    flags.DEFINE_enum("dataset", "adult", ["adult", "bank-marketing"], "The data set.")
    flags.DEFINE_enum("part", "random", ["random", "worst"], "How rows are chosen for deletion.")
    flags.DEFINE_string("results", None, "A JSON file to keep the figures in.")
    app.run(main)
