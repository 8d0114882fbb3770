"""Trials of `trace` on five bad inputs, with no poisoner, one or three."""

import functools
import itertools
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from experiments.default_removal.trials import Trial
from fedjax_unlearn import data, models, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import partitions
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.noise import Backdoor
from fedjax_unlearn.federated import Federation, Model
from fedjax_unlearn.federated.model import evaluate

DATA_SETS = ("digits", "adult")
NUM_TRIALS, NUM_INPUTS, ROUNDS = 20, 5, 60
TRAINING: dict[str, Any] = {"client_optimizer": optax.sgd(0.1), "batch_size": 20}


@functools.cache
def source(name: str, folder: Path | None = None) -> tuple[Model, Examples, int]:
    """A model, the examples, and how many of them the clients get."""
    if name == "digits":
        spec = models.ModelSpec((8, 8, 1), 10, "classification")
        return models.as_model(models.MLP(10, (32,)), spec), data.read_digits().train, 1400
    assert folder is not None
    federation = Trial.on_adult(folder / "adult", 0, num_clients=2).federation
    rows = np.arange(federation.clients.sizes.sum())
    return federation.model, Examples(*federation.clients.read(rows)), 3000


def deal(
    examples: Examples, size: int, count: int, seed: int
) -> tuple[dict[str, Examples], Examples]:
    """Non-IID clients (Dirichlet, α = 0.5), and up to 1,000 test examples."""
    shuffled = examples.take(hashing.permutation(len(examples.labels), "deal", seed)[: size + 1000])
    owners = partitions.partition("dirichlet:0.5", shuffled.labels[:size], count, seed)
    return {c: shuffled.take(rows) for c, rows in owners.items()}, shuffled.take(slice(size, None))


def predictions(model: Model, params: Any, examples: Examples) -> np.ndarray:
    """The class that a model gives each example."""
    return evaluate(model, params, None, *examples)[0].argmax(1)


def _trial(name: str, folder: Path, count: int, num_poisoners: int, seed: int) -> Any:
    """The outcomes, or `None` if the backdoor changes too few predictions to report."""
    model, examples, size = source(name, folder)
    clients, test = deal(examples, size, count, seed)
    backdoor = Backdoor(seed % (examples.labels.max() + 1), 0.5)
    # A client with a handful of examples poisons nothing.
    able = [c for c, own in clients.items() if len(own.labels) >= size / count / 2]
    poisoners = hashing.lowest(able, num_poisoners, "poisoners", seed)
    for c in poisoners:
        clients[c] = backdoor.plant(
            clients[c], hashing.random_words(len(clients[c].labels), c, seed)
        )
    federation = Federation(model, clients, local_epochs=2, **TRAINING)
    state, history = federation.train(federation.init(seed), ROUNDS)
    is_bad = predictions(model, state.params, test) != test.labels
    if poisoners:
        test = test.take(np.flatnonzero(~is_bad & (test.labels != backdoor.label)))
        test = test._replace(inputs=backdoor.probes(test).inputs)
        is_bad = predictions(model, state.params, test) == backdoor.label
    if is_bad.sum() < (max(NUM_INPUTS, len(is_bad) / 10) if poisoners else NUM_INPUTS):
        return None
    ranking = unlearning.trace(
        federation, state, history, *test.take(np.flatnonzero(is_bad)[:NUM_INPUTS])
    )
    return {
        "first": {one.client for one in ranking[:num_poisoners]} == set(poisoners),
        "all_named": set(poisoners) <= set(ranking.suspects),
        "none_accused": set(ranking.suspects) <= set(poisoners),
    }


def study(name: str, folder: Path) -> list[dict[str, int]]:
    """Counts the outcomes of the first twenty trials in which a backdoor took hold."""
    found = []
    for count, poisoners in itertools.product((10, 60), (0, 1, 3)):
        trials = (
            _trial(name, folder, count, poisoners, seed)
            for seed in range(100, 100 + 5 * NUM_TRIALS)
        )
        kept = list(itertools.islice(filter(None, trials), NUM_TRIALS))
        keys = "first", "all_named", "none_accused"
        counts = {key: sum(one[key] for one in kept) for key in keys}
        found.append({"clients": count, "poisoners": poisoners, "trials": len(kept)} | counts)
    return found


def time_in_rounds(folder: Path) -> dict[int, float]:
    """How many rounds of training a compiled `trace` lasts, by the number of MNIST clients."""
    found = {}
    for count in (10, 60):
        federation = Trial.on_mnist(folder / "mnist", 0, count, 200).federation
        inputs, labels = federation.clients.read(np.arange(NUM_INPUTS))
        for _ in range(2):  # The first turn compiles.
            started = time.perf_counter()
            state, history = federation.train(federation.init(0), ROUNDS)
            jax.block_until_ready(state)
            trained = time.perf_counter()
            unlearning.trace(federation, state, history, inputs, (labels + 1) % 10)
            found[count] = ROUNDS * (time.perf_counter() - trained) / (trained - started)
    return found
