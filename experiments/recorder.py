"""A recorder around a plain NumPy FedAvg loop: how near a removal comes, and what recording costs.

python -m experiments.recorder --data_dir=MNIST
"""

import functools
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import recording
from fedjax_unlearn import bridge, data
from fedjax_unlearn.data import partitions

_DATA_DIR = flags.DEFINE_string("data_dir", None, "MNIST's folder.", required=True)
_PARTS = flags.DEFINE_list("parts", ["removal", "cost"], "What to measure again.")

ROUNDS, SEEDS = 100, (60, 61, 62)
Params = list[np.ndarray]


def fed_avg(replies: dict[Any, tuple[Params, int]]) -> Params:
    """The replies' weighted mean."""
    total = sum(count for _, count in replies.values())
    layers = zip(
        *([own * (n / total) for own in model] for model, n in replies.values()), strict=True
    )
    return [functools.reduce(np.add, own) for own in layers]


class Loop:
    """Ten non-IID clients of 200 images on average, and an MLP 784-64-10."""

    def __init__(self, seed: int, is_seeded: bool) -> None:
        self._rng, self._seed, self._is_seeded = np.random.default_rng(seed), seed, is_seeded
        x, y = data.read_mnist(Path(_DATA_DIR.value)).train.take(
            self._rng.permutation(60_000)[:2000]
        )
        x = (x.reshape(len(x), -1) / x.max()).astype(np.float32)
        owners = partitions.partition("dirichlet:0.3", y, 10, seed)
        self.clients = {int(name): (x[rows], y[rows]) for name, rows in owners.items()}
        weights = [
            np.float32(self._rng.normal(size=(m, n)) / m**0.5) for m, n in ((784, 64), (64, 10))
        ]
        self._initial: Any = [*weights, np.zeros(64, np.float32), np.zeros(10, np.float32)]

    def train(
        self, ids: Sequence[int], params: Params, round: int
    ) -> dict[int, tuple[Params, int]]:
        """One epoch of SGD at 0.05 on each client, in batches of 20."""
        replies = {}
        for name in ids:
            (x, y), own = self.clients[name], [layer.copy() for layer in params]
            rng = np.random.default_rng([self._seed, name, round]) if self._is_seeded else self._rng
            for rows in np.split(rng.permutation(len(y)), range(20, len(y), 20)):
                hidden, errors = self.forward(own, x[rows])
                errors[np.arange(len(rows)), y[rows]] -= 1
                errors *= 0.05 / len(rows)
                back = (errors @ own[1].T) * (hidden > 0)
                steps = x[rows].T @ back, hidden.T @ errors, back.sum(0), errors.sum(0)
                for layer, step in zip(own, steps, strict=True):
                    layer -= step
            replies[name] = own, len(y)
        return replies

    @staticmethod
    def forward(params: Params, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hidden layer, and the class probabilities."""
        hidden = np.maximum(x @ params[0] + params[2], 0)
        odds = np.exp(hidden @ params[1] + params[3])
        return hidden, odds / odds.sum(1, keepdims=True)

    def run(self, ids: Sequence[int], recorder: bridge.Recorder | None = None) -> Params:
        """Trains these clients from the start."""
        params = self._initial
        for round in range(ROUNDS):
            replies = self.train(ids, params, round)
            after = fed_avg(replies)
            if recorder:
                recorder.record(params, replies, after)
            params = after
        return params


def _removal(seed: int, is_seeded: bool) -> dict[str, Any]:
    loop, leaver = Loop(seed, is_seeded), seed % 10
    with tempfile.TemporaryDirectory() as folder:
        recorder = bridge.Recorder(folder)
        trained = loop.run(list(loop.clients), recorder)
        x, y = loop.clients.pop(leaver)
        removal = recorder.forget([leaver], loop.train)
    models = removal.params, trained, loop.run(list(loop.clients))
    ours, nothing, goal = (loop.forward(params, x)[1] for params in models)
    own, before, wanted = (-np.log(p[np.arange(len(y)), y]).mean() for p in (ours, nothing, goal))
    return {
        "distance_ratio": float(np.linalg.norm(ours - goal) / np.linalg.norm(nothing - goal)),
        "gap_closed": float((own - before) / (wanted - before)),
        "method": removal.method.name,
        "rounds": removal.cost.rounds,
    } | {key: getattr(removal, key) for key in ("paired", "estimated_error")}


def _cost() -> dict[str, Any]:
    """Ten clients and ten million parameters. The last two rounds measure memory, and not time."""
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(10**6, np.float32) for _ in range(10)]
    seconds, peaks = [], []
    with tempfile.TemporaryDirectory() as folder:
        recorder = bridge.Recorder(folder)
        for round in range(16):
            replies = {
                name: (
                    [own + 0.01 * rng.standard_normal(10**6, np.float32) for own in params],
                    100 + name,
                )
                for name in range(10)
            }
            after = fed_avg(replies)
            if round >= 14:
                tracemalloc.start()
            started = time.perf_counter()
            recorder.record(params, replies, after)
            seconds.append(time.perf_counter() - started)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            params = after
        recorder.receipt()  # Waits for the disk.
    return {"seconds": seconds[:14], "copies_of_the_model": max(peaks) / 4e7}


def main(_: Sequence[str]) -> None:
    for title, is_seeded in (("seeded", True), ("unseeded", False)) * ("removal" in _PARTS.value):
        recording.record("recorder", title, [_removal(seed, is_seeded) for seed in SEEDS])
    if "cost" in _PARTS.value:
        recording.record("recorder", "cost", _cost())


if __name__ == "__main__":
    app.run(main)
