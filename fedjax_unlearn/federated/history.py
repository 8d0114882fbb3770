"""The records of a federation's rounds and requests: all that a removal needs of the past.

The records grow with rounds × trained parameters, and not with clients. A leaver's updates come
from the shares, whose size is bounded, or are computed again when it leaves. This history is in
memory. A stored run has a subclass that streams from disk.
"""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.federated.shares import Shares, num_segments
from fedjax_unlearn.federated.state import Lineage, ServerState, checksum

KINDS = ("replay", "full", "none")


class PastRequest(NamedTuple):
    """What a request did to the history. The fields are keys of a ledger's entry.

    Attributes:
        round: The number of rounds done when the request came.
        first_round: The first round that the request changed. Earlier rounds are as they were
            trained.
        exact: Whether it was a retraining.
        rebuilt: Whether it replaced the whole history.
        optimizer_reset: Whether the server's optimizer started afresh after it.
    """

    round: int
    first_round: int
    exact: bool
    rebuilt: bool
    optimizer_reset: bool


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """The rounds from `start` up to `stop`, and the requests so far. It is immutable.

    Attributes:
        kind: What a round keeps. `replay` is its starting model and the sum of its updates;
            `full` adds every client's update; `none` is nothing.
        start: The first round that the history covers.
        stop: The number of rounds done.
        requests: The removals so far.
        initial: The state before round 0, from which a retraining starts, if `train` was given it.
        is_compact: Whether the stored models and sums are rounded, as a run may store them.
        is_foreign: Whether some rounds were trained on other hardware, or at another precision.
        lineage: Who trained the last model, who was removed, and the privacy spent.
        keep_shares: Whether a `replay` history keeps shares, with which a client can be removed
            after its examples are gone. By default it does for up to 100 clients, within 1 GiB.
        shares: Those shares, or `None`. They are averages of each client's own updates.

    Examples:
        >>> from fedjax_unlearn.unlearning import samples
        >>> federation = samples.trained()[0]
        >>> state, history = federation.train(federation.init(seed=0), 2, History("full"))
        >>> [(record.round, len(record.cohort)) for record in history]
        [(0, 8), (1, 8)]
    """

    kind: str = "replay"
    start: int = 0
    stop: int = 0
    requests: tuple[PastRequest, ...] = ()
    _parts: tuple[Any, ...] = dataclasses.field(default=(), repr=False)
    initial: ServerState | None = dataclasses.field(default=None, repr=False)
    is_compact: bool = False
    is_foreign: bool = False
    lineage: Lineage | None = dataclasses.field(default=None, repr=False)
    keep_shares: bool | None = None
    shares: Shares | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"A history's kind is {self.kind!r}; use one of {KINDS}.")
        if self.keep_shares and self.kind != "replay":
            raise InputError(
                "`keep_shares` goes with `history=replay`.", ["keep_shares", "history"]
            )

    def __iter__(self) -> Iterator[RoundRecord]:
        return self.read(range(self.stop))

    def read(self, rounds: Container[int]) -> Iterator[RoundRecord]:
        """Yields stored rounds, oldest first.

        Args:
            rounds: The numbers of the rounds to read. Rounds that are not stored are skipped.
        """
        return (record for record in self._parts if record.round in rounds)

    @property
    def exact_starts(self) -> Sequence[int]:
        """The rounds, up to and with `stop`, whose starting model is known exactly."""
        return range(self.start, self.stop + 1)

    @property
    def repeats(self) -> bool:
        """Whether training a stored round again can be expected to give what is stored."""
        return not (self.is_compact or self.is_foreign)

    @property
    def takes_updates(self) -> bool:
        """Whether its rounds ran the program that reports each client's update."""
        return self.kind == "full" or self.shares is not None

    @property
    def nbytes(self) -> int:
        """The bytes that the stored rounds take."""
        return size_of(self._parts)

    @property
    def shares_nbytes(self) -> int:
        """The bytes that the shares take."""
        return sum(span.nbytes for span in self.shares.spans) if self.shares else 0

    @property
    def optimizer_resets(self) -> set[int]:
        """The rounds before which a request reset the server's optimizer."""
        rebuilt = max((at for at, one in enumerate(self.requests) if one.rebuilt), default=0)
        return {one.round for one in self.requests[rebuilt:] if one.optimizer_reset}

    def cleared(self) -> Self:
        """The history without any round, for a removal that writes them all again."""
        return dataclasses.replace(self, start=0, _parts=(), shares=None)

    def mapped(
        self,
        record_fn: Callable[[RoundRecord], RoundRecord],
        update_fn: Callable[[np.ndarray], np.ndarray],
    ) -> Self:
        """The history with every round and every share converted.

        Args:
            record_fn: Converts one round.
            update_fn: Converts one `[parameters]` update.
        """
        shares = self.shares and self.shares.mapped(update_fn)
        draft = dataclasses.replace(self, _parts=(), shares=shares).draft()
        for record in self:
            draft.put(record_fn(record))
        return draft.done(self.stop)

    def epsilon(self, delta: float) -> float:
        """The ε that the rounds and the requests have spent, for each client.

        A retraining reads the retained clients' data again, so its rounds count too. After any
        round or removal that read data without noise, ε is infinite.

        Args:
            delta: The δ at which ε is given.
        """
        return (self.lineage or Lineage()).spending.epsilon(delta)

    def draft(self) -> "Draft[Any]":
        """Starts a new history, which has these rounds unless others are put in their place."""
        return Draft(self)

    def require_state(self, state: ServerState) -> None:
        """Refuses any state but the one that the history ends in.

        Args:
            state: The state that was passed with the history.
        """
        remedy = "Pass the state and the history that one call returned."
        if int(state.round) != self.stop:
            raise InputError(
                f"The state has had {int(state.round)} rounds, and the history ends after "
                f"{self.stop}. {remedy}"
            )
        if self.lineage is None:
            return
        if state.lineage is not None:
            is_other = state.lineage != self.lineage
        else:
            is_other = checksum(state.params) in self.lineage.superseded - {self.lineage.checksum}
        if is_other or (self.initial is not None and self.initial.seed != state.seed):
            raise InputError(
                "The state and the history are from different trainings, or from either side of a "
                f"removal. {remedy}"
            )


