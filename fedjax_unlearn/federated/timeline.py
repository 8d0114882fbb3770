"""Who is in training in each round, and with which examples. It is plain data, and uses no JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_unlearn._internal.errors import InputError, require_among


@dataclasses.dataclass(frozen=True)
class Timeline:
    """When each client joined, and when it gained examples. A client's later examples come last.

    Attributes:
        joined: For every client, in the text order of the ids, the first round that may draw it.
        growth: For each client that gained examples, `(round, count)` pairs: the client had `count`
            examples before that round.

    Examples:
        >>> timeline = Timeline({"a": 0, "b": 5}, growth={"a": [(3, 10)]})
        >>> sorted(timeline.changes()), timeline.sizes_at(2, np.array([12, 8])).tolist()
        ([0, 3, 5], [10, 8])
    """

    joined: Mapping[str, int]
    growth: Mapping[str, Sequence[tuple[int, int]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, sizes: Mapping[str, int], joined: Mapping[Any, Any]) -> "Timeline":
        """Builds a timeline from the `joined` argument of `Federation`.

        Args:
            sizes: Each client's number of examples.
            joined: For some clients, their first round, or a round for each of their examples.
        """
        rounds = {str(name): np.asarray(own, int) for name, own in joined.items()}
        require_among(rounds, sizes, "the examples")
        growth = {}
        for name, own in rounds.items():
            if own.ndim and (own.shape != (sizes[name],) or (np.diff(own) < 0).any()):
                raise InputError(
                    f"joined['{name}'] must be one round, or a round for each of its "
                    f"{sizes[name]} examples, with the later ones last."
                )
            starts, counts = np.unique(own, return_index=True)
            if len(starts) > 1:
                growth[name] = list(zip(starts[1:].tolist(), counts[1:].tolist(), strict=True))
        return cls({name: int(np.min(rounds.get(name, 0))) for name in sizes}, growth)

    def changes(self) -> set[int]:
        """The rounds at which a client joins or gains examples."""
        return {*self.joined.values(), *(round for own in self.growth.values() for round, _ in own)}

    def counts(self, start: int, until: int) -> list[int]:
        """How many clients had joined by each of some rounds.

        Args:
            start: The first round.
            until: The round after the last.
        """
        rounds = np.sort(list(self.joined.values()))
        return np.searchsorted(rounds, np.arange(start, until), "right").tolist()

    def sizes_at(self, round: int, sizes: np.ndarray) -> np.ndarray:
        """`[clients]`, how many examples each client had in a round, or will have when it joins.

        Args:
            round: The round's number, from 0.
            sizes: `[clients]`, each client's number of examples today.
        """
        if not self.growth:
            return sizes
        sizes = sizes.copy()
        for at, name in enumerate(self.joined):
            later = [count for start, count in self.growth.get(name, ()) if start > round]
            sizes[at] = later[0] if later else sizes[at]
        return sizes

    def present(self, round: int, sizes: np.ndarray) -> np.ndarray:
        """Like `sizes_at`, with 0 for a client that has not joined.

        Args:
            round: The round's number, from 0.
            sizes: `[clients]`, each client's number of examples today.
        """
        has_joined = np.zeros(len(sizes), bool)
        has_joined[: len(self.joined)] = np.array(list(self.joined.values())) <= round
        return self.sizes_at(round, sizes) * has_joined

    def where(self, chosen: np.ndarray, sizes: np.ndarray) -> "Timeline":
        """The timeline of some of the examples.

        Args:
            chosen: `[examples]`, true for the examples to keep.
            sizes: `[clients]`, each client's number of examples today.
        """
        joined, growth = {}, {}
        masks = np.split(chosen, np.cumsum(sizes))
        for (name, round), own in zip(self.joined.items(), masks, strict=False):
            if own.any():
                steps = [(at, int(own[:count].sum())) for at, count in self.growth.get(name, ())]
                # A client that has lost all its first examples joins with the later ones.
                joined[name] = max([round, *(at for at, count in steps if not count)])
                growth[name] = [(at, count) for at, count in steps if 0 < count < own.sum()]
        return Timeline(joined, {name: steps for name, steps in growth.items() if steps})
