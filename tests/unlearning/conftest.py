"""A least-squares federation with full batches, whose every round NumPy can work out."""

import functools

import numpy as np
import optax
import pytest

from fedjax_unlearn import unlearning
from tests import samples

sgd = functools.cache(optax.sgd)


class Live:
    """A federation, its state and its history, as requests and rounds move them on."""

    def __init__(self, federation, rounds, history):
        self.start = np.float64(federation.init(0).params)
        self.now = samples.trained(federation, rounds, history)

    @property
    def model(self):
        return np.float64(self.now[1].params)

    def forget(self, *args, **options):
        removal = unlearning.forget(*self.now, *args, **options)
        self.now = removal.federation, removal.state, removal.history
        return removal

    def train(self, rounds):
        federation, state, history = self.now
        self.now = federation, *federation.train(state, rounds, history)


class Reference:
    """FedAvg in float64 on `samples`' regression data. A model is its six weights and its bias."""

    lr = 0.1

    def __init__(self):
        self.rows = {name: samples.rows_of(name, regression=True) for name in "abcde"}

    def run(self, rounds=4, history="replay", server=(1.0,), **keywords):
        federation = samples.line_federation(self.rows, server_optimizer=sgd(*server), **keywords)
        return Live(federation, rounds, history)

    def count(self, clients):
        return sum(len(self.rows[name][1]) for name in clients)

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
def reference():
    return Reference()
