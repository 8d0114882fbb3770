"""Whole small commands with warm caches, beside another checkout of this package.

    python -m experiments.benchmark_start --other=CHECKOUT

The two take turns, and each command's least time counts.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments import recording

_OTHER = flags.DEFINE_string("other", None, "The root of the other checkout.", required=True)

COMMANDS = {
    "train": ["--dataset=data.npz", "--rounds=10"],
    "forget": ["--clients=3"],
    "predict": ["--input=data.npz", "--output=predictions.npy"],
}


def main(_: Sequence[str]) -> None:
    roots = {"ours": Path(__file__).parents[1], "other": Path(_OTHER.value).resolve()}
    seconds: dict[str, dict[str, float]] = {name: {} for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        x, rows = np.random.default_rng(0).normal(size=(800, 8)), np.arange(800)
        np.savez(Path(folder) / "data.npz", x=np.float32(x), y=x[:, :3].argmax(1), client=rows % 40)
        # Bytecode is one of the caches, as it is for an installed package.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
        for turn in range(4):
            for side, root in roots.items():
                for name, own in COMMANDS.items():
                    command = [
                        sys.executable,
                        "-m",
                        "fedjax_unlearn",
                        name,
                        f"--workdir={side}{turn}",
                    ]
                    started = time.perf_counter()
                    subprocess.run(
                        [*command, *own],
                        cwd=folder,
                        env=env | {"PYTHONPATH": str(root)},
                        check=True,
                        capture_output=True,
                    )
                    taken = time.perf_counter() - started
                    seconds[name][side] = min(taken, seconds[name].get(side, taken))
    recording.record("rounds", "commands", seconds)


if __name__ == "__main__":
    app.run(main)
