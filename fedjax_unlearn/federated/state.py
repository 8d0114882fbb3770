"""The server's state, and its lineage: who trained the model, who left, and the privacy spent.

`Federation.train` and `unlearning.forget` give the same lineage to the state and the history that
they return. Later calls use it to refuse a state, a history and a federation that do not belong
together, since any of the three could bring a leaver back.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn._internal.accounting import Spending
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.timeline import Timeline


class Removed(NamedTuple):
    """A client's last request: its `round`, and how many examples it `kept` unless it left."""

    round: int
    kept: int | None


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What is known of a model's past.

    Attributes:
        checksum: Of the parameters, when `train` or `forget` returned them.
        round: The number of rounds that they had had.
        trained: The clients that a round could draw, or `None` if the first rounds are not known.
        removed: By id, the clients that requests have taken all or some examples from.
        superseded: The checksums of the models that those requests replaced.
        spending: The privacy spent.
    """

    checksum: int = 0
    round: int = 0
    trained: frozenset[str] | None = frozenset()
    removed: Mapping[str, Removed] = dataclasses.field(default_factory=dict)
    superseded: frozenset[int] = frozenset()
    spending: Spending = dataclasses.field(default_factory=Spending)

    def replace(self, **changes: Any) -> "Lineage":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def require_retained(self, timeline: Timeline, sizes: np.ndarray) -> None:
        """Refuses clients of these `[clients]` sizes if they have examples that were removed."""
        back = []
        for at, name in enumerate(timeline.joined if self.removed else ()):
            if name in self.removed:
                round, kept = self.removed[name]
                if kept is None or timeline.sizes_at(max(round - 1, 0), sizes)[at] > kept:
                    back.append(name)
        if back:
            raise InputError(
                f"This federation has examples of client {name_some(back)} that were removed from "
                "the model, and would bring them back. Use the last removal's `federation`."
            )


def checksum(params: Any) -> int:
    """Tells one model's parameters from another's."""
    total = 0
    for leaf in jax.tree.leaves(params):
        total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
    return total


class _Carried(NamedTuple):
    params: PyTree
    stats: PyTree
    opt_state: optax.OptState
    client_bases: list[PyTree]
    seed: Any
    round: Any
    selectors: PyTree = None


class ServerState(_Carried):
    """All that is carried from round to round.

    Attributes:
        params: The global model.
        stats: Its running statistics, which are averaged and never optimised.
        opt_state: The server optimizer's state.
        client_bases: The OGD bases of the client optimizer, whose other state starts afresh.
        seed: With `round` and a client's id, the source of all randomness.
        round: The number of rounds done.
        selectors: Each client's selector. Every leaf is `[clients, ...]`, like `Clients.sizes`.
        lineage: Its past, if `train` or `forget` returned it. This is no part of the pytree, so it
            compiles nothing again, and a JAX transformation drops it.
    """

    lineage: Lineage | None = None

    def descending_from(self, lineage: Lineage | None) -> "ServerState":
        """The same state with this lineage."""
        state = ServerState(*self)
        state.lineage = lineage
        return state

    def _replace(self, **fields: Any) -> "ServerState":  # type: ignore[override]
        return super()._replace(**fields).descending_from(self.lineage)
