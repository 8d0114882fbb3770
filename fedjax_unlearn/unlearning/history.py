"""What a round leaves behind, and how the leavers' part in it is recovered by replay."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import hashing, trees
from fedjax_unlearn.errors import InputError, name_some
from fedjax_unlearn.federated import Algorithm, Clients, RoundInfo, ServerState, Table, aggregation
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.schedule import NOBODY
from fedjax_unlearn.trees import PyTree

# Other hardware rounds differently, and local steps magnify that; another model is far off.
NORM_TOLERANCE = 0.02


class ClientUpdates(NamedTuple):
    """Every client's update in one round, which only a full history keeps.

    Attributes:
        values: By path, `[clients, ...]`; for a table, `[touched, ...]`, the touched rows.
        rows: For each table, `[touched, 2]`: a position in the cohort, and a row of the table.
    """

    values: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]


class RoundRecord(NamedTuple):
    """One round of history, as host arrays.

    Attributes:
        round: The round's number, from 0.
        params: The model that the round started from.
        stats: That model's statistics.
        totals: The sums over the cohort, before the server optimizer.
        cohort: `[clients]`, the 64-bit hash of the id of each client in the sums.
        weights: `[clients]`, their weights.
        norms: `[clients]`, the norms of their updates.
        updates: The updates themselves, or `None`.
    """

    round: int
    params: PyTree
    stats: PyTree
    totals: Totals
    cohort: np.ndarray
    weights: np.ndarray
    norms: np.ndarray
    updates: ClientUpdates | None = None


class Residual(NamedTuple):
    """What the leavers did to one round.

    Attributes:
        round: The round's number.
        effect: The aggregate with the leavers minus that without them, times what the server
            optimizer made of it. `None` stands for zero: no leaver was in the cohort.
        aggregate_norm: The norm of the aggregate with the leavers.
    """

    round: int
    effect: PyTree | None
    aggregate_norm: float


def record_round(before: ServerState, info: RoundInfo, hashes: np.ndarray) -> RoundRecord:
    """The record of a round that started from `before`, for clients with these `[n, 2]` hashes."""
    params, stats, (cohort, seats, totals) = jax.device_get((before.params, before.stats, info))
    used = np.flatnonzero(seats.weights > 0)
    updates = None
    if seats.updates is not None:
        rows = {path: np.argwhere(touched[used]) for path, touched in seats.touched.items()}
        values = {
            path: leaf[used[rows[path][:, 0]], rows[path][:, 1]] if path in rows else leaf[used]
            for path, leaf in trees.flatten(seats.updates).items()
        }
        updates = ClientUpdates(values, rows)
    ids = hashes[cohort[used]].view("<u8").ravel()
    weights, norms = seats.weights[used], seats.norms[used]
    return RoundRecord(int(before.round), params, stats, totals, ids, weights, norms, updates)


class Replayer(NamedTuple):
    """Takes leavers out of stored rounds.

    Attributes:
        algorithm: The algorithm that trained.
        tables: Its model's tables.
        state: Any state of the run; its seed is used.
        ids: The leavers' ids, in text order.
        leavers: Their examples. A full history does without them.
    """

    algorithm: Algorithm
    tables: tuple[Table, ...]
    state: ServerState
    ids: tuple[str, ...]
    leavers: Clients | None

    def without_leavers(self, record: RoundRecord, gain: float) -> tuple[RoundRecord, Residual]:
        """The round as the others alone would have left it, and the difference.

        Args:
            record: Returned as the same object if no leaver was in its cohort.
            gain: How far the server optimizer has moved the model per unit of this aggregate.
        """
        index = {hashing.hash_of(name): at for at, name in enumerate(self.ids)}
        leaving = np.isin(record.cohort, np.array(list(index), np.uint64))
        if not leaving.any():
            norm = _aggregate_norm(record.totals, self.tables)
            return record, Residual(record.round, None, float(norm))

        if record.updates is None:
            share, updates = self._replay(record, leaving, index), None
        else:
            share = _stored_share(record, record.updates, leaving)
            updates = _select_clients(record.updates, ~leaving)
        rest, effect, norm = _take_out(record.totals, share, gain, self.tables)
        amended = record._replace(
            totals=jax.device_get(rest),
            cohort=record.cohort[~leaving],
            weights=record.weights[~leaving],
            norms=record.norms[~leaving],
            updates=updates,
        )
        return amended, Residual(record.round, effect, float(norm))

    def _replay(self, record: RoundRecord, leaving: np.ndarray, index: Mapping[int, int]) -> Totals:
        """Recomputes the leavers' updates, and checks each against its stored norm."""
        if self.leavers is None:
            raise InputError(
                f"The rows of {name_some(self.ids)} are missing or have changed, and replay needs "
                "them. Point --dataset at a copy that has them, or use --method=retrain."
            )
        present = [index[word] for word in record.cohort[leaving].tolist()]
        cohort = np.full(len(self.leavers.sizes), NOBODY, np.int32)
        cohort[: len(present)] = present
        then = ServerState(
            record.params, record.stats, (), [], np.asarray(self.state.seed), np.int32(record.round)
        )
        result = _train_cohort(self.algorithm, then, self.leavers, cohort)
        totals, norms = jax.device_get((result.totals, result.seats.norms))
        for at, stored, found in zip(present, record.norms[leaving], norms, strict=False):
            if not abs(found - stored) <= NORM_TOLERANCE * stored + 1e-7:
                raise InputError(
                    f"Replay gives client '{self.ids[at]}' an update of norm {found:.6g} in round "
                    f"{record.round + 1}, where {stored:.6g} was stored: the model's code has "
                    "changed since. Restore it, or use --method=retrain."
                )
        return totals


