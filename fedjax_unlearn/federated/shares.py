"""Shares: what each client added to past rounds, so that a removal needs nothing of the leaver.

A client's share in a round is its update minus the round's aggregate. The rounds are cut into
segments. A segment keeps each client's share in its last round, the mark, and the
mean share over its other rounds. Neighbouring segments merge as training goes on, so shares take
clients × segments × parameters, whatever the number of rounds.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn.federated import records
from fedjax_unlearn.federated.records import RoundRecord

MOST_CLIENTS = 100
"""Shares are kept by default for up to so many clients."""
_SHORTEST_SEGMENT = 4
_FEWEST_SEGMENTS, _MOST_SEGMENTS = 8, 64
# The more clients there are, the fewer segments they get, within these two limits.
_CLIENT_SEGMENTS, _MOST_BYTES = 640, 2**30
# So many numbers stay in a core's cache between the steps of a sum.
_BLOCK = 2**15


class Share(NamedTuple):
    """A client's total `weight` in some rounds, and its weighted `mean` share, `[parameters]`."""

    weight: float
    mean: np.ndarray


ByClient = Mapping[int, Share]
"""Shares by the hash of the client's id."""


class Deferred(ByClient):
    """Shares that are read or computed one client at a time, to spare the memory.

    Args:
        clients: The hashes of the clients' ids.
        share_fn: Gives one client's share.
    """

    def __init__(self, clients: Iterable[int], share_fn: Callable[[int], Share]) -> None:
        self._clients = dict.fromkeys(clients)
        self._share_fn = share_fn

    def __getitem__(self, client: int) -> Share:
        self._clients[client]  # Raises `KeyError` for any other client.
        return self._share_fn(client)

    def __contains__(self, client: object) -> bool:
        return client in self._clients

    def __iter__(self) -> Iterator[int]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """The shares in the rounds from `start` up to `stop`: a mark, or the rounds between two marks.

    Attributes:
        start: The first round.
        stop: The round after the last.
        content: The shares, or a function that reads them. They are in bfloat16, except while the
            span is still gaining rounds.
    """

    start: int
    stop: int
    content: ByClient | Callable[[], ByClient] = dataclasses.field(repr=False)

    @property
    def shares(self) -> ByClient:
        """The shares of the clients that trained in these rounds."""
        return self.content() if callable(self.content) else self.content

    @property
    def nbytes(self) -> int:
        """The bytes of the shares' arrays."""
        return sum(own.mean.nbytes for own in self.shares.values())

    def holding(self, shares: ByClient | Callable[[], ByClient]) -> "Span":
        """The same rounds with other shares.

        Args:
            shares: The new shares.
        """
        return Span(self.start, self.stop, shares)


