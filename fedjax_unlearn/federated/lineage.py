"""Where a trained model comes from: who trained it, who was removed, and the privacy spent.

`Federation.train` and `unlearning.forget` give the same lineage to the state and the history that
they return. That is how later calls refuse a state, a history and a federation that do not belong
together, any of which could bring a leaver back.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal.accounting import Spending
from fedjax_unlearn._internal.errors import InputError, name_some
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
