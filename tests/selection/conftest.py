"""Well-separated blobs on ragged clients, and a way to train on them with few compiles."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fedjax_unlearn import federated

SIZES = {"big": 300, "mid": 100, "one": 1, "small": 30}
LINEAR = federated.Model(lambda key: jnp.zeros((4, 4)), lambda w, x: x @ w, federated.cross_entropy)


class Trained(NamedTuple):
    """The last state and report, and by id, the scores and the last round's subset."""

    state: federated.ServerState
    info: federated.RoundInfo
    scores: dict[str, np.ndarray]
    keep: dict[str, np.ndarray]


def _blobs(size, seed):
    rng = np.random.default_rng(seed)
    labels = np.int32(rng.integers(4, size=size))
    return np.float32(np.eye(4)[labels] * 4 + rng.normal(size=(size, 4))), labels


@pytest.fixture
def examples():
    return {name: _blobs(size, seed=size) for name, size in SIZES.items()}


@pytest.fixture
def validation():
    return _blobs(60, seed=0)


@functools.cache
def _compiled(model, selector, num_devices, options):
    algorithm = federated.fed_avg(
        model,
        client_optimizer=optax.sgd(0.05),
        batch_size=20,
        selector=selector,
        mesh=federated.client_mesh(jax.devices()[:num_devices]),
        **dict(options),
    )
    return jax.jit(algorithm.init), jax.jit(algorithm.step), jax.jit(algorithm.scores)


@pytest.fixture(scope="session")
def train():
    def train(selector, examples, rounds, *, model=LINEAR, state=None, scored=False, **options):
        num_devices = options.pop("num_devices", 1)
        stripped = selector._replace(data=None)
        init, step, scores_fn = _compiled(model, stripped, num_devices, tuple(options.items()))
        clients = federated.pack_clients(examples)
        # The bias correction of optax's Adam, which the published selector uses, is not strict.
        with jax.numpy_dtype_promotion("standard" if selector.judge_fn else "strict"):
            state = jax.device_get(init(np.uint32(0), clients)) if state is None else state
            for _ in range(rounds):
                state, info = jax.device_get(step(state, clients, selector.data))
            scores = np.asarray(scores_fn(state, clients, selector.data)) if scored else None

        def by_id(rows):
            spans = zip(sorted(examples), clients.offsets, clients.sizes, strict=False)
            return {name: rows[start : start + size] for name, start, size in spans}

        return Trained(state, info, by_id(scores) if scored else {}, by_id(info.keep))

    return train
