"""A plain NumPy FedAvg loop on softmax regression, as a user would have it."""

import numpy as np
import pytest

NAMES = [f"C{n}" for n in range(10)]


class Loop:
    """Ten clients with other classes and sizes. `calls` lists each `(id, round)` that trained."""

    def __init__(self, seeded=True, sampled=None, joins=None, dtype=np.float32):
        rng = np.random.default_rng(0)
        centres = rng.normal(size=(5, 12))
        self.data = {}
        for name in NAMES:
            y = rng.choice(5, rng.integers(30, 70), p=rng.dirichlet(np.full(5, 0.5)))
            self.data[name] = np.float32(centres[y] + 1.5 * rng.normal(size=(len(y), 12))), y
        self.initial = {
            "w": np.zeros((12, 5), dtype),
            "b": np.zeros(5, dtype),
            "steps": np.int64(0),
        }
        self.calls, self.seeded, self.sampled, self.joins = [], seeded, sampled, joins or {}
        self._unseeded = np.random.default_rng(1)

    def train(self, ids, params, round):
        self.calls += [(name, round) for name in ids]
        return {name: self._local(name, params, round) for name in ids}

    def _local(self, name, params, round):
        (x, y), w, b = self.data[name], np.float32(params["w"]), np.float32(params["b"])
        rng = np.random.default_rng([NAMES.index(name), round]) if self.seeded else self._unseeded
        batches = np.array_split(rng.permutation(len(y)), len(y) // 10)
        for rows in batches:
            p = np.exp(x[rows] @ w + b)
            errors = p / p.sum(1, keepdims=True) - np.eye(5, dtype=np.float32)[y[rows]]
            w, b = w - 0.03 * x[rows].T @ errors / len(rows), b - 0.03 * errors.mean(0)
        w, b = (own.astype(params["w"].dtype) for own in (w, b))
        return {"w": w, "b": b, "steps": params["steps"] + len(batches)}, len(y)

    def cohort(self, round, without=()):
        drawn = np.random.default_rng(round).permutation(NAMES)[: self.sampled].tolist()
        return [c for c in sorted(drawn) if c not in without and round >= self.joins.get(c, 0)]

    @staticmethod
    def average(replies):
        models, weights = zip(*replies.values(), strict=True)
        return {
            key: np.average([np.float64(own[key]) for own in models], 0, weights).astype(like.dtype)
            for key, like in models[0].items()
        }

    def run(self, rounds, recorder=None, without=(), server=None):
        """Trains up to a round, from the recorder's model if it has one."""
        first = recorder.rounds if recorder else 0
        params = recorder.params if first else self.initial
        for round in range(first, rounds):
            replies = self.train(self.cohort(round, without), params, round)
            after = self.average(replies)
            after = server(params, after) if server else after
            if recorder:
                recorder.record(params, replies, after)
            params = after
        return params

    def loss(self, params, name):
        x, y = self.data[name]
        logits = x @ np.float32(params["w"]) + params["b"]
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])

    @staticmethod
    def ratio(ours, nothing, goal):
        ours, nothing, goal = (np.float64(one["w"]) for one in (ours, nothing, goal))
        return np.linalg.norm(ours - goal) / np.linalg.norm(nothing - goal)


@pytest.fixture(scope="session")
def new_loop():
    return Loop
