"""What a round leaves behind, as host arrays, and the ways to cut and join such records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.aggregation import Totals
from fedjax_unlearn.federated.clients import Clients
from fedjax_unlearn.federated.round import RoundInfo
from fedjax_unlearn.federated.state import ServerState


class ClientUpdates(NamedTuple):
    """Every client's update in one round, which only a full history keeps.

    Attributes:
        values: By path, `[clients, ...]`; for a table, `[touched, ...]`, the touched rows.
        rows: For each table, `[touched, 2]`: a position in the cohort, and a row of the table.
    """

    values: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]


class RoundRecord(NamedTuple):
    """One round of history.

    Attributes:
        round: The round's number, from 0.
        params: The model that the round started from.
        stats: That model's statistics.
        totals: The sums over the cohort, before the server optimizer.
        cohort: `[clients]`, the 64-bit hash of the id of each client in the sums.
        sizes: `[clients]`, each client's number of examples.
        weights: `[clients]`, each client's weight.
        norms: `[clients]`, the norm of each client's update.
        updates: The updates themselves, or `None`.
        keep: Under a selector, one bit for each of the cohort's examples: whether it was trained
            on.
        work: If set, clients did this share of their steps, and were rescaled to `norms`.
        estimated: Whether a removal has moved `params` and estimated `totals` there, so that
            training the cohort again gives only about the same.
        opt_state: In some rounds, the leaves of the server optimizer's state by path. They make the
            round a checkpoint that a retraining can start from.
        interpolated: Whether the round was not kept singly, so that `params` and `totals` lie on a
            straight line between two rounds that were.
    """

    round: int
    params: PyTree
    stats: PyTree
    totals: Totals
    cohort: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray
    norms: np.ndarray
    updates: ClientUpdates | None = None
    keep: np.ndarray | None = None
    work: float | None = None
    estimated: bool = False
    opt_state: dict[str, np.ndarray] | None = None
    interpolated: bool | None = None


def record_round(before: ServerState, info: RoundInfo, clients: Clients) -> RoundRecord:
    """Copies a round's results to the host, as a history keeps them.

    Args:
        before: The state that the round started from.
        info: What the round reported.
        clients: The clients that `info.cohort` indexes. Their examples are not read.
    """
    on_host: Any = jax.device_get((before.params, before.stats, info.cohort, info.slots))
    params, stats, filled, slots = on_host
    used = np.flatnonzero(slots.weights > 0)
    cohort, updates = filled[used], None
    if slots.touched is not None:
        rows = {path: np.argwhere(touched[used]) for path, touched in slots.touched.items()}
        dense = slice(None) if len(used) == len(filled) else used  # A slice copies nothing.
        kept = slots.updates if slots.effective is None else slots.effective
        values = {
            path: leaf[used[rows[path][:, 0]], rows[path][:, 1]] if path in rows else leaf[dense]
            for path, leaf in trees.flatten(kept).items()
        }
        updates = ClientUpdates(values, rows)
    return RoundRecord(
        int(before.round),
        params,
        stats,
        jax.device_get(info.totals),
        id_hashes(clients)[cohort],
        np.asarray(clients.sizes)[cohort],
        slots.weights[used],
        slots.norms[used],
        updates,
        None if info.keep is None else np.asarray(info.keep)[clients.rows_of(cohort)],
    )


def find(record: RoundRecord, clients: Clients) -> np.ndarray:
    """For each client of a record, its index in `clients`, or -1.

    Args:
        record: One round of a history.
        clients: The packed clients.
    """
    present = np.flatnonzero(clients.sizes)
    hashes = id_hashes(clients)[present]
    order = np.argsort(hashes)
    at = order[np.searchsorted(hashes, record.cohort, sorter=order).clip(max=len(order) - 1)]
    return np.where(hashes[at] == record.cohort, present[at], -1)


def subsets(record: RoundRecord, clients: Clients) -> np.ndarray | None:
    """The examples that selectors picked in a round, as a `Clients.keep`; `None` stands for all.

    Args:
        record: One round of a history.
        clients: The clients whose rows the result has. They must include the record's cohort.
    """
    if record.keep is None:
        return None
    keep = np.zeros(len(clients.labels), bool)
    keep[clients.rows_of(find(record, clients), record.sizes)] = record.keep
    return keep


def select(record: RoundRecord, chosen: np.ndarray, totals: Totals | None = None) -> RoundRecord:
    """The record of some of a round's clients.

    Args:
        record: One round of a history.
        chosen: `[clients]`, true for the clients to keep.
        totals: The result's totals. By default, the sums of the chosen clients' stored updates.
    """
    updates = record.updates
    if updates is not None:
        position = np.cumsum(chosen) - 1
        kept = {path: chosen[rows[:, 0]] for path, rows in updates.rows.items()}
        updates = ClientUpdates(
            {path: values[kept.get(path, chosen)] for path, values in updates.values.items()},
            {
                path: np.stack([position[rows[:, 0]], rows[:, 1]], 1)[kept[path]]
                for path, rows in updates.rows.items()
            },
        )
    part = record._replace(
        **{name: getattr(record, name)[chosen] for name in _PER_CLIENT},
        updates=updates,
        keep=None if record.keep is None else record.keep[np.repeat(chosen, record.sizes)],
    )
    if totals is None and updates is not None:
        totals = _sum(part, updates)
    return part._replace(totals=totals)  # type: ignore[arg-type]


def join(parts: Sequence[RoundRecord]) -> RoundRecord:
    """Joins the records of several parts of one cohort.

    Args:
        parts: Records of one round that started from the same model. Each client's update is kept
            only if all the parts have them.
    """

    def concatenated(fields: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *fields)

    updates, start = [], 0
    for part in parts:
        if part.updates is not None:
            rows = {path: at + np.array([start, 0]) for path, at in part.updates.rows.items()}
            updates.append(part.updates._replace(rows=rows))
        start += len(part.cohort)
    return parts[0]._replace(
        **{
            name: concatenated([getattr(p, name) for p in parts]) for name in (*_PER_CLIENT, "keep")
        },
        totals=jax.tree.map(lambda *leaves: sum(leaves), *(part.totals for part in parts)),
        updates=concatenated(updates) if len(updates) == len(parts) else None,  # type: ignore[arg-type]
    )


def as_matrix(record: RoundRecord) -> np.ndarray:
    """The stored updates as `[clients, parameters]`, in the order of `trees.ravel`.

    Args:
        record: A round that holds each client's update.
    """
    assert record.updates is not None
    values, rows = record.updates
    columns = []
    for path, like in trees.flatten(record.totals.updates).items():
        leaf = values[path]
        if path in rows:
            leaf = np.zeros((len(record.cohort), *like.shape), like.dtype)
            leaf[tuple(rows[path].T)] = values[path]
        columns.append(leaf.reshape(len(leaf), like.size))
    return np.concatenate(columns, 1)


def with_matrix(record: RoundRecord, matrix: np.ndarray) -> RoundRecord:
    """The record with other updates. In a table, only the rows that were touched before change.

    Args:
        record: A round that holds each client's update.
        matrix: `[clients, parameters]`, as from `as_matrix`.
    """
    assert record.updates is not None
    rows = record.updates.rows
    values = {
        path: leaf[tuple(rows[path].T)] if path in rows else leaf
        for path, leaf in trees.flatten(trees.unravel(matrix, record.totals.updates)).items()
    }
    updates = ClientUpdates(values, rows)
    norms = np.linalg.norm(matrix, axis=1).astype(np.float32)
    return record._replace(totals=_sum(record, updates), norms=norms, updates=updates)


def rescaled(record: RoundRecord, norms: np.ndarray) -> RoundRecord:
    """The record with each update stretched to a given norm. A zero update stays zero.

    Args:
        record: A round that holds each client's update.
        norms: `[clients]`, the new norms.
    """
    assert record.updates is not None
    values, rows = record.updates
    factors = norms / np.where(record.norms > 0, record.norms, np.inf).astype(np.float32)
    owners = {path: factors[at[:, 0]] for path, at in rows.items()}
    scaled = {path: (leaf.T * owners.get(path, factors)).T for path, leaf in values.items()}
    updates = ClientUpdates(scaled, rows)
    return record._replace(totals=_sum(record, updates), norms=norms, updates=updates)


_PER_CLIENT = ("cohort", "sizes", "weights", "norms")


def id_hashes(clients: Clients) -> np.ndarray:
    """`[clients]`, the hash of each client's id, as `RoundRecord.cohort` has it.

    Args:
        clients: The packed clients.
    """
    return np.asarray(clients.hashes).view("<u8").ravel()


def _sum(record: RoundRecord, updates: ClientUpdates) -> Totals:
    def total(path: str, like: np.ndarray) -> np.ndarray:
        if path not in updates.rows:
            return np.tensordot(record.weights, updates.values[path], 1).astype(like.dtype)
        table = np.zeros_like(like)
        np.add.at(table, updates.rows[path][:, 1], updates.values[path])
        return table

    counts = {
        path: np.bincount(updates.rows[path][:, 1], minlength=len(like)).astype(like.dtype)
        for path, like in record.totals.row_counts.items()
    }
    return Totals(trees.map_named(total, record.totals.updates), record.weights.sum(), counts)
