"""Times `dare-rf` on an `.npz` workload. It runs in an environment of its own.

Usage: python dare_forest.py DATA.npz NUM_DELETIONS
Prints one JSON object. `benchmark.py` measures our forest with the same function.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def resident_megabytes() -> float:
    """The memory that this process holds now (Linux)."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(
    forest_fn: Callable[[], Any],
    path: str,
    num_deletions: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Fits, predicts and deletes random rows one at a time, after a warm-up on 200 rows."""
    with np.load(path) as arrays:
        x, y, x_test, y_test = (arrays[name] for name in ("x", "y", "x_test", "y_test"))
    small = forest_fn()
    small.fit(x[:200], y[:200])
    small.delete(0)
    small.predict_proba(x_test[:10])

    before, forest, start = resident_megabytes(), forest_fn(), clock()
    forest.fit(x, y)
    fit_seconds, after = clock() - start, resident_megabytes()

    predict_seconds = []
    for _ in range(3):
        start = clock()
        probabilities = forest.predict_proba(x_test)
        predict_seconds.append(clock() - start)

    delete_seconds = []
    for row in np.random.default_rng(0).permutation(len(x))[:num_deletions].tolist():
        start = clock()
        forest.delete(row)
        delete_seconds.append(clock() - start)
    return {
        "rows": len(x),
        "accuracy": float(np.mean(probabilities.argmax(axis=1) == y_test)),
        "fit_s": fit_seconds,
        "predict_s": min(predict_seconds),
        "delete_ms": 1e3 * float(np.mean(delete_seconds)),
        "median_delete_ms": 1e3 * float(np.median(delete_seconds)),
        "added_mb": after - before,
        "process_mb": after,
    }


if __name__ == "__main__":
    import dare

    def paper_setting() -> Any:
        return dare.Forest(n_estimators=50, max_depth=20, k=5, topd=0, random_state=1)

    print(json.dumps(measure(paper_setting, sys.argv[1], int(sys.argv[2]))))
