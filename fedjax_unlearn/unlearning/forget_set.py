"""What a request takes away, and groups of clients that train for a method at a counted cost."""

import functools
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optax

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import (
    InputError,
    as_list,
    require_among,
    require_positions,
)
from fedjax_unlearn.federated import Clients, Federation, ServerState, schedule
from fedjax_unlearn.federated.pending import Pending
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.state import Lineage

Leavers: TypeAlias = Iterable[Any] | Mapping[Any, Any]
"""Ids; or `{id: examples}`, with the positions or the mask of those of a client that go."""


class ForgetSet(NamedTuple):
    """A federation, split by a request.

    Attributes:
        ids: The clients that lose all or some of their examples, in text order.
        joined: The first round in which any of those clients could train.
        retained: The federation after the request.
        trained: The clients in `ids` with all the examples that they trained on, or `None` if those
            examples are erased.
        examples: The examples that go, or `None` if there are none at hand.
        sources: If some of those clients stay: for each example that they have in `retained`, its
            row in `trained`, or -1. Otherwise `None`.
    """

    ids: tuple[str, ...]
    joined: int
    retained: Federation
    trained: Federation | None
    examples: Federation | None
    sources: np.ndarray | None = None


def split(federation: Federation, leavers: Leavers, lineage: Lineage | None = None) -> ForgetSet:
    """Splits a federation into what stays and what goes.

    Args:
        federation: The clients, and how they train.
        leavers: Clients' ids; or `{id: examples}`, with the positions or the `[n]` mask of the
            examples that go.
        lineage: The model's past. A client that trained the model may be missing from the
            federation, if its examples are gone.
    """
    if isinstance(leavers, Mapping):
        named = {str(name): part for name, part in leavers.items()}
        if len(named) < len(leavers):
            raise InputError("Two of the leavers' ids are the same as text, such as 7 and '7'.")
    else:
        named = {str(name): slice(None) for name in as_list(leavers, "leavers")}
    gone = _gone(named.keys() - {*federation.ids}, lineage)
    if gone and not isinstance(leavers, Mapping):
        require_among(named.keys() - gone.keys(), federation.ids, "this federation")
        present = named.keys() - gone.keys()
        joined = min([*gone.values(), *(federation.timeline.joined[name] for name in present)])
        return ForgetSet(tuple(sorted(named)), joined, federation.without(present), None, None)
    require_among(named, federation.ids, "this federation")
    clients, ids = federation.clients, []
    goes = np.zeros(clients.sizes.sum(), bool)
    for name, offset, size in zip(federation.ids, clients.offsets, clients.sizes, strict=False):
        if name in named:
            own = goes[offset : offset + size]
            own[_chosen(name, named[name], size)] = True
            if own.any():
                ids.append(name)
    if not ids:
        return ForgetSet((), 0, federation, None, None)
    theirs = federation.backend.rows_of(ids)
    sources = np.flatnonzero(~goes[theirs])
    return ForgetSet(
        tuple(ids),
        min(federation.timeline.joined[name] for name in ids),
        federation.where(~goes),
        federation.where(theirs),
        federation.where(goes),
        sources if len(sources) else None,
    )


def _gone(absent: Iterable[str], lineage: Lineage | None) -> dict[str, int]:
    """The first round of each absent client that has trained the model, and has not left it."""
    if lineage is None or lineage.trained is None:
        return {}
    left = {name for name, removed in lineage.removed.items() if removed.kept is None}
    return {c: lineage.trained[c] for c in absent if c in lineage.trained and c not in left}


def _chosen(name: str, part: Any, size: int) -> slice | np.ndarray:
    """Checks the examples that a request names of one client: a slice, a mask or positions."""
    if isinstance(part, slice):
        return part
    chosen = np.asarray(list(part) if isinstance(part, set | frozenset) else part)
    if chosen.dtype == bool and chosen.shape == (size,):
        return chosen
    if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise InputError(
            f"Client '{name}' has {size} examples. Give the positions of those that go, or a mask "
            f"of {size} truth values; to remove the whole client, give its id in a list."
        )
    require_positions(chosen.ravel().tolist(), size, f"The examples of client '{name}'")
    if ((chosen >= size) | (chosen < -size)).any():
        raise InputError(f"Client '{name}' has {size} examples, at positions 0 to {size - 1}.")
    return chosen.astype(int)


