"""The workloads W1 and W2, as `.npz` files of MNIST images."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_unlearn import data


class Workload(NamedTuple):
    """Clients of these sizes, and how they train."""

    sizes: np.ndarray
    batch_size: int
    clients_per_round: int
    model: str = "mlp"

    def save(self, mnist: Path, path: Path) -> Path:
        """Writes the clients' data."""
        x, y = data.read_mnist(mnist).train.take(np.arange(self.sizes.sum()) % 60_000)
        np.savez(path, x=x, y=y, client=np.repeat(np.arange(len(self.sizes)), self.sizes))
        return path

    def options(self) -> dict[str, Any]:
        """The options of `train`: one epoch of SGD at 0.05, and no history."""
        options = {"batch_size": self.batch_size, "clients_per_round": self.clients_per_round}
        return options | {"model": self.model, "client_lr": 0.05, "history": "none"}


def ragged(num_clients: int) -> np.ndarray:
    """Log-normal sizes with median 30 and sigma 1, from 5 to 600."""
    return np.random.default_rng(0).lognormal(np.log(30), 1, num_clients).clip(5, 600).astype(int)


WORKLOADS = {
    "w1": Workload(np.full(100, 600), 20, 100),
    "w2": Workload(ragged(1000), 10, 100),
    "cnn": Workload(np.full(10, 200), 20, 10, "cnn"),
}
