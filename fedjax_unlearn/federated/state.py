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
        checksum: The parameters' checksum, when `train` or `forget` returned them.
        round: The number of rounds that the model had had by then.
        trained: The clients that a round could draw, with the first such round of each; `None` if
            the first rounds are not known.
        removed: By id, the clients that requests have taken all or some examples from.
        superseded: The checksums of the models that those requests replaced.
        spending: The privacy spent.
    """

    checksum: int = 0
    round: int = 0
    trained: Mapping[str, int] | None = dataclasses.field(default_factory=dict)
    removed: Mapping[str, Removed] = dataclasses.field(default_factory=dict)
    superseded: frozenset[int] = frozenset()
    spending: Spending = dataclasses.field(default_factory=Spending)

    def replace(self, **changes: Any) -> "Lineage":
        """A copy with some fields changed.

        Args:
            **changes: The new values, by name.
        """
        return dataclasses.replace(self, **changes)

    def require_retained(self, timeline: Timeline, sizes: np.ndarray) -> None:
        """Refuses a federation that has examples which were removed from the model.

        Args:
            timeline: The federation's timeline.
            sizes: `[clients]`, each client's number of examples.
        """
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
    """A CRC that tells one model's parameters from another's.

    Args:
        params: The model's parameters.
    """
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
        stats: The model's running statistics, which are averaged and never optimised.
        opt_state: The server optimizer's state.
        client_bases: The OGD bases of the client optimizer. The rest of that optimizer's state
            starts afresh in each round.
        seed: With `round` and a client's id, the source of all randomness.
        round: The number of rounds done.
        selectors: Each client's own state, with `[clients, ...]` leaves: its selector's, or under
            SCAFFOLD its control variate.
        lineage: The model's past, if `train` or `forget` returned the state. The lineage is no part
            of the pytree, so it never causes a compilation, and a JAX transformation drops it.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation, state, _ = samples.trained()
        >>> later, _ = federation.train(state, rounds=2)
        >>> int(state.round), int(later.round), later.params.shape
        (10, 12, (12, 2))
    """

    lineage: Lineage | None = None

    def descending_from(self, lineage: Lineage | None) -> "ServerState":
        """The same state with another lineage.

        Args:
            lineage: The model's past, or `None` if that is not known.
        """
        state = ServerState(*self)
        state.lineage = lineage
        return state

    def _replace(self, **fields: Any) -> "ServerState":  # type: ignore[override]
        return super()._replace(**fields).descending_from(self.lineage)
