"""Whole small commands with warm caches, beside another checkout of this package.

    python -m experiments.benchmark_start --other=CHECKOUT --other_python=PYTHON

The other runs on our dependencies, and on its own. They take turns, and the least time counts.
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
_OTHER_PYTHON = flags.DEFINE_string("other_python", None, "With its requirements.", required=True)

COMMANDS = {
    "train": ["--dataset=data.npz", "--rounds=10"],
    "forget": ["--clients=3"],
    "predict": ["--input=data.npz", "--output=predictions.npy"],
}


def main(_: Sequence[str]) -> None:
    other = Path(_OTHER.value).resolve()
    sides = {
        "ours": (sys.executable, Path(__file__).parents[1]),
        "other": (sys.executable, other),
        "other_as_pinned": (_OTHER_PYTHON.value, other),
    }
    seconds: dict[str, dict[str, float]] = {name: {} for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        x, rows = np.random.default_rng(0).normal(size=(800, 8)), np.arange(800)
        np.savez(Path(folder) / "data.npz", x=np.float32(x), y=x[:, :3].argmax(1), client=rows % 40)
        # Bytecode is one of the caches, as it is for an installed package.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
        for turn in range(8):
            for side, (python, root) in sides.items():
                for name, own in COMMANDS.items():
                    command = [python, "-m", "fedjax_unlearn", name, f"--workdir={side}{turn}"]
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
