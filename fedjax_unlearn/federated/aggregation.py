"""Aggregators, which make one update of a cohort's, and the weighted sums behind the mean."""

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
    """What an aggregator is given of one round.

    Attributes:
        totals: The weighted sums of the cohort's updates.
        weights: `[slots]`. It is 0 for an empty slot, and for an update that is not finite.
        stacked: The `[slots, ...]` updates. A linear aggregator may get `None`.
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
    """A rule that makes one aggregate of a cohort's updates. It runs inside the compiled round.

    Attributes:
        aggregate_fn: `Updates -> aggregate`, a tree like the parameters.
        is_linear: Whether it reads the `totals` alone. A round then never holds all its updates at
            once, and a removal can subtract a leaver's share from a stored round.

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
    """An aggregator from `None` for the mean, or from `(updates, weights) -> aggregate`.

    Such a function gets `[slots, ...]` leaves, with zeros in each slot whose weight is 0.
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
    """The totals of nobody."""
    leaves = trees.flatten(params)
    counts = {table.path: jnp.zeros(len(leaves[table.path]), jnp.float32) for table in tables}
    return Totals(jax.tree.map(jnp.zeros_like, trees.widen(params)), jnp.float32(0), counts)


def weighted_sum(stacked: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums over the leading axes. A weight of zero drops a term, even one that is not finite."""
    spread = weights.reshape(weights.shape + (1,) * (stacked.ndim - weights.ndim))
    return jnp.where(spread > 0, spread.astype(stacked.dtype) * stacked, 0).sum(0)


def sum_updates(updates: PyTree, touched: dict[str, jax.Array], weights: jax.Array) -> Totals:
    """The totals of `[clients, ...]` updates, of which those with weight zero are left out."""
    rows = {
        path: (seen & (weights > 0)[:, None]).astype(jnp.float32) for path, seen in touched.items()
    }
    sums = trees.map_named(lambda path, x: weighted_sum(x, rows.get(path, weights)), updates)
    return Totals(sums, weights.sum(), {path: seen.sum(0) for path, seen in rows.items()})


def subtract(totals: Totals, share: Totals) -> Totals:
    """Takes some clients' share out. Where nobody is left, no rounding error is left either."""
    rest = jax.tree.map(jnp.subtract, totals, share)

    def clear(path: str, total: jax.Array) -> jax.Array:
        return jnp.where(weight_of(rest, path, total) > 0, total, 0)

    return rest._replace(updates=trees.map_named(clear, rest.updates))


@functools.partial(jax.jit, static_argnames="tables")
def aggregate(totals: Totals, tables: tuple[Table, ...]) -> PyTree:
    """The mean update, row by row for tables. It is zero for nobody."""
    rules = {table.path: (table.gain, table.prior) for table in tables}

    def mean(path: str, total: jax.Array) -> jax.Array:
        gain, prior = rules.get(path, (1.0, 0.0))
        weight = weight_of(totals, path, total)
        return gain * total / jnp.where(weight > 0, weight + prior, 1).astype(total.dtype)

    return trees.map_named(mean, totals.updates)


def weight_of(totals: Totals, path: str, leaf: jax.Array) -> jax.Array:
    """The weight behind a leaf, in a shape that broadcasts against it."""
    if path not in totals.row_counts:
        return totals.weight
    return totals.row_counts[path].reshape((-1,) + (1,) * (leaf.ndim - 1))
