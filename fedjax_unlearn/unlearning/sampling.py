"""Draws examples from packed clients, for the gradients that a projection protects."""

import jax
import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.federated.clients import lay_out
from fedjax_unlearn.trees import PyTree


def sample_examples(clients: Clients, count: int, key: jax.Array) -> tuple[PyTree, np.ndarray]:
    """Up to `count` examples, without repeats and spread evenly over the clients."""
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
    """All the clients or, if they have more rows than this, a sample that has about so many."""
    order = hashing.permutation(len(clients.sizes), "clients")
    chosen = np.sort(order[np.cumsum(clients.sizes[order]) - clients.sizes[order] < num_rows])
    return lay_out(
        chosen.tolist(), clients.sizes[chosen], *clients.read(clients.rows_of(chosen))
    ).in_memory()
