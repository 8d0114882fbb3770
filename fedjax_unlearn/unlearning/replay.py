"""Recovers the leavers' part in stored rounds, from their updates or shares, or by replay."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import History, ServerState, Table, aggregation, records
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.backlog import MOST_ROUNDS, Backlog, fetch
from fedjax_unlearn.federated.history import size_of
from fedjax_unlearn.federated.pending import Pending
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Participants

# How far a replayed update's norm may be from the stored one. Local steps magnify rounding, of
# which other hardware or a compact history has more; another model is farther off.
NORM_TOLERANCE, _WIDE_TOLERANCE = 0.02, 0.25
_EXAMPLES, _SHARES, _NOTHING = "examples", "shares", "nothing"


class Residual(NamedTuple):
    """What the leavers did to one round.

    Attributes:
        record: The round without the leavers.
        effect: The aggregate with the leavers minus the aggregate without them, times `gain`: a
            tree like the parameters. It is `None` if no leaver was in the cohort.
        aggregate_norm: The norm of the aggregate with the leavers.
        gain: How far the server optimizer has moved the model per unit of this aggregate.

    Examples:
        >>> from fedjax_unlearn.unlearning import Method, samples
        >>> def subtract_last(state, request):
        ...     *_, last = request.residuals
        ...     return state._replace(params=state.params - last.effect), {}
        >>> samples.report(samples.forget_c1(Method(subtract_last, history="last")))
        C1's loss: 1.11 -> 1.26 (retrained: 2.06)
    """

    record: RoundRecord
    effect: PyTree | None
    aggregate_norm: float
    gain: float


class Replay:
    """Takes the leavers out of stored rounds, one round at a time. It writes nothing.

    A `full` history holds the leavers' updates. Otherwise they are computed again from the round's
    stored model, and checked against their stored norms. Where the leavers' examples are not at
    hand, their shares stand in.

    Args:
        forget_set: What goes and what stays.
        state: The trained state, whose seed keys the batches.
        history: The history before the request.

    Attributes:
        participants: The groups of clients that have trained for the replay, with their costs.
        shares: The history's shares, if they tell all that this request takes away.
        has_read_shares: Whether any round was estimated from them.
    """

    def __init__(self, forget_set: ForgetSet, state: ServerState, history: History) -> None:
        self._forget_set = forget_set
        self._state = fetch(state)
        self._tolerance = NORM_TOLERANCE if history.repeats else _WIDE_TOLERANCE
        self._hashes = np.array([hashing.hash_of(name) for name in forget_set.ids], np.uint64)
        self._squares = np.zeros(2)  # Of the errors in the replayed norms, and of the stored norms.
        self.participants: list[Participants] = []
        self.shares = history.shares
        self.has_read_shares = False
        is_whole = forget_set.sources is None
        if not (is_whole and self.shares and self.shares.covers(self.hashes, forget_set.joined)):
            self.shares = None

    @property
    def hashes(self) -> list[int]:
        """The hashes of the ids of the clients that lose all or some of their examples."""
        return self._hashes.tolist()

    @property
    def has_examples(self) -> bool:
        """Whether the leavers' rounds can be trained again here."""
        trained = self._forget_set.trained
        return trained is not None and trained.backend.holds_examples

    @property
    def error(self) -> float | None:
        """The relative error of the norms replayed so far, or `None` before any replay."""
        return float(np.sqrt(np.divide(*self._squares))) if self._squares[1] else None

    def residual(self, record: RoundRecord, gain: float) -> Residual:
        """What the leavers did to one stored round.

        Args:
            record: The stored round, with the leavers in it.
            gain: How far the server optimizer has moved the model per unit of that round's
                aggregate.
        """
        rest, compared = self._split(record, self._source(prefers_shares=False), paired=True)
        tables = self._forget_set.retained.model.tables
        effect, norm = _difference(record.totals, compared, gain, tables)
        return Residual(rest, None if rest is record else effect, float(norm), gain)

    def leaving(self, record: RoundRecord) -> np.ndarray:
        """`[clients]`, true for each client of a round that loses all or some of its examples.

        Args:
            record: One round of a history.
        """
        return np.isin(record.cohort, self._hashes)

    def without_leavers(self, record: RoundRecord) -> RoundRecord:
        """A round as the retained clients alone would have left it.

        Args:
            record: The stored round. If no leaver was in its cohort, this same object is returned.
        """
        return self._split(record, self._source(prefers_shares=False))[0]

    def stream(
        self, stored: Iterable[RoundRecord], prefers_shares: bool = False, sums: bool = True
    ) -> Iterator[tuple[RoundRecord, RoundRecord]]:
        """Yields each stored round beside `without_leavers` of it. Any replay runs a block ahead.

        Args:
            stored: The stored rounds.
            prefers_shares: Whether to use shares even if the leavers' examples are at hand.
            sums: Whether the totals are wanted. If not, the leavers are only taken off the cohort.
        """
        source = self._source(prefers_shares) if sums else _NOTHING

        def started() -> Iterator[tuple[Any, Any, int]]:
            for record in stored:
                pending = self._start_all(record) if source == _EXAMPLES else []
                yield [one.parts for one in pending], (record, pending), size_of(record)

        backlog = Backlog[Any](MOST_ROUNDS if source == _EXAMPLES else 1)
        for parts, (record, pending) in backlog.through(started()):
            trained = [one.record_fn(own) for one, own in zip(pending, parts, strict=True)]
            yield record, self._split(record, source, trained)[0]

    def _source(self, prefers_shares: bool) -> str:
        """What the leavers' part of a round comes from."""
        is_mean = self._forget_set.retained.recipe.is_plain
        if self.shares is not None and (prefers_shares or not (self.has_examples and is_mean)):
            return _SHARES
        return _EXAMPLES if is_mean else _NOTHING

    def _split(
        self,
        record: RoundRecord,
        source: str,
        trained: Sequence[RoundRecord] | None = None,
        paired: bool = False,
    ) -> tuple[RoundRecord, Totals]:
        """The round without the leavers, and the totals to compare the stored ones with.

        `trained` are the records of `_start_all`, if that has been called.
        """
        leaving = self.leaving(record)
        strangers = records.find(record, self._forget_set.retained.clients)[~leaving] < 0
        if strangers.any():
            raise InputError(
                f"Round {record.round + 1} of the history has {strangers.sum()} clients that the "
                "federation lacks. Pass the federation that trained it, or the last removal's."
            )
        if not leaving.any():
            return record, record.totals
        if source == _NOTHING:
            return records.select(record, ~leaving, record.totals), record.totals
        theirs = records.select(record, leaving, record.totals)
        if source == _SHARES:
            share = self._from_shares(record, leaving)
            record = record._replace(estimated=True)
        else:
            if trained is None:
                trained = [one.record_fn(one.parts) for one in self._start_all(record)]
            trained = [_as_stored(one, theirs) for one in trained]
            if record.updates is None:
                share = self._checked(trained[0], theirs)
            else:
                share = records.select(record, leaving)
        totals = aggregation.subtract(record.totals, share.totals)
        rest = records.select(record, ~leaving, totals)
        if self._forget_set.sources is None:
            return rest, totals

        # With the forgotten examples masked out of the old batches, a difference holds none of the
        # noise of a new shuffle. But only the new shuffle can be replayed once they are erased.
        if paired:
            bits = records.subsets(theirs, self._trained.clients)
            stays = np.isin(np.arange(len(self._trained.clients.labels)), self._forget_set.sources)
            masked = self._start(self._trained, theirs, stays if bits is None else stays & bits)
            own = _as_stored(masked.record_fn(masked.parts), theirs)
            totals = jax.tree.map(np.add, totals, own.totals)
        assert trained
        return records.join([rest, trained[-1]]), totals

    def _start_all(self, record: RoundRecord) -> list[Pending]:
        """Starts the leavers' replay if their updates are not stored, and then any who stay."""
        leaving = self.leaving(record)
        sources = self._forget_set.sources
        if not leaving.any() or (record.updates is not None and sources is None):
            return []
        theirs = records.select(record, leaving, record.totals)
        bits = records.subsets(theirs, self._trained.clients)
        pending = [self._start(self._trained, theirs, bits)] if record.updates is None else []
        if sources is not None:
            kept = None if bits is None else bits[self._staying.padded(sources)]
            pending.append(self._start(self._staying, theirs, kept))
        return pending

    def _from_shares(self, record: RoundRecord, leaving: np.ndarray) -> RoundRecord:
        """The leavers' part of a round, in which each update is the aggregate plus a share."""
        assert self.shares is not None
        self.has_read_shares = True
        weights = record.weights[leaving]
        total = trees.ravel(record.totals.updates) * (weights.sum() / record.totals.weight)
        for client, weight in zip(record.cohort[leaving].tolist(), weights, strict=True):
            total += weight * self.shares.of(client, record.round)
        totals = Totals(trees.unravel(total, record.totals.updates), weights.sum(), {})
        return records.select(record, leaving, totals)

    @functools.cached_property
    def _trained(self) -> Participants:
        if self._forget_set.trained is None:
            raise InputError(
                f"The rows of {name_some(self._forget_set.ids)} are missing or have changed, and "
                "replay needs them. Point `dataset` at a copy that has them, or use "
                "`method=retrain`.",
                about=["dataset", "method"],
            )
        self.participants.append(Participants(self._forget_set.trained))
        return self.participants[-1]

    @functools.cached_property
    def _staying(self) -> Participants:
        retained = self._forget_set.retained
        self.participants.append(
            Participants(retained.where(retained.backend.rows_of(self._forget_set.ids)))
        )
        return self.participants[-1]

    def _checked(self, found: RoundRecord, stored: RoundRecord) -> RoundRecord:
        """The leavers' replayed round, once each update is checked against its stored norm."""
        group = self._trained
        norms = dict(zip(found.cohort.tolist(), found.norms, strict=True))
        cohort = records.find(stored, group.clients)
        for at, word, expected in zip(cohort, stored.cohort.tolist(), stored.norms, strict=True):
            norm = norms.get(word, np.nan)
            allowed = np.inf if stored.estimated else self._tolerance * expected + 1e-7
            self._squares += (not stored.estimated) * np.array([norm - expected, expected]) ** 2
            if not abs(norm - expected) <= allowed:
                raise InputError(
                    f"Replay gives client '{group.federation.ids[at]}' an update of norm "
                    f"{norm:.6g} in round {stored.round + 1}, where {expected:.6g} was stored: the "
                    "model's code, the examples or the hardware differ too much. Restore them, "
                    "or use `method=retrain`.",
                    about=["dataset", "method"],
                )
        return found

    def _start(self, group: Participants, stored: RoundRecord, keep: np.ndarray | None) -> Pending:
        """Has the group's clients that are in a stored round train again as they did then."""
        then = self._state._replace(params=stored.params, stats=stored.stats, round=stored.round)
        cohort = records.find(stored, group.clients)
        separately = stored.updates is not None or stored.work is not None
        return group.start(
            then, cohort[cohort >= 0], keep=keep, work=stored.work, updates=separately
        )


def _as_stored(found: RoundRecord, stored: RoundRecord) -> RoundRecord:
    """Gives a replayed round the form of the stored one, which FedEraser may have rescaled."""
    if stored.work is not None:
        found = records.rescaled(found, stored.norms[np.isin(stored.cohort, found.cohort)])
    return found._replace(updates=stored.updates and found.updates, work=stored.work)


@functools.partial(jax.jit, static_argnames="tables")
def _difference(
    totals: Totals, rest: Totals, gain: float, tables: tuple[Table, ...]
) -> tuple[PyTree, jax.Array]:
    everyone, others = (aggregation.aggregate(one, tables) for one in (totals, rest))
    return optax.tree.scale(gain, optax.tree.sub(everyone, others)), optax.tree.norm(everyone)
