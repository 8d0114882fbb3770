"""Takes a change of the model to retained clients, which wear it down as their training would."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_unlearn import hashing, ogd, trees
from fedjax_unlearn.federated import Model
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import records
from fedjax_unlearn.unlearning.protocol import Request
from fedjax_unlearn.unlearning.records import RoundRecord

_RIDGE = 1e-4
# A visit looks at this many times the examples that it protects, and keeps those that curve most.
_CANDIDATES = 3


class Tour:
    """Visits clients in turn, each as often as its weight asks, and counts the cost.

    Attributes:
        num_visits: The visits so far.
        num_gradients: The example gradients that they took.
    """

    def __init__(self, request: Request, examples: int) -> None:
        self._model, self._clients = request.model, request.retained.clients
        self._key, sizes = jax.random.key_data(request.key).tolist(), self._clients.sizes
        largest = 1 << int(sizes.max() - 1).bit_length()
        self._width, self._seen = min(examples, largest), min(_CANDIDATES * examples, largest)
        # Each client starts at a random part of one turn.
        self._turns = (hashing.permutation(len(sizes), *self._key) + 0.5) / len(sizes)
        self.num_visits = self.num_gradients = 0

    def visit(self, change: PyTree, record: RoundRecord, time: float) -> PyTree:
        """`(I + time · G)⁻¹ change`, with the Gauss-Newton matrix of a client of that round."""
        cohort = records.find(record, self._clients)
        cohort, weights = cohort[cohort >= 0], record.weights[cohort >= 0]
        if not len(cohort):
            return change
        client = cohort[np.argmin(self._turns[cohort] / weights)]
        size, seen = self._clients.sizes[client], self._seen
        positions = hashing.permutation(size, *self._key, self.num_visits)[:seen]
        batch = self._clients.read(self._clients.offsets[client] + np.resize(positions, seen))
        times = np.float32(time / len(positions)) * (np.arange(seen) < len(positions))
        self._turns[client] += 1
        self.num_visits += 1
        self.num_gradients += min(int(size), self._width)
        return _step(self._model, self._width, record.params, record.stats, batch, times, change)


@functools.partial(jax.jit, static_argnames=("model", "width"))
def _step(
    model: Model,
    width: int,
    params: PyTree,
    stats: PyTree,
    batch: Any,
    times: jax.Array,
    change: PyTree,
) -> PyTree:
    """One implicit step. `times` is τ for each example's own loss, and zero for padding."""
    # Tables are worn down apart from this, so their change is no part of the movement.
    dense = _without_tables(change, model)
    before, midway, after = (trees.add_scaled(params, -x, dense) for x in (0, 0.5, 1))
    apply_fn, labels = model.bind_holding(stats, model.tables), batch[1]
    one, other = (_margins(apply_fn(at, batch[0]), labels) for at in (before, after))
    stiffness = times * _curvature(model, one, other, labels)
    kept, at = jax.lax.top_k(stiffness, width)
    kept *= stiffness.sum() / jnp.maximum(kept.sum(), 1e-30)
    movement = (one - other).reshape(-1)[at]
    return ogd.project_off(
        apply_fn,
        midway,
        trees.nth(batch[0], at),
        labels[at],
        change,
        ridge=_RIDGE,
        mask=kept > 0,
        stiffness=kept,
        movement=movement,
        sampled=True,
    )


def _without_tables(tree: PyTree, model: Model) -> PyTree:
    paths = {table.path for table in model.tables}
    return trees.map_named(lambda path, leaf: leaf * (path not in paths), tree)


def _margins(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    """What a visit protects: the true class's log-odds, or a regression's values as they are."""
    outputs = outputs.astype(jnp.float32)
    if jnp.issubdtype(labels.dtype, jnp.floating):
        return outputs
    is_true = jax.nn.one_hot(labels, outputs.shape[-1], dtype=bool)
    return outputs.sum(-1, where=is_true) - jax.nn.logsumexp(outputs, -1, where=~is_true)


def _curvature(model: Model, one: jax.Array, other: jax.Array, labels: jax.Array) -> jax.Array:
    """`[n]`, each loss's second derivative in its margin, as a mean between two margins."""
    if jnp.issubdtype(labels.dtype, jnp.floating):
        slope_fn = jax.grad(lambda outputs: model.loss_fn(outputs, labels).sum())
        return jnp.abs(jax.jvp(slope_fn, (one,), (jnp.ones_like(one),))[1]).reshape(-1)
    # Halfway it could look flat, though the change carries an example across the boundary.
    low, high = jnp.minimum(one, other) - 0.01, jnp.maximum(one, other) + 0.01
    return jnp.nan_to_num((jax.nn.sigmoid(-low) - jax.nn.sigmoid(-high)) / (high - low))
