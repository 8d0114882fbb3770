"""Guards: the directions that later rounds must not move in, so that a removal lasts.

Each request adds one piece, and `build_guard` joins the pieces into one projection. A piece
derives from the leavers' data: a first layer's gradient gives its input away.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from fedjax_unlearn import ogd, trees
from fedjax_unlearn.errors import InputError
from fedjax_unlearn.federated import Clients, Model, ServerState
from fedjax_unlearn.federated.clients import padded_size
from fedjax_unlearn.trees import PyTree
from fedjax_unlearn.unlearning import sampling, steering
from fedjax_unlearn.unlearning.steering import Anchor, Penalty

# Above this many numbers, a piece holds the examples and not their gradients.
_MAX_STORED = 2**23


class Directions(NamedTuple):
    """A piece that holds its directions: a tree like the parameters, with leaves `[n, ...]`."""

    directions: PyTree


class Outputs(NamedTuple):
    """A piece that holds examples, and the model at which their outputs are protected."""

    params: PyTree
    stats: PyTree
    inputs: PyTree
    labels: Any
    variant: str


Piece = Directions | Outputs | Anchor | Penalty


class Guard(NamedTuple):
    """A transform for the end of the server's chain, and its state, which no round changes.

    Attributes:
        tx: Rivals' pieces, if there are any, and then the projection.
        state: Its state.
        project: Takes the guarded span out of a change of the parameters.
        rank: The dimension of that span.
    """

    tx: optax.GradientTransformation
    state: optax.OptState
    project: Callable[[PyTree], PyTree] = lambda change: change
    rank: int = 0


NO_GUARD = Guard(optax.identity(), optax.EmptyState())


def default_capacity(params: PyTree) -> int:
    """200 directions, as in the OGD paper, or fewer where so many would freeze a small model."""
    return max(1, min(200, optax.tree.size(params) // 10))


def output_piece(
    model: Model, state: ServerState, leavers: Clients, variant: str, capacity: int, key: jax.Array
) -> tuple[Piece, int]:
    """Protects the outputs on a sample of the leavers' examples; also says on how many."""
    apply_fn = _shared_outputs(model, state.stats)
    shape = jax.eval_shape(apply_fn, state.params, leavers.inputs).shape
    per_example = shape[1] if variant == "all" and len(shape) == 2 else 1
    if capacity < per_example:
        raise InputError(f"--ogd_variant=all needs an --ogd_capacity of {per_example} or more.")
    inputs, labels = sampling.sample_examples(leavers, capacity // per_example, key)
    if len(labels) * per_example * optax.tree.size(state.params) > _MAX_STORED:
        return Outputs(state.params, state.stats, inputs, labels, variant), len(labels)
    directions = ogd.output_gradients(apply_fn, state.params, inputs, labels, variant=variant)
    return Directions(directions), len(labels)


def direction_piece(model: Model, change: PyTree) -> Piece:
    """Protects the removal's own change of the parameters. It holds no example's gradient."""
    private = {table.path for table in model.tables if table.private}
    return Directions(
        trees.map_named(lambda path, x: x[None] * (path not in private), jax.device_get(change))
    )


def penalty_piece(stats: PyTree, leavers: Clients, rate: float) -> Piece:
    """Ascends the sum of the leavers' mean losses at this rate. It holds all their examples."""
    inputs, labels, _, sizes, *_ = jax.device_get(leavers)
    rates = np.repeat(rate / np.maximum(sizes, 1), sizes).astype(np.float32)
    return Penalty(stats, inputs, labels, trees.grow(rates, labels.shape))


def build_guard(model: Model, params: PyTree, pieces: Sequence[Piece]) -> Guard:
    """The joint guard of all the pieces. The same pieces give the same bits."""
    guard = _projection(model, params, pieces)
    if rivals := tuple(piece for piece in pieces if isinstance(piece, Anchor | Penalty)):
        return guard._replace(
            tx=_chain(steering.steer(model), guard.tx), state=(rivals, guard.state)
        )
    return guard


def _projection(model: Model, params: PyTree, pieces: Sequence[Piece]) -> Guard:
    stored = [piece.directions for piece in pieces if isinstance(piece, Directions)]
    unstored = [piece for piece in pieces if isinstance(piece, Outputs)]
    if not stored and not unstored:
        return NO_GUARD
    tx = _unstored_tx(model) if unstored else _stored_tx(_count_rows(stored))
    state = tx.init(params)
    if stored:
        state = ogd.protect(state, _join_rows(stored))
    for piece in unstored:
        apply_fn = _shared_outputs(model, piece.stats)
        state = ogd.protect_examples(
            state, piece.params, piece.inputs, piece.labels, piece.variant, apply_fn=apply_fn
        )
    return Guard(tx, state, lambda change: tx.update(change, state)[0], int(ogd.info(state).rank))


def _count_rows(stored: Sequence[PyTree]) -> int:
    """The rows of all pieces, rounded up so that most requests leave the round compiled."""
    count = sum(len(jax.tree.leaves(directions)[0]) for directions in stored)
    return min(padded_size(count), -(-count // 64) * 64)


def _join_rows(stored: Sequence[PyTree]) -> PyTree:
    count = _count_rows(stored)
    return jax.tree.map(lambda *rows: trees.grow(np.concatenate(rows), (count,)), *stored)


# Cached, so that an equal guard is the same object and the round is not compiled again.
_stored_tx = functools.cache(ogd.project)
_chain = functools.lru_cache(maxsize=16)(optax.chain)


@functools.lru_cache(maxsize=16)
def _unstored_tx(model: Model) -> optax.GradientTransformation:
    return ogd.project_examples(model.apply_fn, capacity=np.iinfo(np.int32).max)


def _shared_outputs(model: Model, stats: PyTree) -> Callable[[PyTree, PyTree], jax.Array]:
    """The outputs as a function of all but the private rows.

    Otherwise a projection would write to a leaver's row, just reset, to hold its outputs still.
    """
    return model.bind_holding(stats, tuple(table for table in model.tables if table.private))
