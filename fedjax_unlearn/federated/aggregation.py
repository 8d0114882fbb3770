"""Aggregators, which combine a cohort's updates, and the weighted sums behind the mean."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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

    @property
    def delivered(self) -> PyTree:
        """`stacked`, with zeros in each slot whose weight is 0."""
        is_used = self.weights > 0
        return jax.tree.map(lambda x: jnp.where(trees.along_first(is_used, x), x, 0), self.stacked)


class Aggregator(NamedTuple):
    """A rule that combines a cohort's updates into one. It runs inside the compiled round.

    Under any rule but the weighted mean, `secant` is the only method that can follow the stored
    rounds, and it needs a history with shares.

    Attributes:
        aggregate_fn: `Updates -> aggregate`, a tree like the parameters.
        is_linear: Whether the rule reads only the `totals`. A round then never holds all its
            updates at once.
        without_each_fn: `Updates -> [slots, ...]`, the aggregate without each client, for the
            history's shares. By default the rule is applied once for each slot.
        fewest: The fewest clients that a cohort must have.

    Examples:
        >>> smallest = Aggregator(lambda cohort: cohort.stacked.min(0))
        >>> smallest.combine(jnp.array([[1.0], [2.0], [9.0]])).tolist()
        [1.0]
    """

    aggregate_fn: Callable[[Updates], PyTree]
    is_linear: bool = False
    without_each_fn: Callable[[Updates], PyTree] | None = None
    fewest: int = 1

    def combine(self, updates: PyTree, weights: Any = None) -> PyTree:
        """Applies the rule outside a round.

        Args:
            updates: `[clients, ...]` leaves.
            weights: `[clients]`; equal by default.
        """
        count = len(jax.tree.leaves(updates)[0])
        weights = jnp.ones(count) if weights is None else jnp.asarray(weights, jnp.float32)
        totals = sum_updates(updates, {}, weights)
        return self.aggregate_fn(Updates(totals, weights, updates, num_drawn=count))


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
    return Aggregator(lambda cohort: rule(cohort.delivered, cohort.weights))


def as_mean(rule: Aggregator, cohort: Updates, combined: PyTree) -> tuple[Totals, PyTree]:
    """Restates another rule's round as a weighted mean, which is what a history stores.

    Args:
        rule: The aggregator.
        cohort: What it was given.
        combined: What it gave.

    Returns:
        Totals whose mean is `combined`, and each client's effective update. Subtracting a client's
        effective update from those totals leaves the rule's aggregate without that client.
    """
    weights, weight = cohort.weights, cohort.totals.weight

    def without(slot: jax.Array) -> PyTree:
        others = weights.at[slot].set(0)
        totals = sum_updates(cohort.stacked, {}, others)
        return rule.aggregate_fn(Updates(totals, others, cohort.stacked, (), cohort.num_drawn - 1))

    def effective(mean: jax.Array, others: jax.Array) -> jax.Array:
        ratios = trees.along_first((weight - weights) / jnp.where(weights > 0, weights, 1), others)
        return mean[None] + jnp.where(ratios > 0, ratios * (mean[None] - others), 0)

    if cohort.stacked is None:
        each = None
    elif rule.without_each_fn:
        each = rule.without_each_fn(cohort)
    else:
        each = jax.lax.map(without, jnp.arange(len(weights)))
    combined = jax.tree.map(lambda x: jnp.where(weight > 0, x, 0), trees.widen(combined))
    totals = cohort.totals._replace(updates=jax.tree.map(lambda x: weight * x, combined))
    return totals, None if each is None else jax.tree.map(effective, combined, trees.widen(each))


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
    spread = trees.along_first(weights, stacked)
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
    """Takes some clients out of a cohort's sums, on the host. Where none remains, a sum is 0.

    Args:
        totals: The sums over a cohort.
        share: The sums over the clients to take out.
    """
    rest = jax.tree.map(np.subtract, totals, share)

    def clear(path: str, total: jax.Array) -> np.ndarray:
        return np.where(weight_of(rest, path, total) > 0, total, 0)

    return rest._replace(updates=trees.map_named(clear, rest.updates))


def mean_of(totals: Totals, tables: tuple[Table, ...]) -> PyTree:
    """The mean update, taken row by row in tables. It is zero for an empty cohort.

    Sums on the host give a mean on the host.

    Args:
        totals: The sums over a cohort.
        tables: The model's embedding leaves.
    """
    rules = {table.path: (table.gain, table.prior) for table in tables}

    def mean(path: str, total: jax.Array) -> jax.Array:
        gain, prior = rules.get(path, (1.0, 0.0))
        weight = weight_of(totals, path, total)
        xp = total.__array_namespace__()
        return gain * total / xp.where(weight > 0, weight + prior, 1).astype(total.dtype)

    return trees.map_named(mean, totals.updates)


aggregate = jax.jit(mean_of, static_argnames="tables")
"""`mean_of`, compiled."""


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
