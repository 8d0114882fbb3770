"""Aggregators, which combine a cohort's updates, and the weighted sums behind the mean."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.model import Table


class Totals(NamedTuple):
    """Sums over a set of clients. Unlike a mean, a client's share can be subtracted again.

    Attributes:
        updates: The weighted sum of the updates; for a table, the plain sum.
        weight: The sum of the weights.
        row_counts: For each table's path, `[rows]`, how many clients touched each row.
    """

    updates: PyTree
    weight: Any
    row_counts: dict[str, Any]


class Updates(NamedTuple):
    """What an aggregator is given in one round.

    Attributes:
        totals: The weighted sums of the cohort's updates.
        weights: `[slots]`. It is 0 for an empty slot, and for an update that is not finite.
        stacked: The `[slots, ...]` updates. A slot whose weight is 0 may hold NaN. A linear
            aggregator may get `None`.
        tables: The model's embedding leaves.
        num_drawn: How many clients were sampled, whether or not they delivered.
        key: In private training, a random key that nobody else learns.
    """

    totals: Totals
    weights: Any
    stacked: PyTree = None
    tables: tuple[Table, ...] = ()
    num_drawn: Any = None
    key: Any = None


class Aggregator(NamedTuple):
    """A rule that combines a cohort's updates into one. It runs inside the compiled round.

    Removal methods that follow the stored rounds assume the weighted mean. Under any other rule,
    `auto` retrains.

    Attributes:
        aggregate_fn: `Updates -> aggregate`, a tree like the parameters.
        is_linear: Whether the rule reads only the `totals`. A round then never holds all its
            updates at once.

    Examples:
        >>> updates, weights = jnp.array([[1.0], [2.0], [9.0]]), jnp.ones(3)
        >>> smallest = Aggregator(lambda cohort: cohort.stacked.min(0))
        >>> smallest.aggregate_fn(Updates(sum_updates(updates, {}, weights), weights, updates))
        Array([1.], dtype=float32)
    """

    aggregate_fn: Callable[[Updates], PyTree]
    is_linear: bool = False


def _mean(cohort: Updates) -> PyTree:
    return aggregate(cohort.totals, cohort.tables)


MEAN = Aggregator(_mean, is_linear=True)
"""FedAvg's weighted mean, taken row by row in embedding tables."""


def as_aggregator(rule: Aggregator | Callable[[PyTree, Any], PyTree] | None) -> Aggregator:
    """Converts the `aggregator` keyword of `fed_avg`.

    Args:
        rule: An `Aggregator`, `None` for the mean, or `(updates, weights) -> aggregate`. Such a
            function gets `[slots, ...]` leaves, with zeros in each slot whose weight is 0.
    """
    if rule is None or isinstance(rule, Aggregator):
        return rule or MEAN
    if not callable(rule):
        raise ValueError(f"aggregator is {rule!r}; give an Aggregator or a function.")

    def aggregate_fn(cohort: Updates) -> PyTree:
        is_used = cohort.weights > 0
        stacked = jax.tree.map(lambda leaf: jnp.where(is_used, leaf.T, 0).T, cohort.stacked)
        return rule(stacked, cohort.weights)

    return Aggregator(aggregate_fn)


def zero_totals(params: PyTree, tables: Sequence[Table]) -> Totals:
    """The totals of an empty cohort.

    Args:
        params: The model's parameters.
        tables: The model's embedding leaves.
    """
    leaves = trees.flatten(params)
    counts = {table.path: jnp.zeros(len(leaves[table.path]), jnp.float32) for table in tables}
    return Totals(jax.tree.map(jnp.zeros_like, trees.widen(params)), jnp.float32(0), counts)


def weighted_sum(stacked: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums over the first axis. A weight of zero drops its term, even a term that is not finite.

    Args:
        stacked: `[clients, ...]` terms.
        weights: `[clients]`, or `[clients, rows]` for a table.
    """
    spread = weights.reshape(weights.shape + (1,) * (stacked.ndim - weights.ndim))
    return jnp.where(spread > 0, spread.astype(stacked.dtype) * stacked, 0).sum(0)


def sum_updates(updates: PyTree, touched: dict[str, jax.Array], weights: jax.Array) -> Totals:
    """Adds up the updates of some clients.

    Args:
        updates: `[clients, ...]` leaves.
        touched: For each table's path, `[clients, rows]`, whether the client trained that row.
        weights: `[clients]`. A client of weight zero is left out.
    """
    rows = {
        path: (seen & (weights > 0)[:, None]).astype(jnp.float32) for path, seen in touched.items()
    }
    sums = trees.map_named(lambda path, x: weighted_sum(x, rows.get(path, weights)), updates)
    return Totals(sums, weights.sum(), {path: seen.sum(0) for path, seen in rows.items()})


def subtract(totals: Totals, share: Totals) -> Totals:
    """Takes some clients out of a cohort's sums. Where no client remains, the sum is exactly 0.

    Args:
        totals: The sums over a cohort.
        share: The sums over the clients to take out.
    """
    rest = jax.tree.map(jnp.subtract, totals, share)

    def clear(path: str, total: jax.Array) -> jax.Array:
        return jnp.where(weight_of(rest, path, total) > 0, total, 0)

    return rest._replace(updates=trees.map_named(clear, rest.updates))


@functools.partial(jax.jit, static_argnames="tables")
def aggregate(totals: Totals, tables: tuple[Table, ...]) -> PyTree:
    """The mean update, taken row by row in tables. It is zero for an empty cohort.

    Args:
        totals: The sums over a cohort.
        tables: The model's embedding leaves.
    """
    rules = {table.path: (table.gain, table.prior) for table in tables}

    def mean(path: str, total: jax.Array) -> jax.Array:
        gain, prior = rules.get(path, (1.0, 0.0))
        weight = weight_of(totals, path, total)
        return gain * total / jnp.where(weight > 0, weight + prior, 1).astype(total.dtype)

    return trees.map_named(mean, totals.updates)


def weight_of(totals: Totals, path: str, leaf: jax.Array) -> jax.Array:
    """The weight behind one leaf of the sums, in a shape that broadcasts against the leaf.

    Args:
        totals: The sums over a cohort.
        path: The leaf's path.
        leaf: The leaf.
    """
    if path not in totals.row_counts:
        return totals.weight
    return totals.row_counts[path].reshape((-1,) + (1,) * (leaf.ndim - 1))