@functools.partial(jax.jit, static_argnames="algorithm")
def _train_cohort(algorithm: Algorithm, *args: Any) -> Any:
    return algorithm.train_cohort(*args)


@functools.partial(jax.jit, static_argnames="tables")
def _aggregate_norm(totals: Totals, tables: tuple[Table, ...]) -> jax.Array:
    return optax.tree.norm(aggregation.aggregate(totals, tables))


@functools.partial(jax.jit, static_argnames="tables")
def _take_out(
    totals: Totals, share: Totals, gain: float, tables: tuple[Table, ...]
) -> tuple[Totals, PyTree, jax.Array]:
    rest = aggregation.subtract(totals, share)
    everyone, others = (aggregation.aggregate(one, tables) for one in (totals, rest))
    return rest, optax.tree.scale(gain, optax.tree.sub(everyone, others)), optax.tree.norm(everyone)


def _select_clients(updates: ClientUpdates, chosen: np.ndarray) -> ClientUpdates:
    """The updates of some positions of the cohort, numbered afresh."""
    position = np.cumsum(chosen) - 1
    kept = {path: chosen[rows[:, 0]] for path, rows in updates.rows.items()}
    return ClientUpdates(
        {path: values[kept.get(path, chosen)] for path, values in updates.values.items()},
        {
            path: np.stack([position[rows[:, 0]], rows[:, 1]], 1)[kept[path]]
            for path, rows in updates.rows.items()
        },
    )


def _stored_share(record: RoundRecord, updates: ClientUpdates, leaving: np.ndarray) -> Totals:
    """The leavers' totals from their stored updates."""
    own, weights = _select_clients(updates, leaving), record.weights[leaving]

    def total(path: str, like: np.ndarray) -> np.ndarray:
        if path not in own.rows:
            return np.tensordot(weights, own.values[path], 1)
        table = np.zeros_like(like)
        np.add.at(table, own.rows[path][:, 1], own.values[path])
        return table

    counts = {
        path: np.bincount(own.rows[path][:, 1], minlength=len(like)).astype(like.dtype)
        for path, like in record.totals.row_counts.items()
    }
    return Totals(trees.map_named(total, record.totals.updates), weights.sum(), counts)