@dataclasses.dataclass(frozen=True, eq=False)
class Shares:
    """Every client's shares in the rounds of a history. It is immutable.

    Attributes:
        spans: The spans, oldest first.
        lacking: The clients whose shares were deleted because they lost some examples.
    """

    spans: tuple[Span, ...] = ()
    lacking: frozenset[int] = frozenset()

    @property
    def marks(self) -> list[int]:
        """The rounds whose shares are known singly."""
        return [span.start for span in self.spans if span.stop - span.start == 1]

    def covers(self, clients: Collection[int], since: int) -> bool:
        """Whether some clients' shares are known from a round on.

        Args:
            clients: The hashes of their ids.
            since: The first round in which any of them could train.
        """
        return bool(self.spans) and self.spans[0].start <= since and not self.lacking & {*clients}

    def of(self, client: int, round: int) -> np.ndarray | float:
        """A client's share in a round, as well as that is known.

        Args:
            client: The hash of its id.
            round: A round in which it trained.
        """
        # After a retraining that began in mid-span, the nearest span stands in for the lost one.
        at = self._index(round)
        for index in sorted(range(len(self.spans)), key=lambda other: abs(other - at)):
            shares = self.spans[index].shares
            if client in shares:
                return np.asarray(shares[client].mean, np.float32)
        return 0.0

    def extended(self, round: int, shares: ByClient, num_segments: int) -> "Shares":
        """Adds a round, and merges segments if there are then too many.

        Args:
            round: The round after the last.
            shares: The shares in that round.
            num_segments: The most segments to keep.
        """
        spans = [*self.spans, Span(round, round + 1, shares)]
        place = segmentation(spans[0].start, round, num_segments)
        if (
            self.spans
            and place(spans[-2].start) != place(round)
            and not isinstance(spans[-2].shares, Deferred)
        ):
            spans[-2] = spans[-2].holding(rounded(spans[-2].shares))
        groups = itertools.groupby(spans, lambda span: place(span.start))
        return Shares(tuple(_merged(list(group)) for _, group in groups), self.lacking)

    def until(self, round: int) -> "Shares":
        """The shares of the spans that end by a round.

        Args:
            round: The round after the last that may be kept.
        """
        return Shares(tuple(span for span in self.spans if span.stop <= round))

    def without(self, leavers: Collection[int], trimmed: Collection[int] = ()) -> "Shares":
        """Deletes some clients' shares, and measures the others' from the aggregate that remains.

        Args:
            leavers: The clients that leave.
            trimmed: The clients that lose some examples, and stay.
        """

        def remaining(span: Span) -> ByClient:
            shares = span.shares
            staying = {c: own for c, own in shares.items() if c not in {*leavers, *trimmed}}
            if len(staying) == len(shares):
                return shares
            weight = sum(own.weight for c, own in shares.items() if c not in leavers)
            gone = [own for c, own in shares.items() if c in leavers]
            shift = sum(own.weight * _wide(own.mean) for own in gone) / (weight or 1)
            return {c: _shifted(own, shift) for c, own in staying.items()}

        lacking = self.lacking.union(trimmed).difference(leavers)
        return Shares(self._converted(remaining).spans, lacking)

    def joined_by(self, round: int, newcomers: ByClient) -> "Shares":
        """Adds the shares of clients that took a leaver's slot in a round's cohort.

        Args:
            round: The round's number.
            newcomers: Their shares in that round.
        """
        spans = list(self.spans)
        at = self._index(round)
        if spans and spans[at].start <= round < spans[at].stop:
            spans[at] = _merged([spans[at], spans[at].holding(rounded(newcomers))])
        return Shares(tuple(spans), self.lacking)

    def remeasured(self, measured: Mapping[int, ByClient]) -> "Shares":
        """Corrects the shares by some marks that were trained again, from a model that has moved.

        A client's share changes by what was measured at those marks, and linearly between them.

        Args:
            measured: The new shares, by round, in order.
        """
        changes: dict[int, dict[int, np.ndarray]] = {}
        for round, shares in measured.items():
            old = self.spans[self._index(round)].shares
            for client in shares.keys() & old.keys():
                change = _wide(shares[client].mean) - _wide(old[client].mean)
                changes.setdefault(client, {})[round] = change.astype(jnp.bfloat16)

        def corrected(span: Span) -> ByClient:
            middle = (span.start + span.stop - 1) / 2
            return {
                client: _shifted(own, _interpolated(changes.get(client, {}), middle))
                for client, own in span.shares.items()
            }

        return self._converted(corrected) if changes else self

    def mapped(self, update_fn: Callable[[np.ndarray], np.ndarray]) -> "Shares":
        """Converts every share.

        Args:
            update_fn: A linear map of a `[parameters]` update.
        """

        def converted(own: Share) -> Share:
            return Share(own.weight, update_fn(_wide(own.mean)).astype(own.mean.dtype))

        return self._converted(lambda span: {c: converted(own) for c, own in span.shares.items()})

    def computed(self) -> "Shares":
        """The same shares as arrays, which hold on to nothing that they were converted from."""
        spans = (one.holding(one.shares) if callable(one.content) else one for one in self.spans)
        return Shares(tuple(spans), self.lacking)

    def _converted(self, convert_fn: Callable[[Span], ByClient]) -> "Shares":
        """Each span is converted when it is read, so a store can write one span at a time."""
        spans = (span.holding(functools.partial(convert_fn, span)) for span in self.spans)
        return Shares(tuple(spans), self.lacking)

    def _index(self, round: int) -> int:
        return max(bisect.bisect_right(self.spans, round, key=lambda span: span.start) - 1, 0)


def shares_in(record: RoundRecord) -> ByClient:
    """Each client's share in one round.

    Args:
        record: A round that holds each client's update.
    """
    shares = _wide(records.as_matrix(record))
    shares -= trees.ravel(record.totals.updates) / (record.totals.weight or np.float32(1))
    rows = zip(record.cohort.tolist(), record.weights.tolist(), shares, strict=True)
    return {client: Share(weight, share) for client, weight, share in rows}


