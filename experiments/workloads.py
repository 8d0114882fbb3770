"""The benchmarks' workloads, as `.npz` files of MNIST's images or of random colour images."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn import data

_FACTORIES = {"pfl_cnn": "experiments.benchmark_rounds.networks:pfl_cnn"}


class Workload(NamedTuple):
    """Clients of these sizes, how they train, and how many of our rounds are timed."""

    sizes: np.ndarray
    batch_size: int
    clients_per_round: int
    model: str = "mlp"
    client_lr: float = 0.05
    rounds: int = 22

    def save(self, mnist: Path, path: Path) -> Path:
        """Writes the clients' data."""
        count, rng = self.sizes.sum(), np.random.default_rng(0)
        if self.model in ("mlp", "cnn"):
            x, y = data.read_mnist(mnist).train.take(np.arange(count) % 60_000)
        else:
            x, y = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), np.arange(count) % 10
        np.savez(path, x=x, y=y, client=np.repeat(np.arange(len(self.sizes)), self.sizes))
        return path

    def options(self) -> dict[str, Any]:
        """The options of `train`: one epoch of SGD, and no history."""
        options = {"batch_size": self.batch_size, "clients_per_round": self.clients_per_round}
        return options | {
            "model": _FACTORIES.get(self.model, self.model),
            "client_lr": self.client_lr,
            "history": "none",
        }


def ragged(num_clients: int) -> np.ndarray:
    """Log-normal sizes with median 30 and sigma 1, from 5 to 600."""
    return np.random.default_rng(0).lognormal(np.log(30), 1, num_clients).clip(5, 600).astype(int)


WORKLOADS = {
    "w1": Workload(np.full(100, 600), 20, 100),
    "w2": Workload(ragged(1000), 10, 100, rounds=42),
    "cnn": Workload(np.full(10, 200), 20, 10, "cnn"),
    "w4": Workload(np.full(1000, 50), 10, 50, "pfl_cnn", 0.1, rounds=5),
    "w5": Workload(np.full(100, 250), 50, 20, "resnet18", rounds=3),
}
