"""Recovers the leavers' part in stored rounds, from their updates or shares, or by replay."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn._internal import hashing, trees
from fedjax_unlearn._internal.errors import InputError, name_some
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated import History, ServerState, Table, aggregation, records
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.records import RoundRecord
from fedjax_unlearn.unlearning.forget_set import ForgetSet, Participants

# How far a replayed update's norm may be from the stored one. Local steps magnify rounding, of
# which other hardware or a compact history has more; another model is farther off.
NORM_TOLERANCE, _WIDE_TOLERANCE = 0.02, 0.25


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
        self._state = state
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
        rest, compared = self._split(record, paired=True)
        tables = self._forget_set.retained.model.tables
        effect, norm = _difference(record.totals, compared, gain, tables)
        return Residual(rest, None if rest is record else effect, float(norm), gain)

    def leaving(self, record: RoundRecord) -> np.ndarray:
        """`[clients]`, true for each client of a round that loses all or some of its examples.

        Args:
            record: One round of a history.
        """
        return np.isin(record.cohort, self._hashes)

    def without_leavers(self, record: RoundRecord, prefers_shares: bool = False) -> RoundRecord:
        """A round as the retained clients alone would have left it.

        Args:
            record: The stored round. If no leaver was in its cohort, this same object is returned.
            prefers_shares: Whether to use shares even if the leavers' examples are at hand.
        """
        by_shares = self.shares is not None and (prefers_shares or not self.has_examples)
        return self._split(record, paired=False, by_shares=by_shares)[0]

    def _split(
        self, record: RoundRecord, paired: bool, by_shares: bool = False
    ) -> tuple[RoundRecord, Totals]:
        """The round without the leavers, and the totals to compare the stored ones with."""
        leaving = self.leaving(record)
        strangers = records.find(record, self._forget_set.retained.clients)[~leaving] < 0
        if strangers.any():
            raise InputError(
                f"Round {record.round + 1} of the history has {strangers.sum()} clients that the "
                "federation lacks. Pass the federation that trained it, or the last removal's."
            )
        if not leaving.any():
            return record, record.totals
        if by_shares:
            share = self._from_shares(record, leaving)
            record = record._replace(estimated=True)
        elif record.updates is None:
            share = self._replay(records.select(record, leaving, record.totals))
        else:
            share = records.select(record, leaving)
        totals = jax.device_get(_subtract(record.totals, share.totals))
        rest = records.select(record, ~leaving, totals)
        if self._forget_set.sources is None:
            return rest, totals

        # With the forgotten examples masked out of the old batches, a difference holds none of the
        # noise of a new shuffle. But only the new shuffle can be replayed once they are erased.
        sources = self._staying.padded(self._forget_set.sources)
        bits = records.subsets(share, self._trained.clients)
        if paired:
            stays = np.isin(np.arange(len(self._trained.clients.labels)), sources)
            masked = self._train(self._trained, share, stays if bits is None else stays & bits)
            totals = jax.tree.map(np.add, totals, masked.totals)
        fresh = self._train(self._staying, share, None if bits is None else bits[sources])
        return records.join([rest, fresh]), totals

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

    def _replay(self, stored: RoundRecord) -> RoundRecord:
        """Recomputes the leavers' updates, and checks each against its stored norm."""
        group = self._trained
        found = self._train(group, stored, records.subsets(stored, group.clients))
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

    def _train(
        self, group: Participants, stored: RoundRecord, keep: np.ndarray | None
    ) -> RoundRecord:
        """Has the group's clients that are in a stored round train again as they did then."""
        then = self._state._replace(params=stored.params, stats=stored.stats, round=stored.round)
        cohort = records.find(stored, group.clients)
        separately = stored.updates is not None or stored.work is not None
        found = group.train(
            then, cohort[cohort >= 0], keep=keep, work=stored.work, updates=separately
        )
        if stored.work is not None:
            found = records.rescaled(found, stored.norms[np.isin(stored.cohort, found.cohort)])
        return found._replace(updates=stored.updates and found.updates, work=stored.work)


_subtract = jax.jit(aggregation.subtract)


@functools.partial(jax.jit, static_argnames="tables")
def _difference(
    totals: Totals, rest: Totals, gain: float, tables: tuple[Table, ...]
) -> tuple[PyTree, jax.Array]:
    everyone, others = (aggregation.aggregate(one, tables) for one in (totals, rest))
    return optax.tree.scale(gain, optax.tree.sub(everyone, others)), optax.tree.norm(everyone)