def num_segments(num_clients: int, size: int, is_demanded: bool) -> int:
    """How many segments to keep; 0 if shares would be too large to keep by default.

    Args:
        num_clients: The clients in training.
        size: The number of trained parameters.
        is_demanded: Whether the user asked for shares.
    """
    fitting = _MOST_BYTES // _bytes_per_segment(num_clients, size)
    if not is_demanded and (num_clients > MOST_CLIENTS or fitting < _FEWEST_SEGMENTS):
        return 0
    return max(_FEWEST_SEGMENTS, min(_MOST_SEGMENTS, _CLIENT_SEGMENTS // num_clients, fitting))


def segmentation(first: int, last: int, count: int) -> Callable[[int], tuple[int, bool]]:
    """Cuts rounds into at most so many segments, of which the early ones may be half as long.

    A later cut only merges the segments of an earlier cut, and never more than one pair a round.

    Args:
        first: The first round.
        last: The last round.
        count: The most segments.

    Returns:
        `round -> (start, is_mark)`: the first round of its segment, and whether it is the last.

    Examples:
        >>> place = segmentation(0, 19, count=4)
        >>> [round for round in range(20) if place(round)[1]]
        [3, 7, 15]
    """
    length = _SHORTEST_SEGMENT
    while last // length - first // length >= count:
        length *= 2
    spare = count - (last // length - first // length + 1)
    finer_until = (first // length + spare) * length if length > _SHORTEST_SEGMENT else 0

    def place(round: int) -> tuple[int, bool]:
        own = length // 2 if round < finer_until else length
        return round - round % own, round % own == own - 1

    return place


def marks_of(start: int, stop: int, count: int) -> list[int]:
    """The rounds that end a segment.

    Args:
        start: The first round.
        stop: The round after the last.
        count: The most segments.
    """
    place = segmentation(start, stop - 1, count)
    return [round for round in range(start, stop) if place(round)[1]]


def most_bytes(num_clients: int, size: int, segments: int, rounds: int) -> int:
    """About the most that the shares take during a training.

    Args:
        num_clients: The clients in training.
        size: The number of trained parameters.
        segments: From `num_segments`.
        rounds: The length of the training.
    """
    return min(segments, -(-rounds // _SHORTEST_SEGMENT)) * _bytes_per_segment(num_clients, size)


def _bytes_per_segment(num_clients: int, size: int) -> int:
    """The size of a segment's two spans, in bfloat16."""
    return 4 * num_clients * max(size, 1)


def _wide(vector: np.ndarray) -> np.ndarray:
    return np.asarray(vector, np.float32)


def rounded(shares: ByClient) -> ByClient:
    """Some shares in bfloat16.

    Args:
        shares: The shares of one span.
    """
    return {c: Share(own.weight, own.mean.astype(jnp.bfloat16)) for c, own in shares.items()}


def _shifted(own: Share, shift: np.ndarray | float) -> Share:
    return Share(own.weight, (_wide(own.mean) + shift).astype(own.mean.dtype, copy=False))


def _merged(spans: Sequence[Span]) -> Span:
    """Joins neighbouring spans, at the precision of the first."""
    if len(spans) == 1:
        return spans[0]
    parts = [span.shares for span in spans]

    def mean_of(client: int) -> Share:
        return functools.reduce(_combined, (own[client] for own in parts if client in own))

    clients = dict.fromkeys(itertools.chain(*parts))
    if any(isinstance(own, Deferred) for own in parts):
        return Span(spans[0].start, spans[-1].stop, Deferred(clients, mean_of))
    return Span(spans[0].start, spans[-1].stop, {client: mean_of(client) for client in clients})


def _combined(old: Share, new: Share) -> Share:
    weight = old.weight + new.weight
    mean = np.empty_like(old.mean)
    for start in range(0, len(mean), _BLOCK):
        block = slice(start, start + _BLOCK)
        before = _wide(old.mean[block])
        mean[block] = before + new.weight / weight * (_wide(new.mean[block]) - before)
    return Share(weight, mean)


def _interpolated(by_round: Mapping[int, np.ndarray], round: float) -> np.ndarray | float:
    """The value at a round, on straight lines from zero at round 0 through the known values."""
    rounds = list(by_round)
    at = bisect.bisect_left(rounds, round)
    if at == len(rounds):
        return _wide(by_round[rounds[-1]]) if rounds else 0.0
    start, before = (rounds[at - 1], _wide(by_round[rounds[at - 1]])) if at else (-1, 0.0)
    part = (round - start) / (rounds[at] - start)
    return (1 - part) * before + part * _wide(by_round[rounds[at]])
