"""The record by which the core knows a model, and the two usual losses."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn import trees
from fedjax_unlearn.trees import PyTree


class Table(NamedTuple):
    """An embedding leaf, whose rows are averaged over the clients that touched them.

    A row's aggregate is `gain * sum / (count + prior)`. Each such client counts once, whatever
    the weighting: its size says little about how much it knows of one row.

    Attributes:
        path: The leaf's path in the parameters, such as `tables/item`.
        field: The key of the inputs that holds row numbers. The model may use them to index the
            table and compare them with 0, which can thus stand for padding, and for nothing else.
        gain: Scales the aggregate.
        prior: Damps rows that few clients touched.
        private: Whether each row belongs to one client. A guard never moves such rows.
    """

    path: str
    field: str
    gain: float = 1.0
    prior: float = 0.0
    private: bool = False


class Model(NamedTuple):
    """A model as pure functions. The first three are enough for most.

    Attributes:
        init_fn: `key -> params`.
        apply_fn: `(params, inputs) -> [n, classes]` logits or `[n]` values, for evaluation. A
            model with statistics takes them as a third argument.
        loss_fn: `(outputs, labels) -> [n]`, one loss per example.
        tables: The embedding leaves.
        train_fn: `(params, stats, inputs, mask, key) -> (outputs, stats)`, if training differs
            from evaluation. `mask` is `[n]`, false for padding, which must not enter `stats`.
        init_stats_fn: `key -> stats`, for a model with running statistics such as BatchNorm's.
    """

    init_fn: Callable[[jax.Array], PyTree]
    apply_fn: Callable[..., jax.Array]
    loss_fn: Callable[[jax.Array, jax.Array], jax.Array]
    tables: tuple[Table, ...] = ()
    train_fn: Callable[..., tuple[jax.Array, PyTree]] | None = None
    init_stats_fn: Callable[[jax.Array], PyTree] | None = None

    def bind(self, stats: PyTree) -> Callable[[PyTree, PyTree], jax.Array]:
        """`(params, inputs) -> outputs` with these statistics, the form that `ogd` takes."""
        if self.init_stats_fn is None:
            return self.apply_fn
        return lambda params, inputs: self.apply_fn(params, inputs, stats)

    def bind_holding(self, stats: PyTree, tables: tuple[Table, ...]) -> Callable[..., jax.Array]:
        """Like `bind`, with no gradient for these tables. Equal arguments compile only once."""
        return jax.tree_util.Partial(_holding(self, tables), stats)

    def training_outputs(
        self, params: PyTree, stats: PyTree, inputs: PyTree, mask: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Calls `train_fn`, or `apply_fn` if there is none."""
        if self.train_fn is None:
            return self.bind(stats)(params, inputs), stats
        return self.train_fn(params, stats, inputs, mask, key)


@functools.lru_cache(maxsize=32)
def _holding(model: Model, tables: tuple[Table, ...]) -> Callable[..., jax.Array]:
    def outputs(stats: PyTree, params: PyTree, inputs: PyTree) -> jax.Array:
        leaves = trees.flatten(params)
        held = {table.path: jax.lax.stop_gradient(leaves[table.path]) for table in tables}
        return jnp.asarray(model.bind(stats)(trees.replace(params, held), inputs))

    return outputs


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """`[n]` losses for `[n, classes]` logits and integer labels."""
    one_hot = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return optax.softmax_cross_entropy(logits, one_hot)


def squared_error(values: jax.Array, labels: jax.Array) -> jax.Array:
    """`[n]` losses for `[n]` or `[n, 1]` values."""
    return jnp.square(values.reshape(labels.shape) - labels)
