"""The record by which the round knows a selector: which examples a client trains on.

```
server:  broadcast_fn ─┐                                            ┌─ judge_fn ─┐
client:                └─ measure_fn → fit_fn → score_fn → training ┘            └─ update_fn
```

The client's functions are written for one client. The round stacks and vmaps them, and feeds them
examples in blocks of one shape, so that a client costs what its size does.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.model import Model


class Server(NamedTuple):
    """What the server's side of a selector can use.

    Attributes:
        model: The model that is being trained.
        params: The model's parameters.
        stats: The model's running statistics.
        round: The number of rounds done.
        data: The selector's `data`.
        train_fn: `(server, clients, num_examples) -> server`. It trains the model as a client
            would, on `num_examples` examples of the first of the `clients`.
    """

    model: Model
    params: PyTree
    stats: PyTree
    round: jax.Array
    data: PyTree
    train_fn: Callable[["Server", Clients, Any], "Server"]

    def predictor(self) -> Callable[[PyTree], jax.Array]:
        """The model as `inputs -> outputs`, in the form of a pytree that a message can hold."""
        return jax.tree_util.Partial(
            lambda params, stats, inputs: self.model.bind(stats)(params, inputs),
            self.params,
            self.stats,
        )


class Block(NamedTuple):
    """Some of one client's examples. Every leaf is `[n, ...]`.

    Attributes:
        inputs: The examples' inputs.
        labels: The examples' labels.
        positions: The examples' places among all the client's examples.
        mask: False for padding, whose other fields are arbitrary.
        measured: What `measure_fn` gave for them; for `fit_fn` and `score_fn`.
        scores: The probabilities with which they were drawn; for `update_fn`.
        keep: Whether they were drawn; for `update_fn`.
    """

    inputs: PyTree
    labels: jax.Array
    positions: jax.Array
    mask: jax.Array
    measured: PyTree = None
    scores: Any = None
    keep: Any = None


class Client(NamedTuple):
    """One client's examples, however many they are.

    Attributes:
        hash: `[2]`, the hash of its id, as in `Clients.hashes`.
        num_blocks: The blocks that hold its examples; the last ones may be all padding.
        block_fn: `index -> Block`.
    """

    hash: jax.Array
    num_blocks: jax.Array
    block_fn: Callable[[Any], Block]

    def sum(self, fn: Callable[[Block], PyTree]) -> PyTree:
        """Adds up a function over the client's blocks.

        Args:
            fn: `block -> arrays`. It must leave out what `block.mask` marks as padding.
        """
        like = jax.eval_shape(lambda: fn(self.block_fn(jnp.int32(0))))
        return jax.lax.fori_loop(
            0,
            self.num_blocks,
            lambda index, total: optax.tree.add(total, fn(self.block_fn(index))),
            jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like),
        )


def as_probabilities(scores: Any) -> jax.Array:
    """Converts scores to float32 probabilities from 0 to 1. NaN counts as 1.

    Args:
        scores: What a `score_fn` gave.
    """
    return jnp.nan_to_num(jnp.asarray(scores, jnp.float32), nan=1.0).clip(0, 1)


def _nothing(*args: Any) -> None:
    return None


def _unchanged(state: PyTree, *args: Any) -> PyTree:
    return state


class Selector(NamedTuple):
    """A selector as pure functions. Only the first is required.

    Each example is kept with the probability that `score_fn` gives it. A score that is NaN counts
    as 1, so that a selector hides no fault, and a state that is not finite is not stored.

    Attributes:
        score_fn: `(state, message, block) -> [n]` probabilities.
        init_fn: `(key, server, block) -> state`, one client's private arrays of numbers. The
            block is all zeros, and shows the examples' shapes.
        broadcast_fn: `server -> message`, a pytree that is sent to the cohort with the model.
        measure_fn: `(message, block) -> [n, ...]` leaves. It runs once for each example in a
            round, so this is the place for a model's forward pass.
        fit_fn: `(state, message, client) -> state`, before the subset is drawn.
        judge_fn: `server -> values`, where `server` holds one client's trained model. If it is
            given, each client also trains on all its examples, and its reward is the values
            with the subset minus those with all examples. Only the subset's update is aggregated.
        update_fn: `(state, message, client, reward) -> state`, called if there is a `judge_fn`.
        data: Arrays that the server's functions need, such as a validation set. Pass them to
            `step` and `scores` as an argument to keep them out of the compiled program.

    Examples:
        >>> from fedjax_unlearn import federated
        >>> positive_labels = Selector(lambda state, message, block: block.labels > 0)
        >>> line = Model(lambda key: jnp.zeros(1), lambda w, x: x @ w, federated.squared_error)
        >>> clients = federated.pack_clients({"a": (np.ones((2, 1)), np.array([-1.0, 2.0]))})
        >>> keywords = {"client_optimizer": optax.sgd(0.5), "batch_size": 2}
        >>> algorithm = federated.fed_avg(line, selector=positive_labels, **keywords)
        >>> state, info = jax.jit(algorithm.step)(algorithm.init(0), clients)
        >>> info.keep.tolist(), state.params.tolist()
        ([False, True], [2.0])
    """

    score_fn: Callable[[PyTree, PyTree, Block], jax.Array]
    init_fn: Callable[[jax.Array, Server, Block], PyTree] = _nothing
    broadcast_fn: Callable[[Server], PyTree] = _nothing
    measure_fn: Callable[[PyTree, Block], PyTree] = _nothing
    fit_fn: Callable[[PyTree, PyTree, Client], PyTree] = _unchanged
    judge_fn: Callable[[Server], PyTree] | None = None
    update_fn: Callable[[PyTree, PyTree, Client, PyTree], PyTree] = _unchanged
    data: PyTree = None

    # Arrays have no hash, and a selector should serve as a key for compiled functions.
    def __hash__(self) -> int:
        return hash(self[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selector) and self[:-1] == other[:-1] and self.data is other.data

    def __ne__(self, other: object) -> bool:
        return not self == other


# In a round, the selectors' states are stacked like the packed clients. Between rounds they are
# kept with the hashes of their clients' ids, so that clients can leave and join.
Kept = Mapping[str, Any] | None
"""`hashes`, `[n, 2]`, and under `states/PATH` each leaf, `[n, ...]`."""


def keep(stacked: PyTree, clients: Clients) -> Kept:
    """Labels the selectors' states with their clients' hashes, to keep them between rounds.

    Args:
        stacked: The states, with `[clients, ...]` leaves.
        clients: The packed clients.
    """
    leaves = trees.flatten({"states": stacked})
    return {"hashes": clients.hashes, **leaves} if leaves else None


def stack(kept: Kept, fresh: PyTree, clients: Clients) -> PyTree:
    """Orders the selectors' states like the clients of a round.

    Args:
        kept: The selectors' states between rounds, from `keep`.
        fresh: `[clients, ...]` initial states, for the clients that have no state yet.
        clients: The packed clients.
    """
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
    """Drops some clients' selector states.

    Args:
        kept: The selectors' states between rounds, from `keep`.
        ids: Those clients.
    """
    if kept is None:
        return None
    gone = np.array([hashing.hash_of(name) for name in ids], np.uint64)
    stays = ~np.isin(_words(kept["hashes"]), gone)
    return {path: np.asarray(leaf)[stays] for path, leaf in kept.items()}


def _words(hashes: Any) -> np.ndarray:
    return np.asarray(hashes).view("<u8").ravel()
