"""Seconds a round beside FedJAX and pfl, and beside the limit that the gradients alone set.

    python -m experiments.benchmark_rounds --data_dir=MNIST --fedjax=PYTHON --pfl=PYTHON

Each peer is timed in every way that it has of using the cores, and its best counts. The limit
is a round's examples in large batches of one shared model. The command ends with the manual's
table. W5 takes an hour of two CPU cores, so there it runs only if `--parts` names it.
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
from fedjax_unlearn._internal.progress import silent
from fedjax_unlearn.cli import process
from fedjax_unlearn.runs import Run
from fedjax_unlearn.runs.session import Session
from fedjax_unlearn.runs.storage.store import Store

_DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of MNIST.", required=True)
_FEDJAX = flags.DEFINE_string("fedjax", None, "A Python that has FedJAX.")
_PFL = flags.DEFINE_string("pfl", None, "A Python that has pfl.")
_PARTS = flags.DEFINE_list("parts", None, "What to time: any workloads, and start.")
_PROFILE = flags.DEFINE_string("profile", None, "A folder for a trace of our rounds, for Perfetto.")

_LARGE_BATCH = 128
PEERS = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
# The peers get none of the settings that our command makes for itself.
PLAIN_ENVIRONMENT = dict(os.environ)
# Forward and both gradients of each layer, but for the input's: two operations a product.
W1_OPERATIONS = 60_000 * 2 * (2 * 784 * 100 + 3 * 100 * 100 + 3 * 100 * 10)


def _peer_commands(path: Path, workload: Workload, rounds: int) -> dict[str, list[Any]]:
    args = path, workload.batch_size, workload.clients_per_round, rounds
    commands: dict[str, list[Any]] = {}
    if _FEDJAX.value and workload.model in ("mlp", "cnn"):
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


def _limit(run: Run, workload: Workload) -> float:
    """The seconds for a round's gradients, with one model and large batches on every device."""
    import jax

    session = Session(Store(run.workdir), silent, {}, {})
    model, state, count = session.federation.model, session.state, jax.local_device_count()
    size = _LARGE_BATCH * (1 if jax.default_backend() == "cpu" else 8)
    rows = np.arange(count * size) % workload.sizes.sum()
    batch = jax.tree.map(
        lambda x: x.reshape(count, size, *x.shape[1:]), session.federation.clients.read(rows)
    )

    def loss(params: Any, inputs: Any, labels: Any) -> Any:
        mask, key = jax.numpy.ones(size, bool), jax.random.key(0)
        return model.loss_fn(
            model.training_outputs(params, state.stats, inputs, mask, key)[0], labels
        ).mean()

    gradients_fn = jax.pmap(jax.grad(loss))
    placed = jax.pmap(lambda *own: (state.params, *own))(*batch)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        jax.block_until_ready(gradients_fn(*placed))
        times.append(time.perf_counter() - started)
    return min(times[1:]) * workload.sizes.mean() * workload.clients_per_round / (count * size)


def markdown(recorded: dict[str, Any]) -> str:
    """The manual's table of what has been recorded."""
    lines = [
        ["Workload", "Ours", "FedJAX", "pfl", "Ours against the faster", "The limit"],
        ["---", *["---:"] * 5],
    ]
    for name in filter(recorded.__contains__, WORKLOADS):
        seconds = recorded[name]["seconds"]
        best = [
            min((x for way, x in seconds.items() if way.startswith(one)), default=0)
            for one in ("ours", "fedjax", "pfl")
        ]
        peer = min(filter(None, best[1:]), default=0)
        cells = [f"{x:.3g}" if x else "" for x in (*best, recorded[name].get("limit"))]
        lines.append([name, *cells[:3], f"{peer / best[0]:.1f}×" if peer else "", cells[3]])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _rounds(name: str, folder: Path) -> dict[str, Any]:
    import jax

    workload = WORKLOADS[name]
    path = workload.save(Path(_DATA_DIR.value), folder / "data.npz")
    # The peers do not evaluate either.
    run = Run.create(folder / "run", dataset=path, eval_every=0, **workload.options())
    ours = recording.round_seconds(
        run, workload.rounds * (1 if jax.default_backend() == "cpu" else 10)
    )
    if _PROFILE.value:
        with jax.profiler.trace(f"{_PROFILE.value}/{name}", create_perfetto_trace=True):
            run.train(run.status()["round"] + 1)
    peers = {}
    for peer, command in _peer_commands(
        path, workload, 10 if name in ("w2", "cnn") else min(6, workload.rounds)
    ).items():
        try:
            peers[peer] = recording.steady(json.loads(_output(command).splitlines()[-1]))
        except subprocess.CalledProcessError:
            print(f"{peer} failed on {name}, and is left out.", file=sys.stderr)
    figures: dict[str, Any] = {"seconds": {"ours": ours} | peers, "limit": _limit(run, workload)}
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
        import jax

        usual = [
            name for name in (*WORKLOADS, "start") if name != "w5" or jax.default_backend() != "cpu"
        ]
        for part in usual if _PARTS.value is None else _PARTS.value:
            with tempfile.TemporaryDirectory() as folder:
                figures = _start(Path(folder)) if part == "start" else _rounds(part, Path(folder))
            recording.record("rounds", part, figures)
    print(markdown(json.loads((recording.RESULTS / "rounds.json").read_text())))


if __name__ == "__main__":
    app.run(main)