_History = TypeVar("_History", bound=History)


class Draft(Generic[_History]):
    """A history that is being written.

    Args:
        base: The history whose `kind` and rounds the draft starts with.

    Attributes:
        shares: The shares of the new history.
    """

    def __init__(self, base: _History) -> None:
        self._base = base
        self.kind = base.kind
        self.shares = base.shares
        self._records: dict[int, RoundRecord] = {}

    def num_segments(self, num_clients: int, size: int, obstacle: str | None) -> int:
        """How many segments of shares the rounds to come keep. If none, any shares are deleted.

        Args:
            num_clients: The clients in training.
            size: The number of trained parameters.
            obstacle: What rules shares out, if anything does.
        """
        wanted = self._base.keep_shares
        if wanted and obstacle:
            raise InputError(f"`keep_shares` does not go with {obstacle}.", ["keep_shares"])
        if wanted is None:
            # Shares that begin in mid-history would serve none of the present clients.
            wanted = self.kind == "replay" and (self.shares is not None or not self._base._parts)
        count = 0
        if wanted and not obstacle:
            count = num_segments(num_clients, size, bool(self._base.keep_shares))
        self.shares = (self.shares or Shares()) if count else None
        return count

    def put(self, record: RoundRecord) -> None:
        """Appends a round, or replaces the stored round of that number.

        Args:
            record: The round. Rounds must come in order.
        """
        self._records[record.round] = record

    def done(self, stop: int, *requests: PastRequest) -> _History:
        """The history so far. More rounds may still be put in the draft.

        Args:
            stop: The number of rounds done.
            *requests: The requests to add.
        """
        base, parts = self._base, self._flush()
        requests = (*base.requests, *requests)
        shares = self.shares and self._kept(self.shares)
        return dataclasses.replace(base, stop=stop, requests=requests, _parts=parts, shares=shares)

    def _kept(self, shares: Shares) -> Shares:
        return shares.computed()

    def _flush(self) -> tuple[Any, ...]:
        records = {record.round: record for record in self._base} | self._records
        return tuple(records[round] for round in sorted(records))


def size_of(tree: Any) -> int:
    """The bytes of a tree's arrays.

    Args:
        tree: Any pytree.
    """
    return sum(getattr(leaf, "nbytes", 8) for leaf in jax.tree.leaves(tree))
