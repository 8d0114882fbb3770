"""Times whole small commands with warm caches. The shortest of eight turns counts.

python -m experiments.benchmark_start
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app

from experiments import recording

COMMANDS = {
    "train": ["--dataset=data.npz", "--rounds=10"],
    "forget": ["--clients=3"],
    "predict": ["--input=data.npz", "--output=predictions.npy"],
}


def main(_: Sequence[str]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        x = np.random.default_rng(0).normal(size=(800, 8))
        rows = np.arange(800)
        np.savez(Path(folder) / "data.npz", x=np.float32(x), y=x[:, :3].argmax(1), client=rows % 40)
        # Bytecode is one of the caches, as it is for an installed package.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
        env["PYTHONPATH"] = str(Path(__file__).parents[1])
        for turn in range(8):
            for name, own in COMMANDS.items():
                command = [sys.executable, "-m", "fedjax_unlearn", name, f"--workdir={turn}", *own]
                started = time.perf_counter()
                subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
                seconds[name].append(time.perf_counter() - started)
    shortest = {name: {"ours": min(times)} for name, times in seconds.items()}
    recording.record("rounds", "commands", shortest)


if __name__ == "__main__":
    app.run(main)
