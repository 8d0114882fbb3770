"""Aggregators that withstand a few malicious clients: the median, the trimmed mean and multi-Krum.

All three ignore the clients' weights, which an attacker could overstate. Each also gives, in one
pass, the aggregate without each client, from which the history takes its shares.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_unlearn._internal import trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn._internal.trees import PyTree
from fedjax_unlearn.federated.aggregation import Aggregator, Updates, weighted_sum

_HIGHEST = jax.lax.Precision.HIGHEST


@functools.cache
def median() -> Aggregator:
    """The median of the updates in each coordinate.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates". For an
    even number of updates it is the mean of the middle two.

    Examples:
        >>> median().combine(jnp.array([[1.0], [2.0], [90.0]])).tolist()
        [2.0]
    """
    return _trimming(lambda count: (count - 1) // 2, fewest=1)


@functools.cache
def trimmed_mean(assumed_attackers: int = 1) -> Aggregator:
    """The mean in each coordinate, without the f largest and the f smallest values.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates". A cohort
    needs more than 2f clients. A round in which too few of them deliver takes the median.

    Args:
        assumed_attackers: f.

    Examples:
        >>> trimmed_mean(1).combine(jnp.array([[-50.0], [1.0], [2.0], [90.0]])).tolist()
        [1.5]
    """
    _require_count(assumed_attackers)
    return _trimming(
        lambda count: jnp.minimum(assumed_attackers, (count - 1) // 2), 2 * assumed_attackers + 1
    )


@functools.cache
def krum(assumed_attackers: int = 1) -> Aggregator:
    """Multi-Krum: the mean of the n − f updates that lie nearest to the others.

    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent". An
    update's score is the sum of its squared distances to its n − f − 2 nearest neighbours. A cohort
    needs more than 2f + 2 clients. A round in which too few of them deliver assumes as many
    attackers as it can withstand.

    Args:
        assumed_attackers: f.

    Examples:
        >>> krum(1).combine(jnp.array([[1.0], [2.0], [3.0], [4.0], [90.0]])).tolist()
        [2.5]
    """
    _require_count(assumed_attackers)

    def mixture(distances: jax.Array, used: jax.Array) -> jax.Array:
        """`[slots]`, each update's weight in the aggregate."""
        count, places = used.sum(), jnp.arange(len(used))
        attackers = jnp.clip((count - 3) // 2, 0, assumed_attackers)
        others = used[None] & (places[:, None] != places[None])
        nearest = jnp.sort(jnp.where(others, distances, jnp.inf), 1)
        scores = jnp.sum(nearest, 1, where=(places < count - attackers - 2)[None])
        ranks = jnp.argsort(jnp.lexsort((scores, ~used)))
        return (ranks < count - attackers) / jnp.maximum(count - attackers, 1).astype(jnp.float32)

    def aggregate_fn(cohort: Updates) -> PyTree:
        weights = mixture(_squared_distances(cohort), cohort.weights > 0)
        return jax.tree.map(lambda leaf: weighted_sum(leaf, weights), cohort.stacked)

    def without_each_fn(cohort: Updates) -> PyTree:
        masks = (cohort.weights > 0)[None] & ~jnp.eye(len(cohort.weights), dtype=bool)
        weights = jax.lax.map(functools.partial(mixture, _squared_distances(cohort)), masks)
        return jax.tree.map(
            lambda leaf: jnp.tensordot(weights.astype(leaf.dtype), leaf, 1, precision=_HIGHEST),
            cohort.delivered,
        )

    return Aggregator(aggregate_fn, False, without_each_fn, 2 * assumed_attackers + 3)


def _trimming(trimmed_fn: Callable[[Any], Any], fewest: int) -> Aggregator:
    """The mean without the `trimmed_fn(count)` largest and smallest values."""

    def between(leaf: jax.Array, used: jax.Array, low: Any, high: Any) -> tuple[jax.Array, ...]:
        """The sum of the ranks from `low` up to and with `high`, and the values at both ends."""
        ordered = jnp.sort(jnp.where(trees.along_first(used, leaf), leaf, jnp.inf), 0, stable=False)
        places = jnp.arange(len(leaf))
        inside = (places >= low) & (places <= high) & (places < used.sum())
        return ordered.sum(0, where=trees.along_first(inside, leaf)), ordered[low], ordered[high]

    def aggregate_fn(cohort: Updates) -> PyTree:
        used = cohort.weights > 0
        count = jnp.maximum(used.sum(), 1)
        low = trimmed_fn(count)

        def mean(leaf: jax.Array) -> jax.Array:
            total = between(leaf, used, low, count - 1 - low)[0]
            return total / (count - 2 * low).astype(leaf.dtype)

        return jax.tree.map(mean, cohort.stacked)

    def without_each_fn(cohort: Updates) -> PyTree:
        used = cohort.weights > 0
        count = jnp.maximum(used.sum() - 1, 1)
        low = trimmed_fn(count)

        # One more rank is summed. A client takes its own value away, or else the nearer end.
        def means(leaf: jax.Array) -> jax.Array:
            total, least, most = between(leaf, used, low, count - low)
            found = (total[None] - leaf.clip(least[None], most[None])) / (count - 2 * low).astype(
                leaf.dtype
            )
            return jnp.where(used.sum() > 1, found, 0)

        return jax.tree.map(means, cohort.delivered)

    return Aggregator(aggregate_fn, False, without_each_fn, fewest)


def _squared_distances(cohort: Updates) -> jax.Array:
    """`[slots, slots]`. They come from differences, since an attacker may send huge values."""

    def from_one(own: PyTree) -> jax.Array:
        squares = jax.tree.map(
            lambda all_, one: jnp.square(all_ - one[None]).reshape(len(all_), -1).sum(1),
            cohort.delivered,
            own,
        )
        return jnp.stack(jax.tree.leaves(squares)).sum(0)

    return jax.lax.map(from_one, cohort.delivered)


def _require_count(assumed_attackers: int) -> None:
    if assumed_attackers < 0 or assumed_attackers % 1:
        raise InputError(
            f"`assumed_attackers` is {assumed_attackers}; it must be a whole number, 0 or more.",
            ["assumed_attackers"],
        )
