"""A request's random draws: its keys, and samples of examples and of clients."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal import hashing
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import Clients, records
from fedjax_unlearn.federated.clients import lay_out
from fedjax_unlearn.federated.records import RoundRecord


class Batch(NamedTuple):
    """Examples with `[n, ...]` leaves, and a mask that is false for padding."""

    inputs: PyTree
    labels: Any
    mask: Any


def batches(clients: Clients, size: int, key: jax.Array) -> Iterator[Batch]:
    """Yields shuffled epochs over the clients' pooled examples, without end.

    Args:
        clients: The packed clients. Only one batch is read at a time.
        size: Examples in a batch.
        key: The source of the randomness.
    """
    count = int(clients.sizes.sum())
    bits = jax.random.key_data(key).tolist()
    for epoch in itertools.count():
        order = hashing.permutation(count, *bits, epoch)
        for start in range(0, count, size):
            rows = order[start : start + size]
            yield Batch(*clients.read(np.resize(rows, size)), np.arange(size) < len(rows))


def sample_examples(clients: Clients, count: int, key: jax.Array) -> tuple[PyTree, np.ndarray]:
    """Samples inputs and labels without replacement, spread evenly over the clients.

    Args:
        clients: The packed clients.
        count: The most examples to give.
        key: The source of the randomness.
    """
    sizes = np.asarray(clients.sizes)
    shuffled = hashing.permutation(int(sizes.sum()), *jax.random.key_data(key).tolist())
    owner = np.repeat(np.arange(len(sizes)), sizes)[shuffled]
    # A row's turn is the number of its client's rows that come before it in the shuffle.
    turn = np.empty(len(owner), np.int64)
    turn[np.argsort(owner, kind="stable")] = np.arange(len(owner))
    turn -= np.asarray(clients.offsets)[owner]
    rows = shuffled[np.argsort(turn, kind="stable")[:count]]
    return clients.read(rows)


def sample_clients(clients: Clients, num_rows: int) -> Clients:
    """Samples whole clients, and reads their examples into memory.

    Args:
        clients: The packed clients.
        num_rows: About the most examples to give.
    """
    order = hashing.permutation(len(clients.sizes), "clients")
    chosen = np.sort(order[np.cumsum(clients.sizes[order]) - clients.sizes[order] < num_rows])
    return lay_out(
        chosen.tolist(), clients.sizes[chosen], *clients.read(clients.rows_of(chosen))
    ).in_memory()


def request_key(purpose: str, seed: Any, request: int) -> jax.Array:
    """The key of one of a request's draws.

    Args:
        purpose: Names the draw, such as `noise`.
        seed: The run's seed.
        request: The request's number, from 1.
    """
    return as_key(hashing.hash_of(purpose, int(seed), request))


def seed_of(key: jax.Array, *purpose: Any) -> np.uint32:
    """A seed for rounds that are part of a request, so that they repeat no round of the run.

    Args:
        key: The request's key.
        *purpose: Tells the request's seeds apart.
    """
    return np.uint32(hashing.hash_of(*jax.random.key_data(key).tolist(), *purpose) >> 32)


def as_key(bits: int) -> jax.Array:
    """Converts an integer to a JAX key.

    Args:
        bits: Up to 64 random bits.
    """
    words = jax.device_put(np.array(divmod(bits, 2**32), np.uint32))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


class RoundRobin:
    """Samples clients from rounds' cohorts in turn, each in proportion to its weight.

    Args:
        clients: The packed clients.
        key: Keys the order of the turns.
    """

    def __init__(self, clients: Clients, key: jax.Array) -> None:
        self._clients = clients
        size = len(clients.sizes)
        # Each client starts at a random part of one turn.
        self._turns = (hashing.permutation(size, *jax.random.key_data(key).tolist()) + 0.5) / size

    def take(self, record: RoundRecord, count: int) -> np.ndarray:
        """The indices of the next clients of a round. A client of large weight may come twice.

        Args:
            record: One round of a history.
            count: How many clients to give.
        """
        cohort, taken = records.find(record, self._clients), []
        for _ in range(count):
            taken.append(cohort[np.argmin(self._turns[cohort] / record.weights)])
            self._turns[taken[-1]] += 1
        return np.array(taken)
