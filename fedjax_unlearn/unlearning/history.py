"""Recovers the leavers' part in a stored round, by replay or from their stored updates."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import hashing
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import ServerState, Table, aggregation
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.group import Group
from fedjax_unlearn.unlearning.records import RoundRecord

# Other hardware rounds differently, and local steps magnify that; another model is far off.
NORM_TOLERANCE = 0.02


class Residual(NamedTuple):
    """What the leavers did to one round.

    Attributes:
        record: The round without them.
        effect: The aggregate with the leavers minus that without them, times what the server
            optimizer made of it. `None` stands for zero: no leaver was in the cohort.
        aggregate_norm: The norm of the aggregate with the leavers.
        gain: How far the server optimizer has moved the model per unit of this aggregate.
    """

    record: RoundRecord
    effect: PyTree | None
    aggregate_norm: float
    gain: float


class Remainder(NamedTuple):
    """What is left of clients that lose only some examples.

    Attributes:
        group: Those clients, with the examples that stay.
        sources: `[rows]`, each such example's row among all that they had, or -1.
    """

    group: Group
    sources: np.ndarray


class Replayer(NamedTuple):
    """Takes leavers out of stored rounds.

    Attributes:
        tables: The model's tables.
        state: Any state of the run; its seed is used.
        ids: The clients that lose all or some of their examples, in text order.
        group: Those clients as they trained. A full history does without them.
        remainder: What stays of them, if anything.
    """

    tables: tuple[Table, ...]
    state: ServerState
    ids: tuple[str, ...]
    group: Group | None
    remainder: Remainder | None = None

    def without_leavers(self, record: RoundRecord, gain: float) -> Residual:
        """The round as the others alone would have left it, and the difference.

        Args:
            record: Passed on as it is if no leaver was in its cohort.
            gain: As in `Residual`.
        """
        hashes = np.array([hashing.hash_of(name) for name in self.ids], np.uint64)
        leaving = np.isin(record.cohort, hashes)
        if not leaving.any():
            return Residual(record, None, float(_aggregate_norm(record.totals, self.tables)), gain)

        if record.updates is None:
            share = self._replay(records.select(record, leaving, record.totals))
        else:
            share = records.select(record, leaving)
        rest = records.select(
            record, ~leaving, jax.device_get(_subtract(record.totals, share.totals))
        )
        compared = rest.totals
        if self.remainder is not None:
            paired, fresh = self._retrain_remainder(share, self.remainder)
            compared = jax.tree.map(np.add, rest.totals, paired.totals)
            rest = records.join([rest, fresh])
        effect, norm = _difference(record.totals, compared, gain, self.tables)
        return Residual(rest, effect, float(norm), gain)

    def _replay(self, stored: RoundRecord) -> RoundRecord:
        """Recomputes the leavers' updates, and checks each against its stored norm."""
        if self.group is None:
            raise InputError(
                f"The rows of {name_some(self.ids)} are missing or have changed, and replay needs "
                "them. Point --dataset at a copy that has them, or use --method=retrain."
            )
        found = self._train(self.group, stored, records.subsets(stored, self.group.clients))
        norms = dict(zip(found.cohort.tolist(), found.norms, strict=True))
        cohort = records.find(stored, self.group.clients)
        for at, word, expected in zip(cohort, stored.cohort.tolist(), stored.norms, strict=True):
            if (
                not abs((norm := norms.get(word, np.nan)) - expected)
                <= NORM_TOLERANCE * expected + 1e-7
            ):
                raise InputError(
                    f"Replay gives client '{self.ids[at]}' an update of norm {norm:.6g} in round "
                    f"{stored.round + 1}, where {expected:.6g} was stored: the model's code has "
                    "changed since. Restore it, or use --method=retrain."
                )
        return found

    def _retrain_remainder(
        self, stored: RoundRecord, remainder: Remainder
    ) -> tuple[RoundRecord, RoundRecord]:
        """Trains on the examples that stay, twice.

        With the others masked out of the old batches, the difference holds none of the noise of
        a new shuffle. But only the new shuffle can be replayed once those others are erased.
        """
        assert self.group is not None
        group, sources = remainder
        bits = records.subsets(stored, self.group.clients)
        stays = np.isin(np.arange(len(self.group.clients.labels)), sources)
        paired = self._train(self.group, stored, stays if bits is None else stays & bits)
        return paired, self._train(group, stored, None if bits is None else bits[sources])

    def _train(self, group: Group, stored: RoundRecord, keep: np.ndarray | None) -> RoundRecord:
        """Has those of the group that are in a record train as they did in its round."""
        then = self.state._replace(params=stored.params, stats=stored.stats, round=stored.round)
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
def _aggregate_norm(totals: Totals, tables: tuple[Table, ...]) -> jax.Array:
    return optax.tree.norm(aggregation.aggregate(totals, tables))


@functools.partial(jax.jit, static_argnames="tables")
def _difference(
    totals: Totals, rest: Totals, gain: float, tables: tuple[Table, ...]
) -> tuple[PyTree, jax.Array]:
    everyone, others = (aggregation.aggregate(one, tables) for one in (totals, rest))
    return optax.tree.scale(gain, optax.tree.sub(everyone, others)), optax.tree.norm(everyone)
