"""The guards of rival methods, which steer later rounds and protect no fixed span."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_unlearn.federated import Model
from fedjax_unlearn.trees import PyTree


class Anchor(NamedTuple):
    """FedOSD's guard: updates lose their part along the way back to these parameters."""

    params: PyTree


class Penalty(NamedTuple):
    """He's `loss − δ·Σ loss(UF)`: each round also ascends the loss on the leavers' examples.

    Attributes:
        stats: The model's statistics.
        inputs: `[n, ...]` leaves.
        labels: `[n]`.
        rates: `[n]`, the size of the step along each example's gradient.
    """

    stats: PyTree
    inputs: PyTree
    labels: Any
    rates: Any


@functools.lru_cache(maxsize=16)
def steer(model: Model) -> optax.GradientTransformation:
    """Applies the pieces that it is given as its state, in order, to the server's updates."""

    def update(
        updates: PyTree, pieces: Any, params: PyTree | None = None
    ) -> tuple[PyTree, optax.OptState]:
        for piece in pieces:
            if isinstance(piece, Anchor):
                away = optax.tree.sub(params, piece.params)
                length = optax.tree.vdot(away, away)
                share = optax.tree.vdot(updates, away) / jnp.where(length > 0, length, 1)
                updates = optax.tree.add_scale(updates, -share, away)
            else:
                updates = optax.tree.add(updates, jax.grad(_weighted_loss)(params, model, piece))
        return updates, pieces

    return optax.GradientTransformation(lambda params: (), update)


def _weighted_loss(params: PyTree, model: Model, piece: Penalty) -> jax.Array:
    losses = model.loss_fn(model.bind(piece.stats)(params, piece.inputs), piece.labels)
    return jnp.sum(piece.rates * losses)
