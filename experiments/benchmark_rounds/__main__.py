"""Seconds a round beside FedJAX and pfl, and beside the machine's matrix-multiply rate.

    python -m experiments.benchmark_rounds --data_dir=MNIST --fedjax=PYTHON --pfl=PYTHON

Each peer is timed in every way that it has of using the cores, and its best counts.
"""

import json
import os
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
from experiments.workloads import WORKLOADS, Workload
from fedjax_unlearn.cli import process
from fedjax_unlearn.runs import Run

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MNIST.", required=True)
_FEDJAX = flags.DEFINE_string("fedjax", None, "A Python that has FedJAX.")
_PFL = flags.DEFINE_string("pfl", None, "A Python that has pfl.")
_PARTS = flags.DEFINE_list("parts", [*WORKLOADS, "start"], "What to time.")
_PROFILE = flags.DEFINE_string("profile", None, "A folder for a trace of our rounds, for Perfetto.")

PEERS = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
# The peers get none of the settings that our command makes for itself.
PLAIN_ENVIRONMENT = dict(os.environ)
# Forward and both gradients of each layer, but for the input's: two operations a product.
W1_OPERATIONS = 60_000 * 2 * (2 * 784 * 100 + 3 * 100 * 100 + 3 * 100 * 10)


def _peer_commands(path: Path, workload: Workload, rounds: int) -> dict[str, list[Any]]:
    args = path, workload.batch_size, workload.clients_per_round, rounds
    commands: dict[str, list[Any]] = {}
    if _FEDJAX.value:
        devices = f"XLA_FLAGS=--xla_force_host_platform_device_count={CORES}"
        script = [_FEDJAX.value, PEERS / "fedjax_rounds.py", *args]
        commands["fedjax jit"] = [*script, "jit", workload.model]
        # FedJAX's pmap back end fails under this JAX's default layout of shards.
        layout = "JAX_PMAP_NO_RANK_REDUCTION=0"
        commands["fedjax pmap"] = ["env", devices, layout, *script, "pmap", workload.model]
    if _PFL.value:
        script = [PEERS / "pfl_rounds.py", *args, workload.model]
        workers = [
            "-m",
            "torch.distributed.run",
            "--master_addr=127.0.0.1",
            f"--nproc_per_node={CORES}",
        ]
        commands["pfl threads"] = [_PFL.value, *script]
        commands["pfl one thread"] = ["env", "OMP_NUM_THREADS=1", _PFL.value, *script]
        commands["pfl workers"] = [_PFL.value, *workers, *script]
    return commands


def _output(command: Sequence[Any]) -> str:
    return subprocess.check_output(list(map(str, command)), env=PLAIN_ENVIRONMENT, text=True)


def _matmul_rate() -> float:
    """Operations a second of a large float32 product in NumPy, on all cores."""
    matrix, times = np.ones((2048, 2048), np.float32), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def _rounds(name: str, folder: Path) -> dict[str, Any]:
    import jax

    workload = WORKLOADS[name]
    path = workload.save(Path(_DATA_DIR.value), folder / "data.npz")
    # The peers do not evaluate either.
    run = Run.create(folder / "run", dataset=path, eval_every=0, **workload.options())
    ours = recording.steady(recording.round_seconds(run, 42 if name == "w2" else 22))
    if _PROFILE.value:
        with jax.profiler.trace(f"{_PROFILE.value}/{name}", create_perfetto_trace=True):
            recording.round_seconds(run, 1)
    peers = {}
    for peer, command in _peer_commands(path, workload, 6 if name == "w1" else 10).items():
        try:
            peers[peer] = recording.steady(json.loads(_output(command).splitlines()[-1]))
        except subprocess.CalledProcessError:
            print(f"{peer} failed on {name}, and is left out.", file=sys.stderr)
    figures: dict[str, Any] = {"seconds": {"ours": ours} | peers}
    for library in ("fedjax", "pfl"):
        own = [seconds for peer, seconds in peers.items() if peer.startswith(library)]
        if own:
            figures[f"times_faster_than_{library}"] = min(own) / ours
    if name == "w1":
        rate = _matmul_rate()
        figures |= {
            "matmul_gflops": rate / 1e9,
            "share_of_matmul_rate": W1_OPERATIONS / ours / rate,
        }
    return figures


def _start(folder: Path) -> dict[str, float]:
    """Whole processes, each the faster of two after one that fills the caches."""
    workload, ours = WORKLOADS["w2"], [sys.executable, "-m", "fedjax_unlearn"]
    path = workload.save(Path(_DATA_DIR.value), folder / "data.npz")
    options = [f"--{name}={value}" for name, value in workload.options().items()]
    times: dict[str, list[float]] = {}
    for turn in range(3):
        workdir = f"--workdir={folder / str(turn)}"
        commands = {
            "train_one_round": [
                *ours,
                "train",
                workdir,
                f"--dataset={path}",
                "--rounds=1",
                "--eval_every=0",
                *options,
            ],
            "fedjax_one_round": _peer_commands(path, workload, 1).get("fedjax jit"),
            "status": [*ours, "status", workdir],
            "train_help": [*ours, "train", "--help"],
            "forget_help": [*ours, "forget", "--help"],
        }
        for name, command in commands.items():
            if command:
                started = time.perf_counter()
                _output(command)
                times.setdefault(name, []).append(time.perf_counter() - started)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def main(_: Sequence[str]) -> None:
    with process.configured():
        for part in _PARTS.value:
            with tempfile.TemporaryDirectory() as folder:
                figures = _start(Path(folder)) if part == "start" else _rounds(part, Path(folder))
            recording.record("rounds", part, figures)


if __name__ == "__main__":
    app.run(main)
