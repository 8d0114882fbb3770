"""Draws examples from packed clients, for the gradients that a projection protects."""

import jax
import numpy as np

from fedjax_unlearn import hashing
from fedjax_unlearn.federated import Clients
from fedjax_unlearn.trees import PyTree


def sample_examples(clients: Clients, count: int, key: jax.Array) -> tuple[PyTree, jax.Array]:
    """Up to `count` examples, without repeats and spread evenly over the clients."""
    sizes = np.asarray(clients.sizes)
    shuffled = hashing.permutation(int(sizes.sum()), *jax.random.key_data(key).tolist())
    owner = np.repeat(np.arange(len(sizes)), sizes)[shuffled]
    # A row's turn is the number of its client's rows that come before it in the shuffle.
    turn = np.empty(len(owner), np.int64)
    turn[np.argsort(owner, kind="stable")] = np.arange(len(owner))
    turn -= np.asarray(clients.offsets)[owner]
    rows = shuffled[np.argsort(turn, kind="stable")[:count]]
    return jax.jit(Clients.take)(clients, rows.astype(np.int32))
