"""How reading time grows, from a ratings file the size of MovieLens 1M to one ten times that.

python -m experiments.benchmark_tables
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app

from fedjax_unlearn.tables import read_table


def write_ratings(path: Path, millions: int) -> None:
    """Writes `user::item::rating::time` lines, with about 170 ratings a user."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(10 * millions):
            highs = [6000 * millions, 3700, 6, 10**9 + 500_000 * millions]
            rows = rng.integers([1, 1, 1, 10**9], highs, (100_000, 4))
            file.write(("%d::%d::%d::%d\n" * len(rows)) % tuple(rows.ravel().tolist()))


def main(_: list[str]) -> None:
    """Prints the processor seconds to read each file into ids and ratings, and their ratio."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for millions in (1, 10):
            path = Path(folder) / "ratings.dat"
            write_ratings(path, millions)
            start = time.process_time()
            table = read_table(path, names=["user", "item", "rating", "time"])
            table.ids("user"), table.ids("item"), table.numbers("rating")
            seconds.append(time.process_time() - start)
            print(f"{len(table):,} rows: {seconds[-1]:.1f} s")
    print(f"Ten times the rows take {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    app.run(main)