class Participants:
    """Clients that a removal method can have train, from any model and in any cohort.

    Args:
        federation: The clients.
        in_memory: Whether `clients` reads memory-mapped inputs into arrays.

    Attributes:
        federation: The clients.
        rounds: The rounds that the clients have trained so far.
        example_gradients: What `train` has cost so far.
        messages: The models and updates that have been sent so far.
    """

    def __init__(self, federation: Federation, in_memory: bool = False) -> None:
        self.federation = federation
        self._in_memory = in_memory
        self.rounds = self.example_gradients = self.messages = 0

    @functools.cached_property
    def clients(self) -> Clients:
        """The packed clients. Use `Clients.read`, since retained examples may still be on disk."""
        return self.federation.clients.in_memory() if self._in_memory else self.federation.clients

    @property
    def indices(self) -> np.ndarray:
        """The clients that have examples."""
        return np.flatnonzero(self.clients.sizes)

    def train(self, state: ServerState, cohort: np.ndarray, **keywords: Any) -> RoundRecord:
        """`Federation.train_cohort`, with its cost counted.

        Args:
            state: The model to start from.
            cohort: The indices of the clients that train.
            **keywords: Those of `Federation.train_cohort`.
        """
        self._count_cohort(state, cohort, keywords.get("work"))
        return self.federation.train_cohort(state, cohort, **keywords)

    def start(self, state: ServerState, cohort: np.ndarray, **keywords: Any) -> Pending:
        """`Federation.start_cohort`, with its cost counted.

        Args:
            state: The model to start from.
            cohort: The indices of the clients that train.
            **keywords: Those of `Federation.start_cohort`.
        """
        self._count_cohort(state, cohort, keywords.get("work"))
        return self.federation.start_cohort(state, cohort, **keywords)

    def _count_cohort(self, state: ServerState, cohort: np.ndarray, work: float | None) -> None:
        sizes = self.federation.timeline.sizes_at(int(state.round), self.federation.clients.sizes)
        self.count(sizes[cohort], work)

    def count(self, sizes: np.ndarray, work: float | None = None) -> None:
        """Adds one round to the cost.

        Args:
            sizes: The number of examples of each client that trained.
            work: The share of their usual steps that the clients took.
        """
        recipe = self.federation.recipe
        sizes = sizes.astype(np.int64)
        steps = recipe.local_epochs * schedule.num_batches(sizes, recipe.batch_size)
        if work is not None:  # Rounded up, as a client does.
            steps = np.ceil(np.float32(work) * steps.astype(np.float32)).astype(np.int64)
        self.example_gradients += int(examples_in(steps, sizes, recipe.batch_size).sum())
        self.rounds += len(sizes) > 0
        self.messages += 2 * len(sizes)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Pads row numbers with -1, up to the length of the packed arrays.

        Args:
            rows: `[examples]`.
        """
        return trees.grow(rows + 1, self.clients.labels.shape) - 1


def examples_in(steps: Any, size: Any, batch_size: int) -> Any:
    """How many examples some local steps cover. An epoch's last batch may be partial.

    Args:
        steps: The number of steps.
        size: The examples in an epoch.
        batch_size: Examples in a local step.

    Examples:
        >>> int(examples_in(steps=4, size=25, batch_size=10))
        35
    """
    epochs, rest = np.divmod(steps, np.maximum(schedule.num_batches(size, batch_size), 1))
    return epochs * size + rest * batch_size


def cost_of(
    started: float, rounds: int, gradients: int, messages: int, params: Any, stored: int = 0
) -> dict[str, float]:
    """A cost as the ledger gives it.

    Args:
        started: `time.perf_counter()` when the work began.
        rounds: The number of training rounds that had to follow one another.
        gradients: The number of example gradients.
        messages: The number of models and updates sent.
        params: The model's parameters. A message has their size in float32.
        stored: The bytes that had to be stored.
    """
    return {
        "seconds": time.perf_counter() - started,
        "rounds": rounds,
        "example_gradients": gradients,
        "bytes_sent": messages * 4 * optax.tree.size(params),
        "bytes_stored": stored,
    }
