"""Clients' selector states, as they are kept between rounds.

In a round the states are stacked like the packed clients. Outside, they are kept with the hashes of
their clients' ids, so that clients can leave and join.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Clients

Kept = Mapping[str, Any] | None
"""`hashes`, `[n, 2]`, and under `states/PATH` each leaf, `[n, ...]`."""


def keep(stacked: PyTree, clients: Clients) -> Kept:
    """The states of a round, with their clients' hashes."""
    leaves = trees.flatten({"states": stacked})
    return {"hashes": clients.hashes, **leaves} if leaves else None


def stack(kept: Kept, fresh: PyTree, clients: Clients) -> PyTree:
    """The states for a round of these clients. One that has none yet gets its `fresh` one."""
    if kept is None:
        return fresh
    known = {word: at for at, word in enumerate(_words(kept["hashes"]).tolist())}
    at = np.array([known.get(word, -1) for word in _words(clients.hashes).tolist()])
    found = (at >= 0) & (clients.sizes > 0)

    def fill(path: str, new: jax.Array) -> np.ndarray:
        leaf = np.array(new)
        leaf[found] = np.asarray(kept[path])[at[found]]
        return leaf

    return trees.map_named(fill, {"states": fresh})["states"]


def without(kept: Kept, ids: Iterable[str]) -> Kept:
    """The states of all but these clients."""
    if kept is None:
        return None
    gone = np.array([hashing.hash_of(name) for name in ids], np.uint64)
    stays = ~np.isin(_words(kept["hashes"]), gone)
    return {path: np.asarray(leaf)[stays] for path, leaf in kept.items()}


def _words(hashes: Any) -> np.ndarray:
    return np.asarray(hashes).view("<u8").ravel()
