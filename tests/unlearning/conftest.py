"""A least-squares federation with full batches, whose every round NumPy can work out."""

import numpy as np
import pytest

from tests import samples


class Reference:
    """FedAvg in float64 on `samples`' regression data. A model is its six weights and its bias."""

    lr = 0.1

    def __init__(self, folder):
        self.folder = folder
        self.rows = {name: samples.rows_of(name, regression=True) for name in "abcde"}

    def run(self, rounds=4, name="run", **options):
        data = samples.save_clients(self.folder / "data.npz", "", changed=self.rows)
        options = {"model": "linear", "batch_size": 32, "client_lr": self.lr} | options
        return samples.train(self.folder / name, data, rounds, **options)

    @staticmethod
    def model(run, at=None):
        leaves = run.export(at=at)
        return np.append(leaves["Dense_0/kernel"], leaves["Dense_0/bias"]).astype(np.float64)

    def gradient(self, w, client):
        x, y = self.rows[client]
        x = np.c_[np.float64(x), np.ones(len(y))]
        return 2 * x.T @ (x @ w - y) / len(y)

    def aggregate(self, w, clients):
        sizes = [len(self.rows[name][1]) for name in clients]
        return -self.lr * np.average([self.gradient(w, name) for name in clients], 0, sizes)

    def trajectory(self, start, clients, rounds, lr=1.0, momentum=0.0, decay=1.0):
        models, velocity = [start], 0
        for round in range(rounds):
            velocity = momentum * velocity + decay**round * self.aggregate(models[-1], clients)
            models.append(models[-1] + lr * velocity)
        return models


@pytest.fixture
def reference(tmp_path):
    return Reference(tmp_path)
